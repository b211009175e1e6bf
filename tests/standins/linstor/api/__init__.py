"""The REST API. Importing a module here registers its routes."""

from . import cluster, copies, definitions, groups, remotes, resources
from .routes import Call, find

__all__ = ["Call", "cluster", "copies", "definitions", "find", "groups", "remotes", "resources"]

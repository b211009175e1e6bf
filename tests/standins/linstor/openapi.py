"""Checks requests and answers against LINSTOR's OpenAPI file.

It is stricter than the format asks: a field or query parameter that the file does not name is a violation.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from codes import Answer, Json

TYPES: dict[str, tuple[type, ...]] = {
    "object": (dict,),
    "array": (list,),
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
}


def shape(template: str) -> str:
    return re.sub(r"\{\w+\}", "{}", template)


class Checker:
    def __init__(self, specification: Path, report: str | None) -> None:
        import yaml  # Needed by nothing else.

        self.root: Json = yaml.load(specification.read_text(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        self.paths = {shape(template): item for template, item in self.root["paths"].items()}
        self.report = report
        self.violations: list[str] = []

    def resolve(self, item: Json) -> Json:
        while "$ref" in item:
            steps, item = item["$ref"].split("/")[1:], self.root
            for step in steps:
                item = item[step]
        if "allOf" not in item:
            return item
        parts = [self.resolve(part) for part in item["allOf"]]
        fields = {name: schema for part in parts for name, schema in part.get("properties", {}).items()}
        return {"type": "object", "properties": fields, "required": [n for p in parts for n in p.get("required", [])]}

    def faults(self, value: Any, schema: Json, place: str) -> Iterator[str]:
        schema = self.resolve(schema)
        if value is None and schema.get("nullable"):
            return
        if "oneOf" in schema:
            if all(any(self.faults(value, choice, place)) for choice in schema["oneOf"]):
                yield f"{place} fits none of its choices"
        elif "type" in schema and type(value) not in TYPES[schema["type"]]:
            yield f"{place} is not of type {schema['type']}"
        elif "enum" in schema and value not in schema["enum"]:
            yield f"{place} is {value}, which is not in its enum"
        elif isinstance(value, list):
            for item in value:
                yield from self.faults(item, schema.get("items", {}), f"{place}[]")
        elif isinstance(value, dict) and schema:
            yield from (f"{place}.{name} is missing" for name in schema.get("required", []) if name not in value)
            for name, item in value.items():
                if field := schema.get("properties", {}).get(name, schema.get("additionalProperties")):
                    yield from self.faults(item, field, f"{place}.{name}")
                else:
                    yield f"{place}.{name} is unknown"

    def content_faults(self, value: Any, message: Json, place: str) -> Iterator[str]:
        for content in self.resolve(message).get("content", {}).values():
            yield from self.faults(value, content["schema"], place)

    def exchange_faults(self, method: str, template: str, query: Json, body: Any, answer: Answer) -> Iterator[str]:
        status: int = answer[0]
        content: Any = answer[1]
        path = self.paths.get(shape(template), {})
        if method == "GET" and "get" not in path and (siblings := self.paths.get(shape(template).removesuffix("/{}"))):
            # The file leaves out most reads of one object. Those are held to the schema of their list.
            path, content = siblings, [content] if status == 200 else content
        if not (operation := path.get(method.lower())):
            yield "the operation is unknown"
            return
        known = {self.resolve(one)["name"] for one in path.get("parameters", []) + operation.get("parameters", [])}
        yield from (f"query parameter {name} is unknown" for name in query if name not in known)
        if body is not None:
            yield from self.content_faults(body, operation.get("requestBody", {}), "request")
        responses = {str(code): response for code, response in operation["responses"].items()}
        if status >= 400:
            # It lists only some of the errors of each operation.
            entries = content["messages"] if isinstance(content, dict) else content
            yield from self.faults(entries, {"$ref": "#/components/schemas/ApiCallRcList"}, "error")
        elif str(status) in responses:
            yield from self.content_faults(content, responses[str(status)], "answer")
        else:
            yield f"status {status} is unknown"

    def check(self, method: str, template: str, query: Json, body: Any, answer: Answer) -> None:
        route = f"{method} {template}"
        found = sorted(set(self.exchange_faults(method, template, query, body, answer)))
        self.violations += [f"{route}: {fault}" for fault in found]
        if self.report:
            with open(self.report, "a") as report:
                report.write(json.dumps({"route": route, "status": answer[0], "violations": found}) + "\n")

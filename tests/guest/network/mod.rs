//! The `shared` backend on the kernel's NFS server and on Samba, with a client of its own for each node.

mod conformance;
mod images;
mod mounts;
mod nomad;
mod outages;
mod permissions;
mod server;
mod site;

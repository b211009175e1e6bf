//! Stowage as a Nomad task. Variables, paths and a stand-in for the Task API play Nomad; the cluster suite has the real
//! one.

mod exec;
mod namespaces;
mod plugin;
mod probes;
mod rebinding;
mod retries;
mod task_api;
mod unmarked;

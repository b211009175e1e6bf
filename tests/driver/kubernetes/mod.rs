//! The Kubernetes side of stowage, against a real API server.

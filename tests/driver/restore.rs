//! Putting a volume back to a snapshot.

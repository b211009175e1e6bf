//! Volumes and snapshots as streams.

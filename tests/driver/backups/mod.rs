//! Backups, made and restored by the real binary and judged by the real restic.

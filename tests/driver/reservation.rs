//! A pool grants only what it can keep.

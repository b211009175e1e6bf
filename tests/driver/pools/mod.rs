//! Pools that are full, or whose filesystem lacks something.

mod deleting;
mod preallocation;

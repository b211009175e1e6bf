//! Summaries of the objects that a cluster has thousands of. A whole object would take several kilobytes of cache.
//!
//! A summary says whether a job has work. The job then reads the object itself from the API server.

pub mod attachment;
pub mod claim;
pub mod growth;
pub mod volume;

pub use attachment::Attachment;
pub use claim::Claim;
pub use volume::{Volume, own_source};

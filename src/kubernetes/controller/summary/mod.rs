//! The little that is cached of the kinds that a cluster has thousands of. Whole, each takes several kilobytes.
//!
//! A summary says whether a job has work. The job then reads the object itself from the API server.

pub mod attachment;
pub mod claim;
pub mod growth;
pub mod volume;

pub use attachment::Attachment;
pub use claim::Claim;
pub use volume::{Volume, own_source};

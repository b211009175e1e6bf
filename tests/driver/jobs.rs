//! Copies and deletes that outlast their calls.

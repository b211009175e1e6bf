//! Reading an entry out of the pool, and building one from a stream.

//! The released surface.

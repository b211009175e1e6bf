//! Folders with very many files.

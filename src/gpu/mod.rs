//! What hardware is there, how it is doing and who uses it.

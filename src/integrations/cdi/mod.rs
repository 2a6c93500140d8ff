//! Containers, through CDI.

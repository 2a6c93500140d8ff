//! Which of the free GPUs a request gets.

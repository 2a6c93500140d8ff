//! The routes for operators.

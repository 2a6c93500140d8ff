//! GPU time by owner.

//! What each kind of link between two GPUs is worth. The scale is that of NVIDIA's allocator.

pub(super) const ACROSS_SOCKETS: u32 = 10;
pub(super) const SAME_SOCKET: u32 = 20;
pub(super) const HOST_BRIDGE: u32 = 30;
pub(super) const SEVERAL_SWITCHES: u32 = 40;
pub(super) const ONE_SWITCH: u32 = 50;
pub(super) const SAME_BOARD: u32 = 60;
/// For each NVLink, and for an XGMI link.
pub(super) const FAST_LINK: u32 = 100;
/// Above any number of links.
pub(super) const SAME_PACKAGE: u32 = 10_000;

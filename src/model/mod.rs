//! The words that every other module speaks. No I/O.

mod cgroup;
mod device;
mod env;
mod gpu;
mod health;
mod launch;
mod names;
mod policy;
mod reading;
mod record;
mod refusal;
mod request;
mod size;
mod stock;

pub use cgroup::CgroupVersion;
pub(crate) use cgroup::{Attached, Cgroup};
pub use device::DeviceNumber;
pub(crate) use device::{ACCEL_MAJOR, DRM_MAJOR, NVIDIA_MAJOR, SIMULATED_MAJOR};
pub(crate) use env::GPU_MASKS;
pub(crate) use gpu::{Gpu, GpuKind, Inventory, Links};
pub use gpu::{Vendor, Warning, Withheld, WithheldReason};
pub use health::Remedy;
pub(crate) use health::{Fault, Health};
pub use launch::{Launch, StagedFile, Stream};
pub use names::{AllocationId, DEFAULT_SOCKET, GpuId, InvalidName};
pub(crate) use names::{Owner, PciAddress, Role};
pub(crate) use policy::{DeviceClasses, Policy};
pub(crate) use reading::{GpuProcess, Reading, Readings};
pub(crate) use record::{Grant, Kill, Launched, Member, Now, Phase, Pinned, Record};
pub use record::{Origin, ReleaseReason};
pub use refusal::Code;
pub(crate) use refusal::Refusal;
pub use request::Request;
pub(crate) use stock::{Card, Condition, Cordon, Exclusion, GpuUser, Stock, cards_named, cards_or_slices_named};

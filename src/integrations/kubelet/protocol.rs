//! The kubelet's messages and services, which `build.rs` generates from the `.proto` files beside this one.

tonic::include_proto!("v1beta1");
tonic::include_proto!("v1");

pub(super) const VERSION: &str = "v1beta1";
pub(super) const OPTIONS: Options = Options { wants_pre_start: true, has_preferences: true };

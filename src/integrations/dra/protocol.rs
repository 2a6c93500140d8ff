//! The kubelet's messages and services, which `build.rs` generates from the `.proto` files beside this one.

tonic::include_proto!("k8s.io.kubelet.pkg.apis.dra.v1");
tonic::include_proto!("pluginregistration");

//! Generates the Rust code for the kubelet's protocols. `protox` reads the files, so no `protoc` is needed.

const FOLDER: &str = "src/integrations";
const FILES: [&str; 4] =
    ["kubelet/device_plugin.proto", "kubelet/pod_resources.proto", "dra/plugin.proto", "dra/registration.proto"];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    for file in FILES {
        println!("cargo::rerun-if-changed={FOLDER}/{file}");
    }
    let descriptors = protox::compile(FILES, [FOLDER])?;
    Ok(tonic_prost_build::configure().use_arc_self(true).btree_map(".").compile_fds(descriptors)?)
}

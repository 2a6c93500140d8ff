//! Finds and loads `libnvidia-ml.so.1`.

use std::error::Error;
use std::path::{Path, PathBuf};

use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;

const NAME: &str = "libnvidia-ml.so.1";

/// Where installs that the dynamic loader is not told of put it. Only root can write to any of them.
const FOLDERS: [&str; 6] = [
    // NVIDIA's driver container.
    "/run/nvidia/driver/usr/lib64",
    "/run/nvidia/driver/usr/lib/x86_64-linux-gnu",
    "/run/nvidia/driver/usr/lib/aarch64-linux-gnu",
    // Container-Optimized OS, and what it mounts into containers.
    "/var/lib/nvidia/lib64",
    "/usr/local/nvidia/lib64",
    // NixOS.
    "/run/opengl-driver/lib",
];

/// The files to try, in order. This host's library knows nothing of another root's GPUs.
pub(in crate::gpu) fn candidates(setting: Option<&Path>, is_live: bool) -> Vec<PathBuf> {
    match setting {
        Some(library) => vec![library.to_owned()],
        None if is_live => std::iter::once("").chain(FOLDERS).map(|folder| Path::new(folder).join(NAME)).collect(),
        None => Vec::new(),
    }
}

/// The first that starts. Otherwise, why the first that loads does not start, or why none loads.
pub(super) fn open(candidates: &[PathBuf]) -> Result<Nvml, String> {
    let (mut not_started, mut not_loaded) = (None, None);
    for library in candidates {
        match Nvml::builder().lib_path(library.as_os_str()).init() {
            Ok(nvml) => return Ok(nvml),
            Err(NvmlError::LibloadingError(error)) => {
                not_loaded.get_or_insert_with(|| error.source().unwrap_or(&error).to_string())
            }
            Err(error) => not_started.get_or_insert_with(|| format!("{}: {}", library.display(), explain(&error))),
        };
    }
    Err(not_started.or(not_loaded).unwrap_or_else(|| "gpus.host_root is set and gpus.nvml_library is not".into()))
}

pub(super) fn explain(error: &NvmlError) -> String {
    match error {
        NvmlError::LibRmVersionMismatch => {
            "its version does not match the loaded driver's; reload the driver or reboot".into()
        }
        _ => error.to_string(),
    }
}

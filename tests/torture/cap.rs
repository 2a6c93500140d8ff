//! A cap on the memory and the processes of one run.

use std::fs;
use std::path::PathBuf;

use crate::support::{Host, own_cgroup};

/// Holds the calling thread and all that it starts. Only v1 can hold one thread, and so keep two runs apart.
pub struct Cap(Vec<PathBuf>);

impl Cap {
    pub fn enter(host: &Host) -> Self {
        let mut cap = Self(Vec::new());
        for (controller, file, limit) in [("memory", "memory.limit_in_bytes", "1G"), ("pids", "pids.max", "512")] {
            let Some((_, own)) = own_cgroup(controller) else {
                println!("this run has no cap on {controller}: that controller is not mounted on v1");
                continue;
            };
            let folder = own.join(host.dir.file_name().unwrap()).with_extension("cap");
            fs::create_dir(&folder).unwrap();
            cap.0.push(folder.clone());
            fs::write(folder.join(file), limit).unwrap();
            fs::write(folder.join("tasks"), "0").unwrap();
        }
        cap
    }
}

impl Drop for Cap {
    fn drop(&mut self) {
        for folder in &self.0 {
            let _ = fs::write(folder.with_file_name("tasks"), "0");
            // A process that has been killed takes a moment to leave.
            for _ in 0..1000 {
                if fs::remove_dir(folder).is_ok() {
                    break;
                }
                std::thread::sleep(std::time::Duration::from_millis(5));
            }
        }
    }
}

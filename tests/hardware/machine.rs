//! A scratch `gpus.host_root`, with the stand-in NVML that describes the same cards.
//!
//! The unit tests of `src/gpu` include this file too.
#![allow(dead_code, reason = "each of the two uses a part")]

use std::fmt::Display;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

const PROJECT: &str = env!("CARGO_MANIFEST_DIR");
pub const VERSION: &str = "570.86.15";
/// A driver whose lists of processes have longer entries.
pub const EARLY_535: &str = "535.54.03";
/// One that lists processes by the `_v2` calls only.
pub const OLD_470: &str = "470.256.02";
pub const UNKNOWN_UUID: &str = "GPU-????????-????-????-????-????????????";
/// Above any pid that the kernel gives.
pub const NO_PROCESS: u32 = 4_200_000;
/// No driver of the running kernel is expected on these.
pub const CAPS_MAJOR: u32 = 470;
pub const UVM_MAJOR: u32 = 471;

/// NVML's codes for errors and for events.
pub const NO_PERMISSION: u32 = 4;
pub const NOT_FOUND: u32 = 6;
pub const NO_SUCH_FUNCTION: u32 = 13;
pub const GPU_IS_LOST: u32 = 15;
pub const RESET_REQUIRED: u32 = 16;
pub const VERSION_MISMATCH: u32 = 18;
pub const DOUBLE_BIT_ERROR: u32 = 2;
pub const XID: u32 = 8;
pub const UNAVAILABLE: u32 = 0x4000;
pub const RECOVERY_ACTION: u32 = 0x8000;

/// Those for which NVIDIA's catalogue says to restart the program or to do nothing, and 45.
pub fn harmless_xids() -> impl Iterator<Item = u32> {
    let ranges = [37..=41, 43..=45, 66..=72, 75..=77, 82..=86, 92..=94, 96..=108, 126..=135];
    let single = [8, 11, 13, 14, 25, 31, 32, 60, 63, 80, 88, 89, 121, 137, 139, 141, 152, 153, 157, 160, 161];
    ranges.into_iter().flatten().chain(single)
}

pub fn fixture(name: &str) -> PathBuf {
    Path::new(PROJECT).join("fixtures").join(name)
}

pub fn address(card: usize) -> String {
    format!("0000:{:02x}:00.0", 0x1a + 0x10 * card)
}

pub fn uuid(card: usize) -> String {
    format!("GPU-{card:08x}-0000-4000-8000-00000000cafe")
}

pub fn slice_uuid(card: usize, index: u32) -> String {
    format!("MIG-{card:08x}-{index:04x}-4000-8000-00000000cafe")
}

/// The driver numbers its capabilities in one table: 3 first, then 15 GPU instances for each minor,
/// each followed by its 8 compute instances.
pub fn capability(minor: u32, gi: u32, ci: Option<u32>) -> u32 {
    3 + (minor * 15 + gi) * 9 + ci.map_or(0, |ci| ci + 1)
}

pub struct Machine(TempDir);

impl Machine {
    pub fn empty() -> Self {
        Self(TempDir::new().unwrap())
    }

    /// Unpacks a file of `fixtures/hosts`, in which "== path" starts a file and "== path -> target" is a link.
    /// A file named `script` is that of the stand-in NVML.
    pub fn from_fixture(name: &str) -> Self {
        let machine = Self::empty();
        machine.unpack(name);
        let script = fs::read_to_string(machine.path("script")).unwrap_or_default();
        script
            .lines()
            .filter_map(|line| line.strip_prefix("driver version "))
            .for_each(|it| machine.install_library(it));
        machine
    }

    pub fn unpack(&self, name: &str) {
        let packed = fs::read_to_string(fixture(&format!("hosts/{name}.txt"))).unwrap();
        for entry in packed.split("\n== ").skip(1) {
            let (head, text) = entry.split_once('\n').unwrap_or((entry, ""));
            match head.split_once(" -> ") {
                Some((path, target)) => std::os::unix::fs::symlink(target, self.place(path)).unwrap(),
                None => self.write(head, format_args!("{text}\n")),
            }
        }
    }

    /// NVIDIA cards in PCI order with these minors, four to a socket and two to a PCIe switch.
    pub fn nvidia(minors: &[u32]) -> Self {
        let machine = Self::empty();
        let drivers = format!("195 nvidia\n195 nvidiactl\n{CAPS_MAJOR} nvidia-caps\n{UVM_MAJOR} nvidia-uvm");
        machine.write("proc/devices", format_args!("Character devices:\n  1 mem\n{drivers}\n\nBlock devices:\n"));
        machine.write("script", "");
        machine.load_driver(VERSION);
        machine.install_library(VERSION);
        for (card, minor) in minors.iter().enumerate() {
            machine.describe(card, *minor, &uuid(card));
            let (uuid, socket, switch) = (uuid(card), card / 4, card / 2);
            let facts = format!("uuid {uuid}, name NVIDIA H100, socket {socket}, switch {switch}");
            for fact in facts.split(", ").chain(["memory 81559 480", "use 0", "temperature 31 92 89", "ecc 0"]) {
                machine.set(address(card), fact);
            }
        }
        machine
    }

    pub fn describe(&self, card: usize, minor: u32, uuid: &str) {
        let at = address(card);
        let text =
            format!("Model: \t NVIDIA H100\nGPU UUID: \t {uuid}\nBus Location: \t {at}\nDevice Minor: \t {minor}\n");
        self.write(format!("proc/driver/nvidia/gpus/{at}/information"), text);
    }

    /// Neither the driver's files nor NVML tell the card's UUID any more.
    pub fn forget_uuid(&self, card: usize, minor: u32) {
        self.describe(card, minor, UNKNOWN_UUID);
        self.add(address(card), format_args!("fail nvmlDeviceGetUUID {NO_PERMISSION}"));
    }

    /// Puts a card in MIG mode, with a slice of 10 GiB for each NVML index, GPU instance and compute instance.
    pub fn divide(&self, card: usize, minor: u32, slices: &[(u32, u32, u32)]) {
        let mut table = "config 1\nmonitor 2\n".to_owned();
        for (minor, gi) in (0..8).flat_map(|minor| (0..15).map(move |gi| (minor, gi))) {
            table += &format!("gpu{minor}/gi{gi}/access {}\n", capability(minor, gi, None));
            for ci in 0..8 {
                table += &format!("gpu{minor}/gi{gi}/ci{ci}/access {}\n", capability(minor, gi, Some(ci)));
            }
        }
        self.write("proc/driver/nvidia-caps/mig-minors", table);
        for &(index, gi, ci) in slices {
            let facts = format!("instance {gi} {ci}, name NVIDIA H100 MIG 1g.10gb, memory 10240 13, uuid");
            for fact in format!("{facts} {}", slice_uuid(card, index)).split(", ") {
                self.set(format_args!("{}/{index}", address(card)), fact);
            }
            let access = format!("DeviceFileMinor: {}\n", capability(minor, gi, Some(ci)));
            self.write(format!("proc/driver/nvidia/capabilities/gpu{minor}/mig/gi{gi}/ci{ci}/access"), access);
        }
        self.set(address(card), "mig 1");
    }

    pub fn link(&self, a: usize, b: usize, count: usize) {
        for (from, to) in [(a, b), (b, a)].repeat(count) {
            self.add(address(from), format_args!("link {}", address(to)));
        }
    }

    pub fn load_driver(&self, version: &str) {
        let banner = format!("NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  {version}  Release Build\n");
        self.write("proc/driver/nvidia/version", banner);
        self.set("driver", format_args!("version {version}"));
    }

    /// Replaces the file, as a package manager does.
    pub fn install_library(&self, version: &str) {
        let built = self.path("library.new");
        let output = Command::new("cc")
            .args(["-shared", "-fPIC", "-Wall", "-Wextra", "-o"])
            .arg(&built)
            .arg(format!("-DSCRIPT={:?}", self.path("script")))
            .arg(format!("-DVERSION={version:?}"))
            .args((version == EARLY_535).then_some("-DLONG_ENTRIES"))
            .args((version == OLD_470).then_some("-DOLD_LISTS"))
            .arg(Path::new(PROJECT).join("tests/hardware/nvml.c"))
            .output()
            .expect("a C compiler named cc");
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        fs::rename(built, self.library()).unwrap();
    }

    pub fn library(&self) -> PathBuf {
        self.path("libnvidia-ml.so.1")
    }

    /// Whether a process has the library mapped, and whether it has the library's "device" open.
    pub fn is_held_by(&self, pid: u32) -> (bool, bool) {
        let (root, process) = (self.root().canonicalize().unwrap(), PathBuf::from(format!("/proc/{pid}")));
        let mut files = process.join("fd").read_dir().unwrap().flatten().flat_map(|fd| fd.path().read_link());
        let is_script = |file: PathBuf| file.to_string_lossy().starts_with(root.join("script").to_str().unwrap());
        (fs::read_to_string(process.join("maps")).unwrap().contains(root.to_str().unwrap()), files.any(is_script))
    }

    /// Adds a line to the script; `nvml.c` lists them.
    pub fn add(&self, subject: impl Display, fact: impl Display) {
        self.write("script", format_args!("{}{subject} {fact}\n", self.script_without("\n")));
    }

    /// Adds a line in place of those with the same subject and key.
    pub fn set(&self, subject: impl Display, fact: impl Display) {
        let fact = fact.to_string();
        let others = self.script_without(&format!("{subject} {} ", fact.split(' ').next().unwrap()));
        self.write("script", format_args!("{others}{subject} {fact}\n"));
    }

    pub fn unset(&self, subject: impl Display, key: &str) {
        self.write("script", self.script_without(&format!("{subject} {key} ")));
    }

    fn script_without(&self, start: &str) -> String {
        let script = fs::read_to_string(self.path("script")).unwrap();
        script.split_inclusive('\n').filter(|line| !line.starts_with(start)).collect()
    }

    pub fn root(&self) -> &Path {
        self.0.path()
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.root().join(name)
    }

    fn place(&self, name: impl AsRef<Path>) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    /// In one step, since an agent may be reading.
    pub fn write(&self, name: impl AsRef<Path>, text: impl Display) {
        fs::write(self.path("draft"), text.to_string()).unwrap();
        fs::rename(self.path("draft"), self.place(name)).unwrap();
    }

    pub fn remove(&self, name: impl AsRef<Path>) {
        let path = self.path(name);
        fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path)).unwrap();
    }
}

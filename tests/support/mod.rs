//! Runs the built binary on a scratch host, and watches it from outside.
//!
//! Every cgroup is made below the one that the test started in, and removed with its [`Host`].
#![allow(dead_code, unused_imports, unused_macros, reason = "each test crate uses its own part")]

pub mod bpf;
mod host;
mod http;
mod kernel;
mod machine;
mod users;

use std::time::{Duration, Instant};

pub use bpf::strip_programs;
pub use host::{BIN, EIGHT, Host, Mode, NOBODY, client, write};
pub use http::{Caller, free_port, minors, without_running_time};
pub use kernel::can_open;
pub use machine::{is_root, own_cgroup, skip};
pub use serde_json::{Value, json};
pub use users::{ALICE, BOB, USERS_GROUP};

/// Waits for a condition. The deadline is only there to end a test that has failed.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !holds() {
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Runs each named `fn(Host)` as two tests on the real kernel: `v1::name` and `v2::name`.
macro_rules! on_both_versions {
    ($($name:ident),* $(,)?) => {
        on_both_versions!(@ v1 V1 $($name)*);
        on_both_versions!(@ v2 V2 $($name)*);
    };
    (@ $module:ident $mode:ident $($name:ident)*) => {
        mod $module {$(
            #[test]
            fn $name() {
                if let Some(host) = crate::support::Host::real(crate::support::Mode::$mode) {
                    super::$name(host);
                }
            }
        )*}
    };
}
pub(crate) use on_both_versions;

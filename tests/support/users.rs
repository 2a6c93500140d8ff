//! Local users that only the agent knows, and calls made as them.

use std::os::unix::process::CommandExt;
use std::process::Command;

use serde_json::Value;

use super::{Host, write};

pub const ALICE: u32 = 61001;
pub const BOB: u32 = 61002;
/// The group `gpufence`, whose members may allocate.
pub const USERS_GROUP: u32 = 61000;

impl Host {
    /// Sets the users that an agent from [`Self::with_own_users`] can look up, also while it runs.
    pub fn set_users(&self, users: &[(&str, u32)]) {
        let system = [("root", 0), ("nobody", super::NOBODY)];
        let line = |(name, uid): &(&str, u32)| format!("{name}:x:{uid}:{uid}::/:/bin/sh\n");
        write(self.dir.join("passwd"), system.iter().chain(users).map(line).collect::<String>());
        write(self.dir.join("group"), format!("root:x:0:\nnogroup:x:65534:\ngpufence:x:{USERS_GROUP}:\n"));
    }

    /// `program serve` in a mount namespace of its own, with the files of [`Self::set_users`] in `/etc`.
    pub fn with_own_users(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let script = r#"mount --bind "$0/passwd" /etc/passwd && mount --bind "$0/group" /etc/group &&
            exec "$@" >> "$0/log" 2>&1"#;
        let mut command = Command::new("unshare");
        command.args(["--mount", "sh", "-c", script]).arg(&self.dir).arg(program).args(self.serve().get_args());
        command
    }

    /// A call on the socket by a member of the group `gpufence`.
    #[track_caller]
    pub fn expect_as(&self, uid: u32, status: u16, method: &str, path: &str, body: Value) -> Value {
        let mut curl = Command::new("curl");
        curl.args(["--disable", "--silent", "--show-error", "--noproxy", "*", "--max-time", "90"]);
        curl.args(["--write-out", "\n%{http_code}", "--request", method, "--unix-socket"]);
        curl.arg(self.dir.join("api.sock")).arg(format!("http://localhost{path}"));
        if !body.is_null() {
            curl.args(["--data", &body.to_string()]);
        }
        let output = curl.uid(uid).gid(USERS_GROUP).output().expect("a program named curl");
        let text = String::from_utf8_lossy(&output.stdout);
        let (answer, got) = text.rsplit_once('\n').unwrap_or_else(|| panic!("{output:?}"));
        assert_eq!(got, status.to_string(), "{method} {path} by uid {uid}: {answer}");
        serde_json::from_str(answer).unwrap()
    }

    /// A process of this user's that does nothing, and is killed with the host.
    pub fn sleeper_as(&self, uid: u32) -> u32 {
        self.adopt(Command::new("sleep").arg("600").uid(uid).gid(uid).spawn().unwrap())
    }
}

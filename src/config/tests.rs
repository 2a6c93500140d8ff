use super::*;

fn parse(text: &str) -> Result<Config> {
    Config::parse(text, Path::new("config.toml"))
}

#[test]
fn every_fault_names_its_file_line_and_cause() {
    let token = format!("token_sha256 = \"{}\"", "0".repeat(64));
    let client = |name: &str| format!("[[api.clients]]\nname = \"{name}\"\nrole = \"read\"\n");
    for (text, line, cause) in [
        ("\n[cgroups]\nheirarchy = \"x\"", 3, "heirarchy"),
        ("[cgroups]\nhierarchy = \"a/../..\"", 2, "not a cgroup below the mount"),
        ("[cgroups]\nhierarchy = \"/\"", 2, "not a cgroup below the mount"),
        ("[cgroups]\ncpu_percent = 0", 2, "from 1 to 100"),
        ("[cgroups]\nreconcile_interval_ms = 0", 2, "reconcile_interval_ms"),
        ("[cgroups]\nhierarchy = \"user.slice/gpu\"\nguard = [\"user.slice\"]", 3, "overlaps"),
        ("[gpus]\n\ndevices = [\"195\"]", 3, "major:minor"),
        ("[gpus]\ndevices = [\"195:0\", \"226:0+195:0\"]", 2, "195:0 is given twice"),
        ("[gpus]\ndevices = [\"195:0\"]\nshared_devices = [\"195:0\"]", 3, "is a GPU too"),
        ("[gpus]\nignore_xids = [48, 94]\nfatal_xids = [94]", 3, "XID 94 is in gpus.ignore_xids too"),
        ("[gpus]\nignore_xids = [-1]", 2, "ignore_xids"),
        ("[cgroups]\nmtab = \"\"", 2, "the path is empty"),
        ("[queue]\norder = \"random\"", 2, "fifo or fair"),
        ("[[users.limits]]\nmax_gpus = 1", 1, "either user or group"),
        ("[[users.limits]]\nuser = \"ada\"\ntotal_gpus = 1", 3, "for a group"),
        ("[[users.limits]]\ngroup = \"a\"\nweight = 0", 3, "above 0"),
        ("[[users.limits]]\nuser = \"a\"\nuntil = \"soon\"", 3, "not a date"),
        ("[users]\ncpus_per_gpu = 0", 2, "not a number of cpus"),
        ("[node]\ncpus = -1", 2, "not a number of cpus"),
        ("[api]\n\nlisten = \"0.0.0.0:7195\"", 3, "allow_plaintext"),
        (&format!("\n{}", client("a")), 2, "either token_sha256 or cert_name"),
        (&format!("{}{token}\n{}{token}", client("a"), client("b")), 5, "same credential"),
        (&format!("{}cert_name = \"a\"", client("a")), 1, "client_ca"),
        ("state_dir = \"a\"\n[node", 2, ""),
    ] {
        let error = parse(text).unwrap_err().to_string();
        assert!(error.starts_with(&format!("config.toml, line {line}: ")) && error.contains(cause), "{text}\n{error}");
    }
}

#[test]
fn a_file_saved_on_windows_reads_the_same() {
    let clean = parse("[cgroups]\nversion = \"v2\"\nhierarchy = \"a/b\"\n[node]\ncpus = 4.0\n").unwrap();
    let saved =
        parse("\u{feff}[cgroups]\r\n\r\nversion = \"V2\"\r\nhierarchy = \"/a/b/\"\r\n[node]\r\ncpus = 4").unwrap();
    assert_eq!(format!("{clean:?}"), format!("{saved:?}"));
}

#[test]
fn a_user_may_have_an_entry_that_expires_beside_another_and_its_date_needs_no_quotes() {
    let until = |date: &str| {
        let entry = "[[users.limits]]\nuser = \"ada\"\n";
        parse(&format!("{entry}{entry}until = {date}")).unwrap().users.limits[1].until.unwrap()
    };
    assert_eq!(until("2027-02-01"), until("\"2027-02-01T00:00:00\""));
    assert_eq!(until("2027-02-01T01:00:00+01:00").to_string(), "2027-02-01T00:00:00Z");
}

#[test]
fn a_token_pasted_in_place_of_its_digest_is_not_echoed() {
    let error = parse("[[api.clients]]\nname = \"a\"\nrole = \"read\"\ntoken_sha256 = \"secret\"").unwrap_err();
    assert!(!error.to_string().contains("secret"), "{error}");
}

#[test]
fn only_a_change_that_a_reload_cannot_apply_needs_a_restart() {
    let keys = |text: &str| parse(text).unwrap().keys_needing_restart(&Config::default());
    let defaults =
        "state_dir = '/var/lib/gpufence'\napi.socket = '/run/gpufence/api.sock'\ncgroups.hierarchy = 'gpufence'";
    let reloaded = "users.max_gpus = 1\nqueue.order = 'fair'\nidle.after_seconds = 9\napi.anonymous_read = true";
    assert_eq!([keys(defaults), keys(reloaded)], [[""; 0]; 2]);
    let changed = "node.labels.rack = 'a'\napi.tls = { cert = 'a', key = 'b' }\ncgroups.guard = ['user.slice']";
    assert_eq!(keys(changed), ["node.labels", "api.tls", "cgroups.guard"]);
}

//! What the status page stands on: its files, the links, and `serve --simulate`.

use std::os::unix::process::CommandExt;
use std::process::Command;

use crate::support::{Caller, Host, NOBODY, Value, eventually, free_port, is_root, json};
use crate::{background, machine};

#[test]
fn the_page_needs_no_token_and_all_that_it_shows_does() {
    let (mut host, port) = (Host::mock(), free_port());
    host.set(json!({"api": {"listen": format!("127.0.0.1:{port}")}})).start();
    let anybody = Caller::tcp(port);
    for path in ["/", "/page/main.js"] {
        let answer = anybody.request("GET", path).send().unwrap();
        let policy = answer.headers()["content-security-policy"].to_str().unwrap();
        assert!(answer.status() == 200 && policy.starts_with("default-src 'none'") && !policy.contains("unsafe"));
    }
    for path in ["/v1/links", "/v1/usage", "/metrics"] {
        anybody.refused("unauthenticated", "GET", path, Value::Null);
    }
    anybody.refused("not_found", "GET", "/page/mod.rs", Value::Null);
}

#[test]
fn links_name_each_known_pair_once() {
    let (host, machine) = crate::on_nvidia();
    let links = host.get("/v1/links")["links"].clone();
    assert_eq!(links.as_array().unwrap().len(), 6);
    assert_eq!(links[0], json!({"a": machine::uuid(0), "b": machine::uuid(1), "score": 50}));
    drop((host, machine));

    let mut declared = Host::mock();
    declared.start();
    assert_eq!(declared.get("/v1/links")["links"], json!([]));
}

#[test]
fn two_simulated_agents_each_print_a_page_of_their_own() {
    let host = Host::mock();
    // Root would get real cgroups, and a folder outside this test's.
    let (program, runtime) = (host.public_binary(), host.dir.join("runtime"));
    std::fs::create_dir(&runtime).unwrap();
    std::os::unix::fs::chown(&runtime, is_root().then_some(NOBODY), None).unwrap();
    let start = |count: &str| {
        let mut command = Command::new(&program);
        command.args(["serve", "--simulate", count]).env("XDG_RUNTIME_DIR", &runtime);
        if is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        background(&host, command).1
    };
    for (printed, count) in [(start("2"), 2), (start("3"), 3)] {
        let port = || printed().split_once("page is at http://127.0.0.1:")?.1.split_once("/\n")?.0.parse().ok();
        eventually("the page's address", || port().is_some());
        let anybody = Caller::tcp(port().unwrap());
        assert_eq!(anybody.gpus().len(), count);
        anybody.refused("forbidden", "PUT", "/v1/allocations/job", json!({"gpu_count": 1}));
    }
}

//! What the status page stands on: its files, the links, the history, the search, and `serve --simulate`.

use std::os::unix::process::CommandExt;
use std::process::Command;

use crate::support::{Caller, Host, NOBODY, Value, eventually, free_port, is_root, json};
use crate::{admit, background, machine};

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
    for path in ["/v1/links", "/v1/history", "/v1/gpus/0/history", "/v1/usage", "/metrics"] {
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

fn ids(list: &Value) -> Vec<&str> {
    list.as_array().unwrap().iter().map(|one| one["id"].as_str().unwrap()).collect()
}

#[test]
fn the_history_adds_up_to_the_usage_also_after_a_restart() {
    let mut host = Host::mock();
    host.start();
    for id in ["first", "second"] {
        host.grant(id, json!({"gpu_ids": ["2", "5"]}));
        host.release(id);
    }
    host.restart();
    let used = host.get("/v1/usage")["usage"][0]["gpu_seconds"].as_f64().unwrap();
    for period in ["", "?seconds=900"] {
        let gpus = host.get(&format!("/v1/history{period}"))["gpus"].take();
        let stretches = gpus.as_array().unwrap().iter().flat_map(|gpu| gpu["stretches"].as_array().unwrap());
        let held: f64 = stretches.map(|stretch| stretch["owners"][0]["gpu_seconds"].as_f64().unwrap()).sum();
        assert!(ids(&gpus).len() == 2 && used > 0.0 && (held - used).abs() < 1e-4, "{held} and {used}");
    }
    host.grant("running", json!({"gpu_ids": ["0"]}));
    assert_eq!(ids(&host.get("/v1/history")["gpus"]).len(), 3);
    assert_eq!(ids(&host.get("/v1/gpus/5/history")["allocations"]), ["second", "first"]);
    assert_eq!(host.get("/v1/gpus/1/history")["allocations"], json!([]));
    for seconds in ["0", "86401", "soon"] {
        host.refused("invalid_request", "GET", &format!("/v1/history?seconds={seconds}"), Value::Null);
    }
}

#[test]
fn a_search_finds_words_in_ids_names_and_owners_and_never_in_commands() {
    let mut host = Host::mock();
    let [ada, bob] = admit(&mut host, ["Ada", "bob"]);
    host.start();
    ada.grant("run_1", json!({"gpu_count": 1, "name": "Größe \"50%\"", "command": ["secret"]}));
    bob.grant("run-2", json!({"gpu_count": 1, "name": "BERT"}));
    let check = |host: &Host| {
        for (search, expected) in [
            ("", &["run_1", "run-2"][..]),
            ("ada", &["run_1"]),
            ("client:ADA", &["run_1"]),
            ("client", &["run_1", "run-2"]),
            ("user:ada", &[]),
            ("bert+bob", &["run-2"]),
            ("bert+ada", &[]),
            ("n_", &["run_1"]),
            ("GR%C3%96%C3%9FE", &["run_1"]),
            ("%2250%25", &["run_1"]),
            ("secret", &[]),
        ] {
            assert_eq!(ids(&host.get(&format!("/v1/jobs?search={search}"))["jobs"]), expected, "{search}");
        }
    };
    check(&host);
    for id in ["run_1", "run-2"] {
        host.release(id);
    }
    host.restart();
    check(&host);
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

//! `gpufence status`.

use std::process::{Command, Stdio};
use std::time::Duration;

use jiff::Timestamp;
use unicode_width::UnicodeWidthStr;

use crate::machine::address;
use crate::support::{BIN, Host, eventually, json};
use crate::{ODD_TEXT, admit, background, on_nvidia};

fn shown(host: &Host) -> String {
    let (status, text, errors) = host.cli(&["status"]);
    assert_eq!((status, errors.as_str()), (0, ""));
    text
}

/// The first line that has `word`, with single spaces.
#[track_caller]
fn line_with(text: &str, word: &str) -> String {
    let line = text.lines().find(|line| line.contains(word)).unwrap_or_else(|| panic!("no {word} in:\n{text}"));
    line.split_whitespace().collect::<Vec<_>>().join(" ")
}

#[test]
fn it_shows_holders_readings_health_strays_and_the_queue() {
    let (host, machine) = on_nvidia();
    host.grant("train", json!({"gpu_ids": ["0"], "time_limit_seconds": 3 * 86_400 + 1800}));
    host.grant("forgotten", json!({"gpu_ids": ["1"]}));
    let stray = host.sleeper();
    machine.set(address(0), "use 97");
    machine.set(address(0), "memory 81559 61440");
    machine.set(address(2), format_args!("compute {stray} 700"));
    machine.set(address(3), "ecc 2");
    eventually("the readings", || host.gpus()[3]["withheld"] != json!([]) && host.free().is_empty());
    eventually("the memory in use", || host.gpus()[0]["memory_used_mib"] == 61440);
    host.expect(202, "PUT", "/v1/allocations/next", json!({"gpu_count": 2, "model": "h100", "queue": true}));

    let text = shown(&host);
    assert!(text.contains("0 of 4 GPUs free, not fenced") && text.contains("GPUs 0-3: NVIDIA H100"), "{text}");
    let train = line_with(&text, "train");
    assert!(train.starts_with("0 in use train ") && train.ends_with(" 3d00h 97% 60/80G"), "{text}");
    assert!(line_with(&text, "forgotten").starts_with("1 idle "), "{text}");
    assert!(line_with(&text, "busy").starts_with("2 busy "), "{text}");
    assert!(text.contains(&format!("GPU 2 has a stray process, which is in no job: pid {stray} (sleep) of")), "{text}");
    assert!(text.contains("GPU 3 unhealthy: uncorrectable memory errors"), "{text}");
    let next = line_with(&text, "next");
    assert!(next.starts_with("#1 next ") && next.ends_with(" 2 GPUs, h100"), "{text}");
}

#[test]
fn a_gpu_is_idle_below_the_percentage_of_the_settings_and_stays_so_through_a_restart() {
    let (mut host, machine) = on_nvidia();
    let idle_since = |host: &Host| host.gpus()[0]["idle_since"].as_str().map(|at| at.parse::<Timestamp>().unwrap());
    assert_eq!(idle_since(&host), None);
    machine.set(address(1), "use 90");
    host.grant("job", json!({"gpu_ids": ["0", "1"]}));
    eventually("it to rest", || idle_since(&host).is_some());
    machine.set(address(0), "use 5");
    eventually("it to work", || idle_since(&host).is_none());
    let worked = Timestamp::now();
    machine.set(address(0), "use 2");
    eventually("it to rest again", || idle_since(&host).is_some());
    let rested = idle_since(&host).unwrap();
    assert!(rested > worked - Duration::from_secs(1));
    let idle_time = |host: &Host| Timestamp::now().duration_since(idle_since(host).unwrap_or(Timestamp::MAX));
    eventually("three idle seconds", || idle_time(&host).as_secs() >= 3);
    let text = shown(&host);
    assert!(
        line_with(&text, " 2% ").starts_with("0 idle ") && line_with(&text, "90%").starts_with("1 in use"),
        "{text}"
    );

    host.restart();
    eventually("a reading", || idle_since(&host).is_some());
    assert!(idle_time(&host).as_secs() >= 2, "the idle time has started again");
}

#[test]
fn a_reserved_gpu_is_not_free_from_the_start_of_its_reservation() {
    let mut host = Host::mock();
    host.start();
    let hours = |count: u64| Timestamp::now() + Duration::from_secs(count * 3600);
    let class = json!({"gpu_ids": ["3"], "until": hours(2), "users": ["client:class"]});
    host.expect(201, "PUT", "/v1/reservations/now", class);
    host.expect(201, "PUT", "/v1/reservations/later", json!({"gpu_ids": ["4"], "from": hours(1), "until": hours(2)}));

    let text = shown(&host);
    assert!(text.contains("7 of 8 GPUs free") && text.contains("1 GPU reserved for client:class until "), "{text}");
    let row = line_with(&text, " now ");
    assert!(row.starts_with("3 reserved now client:class ") && row.contains(" 1h5"), "{text}");
    assert_eq!(host.free(), [0, 1, 2, 4, 5, 6, 7]);
    assert_eq!(host.gpus()[3]["reservation"], "now");

    host.grant("most", json!({"gpu_count": 7, "time_limit_seconds": 600}));
    let waits = json!({"gpu_count": 2, "time_limit_seconds": 600, "queue": true});
    let why = host.expect(202, "PUT", "/v1/allocations/next", waits)["waiting"]["detail"].take();
    assert_eq!(why, "it needs 2 GPUs, and none is free; GPU 3 is reserved");
}

#[test]
fn the_time_left_is_that_to_a_drain_in_show_too() {
    let mut host = Host::mock();
    host.start();
    host.grant("drained", json!({"gpu_ids": ["0"], "time_limit_seconds": 6 * 3600 - 30}));
    host.grant("shorter", json!({"gpu_ids": ["1"], "time_limit_seconds": 1150}));
    host.grant("endless", json!({"gpu_ids": ["2"]}));
    host.grant("spared", json!({"gpu_ids": ["3"], "time_limit_seconds": 6 * 3600 - 30}));
    for gpu in 0..3 {
        host.expect(200, "POST", &format!("/v1/gpus/{gpu}/cordon"), json!({"kill_after_seconds": 2950}));
    }
    let text = shown(&host);
    for (id, left) in [("drained", "4"), ("shorter", "1"), ("endless", "4"), ("spared", "5h5")] {
        let ends_by = line_with(&host.cli(&["show", id]).1, "Ends by");
        assert!(ends_by.contains(&format!("(in {left}")), "{id}: {ends_by}");
        assert_eq!(ends_by.ends_with("its GPU is being drained"), left == "4", "{id}: {ends_by}");
        assert!(line_with(&text, id).split(' ').nth_back(2).unwrap().starts_with(left), "{text}");
    }
}

#[test]
fn a_waiting_array_is_one_row_and_the_gpus_for_short_jobs_are_named() {
    let mut host = Host::mock();
    host.set(json!({"queue": {"short_gpus": 1}})).start();
    host.grant("all", json!({"gpu_count": 8, "time_limit_seconds": 1800}));
    assert_eq!(host.cli(&["submit", "--id", "sweep", "--array", "1-1000", "true"]).0, 0);
    assert_eq!(host.cli(&["cancel", "sweep-9"]).0, 0);
    host.expect(202, "PUT", "/v1/allocations/last", json!({"gpu_count": 2, "queue": true, "priority": -1}));

    let text = shown(&host);
    assert!(text.contains("1 GPU kept for jobs with a time limit of at most 30m"), "{text}");
    let array = line_with(&text, "#1 ");
    assert!(array.starts_with("#1 sweep ") && array.ends_with(" 999 × 1 GPU"), "{text}");
    assert!(text.contains("sweep is an array: 1 cancelled, 999 queued") && !text.contains(" more."), "{text}");
    assert!(line_with(&text, "last").starts_with("#1000 last "), "{text}");
}

#[test]
fn long_wide_and_odd_text_fits_80_columns_and_stays_text() {
    let (mut host, name, id) = (Host::mock(), "研究".repeat(30), "j".repeat(128));
    let [caller] = admit(&mut host, ["wide"]);
    host.settings["api"]["clients"][0]["name"] = json!(format!("{ODD_TEXT}{name}"));
    host.set(json!({"node": {"name": name}, "gpus": {"declared_memory_mib": 16384}})).start();
    caller.grant(&id, json!({"gpu_count": 1, "share_mib": 1024}));
    caller.grant("second-share", json!({"gpu_count": 1, "share_mib": 1024}));
    caller.grant("cpus-only", json!({"gpu_count": 0}));
    host.expect(200, "POST", "/v1/gpus/5/cordon", json!({"reason": format!("{ODD_TEXT} {name}")}));

    let text = shown(&host);
    assert!(text.lines().all(|line| line.width() <= 80), "{text}");
    assert!(!text.contains(['\u{1b}', '\u{202e}']), "{text:?}");
    assert!(text.contains(r#"GPU 5 cordoned: a\u{1b}[2J"\\n\u{202e}z"#), "{text}");
    assert!(line_with(&text, "second-share").starts_with("second-share "), "{text}");
    assert!(line_with(&text, "cpus-only").starts_with("- no GPU "), "{text}");
    assert!(!text.contains(&id) && host.cli(&["status", "--wide"]).1.contains(&id));
    assert!(!host.log().contains(['\u{202e}']) && !host.log().contains("\u{1b}[2J"), "{:?}", host.log());
}

#[test]
fn colour_needs_a_terminal_and_yields_to_no_color() {
    let mut host = Host::mock();
    host.start();
    let on_terminal = |no_color: &str| {
        let mut script = Command::new("script");
        script.args(["--quiet", "--return", "--command", r#""$BIN" status"#, "/dev/null"]).stdin(Stdio::null());
        script.envs([("BIN", BIN), ("SHELL", "/bin/sh"), ("TERM", "xterm"), ("NO_COLOR", no_color)]);
        let output = script.env("GPUFENCE_AGENT", host.dir.join("api.sock")).output().expect("util-linux's script");
        String::from_utf8(output.stdout).unwrap()
    };
    assert!(on_terminal("").contains("\u{1b}[32mfree"));
    for text in [on_terminal("1"), shown(&host)] {
        assert!(text.contains("8 of 8 GPUs free") && !text.contains('\u{1b}'), "{text:?}");
    }
}

#[test]
fn watching_goes_on_through_a_restart() {
    let mut host = Host::mock();
    host.start();
    let (_, printed) = background(&host, host.command(&["status", "--watch"]));
    eventually("the first view", || printed().contains("8 of 8 GPUs free"));
    host.crash();
    eventually("it to say that the agent is away", || printed().contains("waiting for it"));
    host.start();
    host.grant_gpus("job", 3);
    eventually("the next view", || printed().contains("5 of 8 GPUs free"));
}

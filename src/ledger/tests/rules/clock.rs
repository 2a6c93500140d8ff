use jiff::SignedDuration;

use super::*;
use crate::ledger::tests::store::RETENTION;

const YEAR: SignedDuration = SignedDuration::from_hours(365 * 24);

fn with_an_ended_job() -> World {
    let mut world = World::new();
    world.submit("old", job("true")).unwrap();
    world.end_command_of("old");
    world
}

impl World {
    fn keeps_old_job(&mut self) -> bool {
        self.inspect();
        self.store.saved.jobs.contains_key(&id("old"))
    }
}

#[test]
fn an_ended_job_goes_once_its_retention_has_really_passed() {
    let mut world = with_an_ended_job();
    world.pass(RETENTION - seconds(1));
    assert!(world.keeps_old_job());
    world.pass(seconds(2));
    assert!(!world.keeps_old_job());
}

#[test]
fn a_jump_forward_is_believed_only_after_an_hour() {
    let mut world = with_an_ended_job();
    world.pass(seconds(7200));
    world.set_clock(YEAR);
    assert!(world.keeps_old_job());
    world.pass(seconds(3599));
    assert!(world.keeps_old_job());
    world.pass(seconds(2));
    assert!(!world.keeps_old_job());
}

#[test]
fn a_clock_that_is_ahead_at_a_start_or_a_boot_deletes_nothing() {
    for reboots in [false, true] {
        let mut world = with_an_ended_job();
        if reboots {
            world.reboot();
        }
        world.set_clock(YEAR);
        world.restart();
        world.restart();
        assert!(world.keeps_old_job());
    }
}

#[test]
fn the_time_that_the_agent_was_down_counts_towards_retention() {
    let mut world = with_an_ended_job();
    world.crash();
    world.now = world.now.plus(RETENTION + seconds(1));
    world.restart();
    assert!(!world.keeps_old_job());
}

#[test]
fn a_reservation_outlasts_a_clock_that_is_ahead_for_a_moment() {
    let mut world = World::new();
    let until = world.now.plus(seconds(600)).wall;
    world.reserve("kept", Some(ReservationRequest { gpu_count: Some(GPUS), until, ..Default::default() }), None);
    for error in [YEAR, SignedDuration::ZERO] {
        world.set_clock(error);
        world.inspect();
    }
    assert_eq!(world.ask(user(1000), "job", queued(1)), Ok(Phase::Queued));
}

#[test]
fn usage_is_the_time_that_has_passed_whenever_the_clock_is_set() {
    let afterwards: [fn(&mut World); 4] = [
        World::inspect,
        World::restart,
        |world| {
            world.crash();
            world.end_process(world.command_of("job"), None);
            world.now = world.now.plus(seconds(100));
        },
        |world| {
            world.end_process(world.command_of("job"), None);
            world.reboot();
        },
    ];
    for (error, go_on) in [YEAR, -YEAR].into_iter().flat_map(|error| afterwards.map(|go_on| (error, go_on))) {
        let mut world = World::new();
        world.submit("job", job("true")).unwrap();
        world.pass(seconds(10));
        world.set_clock(error);
        go_on(&mut world);
        world.restart();
        world.end_command_of("job");
        assert_eq!(world.charged_seconds("job"), 10);
    }
}

#[test]
fn a_power_cut_costs_a_job_at_most_a_minute_of_its_usage_and_the_downtime_is_not_charged() {
    let mut world = World::new();
    world.submit("job", job("true")).unwrap();
    world.pass_with_readings(150);
    world.reboot();
    world.restart();
    assert_eq!(world.charged_seconds("job"), 120);
}

#[test]
fn a_job_that_fails_while_the_clock_is_a_year_ahead_does_not_wait_a_year_for_its_retry() {
    let mut world = World::new();
    let request = Request { terms: Terms { retries: 2, ..Terms::default() }, ..Request::gpus(1) };
    world.submit("job", submission("false", request)).unwrap();
    world.set_clock(jiff::SignedDuration::from_hours(365 * 24));
    world.end_command_of("job");
    assert_eq!(world.runs.len(), 1);
    world.set_clock(jiff::SignedDuration::ZERO);
    world.pass(seconds(2));
    world.exit(world.runs[1].pid);
    world.pass(seconds(3));
    assert_eq!(world.runs.len(), 3);
}

use super::*;

fn array(name: &str, indexes: &str, max_running: Option<u32>) -> Ask {
    let request = Request { array: Some(Array { id: name.into(), max_running }), ..Request::gpus(1) };
    Ask { indexes: Some(indexes.parse().unwrap()), ..submission("true", request) }
}

impl World {
    fn started(&self) -> Vec<&str> {
        self.runs.iter().map(|run| run.record.id.as_str()).collect()
    }

    fn fail_command_of(&mut self, name: &str, code: i32) {
        self.end_process(self.command_of(name), Some(ExitStatus::Code(code)));
        self.pass(MOMENT);
    }
}

#[test]
fn an_array_has_records_only_for_those_that_run_and_for_the_next() {
    let mut world = World::new();
    world.submit("sweep", array("sweep", "0-9999", Some(2))).unwrap();
    assert_eq!((world.started(), world.store.saved.records.len()), (vec!["sweep-0", "sweep-1"], 3));
    assert_eq!(world.ledger.node().queue_length(), 9998);
    world.restart();
    world.end_command_of("sweep-1");
    assert_eq!((world.started()[2], world.ledger.node().queue_length()), ("sweep-2", 9997));
}

#[test]
fn members_have_the_numbers_after_their_arrays_and_no_number_comes_again() {
    let mut world = World::new();
    world.submit("sweep", array("sweep", "1-7:3", Some(1))).unwrap();
    let first = world.job("sweep").number();
    assert_eq!(world.record("sweep-4").number(), first + 2);
    assert_eq!(world.ledger.node().jobs().id_with_number(first + 3), Some(id("sweep-7")));
    world.cancel("sweep");
    world.cut_power(usize::MAX);
    world.restart();
    world.submit("later", job("true")).unwrap();
    assert_eq!(world.job("later").number(), first + 4);
}

#[test]
fn a_repeat_changes_nothing_also_after_the_end_and_another_request_is_refused() {
    let mut world = World::new();
    assert_eq!([(); 2].map(|()| world.submit("sweep", array("sweep", "0-1", None))), [Ok(true), Ok(false)]);
    assert_eq!(world.submit("sweep", array("sweep", "0-2", None)), Err(Code::IdInUse));
    world.end_command_of("sweep-0");
    world.end_command_of("sweep-1");
    world.restart();
    assert_eq!((world.submit("sweep", array("sweep", "0-1", None)), world.runs.len()), (Ok(false), 2));
    assert_eq!(world.submit("sweep", Ask { uid: 1001, ..array("sweep", "0-1", None) }), Err(Code::IdInUse));
}

#[test]
fn a_members_id_is_nobody_elses_whichever_comes_first() {
    let mut world = World::new();
    world.submit("sweep", array("sweep", "0-9", Some(1))).unwrap();
    assert_eq!(world.submit("sweep-9", job("true")), Err(Code::IdInUse));
    assert_eq!(world.submit("sweep-10", job("true")), Ok(true));
    world.submit("other-3", job("true")).unwrap();
    assert_eq!(world.submit("other", array("other", "0-3", None)), Err(Code::IdInUse));
    world.end_command_of("other-3");
    world.restart();
    assert_eq!(world.submit("other", array("other", "0-3", None)), Err(Code::IdInUse));
    assert_eq!(world.submit("other", array("other", "0-2", None)), Ok(true));
}

#[test]
fn an_array_that_cannot_be_stored_leaves_nothing() {
    for step in ["save", "sync"] {
        let mut world = World::new();
        world.failing = Some(step);
        assert_eq!(world.submit("sweep", array("sweep", "0-9", None)), Err(Code::StoreUnavailable));
        world.inspect();
        world.restart();
        assert_eq!((world.ledger.node().queue_length(), world.runs.len(), world.store.saved.jobs.len()), (0, 0, 0));
    }
}

#[test]
fn one_that_waits_for_a_member_of_an_array_that_is_refused_after_all_ends() {
    let mut world = World::new();
    for (name, ask) in [("sweep", array("sweep", "0-9", None)), ("next", after("true", &["sweep-3"]))] {
        let (ticket, command) = (world.ticket(), Command::Submit(world.new_request(ask)));
        world.handle(Event::Call(Call { ticket, caller: user(1000), id: id(name), command }));
    }
    world.failing = Some("sync");
    world.settle();
    world.inspect();
    assert_eq!(world.outcome("next"), Some(Outcome::NotStarted));
}

#[test]
fn one_member_can_be_cancelled_before_its_turn_and_the_others_run() {
    let mut world = World::new();
    world.submit("sweep", array("sweep", "0-3", Some(1))).unwrap();
    world.cancel("sweep-2");
    world.cancel("sweep-1");
    world.end_command_of("sweep-0");
    world.end_command_of("sweep-3");
    let job = world.job("sweep");
    assert_eq!(job.outcomes, [(Outcome::Succeeded, 2), (Outcome::Cancelled, 2)].into());
    assert_eq!(world.outcome("sweep"), Some(Outcome::Cancelled));
}

#[test]
fn a_member_that_is_changed_no_longer_stands_for_the_rest() {
    let mut world = World::new();
    world.submit("sweep", array("sweep", "0-2", Some(1))).unwrap();
    world.call(user(1000), "sweep-1", Command::Change { time_limit: None, priority: Some(-1) }).unwrap();
    world.end_command_of("sweep-0");
    assert_eq!(world.started(), ["sweep-0", "sweep-2"]);
}

#[test]
fn the_cancel_of_an_array_is_stored_at_once_and_finished_in_slices_also_after_a_crash() {
    let mut world = World::new();
    world.submit("sweep", array("sweep", "0-199", Some(2))).unwrap();
    let (ticket, command) = (world.ticket(), Command::Cancel { grace: GRACE, reason: None });
    world.handle(Event::Call(Call { ticket, caller: user(1000), id: id("sweep"), command }));
    assert!(world.job("sweep").is_cancelled() && world.store.saved.records.len() < 20);
    assert_eq!(world.ledger.node().queue_length(), 0);
    world.restart();
    world.pass(MOMENT);
    assert_eq!((world.job("sweep").outcomes, world.runs.len()), ([(Outcome::Cancelled, 200)].into(), 2));
}

#[test]
fn an_array_has_succeeded_only_if_every_member_has_and_has_the_first_failures_exit_code() {
    for (codes, outcome, exit_code) in [([0, 0, 0], Outcome::Succeeded, 0), ([0, 4, 5], Outcome::Failed, 4)] {
        let mut world = World::new();
        world.submit("sweep", array("sweep", "0-2", None)).unwrap();
        world.submit("next", after("true", &["sweep"])).unwrap();
        for (index, code) in codes.into_iter().enumerate().rev() {
            assert_eq!((world.outcome("sweep"), world.phase("next")), (None, Phase::Queued));
            world.fail_command_of(&format!("sweep-{index}"), code);
        }
        let end = world.job("sweep").end.unwrap();
        assert_eq!((end.outcome, end.exit_code), (Some(outcome), Some(exit_code)));
        assert_eq!(world.has_run("next"), outcome == Outcome::Succeeded);
    }
}

#[test]
fn members_that_have_ended_in_different_ways_make_a_failed_array_unless_it_was_cancelled_whole() {
    for (cancelled, outcome) in [("sweep-1", Outcome::Failed), ("sweep", Outcome::Cancelled)] {
        let mut world = World::new();
        world.submit("sweep", array("sweep", "0-1", None)).unwrap();
        world.fail_command_of("sweep-0", 1);
        world.cancel(cancelled);
        assert_eq!(world.outcome("sweep"), Some(outcome));
    }
}

#[test]
fn a_job_can_run_after_one_member_whether_that_is_to_come_or_has_ended() {
    let mut world = World::new();
    world.submit("sweep", array("sweep", "0-3", Some(1))).unwrap();
    world.submit("early", after("true", &["sweep-2"])).unwrap();
    for member in ["sweep-0", "sweep-1", "sweep-2"] {
        assert!(!world.has_run("early"));
        world.end_command_of(member);
        world.restart();
    }
    world.submit("late", after("true", &["sweep-0"])).unwrap();
    assert!(world.has_run("early") && world.has_run("late"));
}

#[test]
fn an_array_that_is_to_run_after_a_failure_ends_whole() {
    let mut world = World::new();
    world.submit("first", job("false")).unwrap();
    let mut sweep = array("sweep", "0-29", None);
    sweep.request.after = vec![id("first")];
    world.submit("sweep", sweep).unwrap();
    world.end_command_of("first");
    assert_eq!((world.job("sweep").outcomes, world.runs.len()), ([(Outcome::NotStarted, 30)].into(), 1));
}

#[test]
fn a_member_that_starts_after_a_reboot_is_of_this_boot_and_outlives_the_agent() {
    let mut world = World::new();
    world.cordon(None, true);
    world.submit("sweep", array("sweep", "0-1", None)).unwrap();
    world.reboot();
    world.restart();
    world.pass(seconds(100));
    world.cordon(None, false);
    let before = world.record("sweep-1").clone();
    world.pass(seconds(100));
    world.restart();
    assert_eq!((&before.boot_id, &before.state), (&world.settings.boot_id, &world.record("sweep-1").state));
}

#[test]
fn every_member_runs_once_wherever_the_agent_dies() {
    for effects in 0..60 {
        let mut world = World::new();
        world.crash_after = Some(effects);
        let _ = world.submit("sweep", array("sweep", "0-2", None));
        world.restart();
        world.submit("sweep", array("sweep", "0-2", None)).unwrap();
        let mut started = world.started();
        started.sort_unstable();
        assert_eq!(started, ["sweep-0", "sweep-1", "sweep-2"], "{effects}");
    }
}

use std::sync::Arc;

use super::*;

const HOLD: JobChange = JobChange {
    is_held: Some(true),
    time_limit: None,
    priority: None,
    may_raise_priority: false,
    max_running: None,
    not_before: None,
};
const SIZE: u32 = 100;

fn array(name: &str, program: &'static str, size: u32, terms: Terms) -> Ask {
    let request = Request { array: Some(Array { id: name.into(), max_running: None }), terms, ..Request::gpus(1) };
    Ask { indexes: Some(format!("1-{size}").parse().unwrap()), ..submission(program, request) }
}

fn lower_priority(priority: i32) -> JobChange {
    JobChange { priority: Some(priority), ..JobChange::default() }
}

impl World {
    /// Nothing that is slow is done, and no tick comes.
    fn send(&mut self, name: &str, command: Command) -> Ticket {
        let ticket = self.ticket();
        self.handle(Event::Call(Call { ticket, caller: root(), id: id(name), command }));
        ticket
    }

    /// A waiting array, each of whose members has a record.
    fn with_open_array() -> Self {
        let mut world = Self::new();
        world.ask(root(), "all", Request::gpus(GPUS)).unwrap();
        world.submit("sweep", array("sweep", "true", SIZE, Terms::default())).unwrap();
        for index in 1..=SIZE {
            world.call(root(), "sweep", Command::Update(Some(index), lower_priority(-1))).unwrap();
        }
        world
    }

    fn count_members(&self, is_counted: impl Fn(&Record) -> bool) -> u32 {
        (1..=SIZE).filter(|index| is_counted(self.record(&format!("sweep-{index}")))).count() as u32
    }
}

#[test]
fn an_answered_cancel_or_hold_outlives_a_power_cut() {
    let cancel = || Command::Cancel { grace: GRACE, reason: None };
    let release = Command::Release { grace: None, reason: None };
    for (name, command) in [
        ("running", cancel()),
        ("waiting", cancel()),
        ("waiting", release),
        ("waiting", Command::Update(None, HOLD)),
        ("sweep", cancel()),
        ("sweep-1", cancel()),
        ("sweep-1", Command::Update(Some(1), HOLD)),
    ] {
        let mut world = World::new();
        world.submit("running", submission("stubborn", Request { requeue: true, ..Request::gpus(GPUS) })).unwrap();
        world.submit("waiting", job("true")).unwrap();
        world.submit("sweep", array("sweep", "true", 1, Terms::default())).unwrap();
        let ticket = world.send(if matches!(command, Command::Update(Some(_), _)) { "sweep" } else { name }, command);
        while !world.replies.contains_key(&ticket) {
            world.do_slow(0);
            world.inbox.pop_front().into_iter().for_each(|event| world.handle(event));
        }
        let before = world.runs.len();
        world.cut_power(usize::MAX);
        world.start();
        world.pass(MOMENT);
        let later = Vec::from_iter(world.runs[before..].iter().map(|run| run.record.id.as_str()));
        assert!(!later.is_empty() && !later.iter().any(|id| id.starts_with(name)), "{name}: {later:?}");
    }
}

#[test]
fn a_slow_sync_delays_the_answer_to_a_cancel_and_not_its_sigterm() {
    let mut world = World::new();
    world.submit("job", job("stubborn")).unwrap();
    let ticket = world.send("job", Command::Cancel { grace: GRACE, reason: None });
    world.slow.retain(|effect| !matches!(effect, Effect::Store(StoreEffect::Sync(_))));
    world.pass(MOMENT);
    assert_eq!((world.signalled.len(), world.replies.contains_key(&ticket)), (1, false));
}

#[test]
fn on_a_full_disk_a_change_takes_effect_and_is_not_called_done() {
    let mut world = World::new();
    world.ask(root(), "all", Request::gpus(GPUS)).unwrap();
    world.submit("job", job("true")).unwrap();
    world.store.is_full = true;
    assert_eq!(world.call(root(), "job", Command::Update(None, HOLD)), Err(Code::StoreUnavailable));
    assert!(world.record("job").delay.is_held);
    let lower = Command::Change { time_limit: None, priority: Some(-1) };
    assert_eq!(world.call(root(), "job", lower), Err(Code::StoreUnavailable));
}

#[test]
fn a_cancel_on_a_full_disk_ends_the_job_and_is_called_done_only_once_it_is_stored() {
    let cancel = || Command::Cancel { grace: GRACE, reason: None };
    let release = || Command::Release { grace: Some(GRACE), reason: None };
    let cases: [(&str, &dyn Fn() -> Command); 5] =
        [("running", &cancel), ("running", &release), ("waiting", &cancel), ("sweep", &cancel), ("sweep-1", &cancel)];
    for (name, command) in cases {
        let mut world = World::new();
        world.submit("running", submission("stubborn", Request { requeue: true, ..Request::gpus(GPUS) })).unwrap();
        world.submit("waiting", job("true")).unwrap();
        world.submit("sweep", array("sweep", "true", 1, Terms::default())).unwrap();
        let attempt = if name == "sweep" { "sweep-1" } else { name };
        world.store.is_full = true;
        for _repeat in 0..2 {
            assert_eq!(world.call(root(), name, command()), Err(Code::StoreUnavailable), "{name}");
            world.pass(GRACE + MOMENT);
            assert_eq!(world.record(attempt).outcome(), Some(Outcome::Cancelled), "{name}");
        }
        world.store.is_full = false;
        assert!(world.call(root(), name, command()).is_ok(), "{name}");
        world.cut_power(usize::MAX);
        world.start();
        world.pass(MOMENT);
        assert_eq!(world.record(attempt).outcome(), Some(Outcome::Cancelled), "{name}");
        assert!(name == "sweep-1" || world.outcome(name) == Some(Outcome::Cancelled), "{name}");
    }
}

#[test]
fn a_cancelled_array_gets_its_records_only_once_the_store_works_again() {
    let mut world = World::new();
    world.ask(root(), "all", Request::gpus(GPUS)).unwrap();
    world.submit("sweep", array("sweep", "true", SIZE, Terms::default())).unwrap();
    world.store.is_full = true;
    let cancel = || Command::Cancel { grace: GRACE, reason: None };
    assert_eq!(world.call(root(), "sweep", cancel()), Err(Code::StoreUnavailable));
    world.pass(seconds(60));
    assert!(world.ledger.node().records().count() < 20 && world.ledger.next_tick().is_none());

    world.store.is_full = false;
    world.call(root(), "sweep", cancel()).unwrap();
    world.pass(MOMENT);
    assert_eq!(world.job("sweep").outcomes, [(Outcome::Cancelled, SIZE)].into());
}

#[test]
fn a_running_job_is_extended_on_a_full_disk_and_its_label_keeps_that() {
    let mut world = World::new();
    world.submit("job", submission("stubborn", Request { time_limit_seconds: Some(60), ..Request::gpus(1) })).unwrap();
    world.store.is_full = true;
    world.call(root(), "job", Command::Change { time_limit: Some(seconds(600)), priority: None }).unwrap();
    world.restart();
    assert_eq!(world.record("job").time_limit, Some(seconds(600)));
}

#[test]
fn a_crash_leaves_no_change_to_an_array_half_made() {
    let mut world = World::with_open_array();
    world.send("sweep", Command::Update(None, JobChange { time_limit: Some(seconds(7)), ..HOLD }));
    assert!(world.count_members(|record| record.delay.is_held) < SIZE);
    world.restart();
    assert_eq!(world.count_members(|record| record.delay.is_held && record.time_limit == Some(seconds(7))), SIZE);
}

#[test]
fn no_member_starts_that_a_hold_has_not_reached_yet() {
    let mut world = World::with_open_array();
    world.send("sweep", Command::Update(None, HOLD));
    world.release("all", None);
    world.pass(MOMENT);
    assert_eq!((world.runs.len(), world.count_members(|record| record.delay.is_held)), (0, SIZE));
}

#[test]
fn changes_to_an_array_and_to_its_members_take_effect_in_their_order() {
    let mut world = World::with_open_array();
    world.send("sweep", Command::Update(None, lower_priority(-2)));
    world.send("sweep", Command::Update(None, lower_priority(-3)));
    world.send("sweep", Command::Update(Some(SIZE), lower_priority(-4)));
    world.pass(MOMENT);
    world.restart();
    assert_eq!((world.count_members(|it| it.priority == -3), world.record("sweep-100").priority), (SIZE - 1, -4));
    world.call(root(), "sweep", Command::Update(None, HOLD)).unwrap();
    assert_eq!(world.job("sweep").changes.len(), 1);
}

#[test]
fn an_attempt_that_a_power_cut_keeps_from_starting_is_interrupted_and_with_requeue_runs() {
    for requeue in [false, true] {
        let mut world = World::new();
        world.send("job", Command::Submit(world.new_request(submission("true", Request { requeue, ..queued(1) }))));
        while !world.slow.iter().any(|effect| matches!(effect, Effect::Task(_, Task::Launch { .. }))) {
            world.do_slow(0);
            world.inbox.pop_front().into_iter().for_each(|event| world.handle(event));
        }
        world.cut_power(usize::MAX);
        world.start();
        world.pass(MOMENT);
        assert_eq!((world.record("job").outcome(), world.runs.len()), (Some(Outcome::Interrupted), requeue.into()));
    }
}

#[test]
fn a_requeue_of_a_large_array_opens_only_a_few_members() {
    let (mut world, size) = (World::new(), 400);
    world.submit("first", array("first", "missing", size, Terms::default())).unwrap();
    let terms = Terms { after_each: vec![id("first")], ..Terms::default() };
    world.submit("second", array("second", "missing", size, terms)).unwrap();
    world.pass(seconds(60));
    assert_eq!(world.job("second").outcomes, [(Outcome::NotStarted, size)].into());

    for (name, scope) in [("first", RequeueScope::Failed), ("second", RequeueScope::LetDown)] {
        let call = RequeueCall { job: Arc::new(world.job(name)), index: None, scope, hold: name == "first" };
        world.call(root(), name, Command::Requeue(call)).unwrap();
    }
    let node = world.ledger.node();
    assert_eq!(node.queue_length(), 2 * size as usize);
    assert!(node.records().filter(|record| record.phase() != Phase::Released).count() < 10);
}

#[test]
fn members_that_are_requeued_while_others_wait_are_listed_and_counted_in_the_queue() {
    let mut world = World::new();
    world.submit("sweep", array("sweep", "false", 2 * GPUS + 2, Terms::default())).unwrap();
    (1..=GPUS).for_each(|index| world.end_command_of(&format!("sweep-{index}")));
    let job = Arc::new(world.job("sweep"));
    let call = RequeueCall { job, index: None, scope: RequeueScope::Failed, hold: false };
    world.call(root(), "sweep", Command::Requeue(call)).unwrap();
    let (node, waiting) = (world.ledger.node(), GPUS as usize + 2);
    let forecast = Forecast::new(node, world.now);
    let positions =
        Vec::from_iter(forecast.part(node, 0, 99).iter().map(|record| forecast.outlook(node, record, true).position));
    assert_eq!(positions, Vec::from_iter(1..=waiting));
    assert_eq!(Vec::from_iter(node.queue_by_owner().map(|(_, count, _)| count)), [waiting]);
}

#[test]
fn a_job_that_ends_at_once_and_is_refused_after_all_has_no_notice() {
    let mut world = World::new();
    world.submit("first", job("missing")).unwrap();
    let mut late = after("true", &["first"]);
    late.request.terms.notice = Some(NoticeWhen::Always);
    world.store.is_full = true;
    assert_eq!(world.submit("late", late), Err(Code::StoreUnavailable));
    assert!(world.ledger.node().records().all(|record| record.news().is_none()));
}

#[test]
fn a_notice_after_a_reboot_belongs_to_the_new_boot() {
    let mut world = World::new();
    let terms = Terms { notice: Some(NoticeWhen::Always), ..Terms::default() };
    world.submit("job", submission("true", Request { terms, ..Request::gpus(1) })).unwrap();
    world.reboot();
    world.start();
    world.settle();
    let notice = &world.runs[1].record;
    assert!(notice.news().is_some() && notice.boot_id == world.settings.boot_id);
}

#[test]
fn to_cancel_or_hold_the_first_member_of_an_array_that_goes_member_by_member_stops_no_other() {
    for (name, command) in
        [("second-1", Command::Cancel { grace: GRACE, reason: None }), ("second", Command::Update(Some(1), HOLD))]
    {
        let mut world = World::new();
        world.submit("first", array("first", "true", 3, Terms::default())).unwrap();
        let terms = Terms { after_each: vec![id("first")], ..Terms::default() };
        world.submit("second", array("second", "true", 3, terms)).unwrap();
        world.call(root(), name, command).unwrap();
        (1..=3).for_each(|index| world.end_command_of(&format!("first-{index}")));
        assert_eq!(["second-1", "second-2", "second-3"].map(|name| world.has_run(name)), [false, true, true]);
    }
}

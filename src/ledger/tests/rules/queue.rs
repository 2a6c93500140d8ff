use super::*;

fn timed(count: u32, seconds: u64) -> Request {
    Request { time_limit_seconds: Some(seconds), ..queued(count) }
}

fn with(policy: fn(&mut Policy)) -> World {
    let mut world = World::new();
    let mut limits = world.limits.clone();
    policy(&mut limits);
    world.limit(limits);
    world
}

fn entry(name: &str, number: u32, is_group: bool) -> Override {
    Override { name: name.into(), number: Some(number), is_group, ..Override::default() }
}

impl World {
    /// Its position, its reason, and in how many seconds it is expected to start.
    fn forecast(&self, name: &str) -> (usize, WaitReason, Option<i64>) {
        let (node, record) = (self.ledger.node(), self.record(name));
        let forecast = Forecast::new(node, self.now);
        let start = forecast
            .outlook(node, record, true)
            .starts
            .latest
            .map(|at| at.duration_since(self.now.wall).as_secs_f64().round() as i64);
        let position = forecast.outlook(node, record, true).position;
        forecast.prepare_for_list(node);
        assert_eq!(forecast.outlook(node, record, true).position, position);
        (position, forecast.outlook(node, record, true).waiting.reason, start)
    }

    fn reserve_gpus(&mut self, name: &str, count: u32, span: [u64; 2], uid: Option<u32>) -> Result<(), Code> {
        let [from, until] = span.map(|at| Now::default().plus(seconds(at)).wall);
        let request = ReservationRequest { gpu_count: Some(count), from: Some(from), until, ..Default::default() };
        let ticket = self.reserve(name, Some(request), uid);
        self.replies.remove(&ticket).unwrap().map(drop).map_err(|refusal| refusal.code)
    }
}

#[test]
fn one_that_waits_for_particular_gpus_holds_up_only_those() {
    for mut world in [World::new(), with(|policy| policy.backfill = true)] {
        world.ask(root(), "holder", named("2")).unwrap();
        world
            .ask(
                root(),
                "picky",
                Request { gpu_ids: Some(vec!["2".into(), "3".into()]), queue: true, ..Request::default() },
            )
            .unwrap();
        assert_eq!(world.ask(root(), "others", Request::gpus(2)), Ok(Phase::Active));
        assert_eq!(world.ask(root(), "third", queued(1)), Ok(Phase::Queued));
        assert_eq!((world.forecast("picky").1, world.forecast("third").1), (WaitReason::Gpus, WaitReason::Order));
    }
}

#[test]
fn priority_goes_before_arrival_and_a_user_can_only_lower_it() {
    let mut world = World::new();
    world.ask(root(), "all", Request::gpus(GPUS)).unwrap();
    let at = |priority| Request { priority: Some(priority), ..queued(GPUS) };
    assert_eq!(world.ask(user(1000), "pushy", at(1)), Err(Code::Forbidden));
    world.ask(user(1000), "first", at(0)).unwrap();
    world.ask(user(1000), "second", at(0)).unwrap();
    let mut change = |caller, name, priority| {
        world.call(caller, name, Command::Change { time_limit: None, priority: Some(priority) })
    };
    assert_eq!([change(user(1000), "first", -5), change(user(1000), "first", 0)], [Ok(false), Err(Code::Forbidden)]);
    world.ask(root(), "urgent", at(9)).unwrap();
    assert_eq!(["urgent", "second", "first"].map(|name| world.forecast(name).0), [1, 2, 3]);
    world.release("all", None);
    assert_eq!(world.phase("urgent"), Phase::Active);
}

#[test]
fn backfill_lets_pass_only_what_cannot_delay_the_first_in_line() {
    let mut world = with(|policy| policy.backfill = true);
    world.ask(root(), "running", timed(1, 100)).unwrap();
    world.ask(root(), "other", timed(1, 500)).unwrap();
    world.ask(root(), "wide", timed(3, 50)).unwrap();
    assert_eq!(world.ask(root(), "long", timed(1, 101)), Ok(Phase::Queued));
    assert_eq!(world.ask(root(), "endless", queued(1)), Ok(Phase::Queued));
    assert_eq!(world.ask(root(), "short", timed(2, 99)), Ok(Phase::Active));
    assert_eq!(world.forecast("wide"), (1, WaitReason::Gpus, Some(100)));
    assert_eq!(world.forecast("long"), (2, WaitReason::Order, Some(150)));
    world.pass(seconds(101));
    assert_eq!(world.phase("wide"), Phase::Active);
}

#[test]
fn backfill_gives_away_the_gpus_that_the_first_in_line_will_not_need() {
    let mut world = with(|policy| policy.backfill = true);
    world.ask(root(), "running", timed(3, 100)).unwrap();
    world.ask(root(), "pair", queued(2)).unwrap();
    assert_eq!(world.ask(root(), "endless", queued(1)), Ok(Phase::Active));
}

#[test]
fn jobs_without_limits_cannot_pass_a_wide_one_that_has_waited_for_a_week() {
    let mut world = with(|policy| policy.backfill = true);
    for (name, count) in [("a", 1), ("b", 1), ("c", 1), ("d", 1), ("pair", 2), ("later", 1)] {
        world.ask(root(), name, queued(count)).unwrap();
    }
    world.pass(seconds(7 * 86_400 + 1));
    world.release("a", None);
    assert_eq!((world.phase("later"), world.forecast("pair").2), (Phase::Queued, None));
    world.release("b", None);
    assert_eq!(world.phase("pair"), Phase::Active);
}

#[test]
fn with_fair_share_a_light_user_goes_first_also_after_a_restart() {
    let mut world = with(|policy| policy.is_fair = true);
    world.ask(user(1000), "past", Request::gpus(GPUS)).unwrap();
    world.pass(seconds(100));
    world.release("past", None);
    world.ask(root(), "all", Request::gpus(GPUS)).unwrap();
    world.restart();
    world.ask(user(1000), "heavy", timed(1, 60)).unwrap();
    world.ask(user(1001), "light", queued(GPUS)).unwrap();
    world.release("all", None);
    assert_eq!((world.phase("light"), world.phase("heavy")), (Phase::Active, Phase::Queued));
}

#[test]
fn with_fair_share_long_waiting_outweighs_any_use() {
    let mut world = with(|policy| policy.is_fair = true);
    world.ask(user(1000), "all", Request::gpus(GPUS)).unwrap();
    world.ask(user(1000), "old", queued(GPUS)).unwrap();
    world.pass(seconds(30 * 86_400));
    world.ask(user(1001), "new", timed(1, 1)).unwrap();
    assert_eq!(world.forecast("old").0, 1);
}

#[test]
fn a_greater_weight_makes_the_same_use_count_for_less() {
    let mut world = with(|policy| {
        (policy.is_fair, policy.overrides) = (true, vec![Override { weight: Some(2.0), ..entry("bo", 1001, false) }])
    });
    for uid in [1000, 1001] {
        world.ask(user(uid), &format!("holds{uid}"), Request::gpus(2)).unwrap();
    }
    world.pass(seconds(100));
    for uid in [1000, 1001] {
        world.ask(user(uid), &format!("waits{uid}"), queued(2)).unwrap();
    }
    assert_eq!(world.forecast("waits1001").0, 1);
}

#[test]
fn a_users_own_limit_beats_a_groups_and_the_group_has_a_total() {
    let mut world = with(|policy| {
        let group = Override { max_gpus: Some(1), total_gpus: Some(3), ..entry("vision", 50, true) };
        policy.overrides = vec![group, Override { max_gpus: Some(3), ..entry("ada", 1000, false) }];
    });
    let member = |uid| Caller { owner: Owner::user(uid, "member", vec![50]), ..user(uid) };
    assert_eq!(world.ask(member(1001), "two", queued(2)), Err(Code::LimitReached));
    assert_eq!(world.ask(member(1000), "three", queued(3)), Ok(Phase::Active));
    assert_eq!(world.ask(member(1001), "one", queued(1)), Ok(Phase::Queued));
    assert_eq!(
        (world.forecast("one").1, world.ask(user(1002), "outsider", queued(1))),
        (WaitReason::Limit, Ok(Phase::Active))
    );
}

#[test]
fn a_job_that_a_lowered_limit_has_made_too_large_says_so() {
    let mut world = World::new();
    world.cordon(Some("0"), true);
    world.ask(user(1000), "large", queued(GPUS)).unwrap();
    assert_eq!(world.forecast("large").1, WaitReason::Withheld);
    world.limit(Policy { max_gpus: Some(1), ..world.limits.clone() });
    let waiting =
        Forecast::new(world.ledger.node(), world.now).outlook(world.ledger.node(), world.record("large"), true).waiting;
    assert!(waiting.reason == WaitReason::Limit && waiting.detail.contains("unless that limit is raised"));
}

#[test]
fn maintenance_admits_only_jobs_that_end_before_it_and_ends_by_itself() {
    let mut world = World::new();
    world.reserve_gpus("driver", GPUS, [100, 200], None).unwrap();
    assert_eq!(world.ask(root(), "long", timed(1, 101)), Ok(Phase::Queued));
    assert_eq!(world.ask(user(1000), "short", timed(1, 99)), Ok(Phase::Active));
    assert_eq!(
        world.call(user(1000), "short", Command::Change { time_limit: Some(seconds(101)), priority: None }),
        Err(Code::LimitReached)
    );
    world.restart();
    assert_eq!(world.forecast("long"), (1, WaitReason::Reservation, Some(200)));
    world.pass(seconds(201));
    assert!(world.phase("long") == Phase::Active && world.ledger.node().inventory().reservations.is_empty());
}

#[test]
fn a_reservation_is_for_its_users_who_take_its_gpus_first() {
    let mut world = World::new();
    world.reserve_gpus("class", 2, [0, 100], Some(1000)).unwrap();
    assert_eq!(world.ask(user(1001), "wide", queued(3)), Ok(Phase::Queued));
    world.ask(user(1000), "theirs", queued(2)).unwrap();
    assert_eq!(Vec::from_iter(world.record("theirs").devices()), [node(2), node(3)]);
    assert_eq!(world.ask(user(1001), "rest", queued(2)), Ok(Phase::Active));
}

#[test]
fn a_reservation_in_the_past_or_over_another_is_refused() {
    let mut world = World::new();
    world.pass(seconds(1000));
    assert_eq!(world.reserve_gpus("past", 1, [0, 2000], None), Err(Code::InvalidRequest));
    assert_eq!(world.reserve_gpus("first", 3, [2000, 3000], None), Ok(()));
    assert_eq!(world.reserve_gpus("over", 2, [2999, 4000], None), Err(Code::InsufficientGpus));
    assert_eq!(
        [world.reserve_gpus("beside", 1, [2000, 3000], None), world.reserve_gpus("after", GPUS, [3000, 4000], None)],
        [Ok(()); 2]
    );
}

#[test]
fn a_job_whose_gpu_has_been_taken_out_says_so() {
    let mut world = World::new();
    world.kernel.gpus.remove(1);
    world.poll();
    world.ask(root(), "job", Request { queue: true, ..named("1") }).unwrap();
    world.cordon(Some("1"), false);
    let waiting =
        Forecast::new(world.ledger.node(), world.now).outlook(world.ledger.node(), world.record("job"), true).waiting;
    assert!(waiting.detail.contains("GPU-1, which this host no longer has"), "{waiting:?}");
}

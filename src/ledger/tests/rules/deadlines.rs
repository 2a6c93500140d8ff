use super::*;

fn leased(seconds: u64) -> Request {
    Request { lease_seconds: Some(seconds), ..Request::gpus(1) }
}

#[test]
fn a_lease_ends_unless_it_is_renewed() {
    let mut world = World::new();
    world.run("job", leased(10));
    world.pass(seconds(9));
    world.call(root(), "job", Command::Renew).unwrap();
    world.pass(seconds(9));
    assert_eq!(world.phase("job"), Phase::Active);
    world.pass(seconds(2));
    assert_eq!(world.end_of("job"), (Phase::Released, Some(ReleaseReason::LeaseExpired)));
    assert_eq!(world.call(root(), "job", Command::Renew), Err(Code::WrongState));
}

#[test]
fn a_lease_gains_the_time_that_the_agent_stood_still_and_no_more() {
    let mut world = World::new();
    world.run("job", leased(10));
    world.pass(seconds(8));
    world.now = world.now.plus(seconds(30));
    world.pass(seconds(1));
    assert_eq!(world.phase("job"), Phase::Active);
    world.pass(seconds(2));
    assert_eq!(world.phase("job"), Phase::Released);
}

#[test]
fn a_time_limit_counts_from_the_grant_ignores_the_wall_clock_and_outlasts_a_release() {
    let mut world = World::new();
    world.ask(root(), "all", Request::gpus(GPUS)).unwrap();
    let pids = vec![world.kernel.spawn(0, LOGINS)];
    world.ask(root(), "job", Request { time_limit_seconds: Some(10), pids, ..queued(1) }).unwrap();
    world.pass(seconds(60));
    world.release("all", None);
    world.now.wall += seconds(3600);
    world.release("job", None);
    world.pass(seconds(9));
    assert_eq!(world.phase("job"), Phase::Releasing);
    world.pass(seconds(2));
    assert_eq!(world.end_of("job"), (Phase::Released, Some(ReleaseReason::TimeLimit)));
}

#[test]
fn the_most_time_for_users_is_also_their_default() {
    let mut world = World::new();
    world.limit(Policy { max_time: Some(seconds(10)), ..world.limits.clone() });
    let longer = Request { time_limit_seconds: Some(11), ..Request::gpus(1) };
    assert_eq!(world.ask(user(1000), "long", longer), Err(Code::LimitReached));
    world.run("users", Request::gpus(1));
    world.ask(scheduler(), "schedulers", Request::gpus(1)).unwrap();
    world.pass(seconds(11));
    assert_eq!((world.phase("users"), world.phase("schedulers")), (Phase::Released, Phase::Active));
}

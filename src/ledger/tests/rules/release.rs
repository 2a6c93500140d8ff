use super::*;

#[test]
fn gpus_stay_taken_until_the_last_process_has_ended() {
    let mut world = World::new();
    let pid = world.run("job", Request::gpus(GPUS));
    assert_eq!(world.release("job", None), Phase::Releasing);
    assert_eq!(world.ask(root(), "next", queued(1)), Ok(Phase::Queued));
    world.pass(GRACE * 2);
    assert!(world.signalled.is_empty());
    world.exit(pid);
    assert_eq!(world.end_of("job"), (Phase::Released, Some(ReleaseReason::Requested)));
    assert_eq!(world.phase("next"), Phase::Active);
}

#[test]
fn a_kill_is_one_sigterm_the_grace_and_then_sigkill() {
    let mut world = World::new();
    let pid = world.run("job", Request::gpus(1));
    world.kernel.processes.get_mut(&pid).unwrap().ignores_sigterm = true;
    world.release("job", Some(seconds(5)));
    world.release("job", Some(seconds(50)));
    world.pass(seconds(4));
    assert_eq!(world.kernel.processes[&pid].sigterms, 1);
    world.pass(seconds(1) + MOMENT);
    assert_eq!((world.phase("job"), world.kernel.processes.len()), (Phase::Released, 0));
}

#[test]
fn an_allocation_ends_when_empty_only_if_it_asks_to_and_has_had_a_process() {
    let mut world = World::new();
    let when_empty = || Request { release_when_empty: true, ..Request::gpus(1) };
    world.ask(root(), "unused", when_empty()).unwrap();
    for pid in [world.run("ends", when_empty()), world.run("stays", Request::gpus(1))] {
        world.exit(pid);
    }
    assert_eq!(
        ["unused", "ends", "stays"].map(|name| world.phase(name)),
        [Phase::Active, Phase::Released, Phase::Active]
    );
}

#[test]
fn a_process_that_leaves_with_a_gpu_open_keeps_it_taken() {
    let mut world = World::new();
    let pid = world.run("job", Request::gpus(1));
    world.open_gpus(pid, None);
    world.kernel.processes.get_mut(&pid).unwrap().cgroup = LOGINS.into();
    assert!(world.release("job", None) == Phase::Releasing && world.has_warning("process_escaped"));
    world.release("job", Some(Duration::ZERO));
    world.pass(MOMENT);
    assert!(world.phase("job") == Phase::Released && !world.has_warning("process_escaped"));
}

#[test]
fn a_cgroup_that_cannot_be_read_is_not_taken_for_empty() {
    let mut world = World::new();
    world.ask(root(), "job", Request::gpus(1)).unwrap();
    world.failing = Some("observe");
    assert!(world.release("job", None) == Phase::Releasing && world.has_warning("release_failed"));
    world.pass(MOMENT);
    assert!(world.phase("job") == Phase::Released && !world.has_warning("release_failed"));
}

#[test]
fn a_crash_at_any_step_of_a_release_keeps_its_reason() {
    for effects in 0..12 {
        let mut world = World::new();
        world.ask(root(), "job", Request::gpus(1)).unwrap();
        world.crash_after = Some(effects);
        let _ = world.call(root(), "job", Command::Release { grace: None, reason: None });
        world.restart();
        let ends = [(Phase::Active, None), (Phase::Released, Some(ReleaseReason::Requested))];
        assert_eq!(world.end_of("job"), ends[usize::from(effects > 0)], "{effects}");
    }
}

#[test]
fn a_shutdown_ends_the_jobs_and_keeps_the_queue() {
    let mut world = World::new();
    world.run("job", Request::gpus(GPUS));
    world.ask(root(), "waits", queued(1)).unwrap();
    world.handle(Event::ShuttingDown);
    world.pass(MOMENT);
    assert_eq!(world.end_of("job"), (Phase::Released, Some(ReleaseReason::Reboot)));
    assert_eq!(
        (world.ask(root(), "new", Request::gpus(1)), world.phase("waits")),
        (Err(Code::NotReady), Phase::Queued)
    );
}

use super::*;
use crate::model::DEVICE_PLUGIN_LABEL;

/// All GPUs are at rest. A job is idle after 40 seconds, and can be ended 10 seconds after its warning.
fn resting(releases: bool) -> World {
    let mut world = World::new();
    world.kernel.utilization.extend((0..GPUS).map(|gpu| (node(gpu), 0)));
    let idle = IdlePolicy { after: Some(seconds(40)), releases, ..world.limits.idle.clone() };
    world.limit(Policy { idle, ..world.limits.clone() });
    world
}

impl World {
    fn is_idle(&self, name: &str) -> bool {
        self.ledger.node().idle_time(self.record(name)).is_some()
    }
}

#[test]
fn a_job_is_idle_when_all_of_its_gpus_are_and_is_warned_once_for_each_spell() {
    let mut world = resting(false);
    world.run("job", Request::gpus(GPUS));
    world.ask(user(1001), "waiter", queued(1)).unwrap();
    world.pass_with_readings(39);
    assert!(!world.is_idle("job") && world.told.is_empty());
    world.pass_with_readings(100);
    assert!(world.told.len() == 1 && world.told[0].contains("gpufence cancel job"), "{:?}", world.told);
    world.kernel.utilization.insert(node(3), 5);
    world.pass_with_readings(1);
    assert!(!world.is_idle("job"));
    world.kernel.utilization.insert(node(3), 4);
    world.pass_with_readings(42);
    assert_eq!((world.told.len(), world.phase("job")), (2, Phase::Active));
}

#[test]
fn neither_a_missing_reading_nor_the_time_without_readings_counts_as_idle() {
    let mut world = resting(true);
    world.run("unknown", named("0"));
    world.run("unwatched", named("1"));
    world.kernel.utilization.remove(&node(0));
    world.pass_with_readings(1);
    world.pass(seconds(3600));
    world.pass_with_readings(30);
    assert!(!world.is_idle("unwatched"));
    world.pass_with_readings(100);
    assert!(world.is_idle("unwatched") && !world.is_idle("unknown"));
}

#[test]
fn a_restart_keeps_the_idle_time() {
    let mut world = resting(false);
    world.run("job", Request::gpus(1));
    world.pass_with_readings(30);
    world.restart();
    world.pass_with_readings(12);
    assert!(world.is_idle("job"));
}

#[test]
fn an_idle_job_ends_only_for_a_waiter_that_can_use_its_gpus_and_the_longest_idle_goes_first() {
    let mut world = resting(true);
    world.kernel.utilization.extend([(node(0), 50), (node(2), 50), (node(3), 50)]);
    for (name, gpu) in [("later", "0"), ("longest", "1"), ("busy", "2"), ("busy-too", "3")] {
        world.run(name, named(gpu));
    }
    world.pass_with_readings(5);
    world.kernel.utilization.insert(node(0), 0);
    world.ask(user(1001), "too-large", queued(3)).unwrap();
    world.pass_with_readings(100);
    assert_eq!(["later", "longest"].map(|name| world.phase(name)), [Phase::Active; 2]);
    world.release("too-large", None);
    world.ask(user(1001), "waiter", queued(1)).unwrap();
    world.pass(MOMENT);
    assert_eq!(world.end_of("longest"), (Phase::Released, Some(ReleaseReason::Idle)));
    assert_eq!(["later", "waiter"].map(|name| world.phase(name)), [Phase::Active; 2]);
    assert!(world.told.last().unwrap().contains("waiter of user1001 needed its GPUs"), "{:?}", world.told);
}

#[test]
fn an_idle_job_has_notice_after_its_warning_and_is_saved_by_working_again() {
    for works_again in [false, true] {
        let mut world = resting(true);
        world.run("job", Request::gpus(GPUS));
        world.ask(user(1001), "waiter", queued(1)).unwrap();
        world.pass_with_readings(49);
        assert_eq!((world.told.len(), world.phase("job")), (1, Phase::Active));
        world.kernel.utilization.insert(node(0), if works_again { 50 } else { 0 });
        world.pass_with_readings(5);
        assert_eq!(world.phase("job") == Phase::Active, works_again);
    }
}

#[test]
fn an_exempt_owner_is_left_alone() {
    let mut world = resting(true);
    world.limits.idle.exempt = vec![Override { name: "user1000".into(), number: Some(1000), ..Override::default() }];
    world.limit(world.limits.clone());
    world.run("job", Request::gpus(GPUS));
    world.ask(user(1001), "waiter", queued(1)).unwrap();
    world.pass_with_readings(100);
    assert_eq!((world.told.len(), world.phase("job")), (0, Phase::Active));
}

#[test]
fn the_device_plugin_keeps_an_idle_gpu_and_a_user_gains_nothing_by_its_label() {
    let mut world = resting(true);
    let labelled =
        |gpu| Request { labels: [(DEVICE_PLUGIN_LABEL.into(), "nvidia.com/gpu".into())].into(), ..named(gpu) };
    world.ask(root(), "pod", labelled("0")).unwrap();
    world.run("imitation", labelled("1"));
    for gpu in ["0", "1"] {
        world.ask(user(1001), &format!("waiter-{gpu}"), Request { queue: true, ..named(gpu) }).unwrap();
    }
    world.pass_with_readings(100);
    assert_eq!(
        ["pod", "waiter-0", "waiter-1"].map(|name| world.phase(name)),
        [Phase::Active, Phase::Queued, Phase::Active]
    );
}

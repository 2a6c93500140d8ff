use super::*;

fn with_hard_limits() -> World {
    let mut world = World::new();
    world.kernel.hard_limits.insert(node(0));
    world.poll();
    world
}

fn share_of(gpu: &str) -> Request {
    Request { share_mib: Some(40), ..named(gpu) }
}

impl World {
    fn hard_limit(&mut self, name: &str) -> &mut Option<u64> {
        &mut self.kernel.make(self.record(name).cgroup().unwrap().path.clone()).gpu_memory
    }

    fn is_enforced(&self, name: &str) -> bool {
        self.ledger.node().enforces_gpu_memory(self.record(name))
    }
}

#[test]
fn only_a_share_of_a_gpu_that_has_hard_limits_gets_one() {
    let mut world = with_hard_limits();
    world.run("whole", named("0"));
    assert_eq!(*world.hard_limit("whole"), None);
    world.release("whole", Some(Duration::ZERO));
    world.pass(MOMENT);
    world.run("limited", share_of("0"));
    world.run("policed", share_of("1"));
    assert_eq!((*world.hard_limit("limited"), world.is_enforced("limited")), (Some(40), true));
    assert_eq!((*world.hard_limit("policed"), world.is_enforced("policed")), (None, false));
}

#[test]
fn a_limit_that_cannot_be_set_fails_the_grant_before_a_process_is_moved() {
    let mut world = with_hard_limits();
    let pid = world.kernel.spawn(1000, LOGINS);
    world.failing = Some("limit");
    assert_eq!(
        world.ask(user(1000), "job", Request { pids: vec![pid], ..share_of("0") }),
        Err(Code::EnforcementFailed)
    );
    assert_eq!((world.kernel.inside(LOGINS.as_ref()), world.kernel.folders.len()), (vec![pid], 1));
}

#[test]
fn a_lost_limit_is_restored_also_without_the_store_and_a_failure_leaves_the_job_running() {
    let mut world = with_hard_limits();
    world.run("job", share_of("0"));
    *world.hard_limit("job") = None;
    world.failing = Some("limit");
    world.inspect();
    assert!(world.has_warning("gpu_memory_limit_failed") && !world.is_enforced("job"));
    world.inspect();
    assert_eq!((*world.hard_limit("job"), world.is_enforced("job")), (Some(40), true));
    (*world.hard_limit("job"), world.store) = (None, Default::default());
    world.restart();
    assert_eq!((*world.hard_limit("job"), world.phase("job")), (Some(40), Phase::Active));
}

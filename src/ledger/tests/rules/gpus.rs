use super::*;

fn broken() -> Fault {
    Fault { detail: "it is broken".into(), remedy: Remedy::Reset }
}

fn share(mib: u64) -> Request {
    Request { share_mib: Some(mib), ..named("0") }
}

#[test]
fn shares_fill_a_gpus_memory_and_never_mix_with_a_whole_grant() {
    let mut world = World::new();
    assert_eq!([world.ask(root(), "a", share(60)), world.ask(root(), "b", share(40))], [Ok(Phase::Active); 2]);
    assert_eq!(
        [world.ask(root(), "c", share(1)), world.ask(root(), "d", named("0"))],
        [Err(Code::InsufficientGpus); 2]
    );
}

#[test]
fn a_share_that_is_overrun_for_three_rounds_ends() {
    let mut world = World::new();
    let pid = world.run("job", share(10));
    world.open_gpus(pid, Some(11));
    (0..2).for_each(|_| world.poll());
    assert_eq!(world.phase("job"), Phase::Active);
    world.poll();
    assert_eq!(world.record("job").release_reason(), Some(ReleaseReason::OverShare));
}

#[test]
fn a_fault_stays_until_an_uncordon_and_a_condition_until_it_passes() {
    let mut world = World::new();
    world.kernel.faults.insert(node(0), broken());
    world.kernel.conditions.insert(node(1), broken());
    world.poll();
    for gpu in ["0", "1"] {
        assert_eq!(world.ask(root(), &format!("on{gpu}"), Request { queue: true, ..named(gpu) }), Ok(Phase::Queued));
    }
    world.restart();
    world.cordon(Some("1"), false);
    assert_eq!(world.phase("on1"), Phase::Queued);
    world.kernel.conditions.clear();
    world.poll();
    assert_eq!((world.phase("on0"), world.phase("on1")), (Phase::Queued, Phase::Active));
    world.cordon(Some("0"), false);
    assert_eq!(world.phase("on0"), Phase::Active);
}

#[test]
fn an_uncordon_looks_at_the_gpus_before_the_queue_gets_them() {
    let mut world = World::new();
    world.cordon(None, true);
    world.ask(root(), "job", Request { queue: true, ..named("0") }).unwrap();
    world.kernel.conditions.insert(node(0), broken());
    world.cordon(None, false);
    assert_eq!(world.phase("job"), Phase::Queued);
}

#[test]
fn a_fault_that_is_found_at_a_release_keeps_the_gpu_from_the_next_job() {
    let mut world = World::new();
    world.ask(root(), "first", named("0")).unwrap();
    world.ask(root(), "next", Request { queue: true, ..named("0") }).unwrap();
    world.kernel.faults.insert(node(0), broken());
    world.release("first", None);
    assert_eq!(world.phase("next"), Phase::Queued);
}

#[test]
fn a_gpu_with_a_stray_process_is_withheld() {
    let mut world = World::new();
    let pid = world.kernel.spawn(0, LOGINS);
    world.kernel.processes.get_mut(&pid).unwrap().open.insert(node(0), Some(1));
    world.poll();
    assert_eq!(world.ask(root(), "job", Request { queue: true, ..named("0") }), Ok(Phase::Queued));
    world.exit(pid);
    world.poll();
    assert_eq!(world.phase("job"), Phase::Active);
}

#[test]
fn its_holder_and_those_who_wait_follow_a_gpu_that_gets_another_id() {
    let mut world = World::new();
    world.ask(root(), "holds", named("0")).unwrap();
    world.ask(root(), "waits", Request { queue: true, ..named("0") }).unwrap();
    world.kernel.gpus[0].id = GpuId::new("GPU-renamed");
    world.poll();
    assert_eq!(world.phase("waits"), Phase::Queued);
    world.release("holds", None);
    assert_eq!(world.record("waits").gpus()[0].id.as_str(), "GPU-renamed");
}

#[test]
fn a_missing_gpu_keeps_its_index_but_no_device_number_of_another_boot() {
    let mut world = World::new();
    world.kernel.gpus.remove(1);
    world.poll();
    let second = |world: &World| world.ledger.node().inventory().gpus[1].clone();
    assert!(second(&world).missing && second(&world).gpu.devices == [node(1)]);
    world.reboot();
    world.restart();
    assert!(second(&world).missing && second(&world).gpu.devices.is_empty());
}

#[test]
fn a_destroyed_slice_takes_its_cordon_with_it() {
    let mut world = World::new();
    let slice = |slot| Gpu { parent: Some(GpuId::new("GPU-whole")), pci_address: gpu(0).pci_address, ..gpu(slot) };
    (world.kernel.gpus, world.store) = (vec![slice(0), slice(1)], Default::default());
    world.restart();
    world.cordon(Some("0"), true);
    world.kernel.gpus.remove(0);
    world.poll();
    assert_eq!(world.ledger.node().inventory().gpus, [KnownGpu::new(slice(1))]);
}

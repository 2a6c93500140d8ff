use super::*;

impl World {
    fn read_energy(&mut self, joules: u64) {
        self.kernel.millijoules.insert(node(0), joules * 1000);
        self.pass_with_readings(1);
    }

    fn joules(&self, name: &str) -> Option<f64> {
        self.record(name).measured.totals().energy_joules
    }
}

#[test]
fn the_mean_and_the_idle_time_leave_out_what_the_driver_does_not_know() {
    let mut world = World::new();
    let pid = world.run("job", named("0"));
    world.pass_with_readings(10);
    assert_eq!(world.record("job").measured, Measured::default());
    for (percent, mib) in [(0, 70), (80, 20)] {
        world.kernel.utilization.insert(node(0), percent);
        world.open_gpus(pid, Some(mib));
        world.pass_with_readings(10);
    }
    let measured = &world.record("job").measured;
    let rounded =
        [measured.mean_utilization_percent(), measured.totals().idle_gpu_seconds].map(|it| it.map(f64::round));
    assert_eq!((rounded, measured.peak_memory_mib), ([Some(40.0), Some(10.0)], Some(70)));
}

#[test]
fn energy_counts_from_the_grant_across_a_restart_and_a_reset_of_the_counter() {
    let mut world = World::new();
    world.read_energy(500);
    world.run("job", named("0"));
    world.read_energy(1000);
    world.read_energy(1100);
    world.kernel.millijoules.insert(node(0), 1_150_000);
    world.restart();
    world.read_energy(1200);
    world.read_energy(7);
    world.read_energy(57);
    assert_eq!(world.joules("job"), Some(250.0));
}

#[test]
fn shares_divide_the_energy_by_their_sizes() {
    let mut world = World::new();
    world.run("small", Request { share_mib: Some(10), ..named("0") });
    world.run("large", Request { share_mib: Some(30), ..named("0") });
    world.read_energy(0);
    world.read_energy(100);
    assert_eq!((world.joules("small"), world.joules("large")), (Some(25.0), Some(75.0)));
}

#[test]
fn each_hour_is_handed_to_the_store_once_even_if_the_disk_is_full_for_a_while() {
    let mut world = World::new();
    world.run("job", named("0"));
    for hour in 0..4 {
        world.store.is_full = hour == 2;
        world.pass(seconds(3600));
        world.read_energy(hour * 100);
        world.inspect();
    }
    world.restart();
    let holds = Vec::from_iter(world.store.saved.intervals.values().cloned());
    assert!(holds.len() >= 3 && holds.windows(2).all(|pair| pair[0].ended == pair[1].began), "{holds:?}");
    let uncounted = Interval::of(world.record("job"), world.now.wall);
    let mut sums = UsageSums::new();
    holds.iter().chain(&uncounted).for_each(|hold| hold.add_to(&mut sums, &UsageBy::Owner.into(), 0, i64::MAX));
    let sum = sums[&crate::model::UsageKey { key: Some("user:user1000".into()), ..Default::default() }];
    assert_eq!((sum.jobs, sum.amounts.energy_joules, sum.gpu_seconds.round()), (1, Some(300.0), 4.0 * 3601.0));
}

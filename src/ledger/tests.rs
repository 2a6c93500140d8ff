use std::collections::BTreeSet;

use proptest::prelude::*;

use super::*;
use crate::model::*;
use crate::testing::seeded;

const CARDS: u32 = 6;
const MEMORY_MIB: u64 = 100;

fn gpu(n: u32) -> Gpu {
    Gpu {
        memory_mib: Some(MEMORY_MIB),
        pci_address: Some(PciAddress { domain: 0, bus: n as u8, device: 0, function: 0 }),
        ..Gpu::new(GpuId::new(format!("GPU-{n}")), Vendor::Nvidia, vec![DeviceNumber::new(195, n)])
    }
}

fn at(seconds: u64) -> Now {
    Now { wall: jiff::Timestamp::UNIX_EPOCH, uptime: Duration::from_secs(seconds) }
}

fn id(n: usize) -> AllocationId {
    format!("a{n}").parse().unwrap()
}

fn empty(quota: Quota) -> Ledger {
    let terms = Terms { boot_id: "boot".into(), cpus: 8.0, memory_mib: 1024, grace: Duration::from_secs(1) };
    Ledger::new(terms, Offer { enabled: true, exclude: Vec::new(), include: Vec::new(), limit: None }, quota)
}

fn discover(ledger: &mut Ledger, gpus: &[Gpu]) {
    let offer = Offer::clone(&ledger.offer);
    ledger.discover(gpus, &Links::default(), offer);
}

fn ledger(quota: Quota) -> Ledger {
    let mut ledger = empty(quota);
    discover(&mut ledger, &(0..CARDS).map(gpu).collect::<Vec<_>>());
    ledger
}

fn admit(ledger: &mut Ledger, n: usize, user: u8, request: Request, now: Now) -> Result<Phase, Code> {
    let caller =
        Caller { owner: Owner::user(&user.to_string()), role: Role::User, uid: None, pid: None, groups: Vec::new() };
    let names = request.gpu_ids.clone();
    ledger.admit(id(n), &caller, request, names.as_deref(), Vec::new(), now).map_err(|refusal| refusal.code)?;
    Ok(ledger.record(&id(n)).unwrap().phase)
}

fn queued(count: u32) -> Request {
    Request { queue: true, ..Request::gpus(count) }
}

#[derive(Clone, Debug)]
enum Event {
    Ask(u8, Request),
    Activate(usize),
    Undo(usize),
    Release(usize),
    Emptied(usize),
    Cordon(usize, bool),
    /// Which cards are there, and which of them under another id.
    Discover(Vec<(bool, bool)>),
    Wait(u64),
    Restart,
}

fn any_event() -> impl Strategy<Value = Event> {
    let request = (
        0..5u32,
        any::<bool>(),
        prop::option::weighted(0.3, 30..80u64),
        prop::option::weighted(0.2, 1..5u64),
        any::<bool>(),
    );
    let request = request.prop_map(|(count, queue, share_mib, lease_seconds, by_name)| Request {
        gpu_count: Some(count).filter(|_| !by_name),
        gpu_ids: by_name.then(|| vec![count.to_string()]),
        queue,
        share_mib,
        lease_seconds,
        ..Request::default()
    });
    prop_oneof![
        8 => (0..3u8, request).prop_map(|(user, request)| Event::Ask(user, request)),
        5 => any::<usize>().prop_map(Event::Activate),
        1 => any::<usize>().prop_map(Event::Undo),
        3 => any::<usize>().prop_map(Event::Release),
        3 => any::<usize>().prop_map(Event::Emptied),
        1 => (any::<usize>(), any::<bool>()).prop_map(|(card, on)| Event::Cordon(card, on)),
        1 => prop::collection::vec((prop::bool::weighted(0.9), prop::bool::weighted(0.2)), CARDS as usize).prop_map(Event::Discover),
        1 => (1..4u64).prop_map(Event::Wait),
        1 => Just(Event::Restart),
    ]
}

struct World {
    ledger: Ledger,
    found: Vec<Gpu>,
    seconds: u64,
}

impl World {
    fn pick(&self, n: usize, phases: &[Phase]) -> Option<AllocationId> {
        let fitting: Vec<_> = self.ledger.records().filter(|record| phases.contains(&record.phase)).collect();
        fitting.get(n % fitting.len().max(1)).map(|record| record.id.clone())
    }

    fn take(&mut self, serial: usize, event: Event) {
        let now = at(self.seconds);
        let target = match event {
            Event::Activate(n) | Event::Undo(n) => self.pick(n, &[Phase::Preparing]),
            Event::Release(n) => self.pick(n, &[Phase::Queued, Phase::Active]),
            Event::Emptied(n) => self.pick(n, &[Phase::Releasing]),
            _ => None,
        };
        let ledger = &mut self.ledger;
        match (event, target) {
            (Event::Ask(user, request), _) => {
                let (overtakes, wants) = (ledger.head_of_queue().is_some(), request.count() > 0);
                let outcome = admit(ledger, serial, user, request, now);
                assert!(!(overtakes && wants && outcome == Ok(Phase::Preparing)), "a request overtook the queue");
            }
            (Event::Activate(_), Some(id)) => ledger.activate(&id, now),
            (Event::Undo(_), Some(id)) => ledger.undo(&id),
            (Event::Release(_), Some(id)) => ledger.release(&id, ReleaseReason::Requested, None, now),
            (Event::Emptied(_), Some(id)) => ledger.finish_release(&id, None, now),
            (Event::Cordon(n, on), _) if !ledger.stock.cards.is_empty() => {
                let index = n % ledger.stock.cards.len();
                if on { ledger.cordon(index, Cordon { reason: None }) } else { ledger.uncordon(index) }
            }
            (Event::Discover(cards), _) => {
                let renamed = |n: u32, is: bool| Gpu {
                    id: if is { GpuId::new(format!("GPU-new-{n}")) } else { gpu(n).id },
                    ..gpu(n)
                };
                self.found =
                    (0..).zip(cards).filter(|(_, (there, _))| *there).map(|(n, (_, is))| renamed(n, is)).collect();
                discover(ledger, &self.found);
            }
            (Event::Wait(seconds), _) => self.seconds += seconds,
            (Event::Restart, _) => {
                let mut new = empty(ledger.quota);
                new.restore_stock(serde_json::from_value(serde_json::to_value(&ledger.stock).unwrap()).unwrap());
                discover(&mut new, &self.found);
                ledger.records().for_each(|record| new.restore(Record::clone(record), true, now));
                new.restored();
                assert!(new.queue().eq(ledger.queue()));
                *ledger = new;
            }
            _ => {}
        }
        self.ledger.expire(at(self.seconds));
        while self.ledger.promote().is_some() {}
    }

    /// Judged by device nodes, which are what the kernel fences, and not by the ledger's own indexes.
    fn check(&self) {
        let holding = || self.ledger.records().filter(|record| record.holds());
        for node in (0..CARDS).map(|n| DeviceNumber::new(195, n)) {
            let holders = holding().filter(|record| record.gpus.iter().any(|grant| grant.devices.contains(&node)));
            let shares: Vec<Option<u64>> = holders.map(|record| record.request.share_mib).collect();
            let sum: Option<u64> = shares.iter().copied().sum();
            assert!(shares.len() < 2 || sum.is_some_and(|sum| sum <= MEMORY_MIB), "{node} has the holders {shares:?}");
        }
        for user in (0..3).map(|user| Owner::user(&user.to_string())) {
            let held: usize =
                holding().filter(|record| record.owner.as_ref() == Some(&user)).map(|record| record.gpus.len()).sum();
            assert!(held <= 5);
        }
        for record in holding() {
            assert_eq!(BTreeSet::from_iter(record.gpus.iter().map(|grant| &grant.id)).len(), record.request.count());
        }
    }
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn no_sequence_of_events_gives_a_gpu_two_owners_or_starves_the_queue(events in prop::collection::vec(any_event(), 0..60)) {
        let mut world = World { ledger: ledger(Quota { max_gpus: Some(5), ..Quota::default() }), found: (0..CARDS).map(gpu).collect(), seconds: 0 };
        for (serial, event) in events.into_iter().enumerate() {
            world.take(serial, event);
            world.check();
        }
        // With every card back and every job ending in its turn, the whole queue is served.
        world.take(0, Event::Discover(vec![(true, false); CARDS as usize]));
        (0..CARDS as usize).for_each(|index| world.take(0, Event::Cordon(index, false)));
        while let Some(id) = world.pick(0, &[Phase::Preparing, Phase::Active, Phase::Releasing]) {
            world.ledger.finish_release(&id, None, at(0));
            world.take(0, Event::Wait(0));
            world.check();
        }
        let names_a_lost_id = |record: &Record| record.wanted.iter().flatten().any(|id| id.as_str().contains("new"));
        prop_assert!(world.ledger.queue().all(|id| names_a_lost_id(world.ledger.record(id).unwrap())));
        prop_assert!(world.ledger.book.holders.is_empty());
    }
}

#[test]
fn an_entry_that_only_its_own_quota_blocks_holds_nobody_up() {
    let mut ledger = ledger(Quota { max_gpus: Some(4), ..Quota::default() });
    assert_eq!(admit(&mut ledger, 0, 0, queued(4), at(0)), Ok(Phase::Preparing));
    assert_eq!(admit(&mut ledger, 1, 0, queued(3), at(0)), Ok(Phase::Queued));
    assert_eq!(admit(&mut ledger, 2, 1, Request::gpus(1), at(0)), Ok(Phase::Preparing));
    assert_eq!(admit(&mut ledger, 3, 1, queued(2), at(0)), Ok(Phase::Queued));
    assert_eq!(admit(&mut ledger, 4, 2, Request::gpus(1), at(0)), Err(Code::InsufficientGpus));
}

#[test]
fn the_limits_on_live_allocations_hold() {
    let mut ledger = ledger(Quota::default());
    for n in 0..4096 {
        assert_eq!(admit(&mut ledger, n, (n / 256) as u8, Request::gpus(0), at(0)), Ok(Phase::Preparing));
        if n == 255 {
            assert_eq!(admit(&mut ledger, 9000, 0, Request::gpus(0), at(0)), Err(Code::LimitReached));
        }
    }
    assert_eq!(admit(&mut ledger, 9000, 99, Request::gpus(0), at(0)), Err(Code::LimitReached));
    ledger.finish_release(&id(0), None, at(0));
    assert_eq!(admit(&mut ledger, 9000, 0, Request::gpus(0), at(0)), Ok(Phase::Preparing));
}

#[test]
fn deadlines_ignore_the_wall_clock_and_outlast_a_release() {
    let mut ledger = ledger(Quota::default());
    let request = Request { lease_seconds: Some(10), time_limit_seconds: Some(15), ..Request::gpus(1) };
    admit(&mut ledger, 0, 0, request, at(0)).unwrap();
    ledger.activate(&id(0), at(0));
    ledger.expire(Now { wall: jiff::Timestamp::MAX, ..at(9) });
    ledger.renew(&id(0), at(9)).unwrap();
    ledger.release(&id(0), ReleaseReason::Requested, None, at(9));
    ledger.expire(at(14));
    assert_eq!(ledger.record(&id(0)).unwrap().kill, None);
    ledger.expire(at(15));
    let record = ledger.record(&id(0)).unwrap();
    assert_eq!(
        (record.release_reason, record.kill),
        (Some(ReleaseReason::TimeLimit), Some(Kill { at: at(16).uptime }))
    );
}

#[test]
fn no_device_number_is_trusted_in_another_boot() {
    let mut stock = Stock::clone(&ledger(Quota::default()).stock);
    stock.boot_id = "earlier".into();
    stock.cards[0].cordon = Some(Cordon { reason: None });
    let mut ledger = empty(Quota::default());
    ledger.restore_stock(stock);
    discover(&mut ledger, &[Gpu { devices: gpu(5).devices, ..gpu(0) }]);
    let cards = &ledger.stock.cards;
    assert_eq!((cards.len(), cards[0].cordon.is_some(), &cards[0].gpu.devices), (6, true, &gpu(5).devices));
    assert!(cards[1..].iter().all(|card| card.missing && card.gpu.devices.is_empty()));
}

#[test]
fn a_destroyed_slice_takes_its_cordon_with_it() {
    let slice = |n: u32| Gpu { parent: Some(GpuId::new("GPU-whole")), pci_address: gpu(0).pci_address, ..gpu(n) };
    let mut ledger = empty(Quota::default());
    discover(&mut ledger, &[slice(1), slice(2)]);
    ledger.cordon(0, Cordon { reason: None });
    discover(&mut ledger, &[slice(2)]);
    assert_eq!(ledger.stock.cards, [Card::new(slice(2))]);
}

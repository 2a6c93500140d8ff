//! Reservations. Nobody else starts a job on their GPUs that could still run when they begin. A job that is
//! running already is left alone.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};

use crate::ledger::{Answer, Effect, Ledger, NodeState, Notice, ReservationCall};
use crate::model::{AllocationId, Code, GpuId, Now, Record, Refusal, Reservation, words};

const MAX_RESERVATIONS: usize = 256;
/// A caller's "now" may be this far behind the agent's.
const CLOCK_SLACK: SignedDuration = SignedDuration::from_mins(1);

impl Ledger {
    pub(in crate::ledger) fn take_reservation(&mut self, call: ReservationCall) {
        let ReservationCall { ticket, caller, id, wanted } = call;
        let outcome = caller.may_administer("change a reservation").and_then(|()| match wanted {
            Some((reservation, gpu_names)) => self.reserve(&id, reservation, gpu_names),
            None => {
                let removed = Arc::make_mut(&mut self.node.inventory).reservations.remove(&id);
                removed
                    .map(|it| (it, true))
                    .ok_or_else(|| Code::NotFound.because(format!("there is no reservation {id}")))
            }
        });
        if matches!(outcome, Ok((_, true))) {
            self.queue_may_move = true;
            self.effects.push(Effect::Publish(Notice::Info(
                None,
                format!("{} changes the reservation {id}", caller.owner.in_words()),
            )));
        }
        self.reply(
            ticket,
            outcome.map(|(reservation, is_new)| Answer::Reservation { reservation: reservation.into(), is_new }),
        );
    }

    fn reserve(
        &mut self,
        id: &AllocationId,
        mut new: Reservation,
        gpu_names: Option<Vec<String>>,
    ) -> Result<(Reservation, bool), Refusal> {
        let (all, now) = (&self.node.inventory.reservations, self.now.wall);
        match all.get(id) {
            Some(old) if old.request == new.request => return Ok((old.clone(), false)),
            Some(_) => {
                return Err(Code::IdInUse.because(format!(
                    "the reservation {id} exists already, with other values; remove it first, or choose another name"
                )));
            }
            None => {}
        }
        let (from, until) = (new.request.from.unwrap_or(now), new.request.until);
        if now.duration_since(from) > CLOCK_SLACK || until <= now {
            let (verb, at) = if until <= now { ("end", until) } else { ("begin", from) };
            let [at, now] = [at, now].map(words::time);
            return Err(Code::InvalidRequest
                .because(format!("the reservation would {verb} at {at}, which is in the past; it is {now} now")));
        }
        if until <= from {
            let [from, until] = [from, until].map(words::time);
            return Err(Code::InvalidRequest
                .because(format!("the reservation would end at {until}, which is not after its start at {from}")));
        }
        if all.len() >= MAX_RESERVATIONS {
            return Err(Code::LimitReached.because(format!(
                "this host has {MAX_RESERVATIONS} reservations, which is the limit; remove one first"
            )));
        }
        if !self.storage.is_working {
            return Err(crate::ledger::unavailable("a reservation could not be kept; see the node's warnings"));
        }
        new.from = from;
        new.gpus = self.node.choose_for(&new, gpu_names, self.now)?;
        Arc::make_mut(&mut self.node.inventory).reservations.insert(id.clone(), new.clone());
        Ok((new, true))
    }

    pub(in crate::ledger) fn drop_past_reservations(&mut self) {
        let is_over = |reservation: &Reservation| reservation.request.until <= self.now.wall;
        if self.node.inventory.reservations.values().any(is_over) {
            Arc::make_mut(&mut self.node.inventory).reservations.retain(|_, reservation| !is_over(reservation));
            self.queue_may_move = true;
        }
    }
}

impl NodeState {
    /// By count, it takes GPUs that are in service and free in time, and of those the last.
    fn choose_for(&self, new: &Reservation, gpu_names: Option<Vec<String>>, now: Now) -> Result<Vec<GpuId>, Refusal> {
        let clash = |gpu: &GpuId| {
            let mut others = self.inventory.reservations.iter();
            others.find(|(_, other)| other.gpus.contains(gpu) && other.overlaps(new.from, new.request.until))
        };
        let mut gpus = match gpu_names {
            Some(names) => self.resolve_all(&names)?,
            None => {
                let (mut offered, count) = (self.offered(), new.request.gpu_count.unwrap_or(0) as usize);
                if count > offered.len() {
                    let detail = format!(
                        "the reservation is for {}, and this host has only {}",
                        words::gpus(count),
                        offered.len()
                    );
                    return Err(Code::Unsatisfiable.because(detail));
                }
                let lead = new.from.duration_since(now.wall).try_into().unwrap_or_default();
                offered.reverse();
                offered.sort_by_key(|known| {
                    (
                        clash(&known.gpu.id).is_some(),
                        Reverse(self.withheld(known).is_empty()),
                        self.free_in(known, now, false).max(lead),
                    )
                });
                offered.iter().take(count).map(|known| known.gpu.id.clone()).collect()
            }
        };
        if let Some((id, other)) = gpus.iter().find_map(clash) {
            return Err(Code::InsufficientGpus
                .because(format!("it overlaps {}; choose other GPUs or another time", describe(id, other))));
        }
        gpus.sort_by_key(|id| self.inventory.gpus.iter().position(|known| known.gpu.id == *id));
        Ok(gpus)
    }

    /// A reservation for others that this allocation could run into on a GPU, if it ran from `from` for `limit`.
    pub(in crate::ledger) fn reservation_against(
        &self,
        record: &Record,
        gpu: &GpuId,
        from: Timestamp,
        limit: Option<Duration>,
    ) -> Option<(&AllocationId, &Reservation)> {
        let until = limit.and_then(|limit| from.checked_add(limit).ok()).unwrap_or(Timestamp::MAX);
        let is_against =
            |it: &Reservation| it.overlaps(from, until) && it.gpus.contains(gpu) && !it.is_for(record.owner.as_ref());
        self.inventory.reservations.iter().filter(|(_, it)| is_against(it)).min_by_key(|(_, it)| it.from)
    }

    pub(in crate::ledger) fn describe_reservation(&self, id: &AllocationId) -> String {
        self.inventory.reservations.get(id).map(|reservation| describe(id, reservation)).unwrap_or_default()
    }
}

fn describe(id: &AllocationId, Reservation { request, gpus, from, .. }: &Reservation) -> String {
    let reason = request.reason.as_ref().map(|reason| format!(" ({reason})")).unwrap_or_default();
    format!(
        "the reservation {id}{reason}, which has {} from {} until {}",
        words::gpus(gpus.len()),
        words::time(*from),
        words::time(request.until)
    )
}

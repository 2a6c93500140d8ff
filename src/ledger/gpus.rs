//! Taking what is about the GPUs to the inventory, and what follows from that to the other parts.

use std::time::Duration;

use super::{Answer, CordonRequest, DriverReport, GpuRound, Ledger, Notice, ReservationCall, accounts, unavailable};
use crate::model::{AllocationId, Cause, Discovery, Refusal, Reservation};

impl Ledger {
    /// All in one event, so that the queue gets no GPU before its faults and strays are known.
    pub(super) fn on_gpu_poll(&mut self, round: GpuRound) {
        if let Some(ticket) = round.uncordon {
            self.node.inventory.uncordon(ticket);
        }
        if !self.node.inventory.has_found(&round.discovery) || round.uncordon.is_some() {
            let before = self.node.inventory.discovery().clone();
            self.on_discovery(round.discovery);
            if *self.node.inventory.discovery() != before {
                self.repair_all();
            }
        }
        self.on_readings(round.report, round.began);
        if let Some(ticket) = round.uncordon {
            self.node.inventory.answer_uncordon(ticket, &mut self.out);
        }
    }

    pub(super) fn on_discovery(&mut self, found: Discovery) {
        for (old, new) in self.node.inventory.on_discovery(found, &mut self.out) {
            self.allocations().rename_wanted(&old, &new);
            self.node.jobs.rename_wanted(&old, &new);
        }
        self.follow_gpus();
    }

    /// Makes the grants and the inventory agree on which GPU is which.
    pub(super) fn follow_gpus(&mut self) {
        self.allocations().follow_gpus();
        self.node.inventory.update_aliases(&self.node.records);
    }

    /// For a round that `began` at this uptime.
    pub(super) fn on_readings(&mut self, report: DriverReport, began: Duration) {
        let now = self.now();
        self.node.inventory.on_readings(report, began, &self.node.records, &mut self.out);
        for id in self.node.accounts.police_shares(&self.node.inventory, &self.node.records) {
            let grace = self.allocations().own_grace(&id);
            self.allocations().end(&id, Cause::OverShare, Some(grace));
        }
        let last_round = self.node.accounts.begin_round(now);
        for (id, measured) in accounts::measure(&self.node, last_round, began, now, &mut self.storage) {
            self.allocations().set_measured(&id, measured);
        }
        for id in self.node.accounts.warn_of_idleness(&self.node.records, &self.node.policy, now, &mut self.out) {
            self.allocations().announce(&id);
        }
    }

    pub(super) fn on_cordon_request(&mut self, request: &CordonRequest) {
        if let Err(refusal) = self.node.inventory.on_cordon_request(request, &self.node.records, &mut self.out) {
            self.out.reply(request.ticket, Err(refusal));
        }
    }

    pub(super) fn on_reservation_call(&mut self, call: ReservationCall) {
        let ReservationCall { ticket, caller, id, wanted } = call;
        let result = caller.may_administer("change a reservation").and_then(|()| match wanted {
            Some((reservation, gpu_names)) => self.reserve(&id, reservation, gpu_names),
            None => Ok((self.node.inventory.unreserve(&id)?, true)),
        });
        if matches!(result, Ok((_, true))) {
            self.out.publish(Notice::Info(None, format!("{} changes the reservation {id}", caller.owner.in_words())));
        }
        self.out.reply(
            ticket,
            result.map(|(reservation, is_new)| Answer::Reservation { reservation: reservation.into(), is_new }),
        );
    }

    /// Also gives whether it is new.
    fn reserve(
        &mut self,
        id: &AllocationId,
        mut new: Reservation,
        gpu_names: Option<Vec<String>>,
    ) -> Result<(Reservation, bool), Refusal> {
        let now = self.now();
        if let Some(same) = self.node.inventory.check_reservation(id, &new.request, now.wall)? {
            return Ok((same, false));
        }
        if !self.storage.is_working() {
            return Err(unavailable("a reservation could not be kept; see the node's warnings"));
        }
        new.from = new.request.from.unwrap_or(now.wall);
        new.gpus = match gpu_names {
            Some(names) => self.node.inventory.resolve_all(&names)?,
            None => self.node.gpus_to_reserve(&new, now)?,
        };
        Ok((self.node.inventory.reserve(id, new)?, true))
    }
}

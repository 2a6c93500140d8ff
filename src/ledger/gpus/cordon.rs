//! Cordons. One takes effect at once, and an uncordon only together with a fresh look at the GPUs: what was
//! known of them may be from before a fault, or from before the driver was let go.

use std::sync::Arc;

use crate::ledger::{Answer, CordonRequest, Effect, HostEffect, Ledger, NodeState, Notice, Ticket};
use crate::model::{AllocationId, Cordon, Drain, GpuId, KnownGpu, Refusal, ReleaseReason};

/// An uncordon that waits for its look.
pub(super) enum Uncordon {
    Node,
    /// As it was when the uncordon was asked for.
    Gpu(usize, Box<KnownGpu>),
}

impl Ledger {
    pub(in crate::ledger) fn take_cordon(&mut self, request: CordonRequest) {
        if let Err(refusal) = self.try_cordon(&request) {
            self.reply(request.ticket, Err(refusal));
        }
    }

    fn try_cordon(&mut self, request: &CordonRequest) -> Result<(), Refusal> {
        let CordonRequest { ticket, caller, gpu, cordon } = request;
        caller.may_administer("cordon or uncordon")?;
        let index = gpu.as_ref().map(|name| self.node.resolve(name)).transpose()?;
        let what = index.map_or_else(|| "the node".to_owned(), |index| format!("GPU {index}"));
        let verb = if cordon.is_some() { "cordons" } else { "uncordons" };
        let reason = cordon.as_ref().and_then(|cordon| cordon.reason.as_ref()).map(|reason| format!(": {reason}"));
        let text = format!("{} {verb} {what}{}", caller.owner.in_words(), reason.unwrap_or_default());
        self.effects.push(Effect::Publish(Notice::Info(None, text)));
        if cordon.is_none() {
            let gpu = index.map(|index| Uncordon::Gpu(index, self.node.inventory.gpus[index].clone().into()));
            let hold_driver = gpu.is_none() || !self.node.is_drained();
            self.polling.uncordons.insert(*ticket, gpu.unwrap_or(Uncordon::Node));
            self.effects.push(Effect::Host(HostEffect::PollGpus { uncordon: *ticket, hold_driver }));
            return Ok(());
        }
        let inventory = Arc::make_mut(&mut self.node.inventory);
        *index.map_or(&mut inventory.cordon, |index| &mut inventory.gpus[index].cordon) = cordon.clone();
        let answer = index.map_or(Answer::Done, |index| Answer::Gpu(index, inventory.gpus[index].clone().into()));
        // Whoever waited for that GPU no longer holds up the others.
        self.queue_may_move = true;
        self.reply(*ticket, Ok(answer));
        Ok(())
    }

    /// Ends the jobs that are still on the GPUs of a drain whose time has come.
    pub(in crate::ledger) fn end_drained_jobs(&mut self) {
        let mut orders: Vec<(AllocationId, Drain, String)> = Vec::new();
        for (known, cordon, drain) in self.node.drains().filter(|(_, _, drain)| drain.at <= self.now.wall) {
            let deadline = self.now.plus(drain.grace).uptime;
            let holders = self.node.holders(known).filter_map(|(id, _)| self.node.record(id));
            for record in holders.filter(|record| record.is_fenced() && record.kill_at().is_none_or(|at| at > deadline))
            {
                let why = cordon.reason.as_ref().map_or(".".into(), |reason| format!(": {reason}"));
                orders.push((
                    record.id.clone(),
                    drain.clone(),
                    format!("Ended by {}, who drained its GPU{why}", drain.by),
                ));
            }
        }
        for (id, drain, detail) in orders {
            self.begin_release_because(&id, ReleaseReason::Drained, Some(drain.grace), Some(detail));
        }
    }

    /// That of a GPU also clears its faults, and forgets it if it is missing. That of the node leaves those.
    pub(super) fn uncordon(&mut self, uncordon: &Uncordon) {
        let Uncordon::Gpu(_, before) = uncordon else { return Arc::make_mut(&mut self.node.inventory).cordon = None };
        let mut gpus = self.node.inventory.gpus.clone();
        gpus.retain(|known| known.gpu.id != before.gpu.id || !known.missing);
        for known in gpus.iter_mut().filter(|known| known.gpu.id == before.gpu.id) {
            (known.cordon, known.fault, known.condition) = (None, None, None);
        }
        self.node.set_gpus(gpus);
    }

    pub(super) fn answer_uncordon(&mut self, ticket: Ticket, uncordon: Uncordon) {
        let find = |id: &GpuId| self.node.inventory.gpus.iter().enumerate().find(|(_, known)| known.gpu.id == *id);
        let answer = match uncordon {
            Uncordon::Node => Answer::Done,
            Uncordon::Gpu(index, before) => match find(&before.gpu.id) {
                Some((index, known)) => Answer::Gpu(index, known.clone().into()),
                None => Answer::Gpu(index, before),
            },
        };
        self.reply(ticket, Ok(answer));
    }
}

impl NodeState {
    /// Each GPU with a cordon, its own or the node's, that is to end its jobs.
    pub(in crate::ledger) fn drains(&self) -> impl Iterator<Item = (&KnownGpu, &Cordon, &Drain)> {
        self.inventory.gpus.iter().flat_map(|known| {
            known
                .cordon
                .iter()
                .chain(&self.inventory.cordon)
                .filter_map(move |cordon| Some((known, cordon, cordon.drain.as_ref()?)))
        })
    }
}

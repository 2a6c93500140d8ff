//! What readings say of the GPUs themselves: which are unfit for jobs, and which are only second best.

use std::sync::Arc;

use super::Ledger;
use crate::model::{Card, Condition, Fault, GpuId, Health, Reading, Readings, Warning, Withheld, WithheldReason};

/// Why a GPU is granted only when no other will do. The lesser comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Drawback {
    Display,
    /// More than a quarter of its memory is used by no process. This is how much, in GiB.
    MemoryInUse(u64),
}

impl Drawback {
    fn of(card: &Card, reading: &Reading) -> Option<Self> {
        match reading.unowned_memory_mib.zip(card.gpu.memory_mib) {
            Some((unowned, all)) if unowned > all / 4 => Some(Self::MemoryInUse(unowned.div_ceil(1024))),
            _ => reading.drives_display.then_some(Self::Display),
        }
    }
}

impl Ledger {
    /// Takes up a round of readings. Returns the GPUs that were healthy until now, each with its fault.
    pub(crate) fn observe_readings(&mut self, readings: &Readings) -> Vec<(GpuId, Fault)> {
        let drawback = |card: &Card| Some((card.gpu.id.clone(), Drawback::of(card, readings.get(&card.gpu.id)?)?));
        self.drawbacks = Arc::new(self.stock.cards.iter().filter_map(drawback).collect());
        self.update_health(|card| {
            let reading = readings.get(&card.gpu.id);
            record_fault(card, reading);
            card.condition = match reading.map_or(&Health::Unknown, |reading| &reading.health) {
                Health::Unknown => card.condition.take().map(|last| Condition { is_confirmed: false, ..last }),
                Health::Fit => None,
                Health::Unfit(fault) => Some(Condition { fault: fault.clone(), is_confirmed: true }),
            };
        })
    }

    /// The same for the faults alone, which the driver may report when it is asked for something else.
    pub(crate) fn observe_faults(&mut self, readings: &Readings) -> Vec<(GpuId, Fault)> {
        self.update_health(|card| record_fault(card, readings.get(&card.gpu.id)))
    }

    fn update_health(&mut self, update: impl FnMut(&mut Card)) -> Vec<(GpuId, Fault)> {
        let mut cards = self.stock.cards.clone();
        cards.iter_mut().for_each(update);
        let were_healthy = cards.iter().zip(&self.stock.cards).filter(|(_, before)| !before.is_unhealthy());
        let new = were_healthy.filter_map(|(card, _)| Some((card.gpu.id.clone(), worst_fault(card)?))).collect();
        if cards != self.stock.cards {
            Arc::make_mut(&mut self.stock).cards = cards;
        }
        new
    }

    pub(super) fn unhealthy(&self, card: &Card) -> Option<Withheld> {
        let fault = worst_fault(card)?;
        let index = self.stock.cards.iter().position(|other| other.gpu.id == card.gpu.id);
        let fix = fault.advice(index.filter(|_| card.fault.is_some()));
        Some(Withheld {
            remedy: Some(fault.remedy),
            fix: Some(fix),
            ..Withheld::new(WithheldReason::Unhealthy, Some(fault.detail))
        })
    }

    pub(super) fn memory_warnings(&self) -> impl Iterator<Item = Warning> {
        let offered = self.stock.cards.iter().enumerate().filter(|(_, card)| card.excluded.is_none());
        offered.filter_map(|(index, card)| {
            let Drawback::MemoryInUse(gib) = self.drawbacks.get(&card.gpu.id)? else { return None };
            let detail =
                format!("GPU {index} has about {gib} GiB of memory in use by no process, so it is granted last");
            Some(Warning::new("memory_in_use", detail))
        })
    }
}

fn record_fault(card: &mut Card, reading: Option<&Reading>) {
    let new = reading.and_then(|reading| reading.fault.clone());
    card.set_recorded_fault(Fault::worst(card.recorded_fault().into_iter().chain(new)));
}

fn worst_fault(card: &Card) -> Option<Fault> {
    Fault::worst(card.recorded_fault().into_iter().chain(card.condition.clone().map(|condition| condition.fault)))
}

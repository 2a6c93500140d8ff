//! The node's GPUs as they come, go and are withheld.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::{Ledger, Offer};
use crate::model::{
    AllocationId, Card, Code, Cordon, Fault, Gpu, GpuId, Links, Refusal, Stock, Withheld, WithheldReason, cards_named,
};

impl Ledger {
    /// Takes up what an earlier run knew. Discovery has to follow.
    pub(crate) fn restore_stock(&mut self, mut stock: Stock) {
        if stock.boot_id != self.terms.boot_id {
            stock.cards.iter_mut().for_each(|card| card.gpu.devices.clear());
            stock.boot_id = self.terms.boot_id.clone();
        }
        // The store may open late, after an operator has cordoned something.
        for card in self.stock.cards.iter().filter(|card| card.cordon.is_some() || card.is_unhealthy()) {
            stock.cards.retain(|stored| stored.gpu.id != card.gpu.id);
            stock.cards.push(card.clone());
        }
        stock.cordon = self.stock.cordon.clone().or(stock.cordon);
        self.stock = Arc::new(stock);
    }

    /// Takes up what discovery found. Cordons, faults and holders follow the card.
    pub(crate) fn discover(&mut self, found: &[Gpu], links: &Links, offer: Offer) {
        let known = &self.stock.cards;
        let is_found = |id: &GpuId| found.iter().any(|gpu| gpu.id == *id);
        let mut cards: Vec<Card> = Vec::new();
        for gpu in found {
            let same = known.iter().find(|card| card.gpu.id == gpu.id);
            let former = || known.iter().filter(|card| !is_found(&card.gpu.id) && succeeds(gpu, &card.gpu));
            let mut card = Card::new(gpu.clone());
            // A slice that was there all along takes nothing over from a sibling that has gone.
            for old in same.into_iter().chain(former().filter(|_| same.is_none())) {
                card.cordon = card.cordon.or_else(|| old.cordon.clone());
                card.set_recorded_fault(Fault::worst(card.recorded_fault().into_iter().chain(old.recorded_fault())));
                card.condition = card.condition.or_else(|| old.condition.clone());
            }
            // A driver forgets a UUID while nobody has the card open.
            let in_same_slot = same.filter(|old| gpu.pci_address.is_some() && old.gpu.pci_address == gpu.pci_address);
            card.gpu.uuid = card.gpu.uuid.or_else(|| in_same_slot?.gpu.uuid.clone());
            cards.push(card);
        }
        for old in known {
            let gone = !is_found(&old.gpu.id) && !found.iter().any(|gpu| succeeds(gpu, &old.gpu));
            // Without a PCI address it was declared or simulated, and the settings have dropped it.
            if gone && old.gpu.pci_address.is_some() {
                let mut card = Card { missing: true, ..old.clone() };
                card.gpu.devices.retain(|device| !found.iter().any(|gpu| gpu.devices.contains(device)));
                let place = cards.iter().position(|other| other.gpu.pci_address > card.gpu.pci_address);
                cards.insert(place.unwrap_or(cards.len()), card);
            }
        }
        (self.links, self.offer) = (Arc::new(links.clone()), Arc::new(offer));
        self.restock(cards);
    }

    /// Installs `cards`, and derives all that depends on their order and their nodes.
    fn restock(&mut self, mut cards: Vec<Card>) {
        self.offer.apply(&mut cards);
        Arc::make_mut(&mut self.stock).cards = cards;
        self.follow_cards();
    }

    /// Gives each grant its card's present index and nodes. A grant whose id is no longer known
    /// keeps its nodes, and holds whichever cards have them now.
    pub(super) fn follow_cards(&mut self) {
        let mut cards = self.stock.cards.clone();
        cards.iter_mut().for_each(|card| card.aliases.clear());
        let holders: BTreeSet<AllocationId> =
            self.book.holders.values().flat_map(|holders| holders.keys()).cloned().collect();
        for id in holders {
            self.book.update(&id, |record| {
                for grant in &mut record.gpus {
                    if let Some(index) = cards.iter().position(|card| card.gpu.id == grant.id) {
                        let gpu = &cards[index].gpu;
                        (grant.index, grant.devices, grant.uuid) =
                            (index as u32, gpu.devices.clone(), gpu.uuid.clone());
                        continue;
                    }
                    for card in &mut cards {
                        if card.gpu.devices == grant.devices && !card.gpu.provisional {
                            grant.uuid = card.gpu.uuid.clone().or_else(|| Some(card.gpu.id.clone()));
                        }
                        let overlaps = card.gpu.devices.iter().any(|device| grant.devices.contains(device));
                        if overlaps && !card.aliases.contains(&grant.id) {
                            card.aliases.push(grant.id.clone());
                        }
                    }
                }
            });
        }
        if cards != self.stock.cards {
            Arc::make_mut(&mut self.stock).cards = cards;
        }
    }

    /// Each holder, and its share in MiB.
    pub(crate) fn holders<'a>(&'a self, card: &'a Card) -> impl Iterator<Item = (&'a AllocationId, Option<u64>)> {
        let ids = std::iter::once(&card.gpu.id).chain(&card.aliases);
        ids.filter_map(|id| self.book.holders.get(id)).flatten().map(|(id, share)| (id, *share))
    }

    pub(crate) fn is_held(&self, card: &Card) -> bool {
        self.holders(card).next().is_some()
    }

    pub(crate) fn withheld(&self, card: &Card) -> Vec<Withheld> {
        let cordon = card.cordon.as_ref().or(self.stock.cordon.as_ref());
        let because = |reason: WithheldReason, detail: String| Withheld::new(reason, Some(detail));
        let reasons = [
            card.excluded.map(|exclusion| because(WithheldReason::Excluded, exclusion.to_string())),
            cordon.map(|cordon| Withheld::new(WithheldReason::Cordoned, cordon.reason.clone())),
            self.unhealthy(card),
            self.stray(card).map(|stray| because(WithheldReason::Busy, format!("process {} is using it", stray.pid))),
            card.missing.then(|| because(WithheldReason::Missing, "the driver no longer lists it".to_owned())),
        ];
        reasons.into_iter().flatten().collect()
    }

    /// Cordoned and empty: the driver may go.
    pub(crate) fn is_drained(&self) -> bool {
        self.stock.cordon.is_some() && self.book.holders.is_empty()
    }

    /// The index of the one GPU that `name` fits.
    pub(crate) fn resolve(&self, name: &str) -> Result<usize, Refusal> {
        match cards_named(&self.stock.cards, name)[..] {
            [index] => Ok(index),
            [] => Err(Code::NotFound.because(format!("the node has no GPU {name:?}"))),
            _ => Err(Code::InvalidRequest.because(format!("{name:?} fits several GPUs: give a whole id, or an index"))),
        }
    }

    pub(super) fn resolve_all(&self, names: &[String]) -> Result<Vec<GpuId>, Refusal> {
        let mut ids = Vec::new();
        for name in names {
            let index = self.resolve(name).map_err(|refusal| match refusal.code {
                Code::NotFound => Code::Unsatisfiable.because(refusal.detail),
                _ => refusal,
            })?;
            let id = &self.stock.cards[index].gpu.id;
            if ids.contains(id) {
                return Err(Code::InvalidRequest.because(format!("gpu_ids names GPU {index} twice")));
            }
            ids.push(id.clone());
        }
        Ok(ids)
    }

    pub(crate) fn cordon(&mut self, index: usize, cordon: Cordon) {
        Arc::make_mut(&mut self.stock).cards[index].cordon = Some(cordon);
    }

    /// Clears a cordon and a fault that the driver no longer reports, and forgets a card that is missing.
    pub(crate) fn uncordon(&mut self, index: usize) {
        let mut cards = self.stock.cards.clone();
        let card = &mut cards[index];
        card.cordon = None;
        card.set_recorded_fault(None);
        card.condition.take_if(|condition| !condition.is_confirmed);
        if card.missing {
            cards.remove(index);
        }
        self.restock(cards);
    }

    /// The cards' own cordons and faults stay as they are.
    pub(crate) fn cordon_node(&mut self, cordon: Option<Cordon>) {
        Arc::make_mut(&mut self.stock).cordon = cordon;
    }
}

/// Whether `new` is the hardware that was `old`: renamed, replaced in its slot, or divided anew.
fn succeeds(new: &Gpu, old: &Gpu) -> bool {
    let package = |gpu: &Gpu| gpu.parent.clone().unwrap_or_else(|| gpu.id.clone());
    (new.pci_address.is_some() && new.pci_address == old.pci_address) || package(new) == package(old)
}

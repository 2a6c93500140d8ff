//! Which of the node's GPUs are for jobs at all.

use super::Ledger;
use crate::model::{Card, Exclusion, GpuKind, Warning, cards_or_slices_named};

/// What the settings of `[gpus]` say of that.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Offer {
    pub enabled: bool,
    pub exclude: Vec<String>,
    pub include: Vec<String>,
    pub limit: Option<usize>,
}

impl Offer {
    /// Gives each card its reason for being excluded, or none.
    pub(super) fn apply(&self, cards: &mut [Card]) {
        let (excluded, mut offered) = (named(cards, &self.exclude), 0);
        let for_desktop = self.desktop_adapters(cards);
        for (index, card) in cards.iter_mut().enumerate() {
            card.excluded = if !self.enabled {
                Some(Exclusion::Setting("gpus.enabled"))
            } else if excluded.contains(&index) {
                Some(Exclusion::Setting("gpus.exclude"))
            } else if for_desktop.contains(&index) {
                Some(Exclusion::NotDedicated(card.gpu.kind))
            } else if card.gpu.lacks_slices {
                Some(Exclusion::NoMigSlice)
            } else if card.missing {
                None
            } else {
                offered += 1;
                self.limit.is_some_and(|limit| offered > limit).then_some(Exclusion::Setting("gpus.limit"))
            };
        }
    }

    /// A dedicated GPU that is missing counts too: jobs that wait for it have no use for a console.
    fn desktop_adapters(&self, cards: &[Card]) -> Vec<usize> {
        let is_dedicated = |index: &usize| cards[*index].gpu.kind == GpuKind::Dedicated;
        let (dedicated, mut others): (Vec<usize>, Vec<usize>) = (0..cards.len()).partition(is_dedicated);
        others.retain(|index| !dedicated.is_empty() && !named(cards, &self.include).contains(index));
        others
    }
}

fn named(cards: &[Card], names: &[String]) -> Vec<usize> {
    names.iter().flat_map(|name| cards_or_slices_named(cards, name)).collect()
}

impl Ledger {
    /// The cards that are not excluded. Missing ones come last, and only as far as `gpus.limit` has room.
    pub(crate) fn offered(&self) -> Vec<&Card> {
        let mut cards: Vec<&Card> = self.stock.cards.iter().filter(|card| card.excluded.is_none()).collect();
        cards.sort_by_key(|card| card.missing);
        cards.truncate(self.offer.limit.unwrap_or(usize::MAX));
        cards
    }

    /// The integrated and virtual adapters that are left to logins, since the host has better GPUs for jobs.
    pub(crate) fn desktop_adapters(&self) -> impl Iterator<Item = &Card> {
        self.offer.desktop_adapters(&self.stock.cards).into_iter().map(|index| &self.stock.cards[index])
    }

    pub(crate) fn warnings(&self) -> impl Iterator<Item = Warning> {
        self.unmatched("exclude", &self.offer.exclude)
            .chain(self.unmatched("include", &self.offer.include))
            .chain(self.memory_warnings())
    }

    /// A name that fits nothing is most likely a typing error.
    fn unmatched(&self, key: &'static str, names: &[String]) -> impl Iterator<Item = Warning> {
        let unmatched = names.iter().filter(|name| cards_or_slices_named(&self.stock.cards, name).is_empty());
        unmatched
            .map(move |name| Warning::new(&format!("{key}_unmatched"), format!("{name:?} in gpus.{key} fits no GPU")))
    }
}

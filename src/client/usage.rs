//! The routes for operators.

use reqwest::Method;

use super::{Client, Error};
use crate::wire::{Links, Period, Usage};

impl Client {
    /// How well each pair of GPUs is linked.
    pub fn links(&self) -> Result<Links, Error> {
        self.call(self.route(Method::GET, &["links"]))
    }

    /// GPU time by owner.
    pub fn usage(&self, period: Period) -> Result<Usage, Error> {
        self.call(self.route(Method::GET, &["usage"]).query(&period))
    }
}

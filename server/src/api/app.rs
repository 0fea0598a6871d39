//! The state that all routes share.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use super::body_budget::Budget;
use super::options::ApiOptions;
use super::response_store::ResponseStore;
use crate::frontend::Frontend;

pub(super) struct App {
    pub(super) model: String,
    pub(super) options: ApiOptions,
    pub(super) started: i64,
    pub(super) frontend: Arc<Frontend>,
    pub(super) bodies: Budget,
    pub(super) responses: ResponseStore,
    /// How many requests have taken their seed from [`ApiOptions::seed`].
    pub(super) seeds_drawn: AtomicU64,
}

impl App {
    /// The names that the model answers to.
    pub(super) fn names(&self) -> impl Iterator<Item = &String> {
        std::iter::once(&self.model).chain(&self.options.other_names)
    }

    pub(super) fn serves(&self, name: &str) -> bool {
        self.names().any(|each| each == name)
    }
}

//! The state that all routes share.

use std::sync::Arc;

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
}

//! The state that all routes share.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};

use terrace_kvcache::Namespace;
use terrace_scheduler::{Limits, TokenId};

use super::body_budget::Budget;
use super::compiler::Compiler;
use super::options::ApiOptions;
use crate::chat::ChatFormat;
use crate::grammar::Grammars;
use crate::metrics::Metrics;
use crate::peer::Network;
use crate::worker::Worker;
use crate::{Recording, Tokenizer};

pub(super) struct App {
    pub(super) model: String,
    pub(super) options: ApiOptions,
    pub(super) started: i64,
    pub(super) tokenizer: Arc<Tokenizer>,
    pub(super) chat: ChatFormat,
    pub(super) grammars: Grammars,
    pub(super) limits: Limits,
    /// The most choices of one request.
    pub(super) max_choices: usize,
    pub(super) namespace: Namespace,
    pub(super) vocab: usize,
    pub(super) eos_tokens: Vec<TokenId>,
    pub(super) worker: Worker,
    pub(super) metrics: Arc<Metrics>,
    pub(super) recording: OnceLock<Recording>,
    pub(super) network: Option<Arc<Network>>,
    pub(super) on_loopback: OnceLock<bool>,
    pub(super) bodies: Budget,
    pub(super) compiler: Compiler,
    pub(super) draining: AtomicBool,
}

/// The most choices of one request: its prompts times `n`.
pub(super) const MAX_CHOICES: usize = 1024;

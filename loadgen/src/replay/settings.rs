//! What a user can choose about a replay.

use std::num::NonZeroU32;

use serde_json::{Map, Value};

use terrace_scheduler::Routing;

use crate::client::Connection;
use crate::prompt::{PromptFormat, SendText};
use crate::report::Targets;

/// What to ask of the server, and how to judge its answers.
#[derive(Clone, Default)]
pub struct Settings {
    /// The servers.
    pub connection: Connection,
    /// How a request's server is chosen among several.
    pub routing: Routing,
    /// Send the trace's own text, in place of made-up prompts of its lengths.
    pub send_text: Option<SendText>,
    /// The model to ask for. By default the first that the server lists.
    pub model: Option<String>,
    /// How prompts are sent to completions. By default as ids wherever those are known.
    pub prompt_format: Option<PromptFormat>,
    /// More fields for every request. Null removes one of ours.
    pub extra_body: Map<String, Value>,
    /// Send the answer's length as `max_completion_tokens`, in place of `max_tokens`.
    pub max_completion_tokens: bool,
    /// How many seconds a request may take. By default 600.
    pub timeout_s: Option<f64>,
    /// The size of the server's cache blocks. By default what its metrics say, or else 16.
    pub server_block_size: Option<NonZeroU32>,
    /// Makes the prompts the same in every run with this seed. By default no two runs share any.
    pub prompt_seed: Option<u64>,
    /// The latency targets.
    pub targets: Targets,
}

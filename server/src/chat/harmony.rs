//! The markers of Harmony, the format of gpt-oss (github.com/openai/harmony).
//!
//! An answer is a run of messages, each a header, `<|message|>`, a body and `<|end|>`. The header
//! names a channel, and for a call also a recipient, before or after the channel. The prompt has
//! the start of the first header, and the last message ends with a stop token.

pub(crate) const START: &str = "<|start|>";
pub(crate) const CHANNEL: &str = "<|channel|>";
pub(crate) const CONSTRAIN: &str = "<|constrain|>";
pub(crate) const MESSAGE: &str = "<|message|>";
pub(crate) const END: &str = "<|end|>";
/// The stop tokens after a call and after a final answer.
pub(super) const CALL: &str = "<|call|>";
pub(super) const RETURN: &str = "<|return|>";
pub(crate) const RECIPIENT: &str = "to=";
/// Where the client's tools are.
pub(crate) const NAMESPACE: &str = "functions.";

/// Reasoning.
pub(crate) const ANALYSIS: &str = "analysis";
/// Calls, and preambles that tell the user of them.
pub(crate) const COMMENTARY: &str = "commentary";
pub(crate) const FINAL: &str = "final";

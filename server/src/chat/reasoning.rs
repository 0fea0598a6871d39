//! The formats in which models reason.

use std::str::FromStr;

/// How a model sets its reasoning apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReasoningFormat {
    /// It does not, or its reasoning is left in the content.
    None,
    /// Between `<think>` and `</think>`.
    Think,
    /// Between `<|channel>thought` and `<channel|>`.
    Gemma4,
    /// In the `analysis` channel of Harmony.
    Harmony,
}

impl FromStr for ReasoningFormat {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name {
            "none" => Ok(Self::None),
            "qwen3" | "deepseek_r1" => Ok(Self::Think),
            "gemma4" => Ok(Self::Gemma4),
            "openai_gptoss" => Ok(Self::Harmony),
            _ => Err("expected qwen3, deepseek_r1, gemma4, openai_gptoss or none"),
        }
    }
}

/// The markers around reasoning.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Tags {
    pub(crate) open: &'static str,
    /// What follows `open`, and is no part of the reasoning.
    pub(super) label: Option<&'static str>,
    pub(crate) close: &'static str,
    /// Whether they are markers anywhere in an answer. Others are text once content has begun.
    pub(super) recur: bool,
}

pub(crate) const THINK: Tags =
    Tags { open: "<think>", label: None, close: "</think>", recur: false };
pub(crate) const THOUGHT_CHANNEL: Tags =
    Tags { open: "<|channel>", label: Some("thought\n"), close: "<channel|>", recur: true };
/// In the system turn, this asks Gemma 4 to reason.
const GEMMA_SWITCH: &str = "<|think|>";

/// Whether an answer begins with reasoning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Thinking {
    Never,
    /// The prompt asks for none, so a grammar allows none, but the model may still write the tags.
    Unasked(&'static Tags),
    /// If the model opens it.
    Optional(&'static Tags),
    /// The prompt has opened it.
    Open(&'static Tags),
    /// If the model chooses that channel.
    Harmony,
}

impl ReasoningFormat {
    pub(super) fn tags(self) -> Option<&'static Tags> {
        match self {
            Self::Think => Some(&THINK),
            Self::Gemma4 => Some(&THOUGHT_CHANNEL),
            Self::None | Self::Harmony => None,
        }
    }

    /// How the answer to this prompt begins.
    pub(crate) fn after(self, prompt: &str) -> Thinking {
        let Some(tags) = self.tags() else {
            return if self == Self::Harmony { Thinking::Harmony } else { Thinking::Never };
        };
        let end = prompt.trim_end();
        let is_closed = end.ends_with(tags.close);
        match self {
            _ if end
                .trim_end_matches(tags.label.unwrap_or_default().trim_end())
                .ends_with(tags.open) =>
            {
                Thinking::Open(tags)
            }
            Self::Gemma4 if is_closed || !prompt.contains(GEMMA_SWITCH) => Thinking::Unasked(tags),
            _ if is_closed => Thinking::Never,
            _ => Thinking::Optional(tags),
        }
    }
}

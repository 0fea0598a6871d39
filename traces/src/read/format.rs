//! The formats of trace files, and what is known of where a trace came from.

use std::fmt;

/// The formats that are told apart.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    /// Our own JSONL.
    Terrace,
    /// Mooncake's JSONL, with or without aiperf's sessions.
    Mooncake,
    /// Azure's LLM inference traces of 2023 and 2024.
    Azure,
    /// BurstGPT's CSV.
    BurstGpt,
    /// Qwen Bailian's JSONL.
    Bailian,
    /// Vidur's CSV, with or without arrival times.
    Vidur,
    /// TraceLab's CSV of agent sessions.
    TraceLab,
    /// WEKA's agent conversations.
    Weka,
    /// ShareGPT's conversations.
    ShareGpt,
    /// The input file of OpenAI's batch API.
    OpenAiBatch,
    /// Requests to OpenAI's API, one on each line.
    Requests,
    /// OpenTelemetry's GenAI spans in OTLP JSON.
    OpenTelemetry,
    /// LiteLLM's logging payloads or spend logs.
    LiteLlm,
    /// Any other rows, read by their column names.
    Mapped,
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::BurstGpt => f.write_str("BurstGPT"),
            Self::Bailian => f.write_str("Qwen Bailian"),
            Self::Weka => f.write_str("WEKA"),
            Self::ShareGpt => f.write_str("ShareGPT"),
            Self::OpenAiBatch => f.write_str("OpenAI batch"),
            Self::Requests => f.write_str("API requests"),
            Self::OpenTelemetry => f.write_str("OpenTelemetry GenAI"),
            Self::LiteLlm => f.write_str("LiteLLM"),
            Self::Mapped => f.write_str("mapped columns"),
            Self::Terrace | Self::Mooncake | Self::Azure | Self::Vidur | Self::TraceLab => {
                write!(f, "{self:?}")
            }
        }
    }
}

/// What was learned about a file by reading it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Origin {
    /// Its format.
    pub format: Format,
    /// Whether it has arrival times.
    pub timed: bool,
    /// The tokens in a block, if it has block ids.
    pub block_size: Option<u32>,
    /// The prompt tokens that the server found in its cache, if the file is a log that says so.
    pub cached_tokens: Option<u64>,
    /// What was passed over, sorted or assumed. Show these to the user.
    pub notes: Vec<String>,
}

//! Says at the start how large the tiers are, what fits in them, and where drafts come from.

use terrace_kvcache::Bytes;
use terrace_model::{KvDtype, ModelInfo};
use terrace_scheduler::RankConfig;

use super::{SpeculativeConfig, SpeculativeMethod};

/// Logs a line for each run of workers with the same sizes.
pub(super) fn log(info: &ModelInfo, dtype: KvDtype, ranks: &[RankConfig]) {
    let mut lines: Vec<_> = ranks.iter().map(|rank| describe(info, dtype, rank)).collect();
    lines.dedup();
    lines.iter().for_each(|line| tracing::info!("{line}"));
}

pub(super) fn log_speculation(config: &SpeculativeConfig) {
    let source = match config.method {
        SpeculativeMethod::Ngram(..) => "n-gram lookup",
        SpeculativeMethod::DraftModel(_) => "a draft model",
    };
    let when = if config.fixed_length { "" } else { ", and none where they would not save time" };
    let tokens = config.num_speculative_tokens;
    tracing::info!("speculative decoding: drafts of up to {tokens} tokens from {source}{when}");
}

fn describe(
    info: &ModelInfo,
    dtype: KvDtype,
    RankConfig { limits, tiers, .. }: &RankConfig,
) -> String {
    let size = |blocks: u32| match blocks {
        0 => "off".into(),
        _ => format!(
            "{} tokens ({})",
            limits.groups.rows_in(blocks as usize) * limits.block_size,
            Bytes(u64::from(blocks) * info.block_bytes.0)
        ),
    };
    // Each request of a hybrid model has its own window and states, so tokens alone mislead.
    let request = limits.groups.peak_blocks(limits.max_model_len.div_ceil(limits.block_size), 1);
    format!(
        "a worker's KV cache, in {}: device {}, host {}, remote {}, disk {}; the device has room for {:.1} requests of {} tokens",
        if dtype == KvDtype::Fp8 { "fp8" } else { "16 bits" },
        size(limits.device_blocks),
        size(tiers.host_blocks),
        size(tiers.lent_blocks),
        size(tiers.disk_blocks),
        f64::from(limits.device_blocks) / request as f64,
        limits.max_model_len
    )
}

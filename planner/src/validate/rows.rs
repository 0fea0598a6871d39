//! Reads end-to-end rows. What was set up and what was measured are separate types, so that a
//! prediction cannot see its answer.

use std::path::Path;

use serde::Serialize;
use terrace_timing::{PoolOptions, Pools};
use terrace_traces::read::{Problem, ReadError, ReadOptions, SheetRow, read_sheet};

/// The columns that a table of end-to-end rows must have.
pub const COLUMNS: [&str; 4] = ["hw", "model", "isl", "osl"];
const MAX_ROWS: usize = 100_000;

/// What ran.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Setup {
    /// The name of the machine.
    pub hardware: String,
    /// The name of the model.
    pub model: String,
    /// The precision of its weights; empty for the checkpoint's.
    pub precision: String,
    /// The serving stack; empty for the profile's default.
    pub stack: String,
    /// The nominal length of a prompt.
    pub isl: Option<usize>,
    /// The nominal length of an answer.
    pub osl: Option<usize>,
    /// The requests kept in flight.
    pub concurrency: Option<usize>,
    /// `agg`, `disagg` or `offline`.
    pub mode: String,
    /// The kind of speculative decoding.
    pub spec: String,
    /// The month of the run.
    pub month: Option<String>,
    /// The workers that prefill, if they are a pool of their own.
    pub prefill: Workers,
    /// The workers that decode.
    pub decode: Workers,
    /// The stages of a pipeline.
    pub pp: Option<usize>,
    /// What the note says of the run.
    pub stated: Stated,
}

/// A pool as a row describes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Workers {
    chips: Option<usize>,
    workers: Option<usize>,
    tp: Option<usize>,
    ep: Option<usize>,
    dp: Option<usize>,
}

/// The settings that a row's note can state, in phrases between semicolons.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stated {
    /// `fixed lengths`, in place of lengths from 80% to 100% of the nominal ones.
    pub fixed_lengths: bool,
    /// `320 prompts`, in place of ten for each request in flight.
    pub prompts: Option<usize>,
    /// `max-num-seqs 135`.
    pub max_num_seqs: Option<usize>,
    /// `batched tokens 4096` or `prefill chunk 4096`.
    pub batched_tokens: Option<usize>,
    /// `DP attention`, for a row that leaves `attn_dp` empty.
    pub dp_attention: bool,
    /// `fp8 KV` or `bf16 KV`; without either, the cache has 8 bits if the weights have 8 or fewer.
    pub fp8_kv: Option<bool>,
}

/// What a run measured, or what is predicted of it. Times are in milliseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Figures {
    /// The mean time to the first token.
    pub ttft_ms: Option<f64>,
    /// The mean time of each further token.
    pub tpot_ms: Option<f64>,
    /// The median time to the first token.
    pub ttft_p50_ms: Option<f64>,
    /// The median time of each further token.
    pub tpot_p50_ms: Option<f64>,
    /// Output tokens a second for each chip.
    pub out_tok_s_chip: Option<f64>,
}

/// One row of a table.
#[derive(Clone, Debug)]
pub struct Row {
    /// Its line in the file.
    pub line: u64,
    /// What ran.
    pub setup: Setup,
    /// What came of it.
    pub measured: Figures,
    /// How well the set-up is known: `A`, `B` or `C`. A row without a grade counts as `A`.
    pub grade: String,
}

/// The rows of a CSV file, or `None` if it lacks their columns.
pub fn read_rows(path: &Path, options: &ReadOptions) -> Result<Option<Vec<Row>>, ReadError> {
    let mut rows = Vec::new();
    let found = read_sheet(path, options, &[&COLUMNS], |_, cells| {
        if rows.len() == MAX_ROWS {
            return Err(Problem::Format(format!("a table has at most {MAX_ROWS} rows")));
        }
        let grade = cells.text("grade").map_or("A".into(), |grade| grade.to_uppercase());
        rows.push(Row {
            line: cells.line(),
            setup: setup(cells)?,
            measured: measured(cells)?,
            grade,
        });
        Ok(())
    })?;
    Ok(found.then_some(rows))
}

fn setup(cells: &mut SheetRow) -> Result<Setup, Problem> {
    let [precision, stack, mode, spec, note] = ["precision", "framework", "mode", "spec", "note"]
        .map(|column| cells.text(column).unwrap_or_default().to_lowercase());
    let chips = if mode == "disagg" { "decode_chips" } else { "chips" };
    Ok(Setup {
        hardware: cells.required("hw")?.to_lowercase(),
        model: cells.required("model")?,
        isl: cells.count("isl")?,
        osl: cells.count("osl")?,
        concurrency: cells.count("concurrency")?,
        month: cells.month("date")?.map(|(year, month)| format!("{year:04}-{month:02}")),
        prefill: workers(
            cells,
            ["prefill_chips", "prefill_workers", "prefill_tp", "prefill_ep", "prefill_attn_dp"],
        )?,
        decode: workers(cells, [chips, "decode_workers", "tp", "ep", "attn_dp"])?,
        pp: cells.count("pp")?.filter(|&stages| stages > 1),
        stated: stated(&note),
        precision,
        stack,
        mode,
        spec,
    })
}

fn workers(cells: &mut SheetRow, columns: [&'static str; 5]) -> Result<Workers, Problem> {
    let [chips, workers, tp, ep, dp] =
        columns.map(|column| cells.count(column).map(|n| n.filter(|&n| n > 0)));
    Ok(Workers { chips: chips?, workers: workers?, tp: tp?, ep: ep?, dp: dp? })
}

fn measured(cells: &mut SheetRow) -> Result<Figures, Problem> {
    let mut figure = |column| match cells.number(column)? {
        Some(value) if value <= 0.0 => Err(cells.bad(column, "a measurement must be positive")),
        value => Ok(value),
    };
    Ok(Figures {
        ttft_ms: figure("ttft_mean_ms")?,
        tpot_ms: figure("tpot_mean_ms")?,
        ttft_p50_ms: figure("ttft_p50_ms")?,
        tpot_p50_ms: figure("tpot_p50_ms")?,
        out_tok_s_chip: figure("out_tok_s_chip")?,
    })
}

fn stated(note: &str) -> Stated {
    let phrases = || note.split(';').map(str::trim);
    let number = |before: &str, after: &str| {
        let numbers = phrases()
            .filter_map(|p| p.strip_prefix(before)?.strip_suffix(after)?.parse::<u32>().ok());
        numbers.map(|number| number as usize).find(|&number| number > 0)
    };
    let says = |words: &str| phrases().any(|phrase| phrase.starts_with(words));
    Stated {
        fixed_lengths: says("fixed lengths"),
        prompts: number("", " prompts"),
        max_num_seqs: number("max-num-seqs ", ""),
        batched_tokens: number("batched tokens ", "").or(number("prefill chunk ", "")),
        dp_attention: says("dp attention"),
        fp8_kv: (says("fp8 kv") || says("bf16 kv")).then(|| says("fp8 kv")),
    }
}

impl Setup {
    /// Its pools on a machine with `per_chip` devices in a chip, for a model with or without experts.
    pub(super) fn pools(&self, per_chip: usize, has_experts: bool) -> Result<Pools, String> {
        let pool =
            |workers: Workers| workers.options(per_chip, has_experts, self.stated.dp_attention);
        match self.mode.as_str() {
            "disagg" => {
                Ok(Pools::Split { prefill: pool(self.prefill)?, decode: pool(self.decode)? })
            }
            "" | "agg" | "offline" => Ok(Pools::One(pool(self.decode)?)),
            other => Err(format!("mode `{other}` is not one of agg, disagg and offline")),
        }
    }
}

impl Workers {
    fn options(
        self,
        per_chip: usize,
        has_experts: bool,
        dp_attention: bool,
    ) -> Result<PoolOptions, String> {
        let all = self.chips.map(|chips| chips * per_chip);
        let (tp, dp) = match (self.tp, self.dp, all) {
            (Some(devices), None, _) if dp_attention => (1, devices),
            (None, None, None) => return Err("the row gives neither a layout nor its chips".into()),
            // Where only the chips are known, a large worker with experts is taken to spread them.
            (None, None, Some(all)) => match all / self.workers.unwrap_or(1) {
                devices @ 8.. if has_experts => (1, devices),
                devices => (devices, 1),
            },
            (tp, dp, _) => (tp.unwrap_or(1), dp.unwrap_or(1)),
        };
        // Publishers write 1 for experts that attention-data parallelism spreads over all devices.
        let ep = self.ep.filter(|&ep| ep > 1 && has_experts);
        let workers = self.workers.or(all.map(|all| (all / (tp * dp).max(1)).max(1)));
        Ok(PoolOptions { workers, tp: Some(tp), dp: Some(dp), ep, ..PoolOptions::default() })
    }
}

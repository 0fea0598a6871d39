//! Sets the reports of real runs beside those of their simulations.

use std::fmt;

use serde::Serialize;
use serde_json::Value;
use terrace_loadgen::report::{self, Latency, Report};

use crate::PlannerError;
use crate::table::Table;
use crate::words::{number, plain};

/// The version of [`Diff`]. Keys may be added without changing it.
pub const VERSION: u32 = 1;
/// The figure by which runs are ranked.
const RANKED_BY: &str = "ttft_ms.mean";

/// Reads what `replay --json` or `simulate --json` printed: one report with no name, or those of
/// stages with names such as `--rate 2`.
pub fn parse_reports(text: &str) -> Result<Vec<(String, Report)>, PlannerError> {
    let value: Value = serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|error| PlannerError::Invalid(format!("not one JSON object: {error}")))?;
    let Some(stages) = value["stages"].as_array() else {
        return Ok(vec![(String::new(), parse_report(value)?)]);
    };
    let named = |stage: &Value| {
        let level = |flag| Some(format!("--{flag} {}", stage[flag].as_f64()?));
        let name = ["rate", "concurrency"].into_iter().find_map(level).unwrap_or_default();
        Ok((name, parse_report(stage.clone())?))
    };
    stages.iter().map(named).collect()
}

fn parse_report(value: Value) -> Result<Report, PlannerError> {
    let invalid = |cause: String| PlannerError::Invalid(cause);
    if !value["completed"].is_u64() {
        return Err(invalid("not a report of `replay --json` or `simulate --json`".into()));
    }
    let report: Report =
        serde_json::from_value(value).map_err(|error| invalid(error.to_string()))?;
    match report.version {
        1..=report::VERSION => Ok(report),
        other => Err(invalid(format!(
            "the report has version {other}; only {} is known",
            report::VERSION
        ))),
    }
}

/// One figure of both reports.
#[derive(Clone, Debug, Serialize)]
pub struct Figure {
    /// Its key in a report.
    pub name: String,
    /// What was measured.
    pub real: f64,
    /// What was predicted.
    pub simulated: f64,
    /// The prediction's error: in points for a percentage of prompt tokens, and otherwise in percent of
    /// the measurement, unless that is 0.
    pub error: Option<f64>,
    /// `%` or `points`.
    pub unit: &'static str,
}

/// A real run and its simulation.
#[derive(Clone, Debug, Serialize)]
pub struct Pair {
    /// What the user calls it.
    pub name: String,
    /// The figures that both reports have.
    pub figures: Vec<Figure>,
    /// Why the two may not be comparable.
    pub warnings: Vec<String>,
}

impl Pair {
    /// Compares two reports.
    pub fn new(name: String, real: &Report, simulated: &Report) -> Self {
        let predicted = figures(simulated);
        let beside = |(name, real): (String, f64)| {
            let &(_, simulated) = predicted.iter().find(|(other, _)| *other == name)?;
            let (error, unit) = match name.ends_with("percent") {
                true => (Some(simulated - real), "points"),
                false => ((real > 0.0).then(|| 100.0 * (simulated / real - 1.0)), "%"),
            };
            Some(Figure { name, real, simulated, error, unit })
        };
        let counts = [
            ("requests", real.requests, simulated.requests),
            ("prompt tokens", real.input_tokens, simulated.input_tokens),
            ("output tokens", real.output_tokens, simulated.output_tokens),
        ];
        // How many requests fit in a window depends on their latencies.
        let one_in = if real.window.is_some() { 10 } else { 100 };
        let unequal = counts.into_iter().filter(|(_, a, b)| a.abs_diff(*b) > a.max(b) / one_in);
        let warnings = unequal
            .map(|(what, a, b)| format!("the loads differ: {a} {what} were real and {b} simulated"))
            .chain(real.warnings.iter().cloned());
        Self {
            name,
            figures: figures(real).into_iter().filter_map(beside).collect(),
            warnings: warnings.collect(),
        }
    }
}

fn figures(report: &Report) -> Vec<(String, f64)> {
    let mut figures = vec![
        ("completed".into(), report.completed as f64),
        ("output_tokens_per_s".into(), report.output_tokens_per_s),
    ];
    for (name, latency) in
        [("ttft_ms", report.ttft_ms), ("tpot_ms", report.tpot_ms), ("e2e_ms", report.e2e_ms)]
    {
        let Some(Latency { mean, p50, p90, .. }) = latency else { continue };
        let points = [("p50", p50), ("p90", p90), ("mean", mean)];
        figures.extend(points.map(|(point, ms)| (format!("{name}.{point}"), ms)));
    }
    let by_tier = report.hit_tokens.into_iter().flat_map(|hits| {
        [("device", hits.device), ("host", hits.host), ("remote", hits.remote), ("disk", hits.disk)]
    });
    let hits = report.cached_tokens.map(|all| ("all", all)).into_iter().chain(by_tier);
    let percent = |tokens: u64| 100.0 * tokens as f64 / report.input_tokens.max(1) as f64;
    figures.extend(hits.map(|(tier, tokens)| (format!("hits.{tier}_percent"), percent(tokens))));
    figures
}

/// The runs from the least mean TTFT to the most.
#[derive(Clone, Debug, Serialize)]
pub struct Ranking {
    /// As they were measured.
    pub real: Vec<String>,
    /// As they were predicted.
    pub simulated: Vec<String>,
    /// Whether those are one order.
    pub same: bool,
}

/// Real runs beside their simulations.
#[derive(Clone, Debug, Serialize)]
pub struct Diff {
    /// The [`VERSION`] that wrote it.
    pub version: u32,
    /// The pairs, as they were given.
    pub runs: Vec<Pair>,
    /// Present if there are several, and each has a TTFT.
    pub ranking: Option<Ranking>,
}

impl Diff {
    /// Ranks `runs`.
    pub fn new(runs: Vec<Pair>) -> Self {
        let ttfts: Option<Vec<&Figure>> =
            runs.iter().map(|run| run.figures.iter().find(|f| f.name == RANKED_BY)).collect();
        let ranking = ttfts.filter(|ttfts| ttfts.len() > 1).map(|ttfts| {
            let sides: [fn(&Figure) -> f64; 2] = [|f| f.real, |f| f.simulated];
            let orders = sides.map(|ms| {
                let mut order: Vec<usize> = (0..ttfts.len()).collect();
                order.sort_by(|&a, &b| ms(ttfts[a]).total_cmp(&ms(ttfts[b])));
                order
            });
            let same = orders[0] == orders[1];
            let [real, simulated] =
                orders.map(|order| order.into_iter().map(|at| runs[at].name.clone()).collect());
            Ranking { real, simulated, same }
        });
        Self { version: VERSION, runs, ranking }
    }
}

impl fmt::Display for Diff {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut parts = Vec::new();
        for Pair { name, figures, warnings } in &self.runs {
            let shown = figures.iter().filter(|figure| figure.real + figure.simulated > 0.0);
            let rows = shown.map(|Figure { name, real, simulated, error, unit }| {
                let error = error.map(|error| format!("{error:+.1} {unit}")).unwrap_or_default();
                vec![name.clone(), number(*real), number(*simulated), error]
            });
            let table = Table::new("|>real|>simulated|>error", rows);
            let warnings: String =
                warnings.iter().map(|text| format!("warning: {}\n", plain(text))).collect();
            parts.push(format!("{}\n{table}{warnings}", plain(name)));
        }
        parts.extend(self.ranking.iter().map(|Ranking { real, simulated, same }| {
            let [real, simulated] = [real, simulated].map(|names| plain(&names.join(" < ")));
            match same {
                true => format!("Both rank the runs alike by mean TTFT: {real}"),
                false => format!(
                    "The rankings by mean TTFT differ\nreal       {real}\nsimulated  {simulated}"
                ),
            }
        }));
        f.write_str(parts.join("\n").trim_end())
    }
}

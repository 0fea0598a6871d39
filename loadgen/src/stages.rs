//! Runs of one trace at several loads: latency against throughput, and the highest load that held.

use std::fmt;

use serde::Serialize;
use terrace_traces::Invalid;

use crate::load::Load;
use crate::report::{Latency, Report, Targets};

/// The version of the JSON form of [`Stages`].
const VERSION: u32 = 1;
const MOST_STAGES: usize = 100;
/// A stage that served less than this share of its rate has not shown that the rate can be served.
const LEAST_SERVED: f64 = 2.0 / 3.0;

/// The load of one stage.
#[derive(Debug, Clone, Copy, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    /// Requests a second.
    Rate(f64),
    /// Users, or beside a rate or a speed the cap on requests in flight.
    Concurrency(usize),
}

impl Level {
    /// A level for each value of the list that has several, or none if neither has.
    pub fn list(rates: &[f64], concurrencies: &[usize]) -> Result<Vec<Self>, Invalid> {
        let refuse = |reason: String| Err(Invalid(reason));
        match (rates.len(), concurrencies.len()) {
            (2.., 2..) => refuse("only one of --rate and --concurrency can list stages".into()),
            (one, other) if one.max(other) > MOST_STAGES => {
                refuse(format!("--rate and --concurrency list at most {MOST_STAGES} stages"))
            }
            (2.., _) => Ok(rates.iter().copied().map(Self::Rate).collect()),
            (_, 2..) => Ok(concurrencies.iter().copied().map(Self::Concurrency).collect()),
            _ => Ok(Vec::new()),
        }
    }

    /// `load` at this level.
    pub fn of(self, load: &Load) -> Load {
        match self {
            Self::Rate(rate) => Load { rate: Some(rate), ..load.clone() },
            Self::Concurrency(users) => Load { concurrency: Some(users), ..load.clone() },
        }
    }

    /// Its number alone.
    pub fn value(self) -> f64 {
        match self {
            Self::Rate(rate) => rate,
            Self::Concurrency(users) => users as f64,
        }
    }

    /// The name of its flag.
    pub fn flag(self) -> &'static str {
        if matches!(self, Self::Rate(_)) { "rate" } else { "concurrency" }
    }
}

impl fmt::Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "--{} {}", self.flag(), self.value())
    }
}

/// One stage. As JSON it is its report with these keys more.
#[derive(Debug, Clone, Serialize)]
pub struct Stage<R> {
    /// Its load.
    #[serde(flatten)]
    pub level: Level,
    /// Whether enough requests met the targets, and the server kept up.
    pub met: bool,
    /// Why it does not show that its load can be sustained, though it `met` the targets.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub doubt: Option<String>,
    /// What was measured or predicted.
    #[serde(flatten)]
    pub run: R,
}

/// Why `report` is too short to tell whether the server sustains `level`, if it is.
fn doubt(level: Level, report: &Report) -> Option<String> {
    let Report { requests, requests_per_s: served, window, .. } = *report;
    match (report.offered_per_s, level) {
        _ if served == 0.0 && window.is_some() => Some("it served nothing in its window".into()),
        (Some(rate), _) if served < LEAST_SERVED * rate => {
            Some(format!("it served {served:.2} of {rate:.2} requests a second"))
        }
        (Some(rate), _) if window.is_none() && Some(requests) < report.requests_needed(rate) => {
            Some(format!("its {requests} requests are one burst"))
        }
        (None, Level::Concurrency(users)) if window.is_none() && requests < users as u64 => {
            Some(format!("it had only {requests} requests"))
        }
        _ => None,
    }
}

/// The stages that have run, each with a report or with something that holds one.
#[derive(Debug, Clone, Serialize)]
pub struct Stages<R> {
    /// The version of this structure as JSON.
    pub version: u32,
    /// The percentage of requests that must meet the targets.
    pub percentile: f64,
    /// The highest load that `met` them without a `doubt`.
    pub highest_met: Option<Level>,
    /// Whether the last stage was stopped, and any after it left out.
    pub interrupted: bool,
    /// In the order in which they ran.
    pub stages: Vec<Stage<R>>,
}

impl<R: AsRef<Report>> Stages<R> {
    /// The names of the columns of [`rows`](Self::rows) after the first. Latencies are in ms.
    pub const COLUMNS: [&'static str; 10] = [
        "requests/s",
        "output tokens/s",
        "TTFT p50",
        "TTFT p90",
        "TPOT p50",
        "TPOT p90",
        "hits",
        "ideal",
        "failed",
        "on target",
    ];

    /// None yet, to be judged by whether `percentile` percent of requests meet the targets.
    pub fn new(percentile: f64) -> Self {
        Self { version: VERSION, percentile, highest_met: None, interrupted: false, stages: vec![] }
    }

    /// Takes the run at `level`.
    pub fn record(&mut self, level: Level, run: R) {
        let met = run.as_ref().meets(self.percentile);
        let doubt = doubt(level, run.as_ref()).filter(|_| met);
        if met && doubt.is_none() && Some(level) > self.highest_met {
            self.highest_met = Some(level);
        }
        self.interrupted = run.as_ref().interrupted;
        self.stages.push(Stage { level, met, doubt, run });
    }

    /// Each level and its report.
    pub fn reports(&self) -> impl Iterator<Item = (Level, &Report)> {
        self.stages.iter().map(|stage| (stage.level, stage.run.as_ref()))
    }

    /// The warnings of all stages. One that only some have names its stage.
    pub fn warnings(&self) -> Vec<String> {
        let is_common = |text: &String| self.reports().all(|(_, r)| r.warnings.contains(text));
        let mut warnings = Vec::new();
        for (index, (level, report)) in self.reports().enumerate() {
            let shown = report.warnings.iter().filter(|text| index == 0 || !is_common(text));
            warnings.extend(shown.map(|text| match is_common(text) {
                true => text.clone(),
                false => format!("at {level}: {text}"),
            }));
        }
        warnings.extend(self.stages.iter().filter_map(|Stage { level, doubt, .. }| {
            let advice = "measure for longer with --warmup and --duration";
            Some(format!("at {level}: too short to tell, as {}; {advice}", doubt.as_ref()?))
        }));
        warnings
    }

    /// For each stage its level, its [`COLUMNS`](Self::COLUMNS) and a verdict.
    pub fn rows(&self) -> impl Iterator<Item = Vec<String>> {
        self.stages.iter().map(|Stage { level, met, doubt, run }| {
            let report = run.as_ref();
            let ms = |latency: Option<Latency>, at: fn(Latency) -> f64| {
                latency.map_or("-".into(), |latency| format!("{:.1}", at(latency)))
            };
            let percent = |share: f64| format!("{:.1}%", 100.0 * share);
            let hits = |tokens: u64| percent(tokens as f64 / report.input_tokens.max(1) as f64);
            let verdict = match (report.interrupted, report.window) {
                (true, _) => "interrupted",
                _ if report.requests == 0 => "no requests",
                _ if doubt.is_some() => "too short to tell",
                (_, Some(window)) if window.queue_grows => "missed, queue grows",
                (_, Some(window)) if !window.steady && *met => "met, not steady",
                _ if *met => "met",
                _ => "missed",
            };
            vec![
                level.value().to_string(),
                format!("{:.2}", report.requests_per_s),
                format!("{:.1}", report.output_tokens_per_s),
                ms(report.ttft_ms, |ms| ms.p50),
                ms(report.ttft_ms, |ms| ms.p90),
                ms(report.tpot_ms, |ms| ms.p50),
                ms(report.tpot_ms, |ms| ms.p90),
                report.cached_tokens.map_or("-".into(), hits),
                hits(report.expected_cached_tokens),
                report.failed.to_string(),
                if report.requests == 0 { "-".into() } else { percent(report.on_target_share) },
                verdict.into(),
            ]
        })
    }

    /// The highest load that met the targets, in a sentence.
    pub fn answer(&self) -> String {
        let targets = self.reports().next().map_or(Targets::default(), |(_, r)| r.targets);
        let goal = match targets.describe() {
            Some(targets) => format!("{}% of requests were within {targets}", self.percentile),
            None => format!("{}% of requests completed", self.percentile),
        };
        let doubted =
            self.stages.iter().filter(|s| s.doubt.is_some() && Some(s.level) > self.highest_met);
        let untold = match doubted.map(|stage| stage.level.to_string()).collect::<Vec<_>>() {
            levels if levels.is_empty() => String::new(),
            levels => format!(" Too short to tell: {}.", levels.join(", ")),
        };
        let Some((level, best)) = self.reports().find(|(at, _)| Some(*at) == self.highest_met)
        else {
            return format!(
                "There is no stage at which {goal} and the server was seen to keep up.{untold}"
            );
        };
        let is_steady = best.window.is_none_or(|window| window.steady);
        let unsteady = if is_steady { "" } else { " Its window was not steady." };
        format!(
            "The highest load at which {goal} is {level}: {:.2} requests and {:.1} output tokens a \
             second.{unsteady}{untold}",
            best.requests_per_s, best.output_tokens_per_s
        )
    }
}

impl<R: AsRef<Report>> fmt::Display for Stages<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let flag = self.stages.first().map_or("", |stage| stage.level.flag());
        let head = [flag].into_iter().chain(Self::COLUMNS).chain([""]).map(str::to_owned).collect();
        let lines: Vec<Vec<String>> = [head].into_iter().chain(self.rows()).collect();
        for line in &lines {
            let (verdict, figures) = line.split_last().expect("a line has cells");
            let cells = figures.iter().enumerate().map(|(column, cell)| {
                let width = lines.iter().map(|line| line[column].len()).max().unwrap_or(0);
                format!("{cell:>width$}  ")
            });
            writeln!(f, "{}", (cells.collect::<String>() + verdict).trim_end())?;
        }
        write!(f, "\nLatencies are in milliseconds. {}", self.answer())
    }
}

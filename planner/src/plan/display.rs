//! A plan in words, for a terminal and for a page.

use std::fmt;

use super::candidate::PlanCandidate;
use super::{Headroom, Machine, Plan, Robustness};
use crate::flags::simulate_command;
use crate::table::Table;
use crate::words::{counted, dollars, labelled, millis, number, plain};

impl PlanCandidate {
    /// `4 x tp2, fp8 weights, fp8 KV, host tier`.
    pub(crate) fn describe(&self) -> String {
        let (flags, report) = (&self.flags, &self.report);
        let weights = report.simulation.deployment.weights.split(' ').next().unwrap_or_default();
        let tiers: Vec<_> = report.simulation.tiers.keys().map(String::as_str).collect();
        let parts = [
            Some(report.layout()),
            Some(format!("{weights} weights")),
            flags.get("kv-cache-dtype").filter(|&kv| kv != "auto").map(|kv| format!("{kv} KV")),
            (!tiers.is_empty()).then(|| format!("{} tier", tiers.join(" + "))),
            flags.get("max-num-batched-tokens").map(|tokens| format!("{tokens} tokens a step")),
            flags.get("max-num-seqs").map(|seqs| format!("max-num-seqs {seqs}")),
        ];
        parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
    }

    pub(crate) fn command(&self) -> String {
        simulate_command(&self.simulate_args)
    }

    /// `8 chips of gb300 (0.111 racks)`.
    fn size(&self) -> String {
        let units = self.report.cost.iter().map(|cost| counted(cost.racks, &plain(&cost.unit)));
        let chips = counted(self.chips as f64, "chip");
        format!("{chips} of {} ({})", self.hardware, units.collect::<String>())
    }
}

impl Plan {
    /// The deployment that the report is about.
    pub fn subject(&self) -> Option<&PlanCandidate> {
        self.best.as_ref().or(self.nearest_miss.as_ref())
    }

    /// The answer, in a sentence.
    pub(crate) fn answer(&self) -> String {
        let goal = self.goal.describe();
        match (&self.best, &self.nearest_miss) {
            (Some(best), _) => format!(
                "The cheapest deployment found that meets {goal} is {}, at {} an hour or {} a \
                 million output tokens.",
                best.size(),
                dollars(best.usd_per_hour),
                dollars(best.usd_per_million_output_tokens.unwrap_or(0.0))
            ),
            (None, Some(miss)) => format!(
                "No deployment was found that meets {goal}: on the nearest, {}, {}.",
                miss.size(),
                miss.report.service.missed.join(", and ")
            ),
            (None, None) => format!("No deployment was found that meets {goal}."),
        }
    }

    /// What stands behind the answer, as labels and lines.
    pub(crate) fn lines(&self) -> Vec<(&'static str, String)> {
        let mut lines = Vec::new();
        if let Some(choice) = self.subject() {
            lines.push(("Deployment", choice.describe()));
            lines.extend(choice.report.lines());
        }
        lines.extend(self.headroom.iter().map(|headroom| ("Headroom", headroom.to_string())));
        let unknown = || "unknown on this machine, so the choice is not tested against it".into();
        let error = self.robustness.as_ref().map_or_else(unknown, Robustness::to_string);
        lines.extend(self.best.as_ref().map(|_| ("Model error", error)));
        lines.extend(self.cautions.iter().map(|caution| ("Caution", caution.clone())));
        lines.extend(self.flips.iter().map(|flip| ("Price flip", flip.to_string())));
        lines.extend(self.machines.iter().map(|machine| ("Searched", machine.to_string())));
        lines
    }

    /// The frontier and then each other machine's best or nearest miss, with a table of them.
    pub(crate) fn points(&self) -> (Vec<&PlanCandidate>, Table) {
        let mut points: Vec<_> = self.frontier.iter().collect();
        for choice in
            self.machines.iter().filter_map(|m| m.best.as_ref().or(m.nearest_miss.as_ref()))
        {
            if points.iter().all(|point| point.flags != choice.flags) {
                points.push(choice);
            }
        }
        let row = |(at, choice): (usize, &&PlanCandidate)| {
            let service = &choice.report.service;
            let is_own_best = |m: &Machine| m.best.iter().any(|best| best.flags == choice.flags);
            let role = match at {
                _ if !service.meets => "misses",
                0 => "cheapest",
                _ if self.machines.iter().any(is_own_best) => "its best",
                _ => "faster",
            };
            let latency = |ms: Option<f64>| ms.map_or("-".into(), millis);
            vec![
                (at + 1).to_string(),
                choice.hardware.clone(),
                role.into(),
                number(choice.chips as f64),
                dollars(choice.usd_per_hour),
                choice.usd_per_million_output_tokens.map_or("-".into(), dollars),
                latency(service.whole.ttft_ms),
                latency(service.whole.tpot_ms),
                choice.describe(),
            ]
        };
        let p = self.goal.percentile;
        let head =
            format!(">#|Machine||>Chips|>An hour|>1M output|>TTFT p{p}|>TPOT p{p}|Deployment");
        let table = Table::new(&head, points.iter().enumerate().map(row));
        (points, table)
    }
}

impl fmt::Display for Headroom {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { holds_at, holds_scale, .. } = self;
        write!(f, "holds at {holds_at:.2} times the load (--scale {holds_scale})")?;
        match self.fails_at.zip(self.fails_scale) {
            Some((factor, value)) => write!(f, " and fails at {factor:.2} (--scale {value})"),
            None => write!(f, ", the most that was tried"),
        }
    }
}

impl fmt::Display for Robustness {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [tpot, ttft] = [self.tpot_error, self.ttft_error].map(|error| 100.0 * error);
        write!(f, "with steps {tpot:.0}% slower and TTFT {ttft:.0}% longer, ")?;
        match &self.safe {
            _ if self.survives => write!(f, "it still meets the targets"),
            Some(safe) => {
                let (layout, usd) = (safe.report.layout(), dollars(safe.usd_per_hour));
                write!(f, "it misses; {} chips ({layout}) pass, at {usd} an hour", safe.chips)
            }
            None => write!(f, "it misses, and no larger size of it was found that passes"),
        }
    }
}

impl fmt::Display for Machine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { hardware, simulated, exhaustive, .. } = self;
        if let Some(refusal) = &self.refusal {
            return write!(f, "{hardware}: {}", plain(refusal));
        }
        write!(
            f,
            "{hardware}: {}, {} ruled out, {simulated} deployments simulated; {}",
            counted(self.combinations as f64, "combination"),
            number(self.ruled_out as f64),
            if *exhaustive { "no cheaper one can pass" } else { "not exhaustive" }
        )
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}\n\n{}", self.answer(), labelled(&self.lines()))?;
        let (points, table) = self.points();
        writeln!(f, "\n{table}")?;
        for (number, point) in (1..).zip(points) {
            writeln!(f, "{number}: {}", plain(&point.command()))?;
        }
        if let Some(safe) = self.robustness.as_ref().and_then(|robustness| robustness.safe.as_ref())
        {
            writeln!(f, "With the error: {}", plain(&safe.command()))?;
        }
        write!(f, "\nEvery price is an assumption; `terrace prices` prints them for editing.")?;
        self.subject()
            .iter()
            .try_for_each(|choice| write!(f, "\n{}", choice.report.simulation.trust))
    }
}

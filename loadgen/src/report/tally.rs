//! Adds up the outcomes of a run, in memory that does not grow with their number.

use std::time::Duration;

use super::latency::Samples;
use super::{Outcome, Report, Targets, VERSION};

/// A request that is sent later than this is late enough to bend the figures.
const LATE: Duration = Duration::from_millis(10);

/// A report in the making.
#[derive(Debug, Clone, Default)]
pub struct Tally {
    /// The counts so far. Rates and latencies are filled in at the end.
    report: Report,
    end: Duration,
    good: u64,
    good_when_due: u64,
    late: u64,
    without_usage: u64,
    other_length: u64,
    ttft: Samples,
    tpot: Samples,
    itl: Samples,
    e2e: Samples,
    send_lag: Samples,
}

impl Tally {
    /// An empty tally that judges requests by `targets`.
    pub fn new(targets: Targets) -> Self {
        Self {
            report: Report { version: VERSION, targets, ..Report::default() },
            ..Self::default()
        }
    }

    /// Counts a request that has ended.
    pub fn record(&mut self, outcome: &Outcome) {
        self.report.requests += 1;
        self.end = self.end.max(outcome.end);
        self.send_lag.add(outcome.send_lag(), 1);
        self.late += u64::from(outcome.send_lag() > LATE);
        if let Some(failure) = &outcome.failure {
            let kind = failure.kind.to_string();
            self.report.failed += 1;
            *self.report.errors.entry(kind.clone()).or_default() += 1;
            self.report.error_examples.entry(kind).or_insert_with(|| failure.message.clone());
            return;
        }
        self.report.completed += 1;
        self.record_tokens(outcome);
        self.ttft.add(outcome.ttft().unwrap_or(outcome.e2e()), 1);
        self.e2e.add(outcome.e2e(), 1);
        if let Some(tpot) = outcome.tpot() {
            self.tpot.add(tpot, 1);
        }
        self.good += u64::from(self.report.targets.are_met(outcome, Duration::ZERO));
        self.good_when_due += u64::from(self.report.targets.are_met(outcome, outcome.send_lag()));
    }

    /// Counts `count` gaps of one length between the chunks of answers.
    pub fn record_gaps(&mut self, gap: Duration, count: u64) {
        self.itl.add(gap, count);
    }

    fn record_tokens(&mut self, outcome: &Outcome) {
        let report = &mut self.report;
        let input = outcome.input_tokens.unwrap_or(outcome.trace_input_tokens);
        report.input_tokens += u64::from(input);
        report.output_tokens += u64::from(outcome.output_tokens);
        report.expected_cached_tokens += u64::from(outcome.expected_cached_tokens);
        if let Some(cached) = outcome.cached_tokens {
            *report.cached_tokens.get_or_insert(0) += u64::from(cached);
        }
        if let Some(hits) = outcome.hit_tokens {
            *report.hit_tokens.get_or_insert_default() += hits;
        }
        let drift = &mut report.prompt_drift;
        drift.requests += u64::from(input != outcome.trace_input_tokens);
        drift.tokens += i64::from(input) - i64::from(outcome.trace_input_tokens);
        drift.largest = drift.largest.max(input.abs_diff(outcome.trace_input_tokens));
        self.without_usage += u64::from(outcome.input_tokens.is_none());
        self.other_length += u64::from(outcome.output_tokens != outcome.trace_output_tokens);
    }

    /// The report.
    pub fn finish(self) -> Report {
        let duration_s = self.end.as_secs_f64();
        let per_s = |count: u64| if duration_s > 0.0 { count as f64 / duration_s } else { 0.0 };
        Report {
            duration_s,
            requests_per_s: per_s(self.report.completed),
            input_tokens_per_s: per_s(self.report.input_tokens),
            output_tokens_per_s: per_s(self.report.output_tokens),
            goodput_rps: per_s(self.good),
            on_target_share: self.good_when_due as f64 / self.report.requests.max(1) as f64,
            ttft_ms: self.ttft.summary(),
            tpot_ms: self.tpot.summary(),
            itl_ms: self.itl.summary(),
            e2e_ms: self.e2e.summary(),
            send_lag_ms: self.send_lag.summary(),
            warnings: self.warnings(),
            ..self.report
        }
    }

    fn warnings(&self) -> Vec<String> {
        let Report { requests, completed, prompt_drift: drift, .. } = self.report;
        let mut warnings = Vec::new();
        if self.late * 100 > requests {
            warnings.push(format!(
                "the client sent {} of {requests} requests over {LATE:?} late, by up to {:.0} ms; \
                 that wait is in the send lag, not in TTFT",
                self.late,
                self.send_lag.summary().unwrap_or_default().max
            ));
        }
        if drift.requests > 0 {
            warnings.push(format!(
                "prompt lengths drift from the trace's in {} of {completed} requests, by up to {} \
                 tokens and {:+} in all; either --tokenizer is not the server's, or prompts are \
                 shorter than the chat template",
                drift.requests, drift.largest, drift.tokens
            ));
        }
        if self.without_usage > 0 {
            warnings.push(format!(
                "{} of {completed} answers came without usage, so each chunk counts as one token \
                 and prompt lengths are unchecked",
                self.without_usage
            ));
        }
        if self.other_length > 0 {
            warnings.push(format!(
                "{} of {completed} answers have another length than was asked for; the server may \
                 not honour ignore_eos",
                self.other_length
            ));
        }
        warnings
    }
}

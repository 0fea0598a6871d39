//! A report as a table for the terminal. Its warnings are left to the caller.

use std::fmt::{self, Formatter};

use super::outcome::HitTokens;
use super::{Latency, Report, WindowReport};

impl fmt::Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self { completed, failed, unsent, duration_s, .. } = self;
        if let Some(WindowReport { from_s, warmup_requests, .. }) = self.window
            && self.requests == 0
            && *duration_s == 0.0
        {
            let how = if self.interrupted { "was interrupted" } else { "ended" };
            return write!(
                f,
                "Nothing was measured: the run {how} in the warm-up, after {from_s:.2} s and \
                 {warmup_requests} requests."
            );
        }
        write!(f, "Requests    {completed} completed, {failed} failed, in {duration_s:.2} s")?;
        if self.interrupted {
            write!(f, "; interrupted")?;
        }
        if *unsent > 0 {
            write!(f, " with {unsent} unsent")?;
        }
        self.window.iter().try_for_each(|window| write!(f, "\nWindow      {window}"))?;
        writeln!(f, "\nTokens      {} input, {} output", self.input_tokens, self.output_tokens)?;
        writeln!(
            f,
            "Per second  {:.2} requests, {:.1} input tokens, {:.1} output tokens",
            self.requests_per_s, self.input_tokens_per_s, self.output_tokens_per_s
        )?;
        self.write_goodput(f)?;
        self.write_hits(f)?;
        for (index, server) in self.servers.iter().enumerate() {
            writeln!(f, "{:<12}{server}", if index == 0 { "Servers" } else { "" })?;
        }
        if let Some(count @ 1..) = self.tool_call_answers {
            writeln!(f, "Tool calls  in {count} answers")?;
        }
        self.hints.iter().try_for_each(|hints| writeln!(f, "{hints}"))?;
        write!(f, "\nMilliseconds      mean        p50        p90        p99        max")?;
        for (name, latency) in [
            ("TTFT", self.ttft_ms),
            ("TPOT", self.tpot_ms),
            ("ITL", self.itl_ms),
            ("End to end", self.e2e_ms),
            ("Send lag", self.send_lag_ms),
        ] {
            if let Some(Latency { mean, p50, p90, p99, max }) = latency {
                write!(f, "\n{name:<11}{mean:>11.2}{p50:>11.2}{p90:>11.2}{p99:>11.2}{max:>11.2}")?;
            }
        }
        if !self.errors.is_empty() {
            write!(f, "\n\nErrors")?;
        }
        for (kind, count) in &self.errors {
            let example = self.error_examples.get(kind).map_or("", String::as_str);
            write!(f, "\n  {kind:<13}{count:>7}  {example}")?;
        }
        Ok(())
    }
}

impl fmt::Display for WindowReport {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self { from_s, warmup_requests, steady, .. } = self;
        let verdict = if *steady { "steady" } else { "not steady" };
        write!(f, "from {from_s:.2} s, after {warmup_requests} warm-up requests; {verdict}")
    }
}

impl Report {
    fn write_goodput(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Some(limits) = self.targets.describe().filter(|_| self.requests > 0) else {
            return Ok(());
        };
        let (rate, percent) = (self.goodput_rps, 100.0 * self.on_target_share);
        writeln!(
            f,
            "Goodput     {rate:.2} requests a second within {limits}; {percent:.1}% on target"
        )
    }

    fn write_hits(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let share = |tokens: u64| {
            format!(
                "{tokens} tokens ({:.1}%)",
                100.0 * tokens as f64 / self.input_tokens.max(1) as f64
            )
        };
        let reported = self.cached_tokens.map_or("not".into(), share);
        let expected = share(self.expected_cached_tokens);
        writeln!(f, "Cache hits  {reported} reported, {expected} expected from the trace")?;
        self.hit_tokens.map_or(Ok(()), |HitTokens { device, host, remote, disk }| {
            writeln!(f, "            device {device}, host {host}, remote {remote}, disk {disk}")
        })
    }
}

//! A trace's figures as a table for the terminal.

use std::fmt::{self, Formatter};

use super::{Lengths, Stats, Timing};

impl fmt::Display for Stats {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "Format        {}", self.format)?;
        write!(f, "Requests      {}", self.requests)?;
        if self.later_turns > 0 {
            write!(f, ", of which {} continue a conversation", self.later_turns)?;
        }
        match self.duration_s {
            Some(seconds) => writeln!(f, "\nDuration      {seconds:.3} s")?,
            None => writeln!(f, "\nDuration      unknown: the trace has no arrival times")?,
        }
        if let Some(arrivals) = &self.arrivals {
            write_timing(f, arrivals)?;
        }
        writeln!(
            f,
            "\nTokens          total       mean      min      p50      p90      p99      max"
        )?;
        write_lengths(f, "input", self.input_tokens, &self.input_length)?;
        write_lengths(f, "output", self.output_tokens, &self.output_length)?;
        self.write_reuse(f)?;
        self.logged_hit_ratio
            .map_or(Ok(()), |ratio| write!(f, "\n{:>19}{:>19.2}%", "as logged", 100.0 * ratio))
    }
}

impl Stats {
    fn write_reuse(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (Some(size), Some(blocks), Some(ideal)) =
            (self.block_size, self.distinct_blocks, self.ideal_hit_ratio)
        else {
            return write!(f, "\nPrefix hits   unknown: the trace has no block ids");
        };
        writeln!(f, "\nPrefix hits   {blocks} distinct blocks of {size} tokens")?;
        writeln!(f, "  LRU cache, tokens   prompt tokens hit")?;
        let curve = self.hit_curve.iter().map(|point| (point.cache_tokens, point.hit_ratio));
        let mut points: Vec<_> = curve.chain(self.cache_tokens.zip(self.lru_hit_ratio)).collect();
        points.sort_by_key(|&(tokens, _)| tokens);
        points.dedup();
        for (tokens, ratio) in points {
            let asked = if Some(tokens) == self.cache_tokens { "  <- --cache-tokens" } else { "" };
            writeln!(f, "{tokens:>19}{:>19.2}%{asked}", 100.0 * ratio)?;
        }
        write!(f, "{:>19}{:>19.2}%", "unlimited", 100.0 * ideal)
    }
}

fn write_timing(f: &mut Formatter<'_>, timing: &Timing) -> fmt::Result {
    writeln!(
        f,
        "Per second    {:.3} requests, {:.0} input tokens, {:.0} output tokens",
        timing.requests_per_s, timing.input_tokens_per_s, timing.output_tokens_per_s
    )?;
    writeln!(
        f,
        "Gaps          coefficient of variation {:.2} (Poisson: 1), longest {:.3} s",
        timing.gap_cv, timing.longest_gap_s
    )?;
    writeln!(
        f,
        "Peaks         {} at once, {} in a second, {} in a minute",
        timing.most_at_once, timing.most_in_a_second, timing.most_in_a_minute
    )
}

fn write_lengths(f: &mut Formatter<'_>, name: &str, total: u64, lengths: &Lengths) -> fmt::Result {
    let Lengths { mean, min, p50, p90, p99, max } = lengths;
    writeln!(f, "  {name:<6}{total:>13}{mean:>11.1}{min:>9}{p50:>9}{p90:>9}{p99:>9}{max:>9}")
}

//! Tells whether a window was steady, from how its figures moved between its quarters.
//!
//! A change counts if it is large enough to matter and too large to be chance.

use std::array;
use std::ops::AddAssign;

use super::outcome::{Outcome, millis};

/// The window is kept in this many periods, which double in length whenever they run out.
const PERIODS: usize = 64;
/// The first periods are the window's length, or else this many seconds, over this power of two.
const UNKNOWN_LENGTH_S: f64 = 100.0;
const FIRST_DIVISION: f64 = (1 << 20) as f64;
/// A change is chance unless it is this many standard errors. Those are estimated from whole
/// periods, because requests that are close in time are alike, and need this many with requests.
const STANDARD_ERRORS: f64 = 4.0;
const FEWEST_PERIODS: usize = 8;
/// The least changes that matter: in the share of hits, as factors of TTFT and of the rate, and in
/// milliseconds.
const HIT_SHARE: f64 = 0.05;
const TTFT_FACTOR: f64 = 2.0;
const RATE_FACTOR: f64 = 1.25;
const TTFT_MS: f64 = 20.0;
/// A window that is shorter than this many mean latencies cannot show a steady state.
const LATENCIES: f64 = 4.0;

/// A total, and the count or the other total that it is divided by.
#[derive(Debug, Clone, Copy, Default)]
struct Ratio(f64, f64);

impl Ratio {
    /// NaN without samples, which then fails every comparison.
    fn value(self) -> f64 {
        self.0 / self.1
    }
}

impl AddAssign for Ratio {
    fn add_assign(&mut self, other: Self) {
        *self = Self(self.0 + other.0, self.1 + other.1);
    }
}

/// A figure in the `first` periods and in the `later` ones, if it moved by more than it wavers in
/// the later ones.
fn change(first: &[Period], later: &[Period], figure: fn(&Period) -> Ratio) -> Option<(f64, f64)> {
    let sum = |periods: &[Period]| {
        let mut sum = Ratio::default();
        periods.iter().for_each(|period| sum += figure(period));
        sum
    };
    let (from, to) = (sum(first), sum(later));
    let sampled = || later.iter().map(figure).filter(|ratio| ratio.1 > 0.0);
    let squares: f64 = sampled().map(|Ratio(total, per)| (total - to.value() * per).powi(2)).sum();
    let variance = squares / to.1 * (1.0 / from.1 + 1.0 / to.1);
    let is_real = (to.value() - from.value()).abs() > STANDARD_ERRORS * variance.sqrt();
    (is_real && sampled().count() >= FEWEST_PERIODS).then(|| (from.value(), to.value()))
}

/// The requests that were sent in some time. Latencies count from when they were due.
#[derive(Debug, Clone, Copy, Default)]
struct Period {
    sent: f64,
    backlog: Ratio,
    hits: Ratio,
    ttft_ms: Ratio,
    e2e_ms: Ratio,
}

impl Period {
    fn sum(periods: &[Self]) -> Self {
        let mut sum = Self::default();
        for period in periods {
            sum.sent += period.sent;
            sum.backlog += period.backlog;
            sum.hits += period.hits;
            sum.ttft_ms += period.ttft_ms;
            sum.e2e_ms += period.e2e_ms;
        }
        sum
    }
}

/// What was not steady.
#[derive(Debug, Default)]
pub(super) struct Unsteadiness {
    pub(super) queue_grows: bool,
    pub(super) reasons: Vec<String>,
}

/// A window over time, in memory of a fixed size.
#[derive(Debug, Clone)]
pub(super) struct Steadiness {
    periods: Box<[Period; PERIODS]>,
    period_s: f64,
    length_s: Option<f64>,
    latest_s: f64,
}

impl Steadiness {
    /// For a window that is to last `length_s`, if that is known.
    pub(super) fn new(length_s: Option<f64>) -> Self {
        let period_s = length_s.unwrap_or(UNKNOWN_LENGTH_S).max(1e-3) / FIRST_DIVISION;
        Self { periods: Box::new([Period::default(); PERIODS]), period_s, length_s, latest_s: 0.0 }
    }

    /// Notes the requests that were due and had not ended when one was sent, `at_s` into the window.
    pub(super) fn record_backlog(&mut self, at_s: f64, requests: f64) {
        self.period(at_s).backlog += Ratio(requests, 1.0);
    }

    /// Notes a request that was sent `at_s` into the window.
    pub(super) fn record(&mut self, at_s: f64, outcome: &Outcome) {
        let period = self.period(at_s);
        period.sent += 1.0;
        if outcome.failure.is_none() {
            let cached = outcome.cached_tokens.unwrap_or(outcome.expected_cached_tokens);
            let input = outcome.input_tokens.unwrap_or(outcome.trace_input_tokens);
            let (lag, e2e) = (outcome.send_lag(), outcome.e2e());
            period.hits += Ratio(cached.into(), input.into());
            period.ttft_ms += Ratio(millis(lag + outcome.ttft().unwrap_or(e2e)), 1.0);
            period.e2e_ms += Ratio(millis(lag + e2e), 1.0);
        }
    }

    fn period(&mut self, at_s: f64) -> &mut Period {
        let at_s = at_s.min(self.length_s.map_or(f64::MAX, |length_s| length_s * (1.0 - 1e-9)));
        self.latest_s = self.latest_s.max(at_s);
        self.cover(at_s);
        &mut self.periods[((at_s / self.period_s) as usize).min(PERIODS - 1)]
    }

    fn cover(&mut self, at_s: f64) {
        while at_s > self.period_s * PERIODS as f64 {
            let pair = |at: usize| Period::sum(self.periods.get(2 * at..2 * at + 2).unwrap_or(&[]));
            *self.periods = array::from_fn(pair);
            self.period_s *= 2.0;
        }
    }

    /// Judges a window that lasted `length_s`.
    pub(super) fn judge(mut self, length_s: f64) -> Unsteadiness {
        // A run that ends with its trace sends nothing while its last answers come.
        let sending_s = self.length_s.map_or(self.latest_s, |_| length_s);
        self.cover(sending_s * (1.0 - 1e-9));
        let quarter = ((sending_s / self.period_s).round() as usize).min(PERIODS) / 4;
        let quarters = [0, 1, 2, 3].map(|at| Period::sum(&self.periods[at * quarter..][..quarter]));
        let (first, later) = (&self.periods[..quarter], &self.periods[2 * quarter..4 * quarter]);
        let whole = Period::sum(&*self.periods);

        let [a, b, c, d] = quarters.map(|quarter| quarter.backlog.value());
        let piles_up =
            a < b && b < c && c < d && d - b > (whole.sent / 100.0).max(2.0 * b.sqrt()).max(2.0);
        // Requests in flight also rise while conversations gather on a server that keeps up.
        let queue_grows =
            piles_up && Period::sum(later).e2e_ms.value() > 1.1 * quarters[0].e2e_ms.value();
        let mut reasons = Vec::new();
        if piles_up {
            let what =
                if queue_grows { "the queue still grows" } else { "the load still builds up" };
            reasons.push(format!("{what}, from {a:.0} to {d:.0} requests waiting or in flight"));
        }
        let hits = change(first, later, |period| period.hits);
        if let Some((from, to)) = hits.filter(|(from, to)| (to - from).abs() > HIT_SHARE) {
            let (from, to) = (100.0 * from, 100.0 * to);
            reasons.push(format!("cache hits went from {from:.0}% to {to:.0}% of prompt tokens"));
        }
        if let Some((from, to)) = change(first, later, |period| period.ttft_ms)
            && from.max(to) > (TTFT_FACTOR * from.min(to)).max(from.min(to) + TTFT_MS)
        {
            reasons.push(format!("mean TTFT went from {from:.0} to {to:.0} ms"));
        }
        if let Some((from, to)) = change(first, later, |period| Ratio(period.sent, 1.0))
            && from.max(to) > RATE_FACTOR * from.min(to)
        {
            let [from, to] = [from, to].map(|sent| sent / self.period_s);
            reasons.push(format!("requests sent went from {from:.2} to {to:.2} a second"));
        }
        let mean_s = whole.e2e_ms.value() / 1e3;
        if !piles_up && length_s < LATENCIES * mean_s {
            reasons.push(format!("it lasted {length_s:.1} s, and a request takes {mean_s:.1} s"));
        }
        Unsteadiness { queue_grows, reasons }
    }
}

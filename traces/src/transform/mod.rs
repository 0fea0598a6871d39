//! Makes one trace from others: slices, merges, and changes of speed, volume and size.

mod resize;
mod reuse;
mod scale;

use std::time::Duration;

use crate::trace::pick;
use crate::{Arrivals, BlockId, Follows, Invalid, MAX_SPAN, MAX_TOKENS, Request, Trace};

/// Changes to a trace. They are applied in the order of the fields.
#[derive(Debug, Clone, Default)]
pub struct Edits {
    /// Leave out requests with no prompt or no answer.
    pub drop_empty: bool,
    /// Leave out what arrives before this many seconds.
    pub from_s: Option<f64>,
    /// Leave out what arrives at or after this many seconds.
    pub to_s: Option<f64>,
    /// Keep this many requests at most, the earliest.
    pub limit: Option<usize>,
    /// Multiply the number of conversations. See [`Trace::scale`].
    pub scale: Option<f64>,
    /// Replace the arrival times by this many requests a second.
    pub rate: Option<f64>,
    /// The gamma shape of the gaps at `rate`. See [`Arrivals::new`].
    pub burstiness: Option<f64>,
    /// Divide every time by this.
    pub speed: Option<f64>,
    /// Cut answers to this many tokens.
    pub max_output: Option<u32>,
    /// Fit a context of this many tokens. See [`Trace::shrink_to`].
    pub shrink_to: Option<u32>,
    /// Seeds `scale` and `rate`.
    pub seed: u64,
}

impl Edits {
    /// How many of a file's earliest requests are enough to make these changes, if not all.
    pub fn requests_needed(&self) -> Option<usize> {
        self.limit.filter(|_| !self.drop_empty && self.from_s.is_none())
    }

    /// How much of a file's time is enough to make these changes, if not all.
    pub fn time_needed(&self) -> Option<Duration> {
        Duration::try_from_secs_f64(self.to_s.filter(|_| !self.drop_empty)?).ok()
    }

    /// The changed trace, which is never empty.
    pub fn apply(&self, mut trace: Trace) -> Result<Trace, Invalid> {
        if self.drop_empty {
            trace =
                trace.filter(|_, request| request.input_tokens > 0 && request.output_tokens > 0);
        }
        if self.from_s.is_some() || self.to_s.is_some() {
            trace = trace.slice(self.from_s.unwrap_or(0.0), self.to_s)?;
        }
        if let Some(limit) = self.limit {
            trace = trace.filter(|position, _| position < limit);
        }
        if let Some(factor) = self.scale {
            trace = trace.scale(factor, self.seed)?;
        }
        if let Some(rate) = self.rate {
            trace = trace.retime(Arrivals::new(rate, self.burstiness.unwrap_or(1.0), self.seed)?);
        }
        if let Some(speed) = self.speed {
            trace = trace.speed_up(speed)?;
        }
        if let Some(most) = self.max_output {
            let most = Invalid::unless_in("--max-output", most, 1..=MAX_TOKENS)?;
            trace.requests.iter_mut().for_each(|r| r.output_tokens = r.output_tokens.min(most));
        }
        if let Some(context) = self.shrink_to {
            trace = trace.shrink_to(context)?;
        }
        if trace.requests.is_empty() {
            return Err(Invalid(
                "no request is left after --limit, --scale or --drop-empty".into(),
            ));
        }
        if trace.duration() > MAX_SPAN {
            return Err(Invalid("after --scale or --rate the trace lasts over 100 years".into()));
        }
        Ok(trace)
    }
}

impl Trace {
    /// The requests that `keep` accepts, given their position.
    pub fn filter(self, mut keep: impl FnMut(usize, &Request) -> bool) -> Self {
        let kept: Vec<usize> =
            (0..self.requests.len()).filter(|&at| keep(at, &self.requests[at])).collect();
        Self::new(pick(self.requests, &kept), self.block_size, self.timed)
    }

    fn slice(self, from_s: f64, to_s: Option<f64>) -> Result<Self, Invalid> {
        self.need_times("--from and --to")?;
        let from = Invalid::unless_seconds("--from", from_s)?;
        let to = to_s.map_or(Ok(Duration::MAX), |to_s| Invalid::unless_seconds("--to", to_s))?;
        let arrivals = self.requests.iter().map(|request| request.arrival);
        let last_s = arrivals.filter(|&at| at < to).max().unwrap_or_default().as_secs_f64();
        let slice = self.filter(|_, request| (from..to).contains(&request.arrival));
        if slice.requests.is_empty() {
            return Err(Invalid(format!(
                "no request arrives between --from and --to; the last one before does at {last_s} s"
            )));
        }
        Ok(slice)
    }

    /// Fails, naming `what`, if the trace has no arrival times.
    pub fn need_times(&self, what: &str) -> Result<(), Invalid> {
        let advice = "give it some with `terrace trace convert --rate R`";
        match self.timed {
            true => Ok(()),
            false => Err(Invalid(format!("{what}: the trace has no arrival times; {advice}"))),
        }
    }

    /// The same requests, arriving and thinking `speed` times as fast.
    pub fn speed_up(mut self, speed: f64) -> Result<Self, Invalid> {
        self.need_times("--speed")?;
        let speed = Invalid::unless_in("--speed", speed, 1e-6..=1e9)?;
        let divide = |time: &mut Duration| {
            *time = time.div_f64(speed);
            let too_slow = || Invalid(format!("at --speed {speed} the trace lasts over 100 years"));
            (*time <= MAX_SPAN).then_some(()).ok_or_else(too_slow)
        };
        for request in &mut self.requests {
            divide(&mut request.arrival)?;
            request
                .follows
                .iter_mut()
                .flat_map(|follows| &mut follows.think)
                .try_for_each(divide)?;
        }
        Ok(Self::new(self.requests, self.block_size, true))
    }

    /// The same requests, with conversations starting so that requests keep the rate of `arrivals`.
    /// A later turn stays as long after the one before it as it was.
    pub fn retime(mut self, arrivals: Arrivals) -> Self {
        let conversations = self.requests.iter().filter(|r| r.follows.is_none()).count();
        let mut starts =
            arrivals.of_conversations(self.requests.len() as f64 / conversations as f64);
        let before: Vec<Duration> = self.requests.iter().map(|request| request.arrival).collect();
        for at in 0..before.len() {
            self.requests[at].arrival = match self.requests[at].follows {
                Some(Follows { request, .. }) => {
                    self.requests[request].arrival + (before[at] - before[request])
                }
                None => starts.draw(),
            };
        }
        Self::new(self.requests, self.block_size, true)
    }

    /// The same requests with none waiting for another.
    pub fn without_turns(mut self) -> Self {
        self.requests.iter_mut().for_each(|request| request.follows = None);
        self
    }

    /// The same requests with at least one token in each prompt and each answer.
    pub fn without_zero_lengths(mut self) -> Self {
        for request in &mut self.requests {
            request.input_tokens = request.input_tokens.max(1);
            request.output_tokens = request.output_tokens.max(1);
        }
        self
    }

    /// All of `traces` side by side, each starting at zero and sharing nothing with the others.
    /// Blocks get the largest size that divides them all, which loses no sharing.
    pub fn merge(traces: Vec<Self>) -> Result<Self, Invalid> {
        let timed = traces.iter().any(Self::is_timed);
        let block_size = traces.iter().filter_map(Self::block_size).reduce(gcd);
        let (mut requests, mut first_block) = (Vec::new(), 0);
        for (number, mut trace) in (1..).zip(traces) {
            if timed {
                trace.need_times(&format!("trace {number} of the merge"))?;
            }
            if let Some(size) = block_size {
                trace = trace.reblock(size)?;
            }
            let first_request = requests.len();
            let blocks = trace.distinct_blocks();
            requests.extend(trace.requests.into_iter().map(|mut request| {
                request.follows.iter_mut().for_each(|follows| follows.request += first_request);
                request.shift_blocks(first_block);
                request
            }));
            first_block += blocks;
        }
        Ok(Self::new(requests, block_size, timed))
    }
}

impl Request {
    /// Renames its blocks, so that they differ from the first `offset` ones.
    fn shift_blocks(&mut self, offset: usize) {
        self.blocks.iter_mut().for_each(|block| *block = BlockId::new(block.index() + offset));
    }
}

fn gcd(one: u32, other: u32) -> u32 {
    if other == 0 { one } else { gcd(other, one % other) }
}

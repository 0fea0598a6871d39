//! One worker: its ranks step together, and a step takes the time that the model gives it.

use std::ops::Range;
use std::time::Duration;

use terrace_kvcache::RankId;
use terrace_scheduler::{Batch, Handoff, RequestId, Role, Scheduler};

use super::placeholder;
use super::rules::Rules;
use crate::{Load, Parts, StepModel};

/// A layer-wise handoff sends the layers of a step in this many groups.
const LAYER_GROUPS: u32 = 8;
/// Equal steps are timed at their mean context, so a run is kept to this share of that context,
const RUN_SHARE: usize = 16;
/// but to no fewer steps and no more than this.
const RUN_STEPS: (usize, usize) = (16, 256);

/// A step that has ended, or several equal ones in a row.
#[derive(Clone, Debug, Default)]
pub struct FinishedStep {
    /// The worker, counted over all pools.
    pub worker: usize,
    /// Its pool.
    pub pool: usize,
    /// When the first began.
    pub start: Duration,
    /// How long all of them took.
    pub duration: Duration,
    /// The part of that which went to compiling, and to transfers that took the devices' time.
    pub delay: Duration,
    /// How many they are.
    pub repeats: u32,
    /// The tokens of prompts in each.
    pub prefill_tokens: usize,
    /// The requests that decoded in each.
    pub decoding: usize,
    /// The parts of each, before the stack's factors.
    pub parts: Parts,
    /// The requests whose prompts it finished for another worker.
    pub prefilled: Vec<RequestId>,
}

#[derive(Debug)]
pub(super) struct Running {
    step: FinishedStep,
    batches: Vec<(RankId, Batch)>,
    /// The time of one repeat.
    each: Duration,
    /// The repeats that run even if there is news.
    least: u32,
    /// The groups of layers that have been reported, if they are reported at all.
    groups_done: Option<u32>,
}

impl Running {
    fn end(&self) -> Duration {
        self.step.start + self.step.delay + self.each * self.step.repeats
    }

    /// When something next happens.
    pub(super) fn due(&self) -> Duration {
        let left = self.groups_done.map_or(0, |done| LAYER_GROUPS - done - 1);
        self.end() - self.each * left / LAYER_GROUPS
    }

    /// Ends the run with the repeat that is in progress at `now`.
    pub(super) fn cut(&mut self, now: Duration) {
        let passed = now.saturating_sub(self.step.start + self.step.delay);
        let begun = passed.as_nanos().div_ceil(self.each.as_nanos());
        self.step.repeats = begun.max(self.least.into()).min(self.step.repeats.into()) as u32;
    }

    pub(super) fn slow_by(&mut self, time: Duration) {
        self.step.delay += time;
    }
}

#[derive(Debug)]
pub(super) struct Worker {
    index: usize,
    pub(super) pool: usize,
    role: Role,
    pub(super) ranks: Range<u32>,
    /// How many ranks of the real worker each of those stands for.
    mirror: usize,
    pub(super) running: Option<Running>,
    /// The step after that, on a worker that schedules it meanwhile.
    ahead: Option<Running>,
    loads: Vec<Load>,
    /// Since when a prompt has waited for the other ranks to have one.
    gathering: Option<Duration>,
    /// The fraction of a token that speculation owes each request.
    owed: f64,
    compiled: Vec<usize>,
    /// Whether its last step was a stride.
    strode: bool,
}

impl Worker {
    pub(super) fn new(
        index: usize,
        (pool, role): (usize, Role),
        ranks: Range<u32>,
        mirror: usize,
    ) -> Self {
        let (running, ahead, loads, gathering, owed, compiled, strode) = Default::default();
        Self {
            index,
            pool,
            role,
            ranks,
            mirror,
            running,
            ahead,
            loads,
            gathering,
            owed,
            compiled,
            strode,
        }
    }

    /// Starts its next step, if any of its ranks has one.
    pub(super) fn start(
        &mut self,
        core: &mut Scheduler,
        model: &mut StepModel,
        rules: &Rules,
        now: Duration,
    ) {
        self.running = self.ahead.take().or_else(|| self.plan(core, model, rules, now));
        if let Some(running) = self.running.as_mut().filter(|_| model.is_pipelined()) {
            running.step.start = now;
            self.ahead = self.plan(core, model, rules, now);
        }
    }

    fn plan(
        &mut self,
        core: &mut Scheduler,
        model: &mut StepModel,
        rules: &Rules,
        now: Duration,
    ) -> Option<Running> {
        let mut batches = Vec::new();
        let admits = self.admits(core, rules, now);
        let mut step = FinishedStep {
            worker: self.index,
            pool: self.pool,
            start: now,
            repeats: 1,
            ..FinishedStep::default()
        };
        self.loads.clear();
        for rank in self.ranks.clone().map(RankId) {
            let batch = if admits { core.schedule(rank) } else { core.schedule_running(rank) };
            let Some(batch) = batch else { continue };
            let load = self.load(&batch, model, rules, &mut step.prefilled);
            self.loads.extend(std::iter::repeat_n(load, self.mirror));
            step.prefill_tokens += load.prefill_tokens();
            step.decoding += load.decoding();
            batches.push((rank, batch));
        }
        if batches.is_empty() {
            // What runs is stuck or loading, so a held prompt would wait for nothing.
            let at_once = Rules { gather: Duration::ZERO, ..*rules };
            return if admits { None } else { self.plan(core, model, &at_once, now) };
        }
        let mut least = 1;
        if step.prefill_tokens == 0 && rules.shortcuts.coast && !model.is_pipelined() {
            (least, step.repeats) = self.repeats(core, &batches, rules);
            let ahead = f64::from(step.repeats - 1) * rules.yield_per_step / 2.0;
            self.loads.iter_mut().for_each(|load| load.advance(ahead));
        }
        let seconds;
        (seconds, step.parts) = model.itemized(&self.loads);
        if let Some(compile) =
            rules.compile.filter(|_| !self.compiled.contains(&model.bucket(&self.loads)))
        {
            self.compiled.push(model.bucket(&self.loads));
            step.delay = compile;
        }
        let groups_done =
            (rules.handoff == Handoff::Layerwise && self.role == Role::Prefill).then_some(0);
        let each = Duration::from_secs_f64(seconds.clamp(1e-9, 1e9));
        let mut running = Running { step, batches, each, least, groups_done };
        if let Some(since) = self.gathering {
            running.cut(since + rules.gather);
        }
        Some(running)
    }

    /// Reports the next group of layers, or ends the step and returns it.
    pub(super) fn advance(&mut self, core: &mut Scheduler, rules: &Rules) -> Option<FinishedStep> {
        let running = self.running.as_mut().expect("only a running worker is due");
        if let Some(done) = running.groups_done.as_mut().filter(|done| **done + 1 < LAYER_GROUPS) {
            *done += 1;
            let layers = rules.layers * *done as usize / LAYER_GROUPS as usize;
            running.batches.iter().for_each(|&(rank, _)| core.layers_done(rank, layers));
            return None;
        }
        running.step.duration = running.end() - running.step.start;
        let Running { step, batches, .. } = self.running.take()?;
        // The steps before the last are passed over, and the last has its drafts verified.
        let passed = self.owed + f64::from(step.repeats - 1) * rules.yield_per_step;
        let last = passed.fract() + rules.yield_per_step;
        self.owed = last.fract();
        for (rank, batch) in batches {
            // The batch goes first, or the core would have to copy each list of blocks to grow it.
            let outputs = batch
                .chunks
                .into_iter()
                .map(|chunk| placeholder::output(&chunk, rules.vocab, last as usize - 1))
                .collect();
            if passed >= 1.0 {
                core.fast_forward(rank, passed as usize);
            }
            core.complete(rank, outputs);
        }
        Some(step)
    }

    /// Whether waiting prompts may start: unless the others decode and one of them has none yet.
    fn admits(&mut self, core: &Scheduler, rules: &Rules, now: Duration) -> bool {
        if self.ranks.len() == 1 || self.role != Role::Both {
            return true;
        }
        let stats = || self.ranks.clone().map(|rank| core.rank_stats(RankId(rank)));
        let holds = stats().any(|rank| rank.waiting > 0)
            && stats().any(|rank| rank.waiting == 0)
            && stats().all(|rank| rank.running > 0)
            && now < *self.gathering.get_or_insert(now) + rules.gather;
        self.gathering = self.gathering.filter(|_| holds);
        !holds
    }

    fn load(
        &self,
        batch: &Batch,
        model: &StepModel,
        rules: &Rules,
        prefilled: &mut Vec<RequestId>,
    ) -> Load {
        let mut load = Load::default();
        for chunk in &batch.chunks {
            let samples = chunk.sample.as_ref().map(|sample| sample.prompt_len);
            match samples {
                Some(prompt) if chunk.len == 1 + chunk.draft_len() && chunk.start >= prompt => {
                    model.add_verify(&mut load, chunk.start, chunk.draft_len())
                }
                Some(_) if self.role == Role::Decode && chunk.len <= rules.handoff_remainder => {
                    model.add_tail(&mut load, chunk.start, chunk.len);
                }
                _ => model.add_prefill(&mut load, chunk.start, chunk.len, samples.is_some()),
            }
            if samples.is_some() && self.role == Role::Prefill {
                prefilled.push(chunk.request);
            }
        }
        load
    }

    /// How often a step that only decodes runs at least, and how often it could with no change.
    fn repeats(
        &mut self,
        core: &mut Scheduler,
        batches: &[(RankId, Batch)],
        rules: &Rules,
    ) -> (u32, u32) {
        let steady = batches.iter().map(|&(rank, _)| core.steady_tokens(rank)).min().unwrap_or(0);
        let steps = ((steady + 1) as f64 / rules.yield_per_step) as usize;
        let context = self.loads.iter().map(Load::mean_context).min().unwrap_or(0);
        let most = steps.clamp(1, (context / RUN_SHARE).clamp(RUN_STEPS.0, RUN_STEPS.1)) as u32;
        // A stride must not hold up a request that is being handed over, or has just been.
        let is_settled = |(rank, batch): &(RankId, Batch)| {
            let answering = batch
                .chunks
                .iter()
                .filter(|c| c.sample.as_ref().is_some_and(|d| c.start >= d.prompt_len));
            core.rank_stats(*rank).running == answering.count()
        };
        let stride = rules.shortcuts.stride;
        self.strode = stride > 1 && !self.strode && batches.iter().all(is_settled);
        if self.strode { (stride, most.max(stride)) } else { (1, most) }
    }
}

//! Reads the counters of the cache, the workers and the links over the measured window.

use std::collections::BTreeMap;
use std::time::Duration;

use terrace_kvcache::CacheStats;
use terrace_loadgen::window::Window;
use terrace_scheduler::Scheduler;
use terrace_timing::cluster::{Cluster, FinishedStep};
use terrace_timing::links::LinkUse;

/// The scheduler's counters at one time.
#[derive(Clone, Copy, Debug)]
pub(super) struct Counters {
    pub(super) cache: CacheStats,
    pub(super) preemptions: u64,
}

impl Counters {
    fn read(core: &Scheduler) -> Self {
        Self { cache: core.cache().stats(), preemptions: core.stats().preemptions }
    }
}

/// The steps of a pool and their time. One that crosses an edge of the window counts in part.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Usage {
    pub(super) steps: f64,
    pub(super) busy: Duration,
}

/// What happened in the window.
pub(super) struct Reading {
    /// The counters as it opened and as it closed.
    counters: [Counters; 2],
    pub(super) links: BTreeMap<String, LinkUse>,
}

impl Reading {
    /// How much one counter grew.
    pub(super) fn growth<T: std::ops::Sub<Output = T>>(&self, of: impl Fn(&Counters) -> T) -> T {
        of(&self.counters[1]) - of(&self.counters[0])
    }
}

pub(super) struct Meter {
    usage: Vec<Usage>,
    opened: Option<Counters>,
    reading: Option<Reading>,
}

impl Meter {
    pub(super) fn new(pools: usize) -> Self {
        Self { usage: vec![Usage::default(); pools], opened: None, reading: None }
    }

    /// When [`act`](Self::act) next has something to do.
    pub(super) fn next_due(&self, window: Window) -> Option<Duration> {
        let edge = if self.opened.is_none() { window.start } else { window.end };
        (self.reading.is_none() && edge < Duration::MAX).then_some(edge)
    }

    /// Takes note of an edge of the window that has come. True if it has opened.
    pub(super) fn act(
        &mut self,
        window: Window,
        core: &Scheduler,
        cluster: &mut Cluster,
        now: Duration,
    ) -> bool {
        let opens = self.opened.is_none() && now >= window.start;
        if opens {
            self.opened = Some(Counters::read(core));
            cluster.restart_link_use();
        }
        if self.reading.is_none() && now >= window.end {
            self.reading = Some(self.read(core, cluster, window.end.saturating_sub(window.start)));
        }
        opens
    }

    pub(super) fn add(&mut self, step: &FinishedStep, window: Window) {
        let (usage, end) = (&mut self.usage[step.pool], step.start + step.duration);
        usage.steps += window.share_of(step.start, end) * f64::from(step.repeats);
        usage.busy += end.min(window.end).saturating_sub(step.start.max(window.start));
    }

    /// Ends a run whose window lasted `length`.
    pub(super) fn finish(
        mut self,
        core: &Scheduler,
        cluster: &Cluster,
        length: Duration,
    ) -> (Vec<Usage>, Reading) {
        let reading = self.reading.take().unwrap_or_else(|| self.read(core, cluster, length));
        (self.usage, reading)
    }

    fn read(&self, core: &Scheduler, cluster: &Cluster, length: Duration) -> Reading {
        let now = Counters::read(core);
        let is_open = self.opened.is_some() && !length.is_zero();
        let links = if is_open { cluster.link_use(length) } else { BTreeMap::new() };
        Reading { counters: [self.opened.unwrap_or(now), now], links }
    }
}

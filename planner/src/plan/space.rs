//! The deployments that a plan chooses among on one machine. A flag that was given is not searched.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use rayon::prelude::*;
use terrace_spec::WeightFormat;
use terrace_timing::{ParallelLayout, Profile};

use super::estimate::{Demand, Estimate, MANY_SEQS};
use super::question::{Pooling, Question};
use crate::PlannerError;
use crate::assess::Scenario;
use crate::flags::{Flags, Reader};

/// The share of a host's memory that is taken for the cache, and of a device pool that is lent.
const HOST_SHARE: f64 = 0.8;
const LENT_SHARE: f64 = 0.25;

/// The choices, as indices of a [`Family`].
pub(super) const PREFILL: usize = 0;
pub(super) const DECODE: usize = 1;
const QUANT: usize = 2;
const KV: usize = 3;
const TOKENS: usize = 4;
pub(super) const SEQS: usize = 5;
pub(super) const TIERS: usize = 6;

/// One value for each choice: a deployment but for its numbers of workers.
pub(super) type Family = [usize; 7];
/// The workers of the prefill pool, which are 0 if there is none, and of the other pool.
pub(super) type Counts = [usize; 2];

/// A worker's `tp`, `dp` and `ep`.
type Spread = [usize; 3];

/// The tiers below the devices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Tiers {
    AsGiven,
    Host,
    HostAndRemote,
}

#[derive(Debug)]
pub(super) struct Space {
    base: Flags,
    pub(super) scenario: Scenario,
    max_chips: usize,
    /// `None` stands for one pool.
    prefill: Vec<Option<Spread>>,
    decode: Vec<Spread>,
    /// The values of the flags from `QUANT` to `SEQS`. `None` leaves the flag as it is.
    values: [(&'static str, Vec<Option<&'static str>>); 4],
    tiers: Vec<Tiers>,
    /// By whether the pools are split, the layout, and the choices from `QUANT` to `TOKENS`.
    estimates: BTreeMap<(bool, Spread, [usize; 3]), Estimate>,
    /// Why the widest layout that cannot run cannot.
    pub(super) refusal: Option<String>,
}

impl Space {
    pub(super) fn new(
        base: Flags,
        question: &Question,
        demand: &Demand,
        reader: &dyn Reader,
    ) -> Result<Self, PlannerError> {
        let scenario = reader.scenario(&base.clone().without(&Flags::SPLIT))?;
        let name = &scenario.profile.name;
        if scenario.terms.bill(name, 1).is_none() {
            return Err(PlannerError::Invalid(format!(
                "{name} has no price; add [machines.{name}] to a file from `terrace prices`, and \
                 pass that to --prices"
            )));
        }
        scenario.what_if.failures.spare_chips(&scenario.profile, 1)?;
        let open = |name: &'static str, others: &[&'static str]| {
            let others = others.iter().copied().filter(|_| !base.has(name)).map(Some);
            (name, std::iter::once(None).chain(others).collect())
        };
        let own = scenario.model.formats(None).feed_forward.bytes();
        let narrower = [WeightFormat::Fp8, WeightFormat::Nvfp4].into_iter();
        let narrower: Vec<_> =
            narrower.filter(|f| f.bytes() < own).map(WeightFormat::name).collect();
        let tiers_given = ["kv-host", "kv-remote", "kv-disk"].iter().any(|name| base.has(name));
        let pooling = question.pooling()?;
        let prefill = layouts(&scenario, &base, "prefill-").into_iter().map(Some);
        let prefill = prefill.filter(|_| pooling != Some(Pooling::One));
        let mut space = Self {
            prefill: (pooling != Some(Pooling::Split))
                .then_some(None)
                .into_iter()
                .chain(prefill)
                .collect(),
            decode: layouts(&scenario, &base, "decode-"),
            values: [
                open("quant", &narrower),
                open("kv-cache-dtype", &["fp8"]),
                open("max-num-batched-tokens", &["2048", "32768"]),
                open("max-num-seqs", &["1024", "64"]),
            ],
            // The hosts are paid for whether their memory is used or not.
            tiers: match demand.has_reuse && !tiers_given {
                true => vec![Tiers::Host, Tiers::HostAndRemote, Tiers::AsGiven],
                false => vec![Tiers::AsGiven],
            },
            max_chips: question.max_chips,
            estimates: BTreeMap::new(),
            refusal: None,
            base,
            scenario,
        };
        space.estimate(demand, reader);
        Ok(space)
    }

    fn estimate(&mut self, demand: &Demand, reader: &dyn Reader) {
        let mut keys: Vec<_> = self.families().flat_map(|family| self.keys(family)).collect();
        keys.sort_unstable();
        keys.dedup();
        let estimate = |&(is_split, spread, [quant, kv, tokens]): &(bool, Spread, [usize; 3])| {
            let flags = self.with_values(&[quant, kv, tokens, 0]);
            let flags = with_pools(flags, [is_split.then_some(spread), Some(spread)], [1, 1]);
            Estimate::new(&reader.scenario(&flags)?, demand)
        };
        let estimates: Vec<_> = keys.par_iter().map(estimate).collect();
        for (key, estimate) in keys.into_iter().zip(estimates) {
            match estimate {
                Ok(estimate) => _ = self.estimates.insert(key, estimate),
                Err(error) => self.refusal = Some(error.to_string()),
            }
        }
    }

    /// How many values each choice has.
    pub(super) fn sizes(&self) -> Family {
        let [quant, kv, tokens, seqs] = self.values.each_ref().map(|(_, values)| values.len());
        [self.prefill.len(), self.decode.len(), quant, kv, tokens, seqs, self.tiers.len()]
    }

    /// Every family, whether it can run or not.
    pub(super) fn families(&self) -> impl Iterator<Item = Family> + use<> {
        let sizes = self.sizes();
        (0..sizes.iter().product()).map(move |mut number: usize| {
            sizes.map(|size| {
                let index = number % size;
                number /= size;
                index
            })
        })
    }

    /// The estimates of its prefill workers and of its decode workers, if the model fits both.
    fn estimates(&self, family: Family) -> Option<[&Estimate; 2]> {
        let [prefill, decode] = self.keys(family).map(|key| self.estimates.get(&key));
        Some([prefill?, decode?])
    }

    /// Its least TTFT or TPOT over the target, whichever is worse, or `None` if it cannot run.
    pub(super) fn floor(&self, family: Family) -> Option<f64> {
        let [prefill, decode] = self.estimates(family)?;
        let fewest = self.ranges(family).map(|range| *range.start());
        self.usd(family, fewest).map(|_| prefill.floors[0].max(decode.floors[1]))
    }

    /// Whether analysis leaves it possible that this deployment meets the goal.
    pub(super) fn is_possible(&self, family: Family, counts: Counts) -> bool {
        self.estimates(family).is_some_and(|estimates| {
            let pools = estimates.iter().zip(counts).filter(|(_, count)| *count > 0);
            let share: f64 =
                pools.map(|(estimate, count)| estimate.most_share * count as f64).sum();
            share >= 1.0 && estimates[0].floors[0].max(estimates[1].floors[1]) <= 1.0
        })
    }

    /// The workers that a family that can run is likely to need.
    pub(super) fn guess(&self, family: Family) -> [f64; 2] {
        let [prefill, decode] = self.estimates(family).expect("the family can run");
        let seqs = self.values[SEQS - QUANT].1[family[SEQS]].and_then(|seqs| seqs.parse().ok());
        let [decoding, both] = match seqs {
            Some(MANY_SEQS) => decode.with_many_seqs,
            _ => [decode.decode_workers, decode.workers],
        };
        match self.prefill[family[PREFILL]] {
            Some(_) => [prefill.prefill_workers, decoding],
            None => [0.0, both],
        }
    }

    /// The devices of that guess. Whole workers count for half, as a guess may be off by one.
    pub(super) fn guessed_devices(&self, family: Family) -> f64 {
        let pools = self.guess(family).into_iter().zip(self.devices(family));
        pools.map(|(count, devices)| (count.max(1.0) + count.ceil()) / 2.0 * devices as f64).sum()
    }

    /// The numbers of workers that each pool may have.
    pub(super) fn ranges(&self, family: Family) -> [RangeInclusive<usize>; 2] {
        let most = self.max_chips * self.scenario.profile.devices_per_chip();
        let range = |name| self.base.count(name).map_or(1..=most, |given| given..=given);
        match self.prefill[family[PREFILL]] {
            Some(_) => [range("prefill-workers"), range("decode-workers")],
            None => [0..=0, range("workers")],
        }
    }

    /// The dollars an hour of a deployment, unless it has too many chips.
    pub(super) fn usd(&self, family: Family, counts: Counts) -> Option<f64> {
        let (Scenario { profile, what_if, terms, .. }, sizes) =
            (&self.scenario, self.devices(family));
        let devices = counts[0] * sizes[0] + counts[1] * sizes[1];
        let spares = what_if.failures.spare_chips(profile, sizes[0].max(sizes[1])).ok()?;
        let chips = devices.div_ceil(profile.devices_per_chip()) + spares;
        terms.bill(&profile.name, chips).filter(|_| chips <= self.max_chips).map(|(_, usd)| usd)
    }

    /// Whether its pools are split, and whether each has several ranks. Guesses err alike in a kind.
    pub(super) fn kind(&self, family: Family) -> [Option<bool>; 2] {
        self.spreads(family).map(|spread| spread.map(|[_, dp, _]| dp > 1))
    }

    /// The arguments that simulate a deployment of a family that can run.
    pub(super) fn flags(&self, family: Family, counts: Counts) -> Flags {
        let flags =
            with_pools(self.with_values(&family[QUANT..TIERS]), self.spreads(family), counts);
        let narrowest = self.devices(family).into_iter().filter(|&devices| devices > 0).min();
        let hosted = |flags| with_host(flags, &self.scenario.profile, narrowest.unwrap_or(1));
        match self.tiers[family[TIERS]] {
            Tiers::AsGiven => flags,
            Tiers::Host => hosted(flags),
            Tiers::HostAndRemote => {
                let pools = self.estimates(family).into_iter().flatten();
                with_remote(hosted(flags), pools.map(|pool| pool.kv_tokens).min().unwrap_or(0))
            }
        }
    }

    fn with_values(&self, indices: &[usize]) -> Flags {
        let chosen = self.values.iter().zip(indices);
        let chosen = chosen.filter_map(|((name, values), &index)| Some((name, values[index]?)));
        chosen.fold(self.base.clone(), |flags, (name, value)| flags.with(name, value))
    }

    fn spreads(&self, family: Family) -> [Option<Spread>; 2] {
        [self.prefill[family[PREFILL]], Some(self.decode[family[DECODE]])]
    }

    fn devices(&self, family: Family) -> [usize; 2] {
        self.spreads(family).map(|spread| spread.map_or(0, |[tp, dp, _]| tp * dp))
    }

    fn keys(&self, family: Family) -> [(bool, Spread, [usize; 3]); 2] {
        let (prefill, decode) = (self.prefill[family[PREFILL]], self.decode[family[DECODE]]);
        let values = [family[QUANT], family[KV], family[TOKENS]];
        [prefill.unwrap_or(decode), decode].map(|spread| (prefill.is_some(), spread, values))
    }
}

/// The layout that the flags give the pool of this prefix, or else the usual ones.
fn layouts(scenario: &Scenario, flags: &Flags, prefix: &str) -> Vec<Spread> {
    let model = &scenario.model;
    let given = ["tp", "dp", "ep"].map(|n| flags.count(&format!("{prefix}{n}")).or(flags.count(n)));
    if let [tp, dp, ep] = given
        && given != [None; 3]
    {
        let tp = tp.unwrap_or(1);
        let dp = dp.unwrap_or(ep.map_or(1, |ep| ep.div_ceil(tp)));
        return vec![[
            tp,
            dp,
            ParallelLayout::new(model, tp, dp, ep).map_or(ep.unwrap_or(1), |l| l.ep),
        ]];
    }
    let per_chip = scenario.profile.devices_per_chip();
    let up_to =
        |most: usize| (0..).map(|power| 1 << power).take_while(move |&n| n <= most * per_chip);
    let mut all: Vec<Spread> = up_to(16).map(|tp| [tp, 1, 1]).collect();
    if model.experts().is_some() {
        all.extend(up_to(8).skip(1).map(|tp| [tp, 1, tp]));
        all.extend(up_to(32).skip(1).map(|dp| [1, dp, dp]));
        all.extend(up_to(8).skip(1).map(|dp| [4, dp, 4 * dp]));
    }
    all.retain(|&[tp, dp, ep]| ParallelLayout::new(model, tp, dp, Some(ep)).is_ok());
    all
}

/// `flags` with these layouts and workers for the prefill pool, if any, and for the other.
pub(crate) fn with_pools(flags: Flags, spreads: [Option<Spread>; 2], counts: Counts) -> Flags {
    let is_split = spreads[0].is_some();
    let apart = is_split && flags.has("pools-apart");
    let mut flags = flags.without(&Flags::SPLIT).without(&Flags::ONE_POOL);
    let prefixes = if is_split { ["prefill-", "decode-"] } else { [""; 2] };
    for ((prefix, spread), count) in prefixes.into_iter().zip(spreads).zip(counts) {
        let Some([tp, dp, ep]) = spread else { continue };
        flags = flags.with(&format!("{prefix}workers"), count);
        for (name, value, matters) in
            [("tp", tp, true), ("dp", dp, dp > 1), ("ep", ep, dp * ep > 1)]
        {
            if matters {
                flags = flags.with(&format!("{prefix}{name}"), value);
            }
        }
    }
    if apart { flags.on("pools-apart") } else { flags }
}

/// `flags` with most of the host memory of a worker of `devices` as a tier.
pub(crate) fn with_host(flags: Flags, profile: &Profile, devices: usize) -> Flags {
    let share = devices as f64 / (profile.host.chips.count() * profile.devices_per_chip()) as f64;
    let size = format!("{}GB", (HOST_SHARE * share * profile.host.memory_gb.value).ceil());
    flags.with("kv-host", size)
}

/// `flags` with part of a device pool of `kv_tokens` lent to the other workers.
pub(crate) fn with_remote(flags: Flags, kv_tokens: u64) -> Flags {
    flags.with("kv-remote", format!("{}tok", (LENT_SHARE * kv_tokens as f64).floor()))
}

//! The runs of a comparison, as flags: those that were asked for, the default set, and the bounds.

use std::str::FromStr;

use terrace_kvcache::{Size, Tier};
use terrace_loadgen::report::Report;
use terrace_loadgen::workload::Workload;
use terrace_timing::Pool;

use crate::PlannerError;
use crate::assess::Scenario;
use crate::flags::{Flags, Reader};
use crate::plan::estimate::{Demand, Estimate};
use crate::plan::space::{with_host, with_pools, with_remote};

/// The most runs in one comparison.
const MAX_RUNS: usize = 256;
/// More than any run fills.
const ENDLESS: &str = "1000000000000tok";

/// A run's name and flags.
pub type Variant = (String, Flags);

/// Flags and the values that they take in turn: `routing=cache-aware,round-robin`, or
/// `prefill-workers/decode-workers=1/3,2/2` for flags that change together.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Vary {
    /// The flags, without their dashes.
    pub names: Vec<String>,
    values: Vec<Vec<String>>,
}

impl FromStr for Vary {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (names, values) = text.split_once('=').ok_or("expected FLAG=A,B,C")?;
        let name = |name: &str| name.trim().trim_start_matches('-').replace('_', "-");
        let names: Vec<_> = names.split('/').map(name).collect();
        let parts = |value: &str| -> Result<Vec<String>, String> {
            let parts: Vec<_> =
                value.splitn(names.len(), '/').map(|v| v.trim().to_owned()).collect();
            match parts.len() == names.len() && !parts.contains(&String::new()) {
                true => Ok(parts),
                false => Err(format!("`{value}` has no value for each of {}", names.join("/"))),
            }
        };
        Ok(Self { values: values.split(',').map(parts).collect::<Result<_, _>>()?, names })
    }
}

/// Every combination of the values. `set` gives flags a value, which for a switch is on or off.
pub fn combinations(
    base: &Flags,
    varied: &[Vary],
    set: impl Fn(Flags, &str, &str) -> Result<Flags, PlannerError>,
) -> Result<Vec<Variant>, PlannerError> {
    let count = varied.iter().fold(1_usize, |count, vary| count.saturating_mul(vary.values.len()));
    if count > MAX_RUNS {
        let cause = format!("--vary makes {count} runs; a comparison has at most {MAX_RUNS}");
        return Err(PlannerError::Invalid(cause));
    }
    let names: Vec<_> = varied.iter().flat_map(|vary| &vary.names).collect();
    if let Some(at) = (1..names.len()).find(|&at| names[..at].contains(&names[at])) {
        return Err(PlannerError::Invalid(format!("--vary has {} twice", names[at])));
    }
    let mut variants = vec![(String::new(), base.clone())];
    for Vary { names, values } in varied {
        let earlier = std::mem::take(&mut variants);
        for ((name, flags), values) in
            earlier.iter().flat_map(|v| values.iter().map(move |w| (v, w)))
        {
            let mut pairs = names.iter().zip(values);
            let flags =
                pairs.try_fold(flags.clone(), |flags, (name, value)| set(flags, name, value))?;
            let name = format!("{name} {}={}", names.join("/"), values.join("/"));
            variants.push((name.trim_start().into(), flags));
        }
    }
    Ok(variants)
}

/// The default set, all on the chips of one deployment.
pub(super) struct Ladder {
    /// From no reuse to every tier, in one pool.
    pub(super) one_pool: Vec<Variant>,
    /// Split pools: as they were given, or the likeliest ratios.
    pub(super) splits: Vec<Flags>,
    pub(super) notes: Vec<String>,
}

impl Ladder {
    pub(super) fn new(
        base: &Flags,
        workload: &Workload,
        reader: &dyn Reader,
    ) -> Result<Self, PlannerError> {
        let (scenario, mut notes) = (reader.scenario(base)?, Vec::new());
        let deployment = scenario.deployment()?;
        let estimate = Estimate::new(&scenario, &Demand::new(workload, scenario.goal))?;
        let pools = &deployment.pools;
        let spread = |pool: &Pool| Some([pool.layout.tp, pool.layout.dp, pool.layout.ep]);
        let devices: usize =
            pools.iter().map(|pool| pool.workers.len() * pool.layout.devices()).sum();
        let whole = pools.iter().rfind(|pool| devices.is_multiple_of(pool.layout.devices()));
        let whole = whole.ok_or_else(|| {
            PlannerError::Invalid(format!(
                "neither pool's workers fill the {devices} devices of both, so one pool would be on \
                 other hardware; change the workers, or pass --vary"
            ))
        })?;
        let mut workers = devices / whole.layout.devices();
        if !base.has("workers") && pools.len() == 1 {
            workers = (estimate.workers.ceil() as usize).clamp(2, 1024);
            notes.push(format!("--workers was not given, so {workers} are guessed from the load"));
        }

        let given = |name| base.get(name).filter(|size| !size.parse().is_ok_and(Size::is_zero));
        let narrowest = pools.iter().map(|pool| pool.layout.devices()).min().unwrap_or(1);
        let blocks = |pool: &Pool| {
            u64::from(pool.blocks[Tier::Device] + pool.blocks[Tier::Remote]) * pool.layout.dp as u64
        };
        let kv_tokens =
            pools.iter().map(blocks).min().unwrap_or(0) * scenario.options.block_size as u64;
        let or_given =
            |flags: Flags, name| given(name).into_iter().fold(flags, |f, s| f.with(name, s));
        let one = with_pools(base.clone(), [None, spread(whole)], [0, workers]);
        let device = one.without(&["kv-host", "kv-remote", "kv-disk", "prefetch"]);
        let host = or_given(with_host(device.clone(), &scenario.profile, narrowest), "kv-host");
        let prefetch = base.get("prefetch").filter(|&policy| policy != "none").unwrap_or("queue");
        let mut one_pool = vec![
            ("no reuse".into(), device.clone().on("no-enable-prefix-caching")),
            ("device only".into(), device),
            ("+ host, on demand".into(), host.clone().with("prefetch", "none")),
            ("+ prefetch".into(), host.clone().with("prefetch", prefetch)),
        ];
        let mut all = host.with("prefetch", prefetch);
        if workers > 1 {
            all = or_given(with_remote(all, kv_tokens), "kv-remote");
            one_pool.push(("+ remote".into(), all.clone()));
        } else {
            notes.push(
                "one worker has no neighbour, so remote memory and split pools are left out".into(),
            );
        }
        if let Some(size) = given("kv-disk") {
            all = all.with("kv-disk", size);
            one_pool.push(("+ disk".into(), all.clone()));
        }

        let splits = match &pools[..] {
            [prefill, decode] => {
                let all = if base.has("pools-apart") { all.on("pools-apart") } else { all };
                let counts = [prefill, decode].map(|pool| pool.workers.len());
                vec![with_pools(all, [prefill, decode].map(spread), counts)]
            }
            _ => {
                let Estimate { prefill_workers: prefill, decode_workers: decode, .. } = estimate;
                let likely = (workers as f64 * prefill / (prefill + decode)).round() as usize;
                let (likely, step) = (likely.min(workers - 1).max(1), workers.div_ceil(10));
                let counts = [likely.saturating_sub(step), likely, likely + step].into_iter();
                let split =
                    |count| with_pools(all.clone(), [spread(whole); 2], [count, workers - count]);
                counts.filter(|count| (1..workers).contains(count)).map(split).collect()
            }
        };
        Ok(Self { one_pool, splits, notes })
    }
}

/// `flags` with a cache that evicts by foresight, and with one that never evicts. In that one all
/// workers can read all blocks, or routing would still cost hits.
pub(super) fn bounds(
    flags: &Flags,
    scenario: &Scenario,
    (workload, report): (&Workload, &Report),
) -> [Variant; 2] {
    let requests = workload.trace().requests();
    let mut prompts: u64 = requests.iter().map(|r| u64::from(r.input_tokens)).sum();
    if let Some(window) = workload.duration().and(report.window) {
        // A better cache gets further through the trace than the run of `report` did.
        let sent = 4 * (report.requests + window.warmup_requests);
        prompts = prompts.max(prompts / requests.len() as u64 * sent);
    }
    let pools = scenario.deployment().map(|deployment| deployment.pools).unwrap_or_default();
    let workers: usize = pools.iter().map(|pool| pool.workers.len()).sum();
    let ranks = pools.iter().map(|pool| pool.layout.dp).max().unwrap_or(1);
    let reusing = flags.clone().without(&["no-enable-prefix-caching"]);
    let mut endless = reusing.clone().without(&["kv-host", "kv-remote", "kv-disk", "kv-write"]);
    if workers * ranks > 1 {
        let lent = prompts / workers as u64 + (ranks * scenario.options.block_size) as u64;
        endless = endless.with("kv-remote", format!("{lent}tok"));
    }
    [
        ("oracle eviction".into(), reusing.on("oracle-eviction")),
        ("infinite cache".into(), endless.with("kv-device", ENDLESS)),
    ]
}

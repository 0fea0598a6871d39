//! Turns a row's set-up into a deployment and a load, filling in what the row does not say.

use std::collections::BTreeMap;
use std::path::Path;

use terrace_scheduler::{Routing, Strategy};
use terrace_spec::{ModelSpec, WeightFormat};
use terrace_timing::{
    Deployment, KvFormat, Options, PoolOptions, Pools, Profile, Stack, TimingError,
};

use super::{Setup, precision};

/// The benchmark sends this many requests for each that it keeps in flight.
const WAVES: usize = 10;
/// The most that the lengths of the first wave are spread beyond those of the others.
pub(super) const MAX_DRIFT: f64 = 3.0;
/// Lengths are drawn from this share of the nominal length up to all of it.
const SHORTEST: f64 = 0.8;
const MAX_CONCURRENCY: usize = 1 << 16;
const MAX_LENGTH: usize = 1 << 21;
/// The batch of a rank in a run at maximum load, if its memory allows.
const OFFLINE_BATCH: usize = 2048;
/// The most prompt tokens of a run, and the most output tokens.
const MAX_TOKENS: usize = 1 << 32;
/// What a run uses of its memory if the usual share would not hold the model and a few requests.
const TIGHT_MEMORY: f64 = 0.98;

/// How much of a run is simulated.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Effort {
    /// Enough of a large run to stand for the rest.
    #[default]
    Quick,
    /// Every request and step.
    Full,
}

/// The machines and models that rows name.
#[derive(Debug)]
pub struct Library {
    /// The machines.
    pub profiles: Vec<Profile>,
    /// How much of each run to simulate.
    pub effort: Effort,
    /// By name and precision.
    models: BTreeMap<(String, String), Result<ModelSpec, String>>,
}

impl Library {
    /// Finds the model of each set-up: a folder of that name in `folder`, or a built-in model.
    pub fn new<'a>(
        profiles: Vec<Profile>,
        setups: impl Iterator<Item = &'a Setup>,
        folder: Option<&Path>,
    ) -> Self {
        let find = |name: &str, precision: &str| {
            // A name is text from a table, so it may not lead out of the folder.
            let plain = Path::new(name)
                .components()
                .all(|part| matches!(part, std::path::Component::Normal(_)));
            match folder
                .filter(|_| plain)
                .map(|folder| folder.join(name))
                .filter(|path| path.is_dir())
            {
                Some(path) => precision::checkpoint(&path, precision),
                None => ModelSpec::built_in(name).ok_or_else(|| {
                    format!("model `{name}` is neither built in nor a folder under --models")
                }),
            }
        };
        let mut models = BTreeMap::new();
        for Setup { model, precision, .. } in setups {
            let stated = || precision::stated(find(model, precision)?, precision);
            models.entry((model.clone(), precision.clone())).or_insert_with(stated);
        }
        Self { profiles, effort: Effort::default(), models }
    }

    /// The model of a set-up, in its precision.
    pub fn model(&self, setup: &Setup) -> Result<&ModelSpec, String> {
        self.models[&(setup.model.clone(), setup.precision.clone())].as_ref().map_err(String::clone)
    }

    /// The machine of a set-up.
    pub fn profile(&self, setup: &Setup) -> Result<&Profile, String> {
        let found = self.profiles.iter().find(|one| one.name.eq_ignore_ascii_case(&setup.hardware));
        found.ok_or_else(|| format!("hardware `{}` has no profile", setup.hardware))
    }
}

/// A set-up that can be simulated: users who each send a request when their last has ended.
#[derive(Clone, Debug)]
pub(crate) struct Case<'a> {
    pub(crate) deployment: Deployment<'a>,
    pub(crate) users: usize,
    pub(super) requests: usize,
    pub(crate) nominal: (usize, usize),
    pub(super) shortest: f64,
    pub(super) effort: Effort,
}

impl<'a> Case<'a> {
    pub(crate) fn new(setup: &Setup, library: &'a Library) -> Result<Self, String> {
        let (profile, model) = (library.profile(setup)?, library.model(setup)?);
        if setup.pp.is_some() {
            return Err("pipeline parallelism is not modelled".into());
        }
        if !matches!(setup.spec.as_str(), "" | "none" | "unknown") {
            return Err(format!("the row does not say how many tokens `{}` accepted", setup.spec));
        }
        let within = |name: &str, value: Option<usize>, most: usize| {
            value
                .filter(|value| (1..=most).contains(value))
                .ok_or(format!("`{name}` must be from 1 to {most}"))
        };
        let nominal =
            (within("isl", setup.isl, MAX_LENGTH)?, within("osl", setup.osl, MAX_LENGTH)?);
        let offline = setup.mode == "offline";
        let users = (!offline)
            .then(|| within("concurrency", setup.concurrency, MAX_CONCURRENCY))
            .transpose()?;
        let shortest = if setup.stated.fixed_lengths { 1.0 } else { SHORTEST };

        let options = options(setup, profile, model, nominal)?;
        let tokens =
            (nominal.0 + nominal.1) as f64 * (1.0 + shortest) / 2.0 + options.block_size as f64;
        let wanted = setup.stated.max_num_seqs.or(users).unwrap_or(OFFLINE_BATCH);
        let deploy = |memory_share| {
            with_max_num_seqs(
                profile,
                model,
                Options { memory_share, ..options.clone() },
                tokens,
                wanted,
            )
        };
        let roomy =
            |usual: &Deployment| usual.pools.iter().all(|pool| pool.max_num_seqs >= wanted.min(8));
        let usual = deploy(None).ok().filter(roomy);
        let deployment =
            usual.map_or_else(|| deploy(Some(TIGHT_MEMORY)), Ok).map_err(|error| error.0)?;

        let pool = &deployment.pools[0];
        let max_running =
            (pool.max_num_seqs * pool.layout.dp * pool.workers.len()).min(MAX_CONCURRENCY);
        // At maximum load, requests of one length start and end together: each batch repeats the first.
        let requests =
            users.map_or(max_running, |users| setup.stated.prompts.unwrap_or(WAVES * users));
        if requests > WAVES * MAX_CONCURRENCY || requests * nominal.0.max(nominal.1) > MAX_TOKENS {
            return Err(format!("{requests} requests of these lengths are too many to simulate"));
        }
        Ok(Self {
            deployment,
            users: users.unwrap_or(max_running),
            requests,
            nominal,
            shortest,
            effort: library.effort,
        })
    }

    /// The mean length of a prompt.
    pub(crate) fn mean_prompt(&self) -> f64 {
        self.nominal.0 as f64 * (1.0 + self.shortest) / 2.0
    }
}

/// A deployment that runs at most `wanted` requests on a rank. As an operator would have it, it runs
/// no more than its cache holds to their end, at `tokens` each.
fn with_max_num_seqs<'a>(
    profile: &'a Profile,
    model: &'a ModelSpec,
    mut options: Options,
    tokens: f64,
    wanted: usize,
) -> Result<Deployment<'a>, TimingError> {
    let sized = Deployment::new(profile, model, options.clone())?;
    for (asked, pool) in pools_of(&mut options.pools).into_iter().zip(&sized.pools) {
        let footprint = pool.footprint;
        let room = footprint.room(profile, sized.memory_share(), pool.max_num_batched_tokens)?;
        let (groups, block_size) = (pool.groups, sized.options.block_size);
        let fixed = groups.fixed_blocks((tokens as usize).div_ceil(block_size)) * block_size;
        let fit =
            room / ((f64::from(groups.full) * tokens + fixed as f64) * footprint.kv_per_token);
        asked.max_num_seqs = Some(wanted.min(fit as usize).max(1));
    }
    Deployment::new(profile, model, options)
}

fn pools_of(pools: &mut Pools) -> Vec<&mut PoolOptions> {
    match pools {
        Pools::One(pool) => vec![pool],
        Pools::Split { prefill, decode } => vec![prefill, decode],
    }
}

fn options(
    setup: &Setup,
    profile: &Profile,
    model: &ModelSpec,
    (isl, osl): (usize, usize),
) -> Result<Options, String> {
    let fp8_kv = setup.stated.fp8_kv.unwrap_or(model.stored.feed_forward != WeightFormat::Bf16);
    let mut pools = setup.pools(profile.devices_per_chip(), model.experts().is_some())?;
    // These benchmarks are tuned so that a prompt fits in one step beside the requests that decode.
    let budget = (isl + setup.concurrency.unwrap_or(0).min(512)).clamp(8192, 16384);
    for pool in pools_of(&mut pools) {
        pool.max_num_batched_tokens = Some(setup.stated.batched_tokens.unwrap_or(budget));
    }
    let name = if setup.stack.is_empty() { &profile.default_stack } else { &setup.stack };
    Ok(Options {
        pools,
        kv: if fp8_kv { KvFormat::Fp8 } else { KvFormat::Bf16 },
        stack: Some(Stack { name: name.clone(), month: setup.month.clone() }),
        max_model_len: Some(2 * (isl + osl)),
        // Nothing is shared in these runs, so blocks can be large, which makes them cheap.
        block_size: (isl / 16).next_power_of_two().clamp(16, 256),
        strategy: Strategy {
            min_prefill_tokens: 0,
            routing: Routing::LeastLoaded,
            ..Strategy::default()
        },
        ..Options::default()
    })
}

//! Replays a workload against a server on the wall clock.

mod bodies;
mod dispatch;
mod hinter;
mod progress;
mod settings;

use std::num::NonZeroU32;
use std::pin::pin;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use terrace_traces::{Invalid, Trace};
use tokio::sync::watch;

pub use self::progress::Progress;
pub use self::settings::Settings;
use crate::client::{Client, Served, SetupError};
use crate::expected::ExpectedHits;
use crate::load::{Load, Workload};
use crate::prompt::{Counter, Lexicon, Prompts, Tokenizer};
use crate::report::{Failure, HintReport, Outcome, Report, Tally, Targets};
use crate::sweep::{Sweep, SweepRun};
use bodies::{Bodies, Template};
use dispatch::{Dispatcher, Event, Gathered};
use hinter::Hinter;

const DEFAULT_TIMEOUT_S: f64 = 600.0;
/// How long each question before a run may take, unless `--timeout` is given and longer. A wrong
/// address should not take the default timeout to show.
const PROBE_TIMEOUT: Duration = Duration::from_secs(10);
const DEFAULT_BLOCK_SIZE: NonZeroU32 = NonZeroU32::new(16).expect("it is not zero");
const PROGRESS_EVERY: Duration = Duration::from_millis(100);

/// Follows a run as it goes. The unit type follows nothing.
pub trait Observer {
    /// Something is known before the first request that will also be among the report's warnings.
    fn warning(&mut self, _warning: &str) {}
    /// A request has failed in a way that none before it did. The report counts them all.
    fn failure(&mut self, _failure: &Failure) {}
    /// A hint has failed, for the first time in this run. The report counts them all.
    fn hint_failure(&mut self, _failure: &Failure) {}
    /// Called ten times a second.
    fn progress(&mut self, _progress: Progress) {}
    /// A run of a sweep has ended.
    fn step(&mut self, _step: &SweepRun) {}
}

impl Observer for () {}

/// A run that has ended.
#[derive(Debug, Clone)]
pub struct Run {
    /// Its figures.
    pub report: Report,
    /// Each request that was sent, in the order of the trace.
    pub outcomes: Vec<Outcome>,
}

/// A server that has answered, and what is known about it.
pub struct Replay {
    client: Arc<Client>,
    hinter: Arc<Hinter>,
    served: Served,
    template: Template,
    lexicon: Arc<Lexicon>,
    block_size: NonZeroU32,
    timeout: Duration,
    prompt_seed: Option<u64>,
    targets: Targets,
}

impl Replay {
    /// Checks that the server is there and finds out how to make prompts for it: from `tokenizer`,
    /// or else from the server's `/tokenize`. It also raises the process's limit on open files.
    pub async fn connect(
        settings: &Settings,
        tokenizer: Option<&dyn Tokenizer>,
    ) -> Result<Self, SetupError> {
        let timeout_s = settings.timeout_s.unwrap_or(DEFAULT_TIMEOUT_S);
        let timeout =
            Duration::from_secs_f64(Invalid::unless_in("--timeout", timeout_s, 0.001..=1e6)?);
        let targets = settings.targets.checked()?;
        // Each request in flight has a socket. If the limit stays, running out is a reported failure.
        rlimit::increase_nofile_limit(1 << 20).ok();

        let probe_timeout =
            settings.timeout_s.map_or(PROBE_TIMEOUT, |_| timeout.max(PROBE_TIMEOUT));
        let new_client =
            || Client::new(&settings.connection, timeout.max(probe_timeout), probe_timeout);
        let client = new_client()?;
        let served = client.served(settings.model.as_deref()).await?;
        let model = served.model.as_deref();
        let template = Template::new(client.endpoint(), model, settings)?;
        let counter = tokenizer.map_or(Counter::Server { client: &client, model }, Counter::Local);
        let lexicon = Lexicon::discover(counter, client.endpoint(), settings.prompt_format).await?;
        let block_size = match settings.server_block_size {
            Some(size) => size,
            None => client.block_size().await.unwrap_or(DEFAULT_BLOCK_SIZE),
        };
        Ok(Self {
            client: Arc::new(client),
            hinter: Arc::new(Hinter::new(new_client()?, timeout)),
            served,
            template,
            lexicon: Arc::new(lexicon),
            block_size,
            timeout,
            prompt_seed: settings.prompt_seed,
            targets,
        })
    }

    /// Checks that the server takes hints, if `load` has them.
    pub async fn check_hints(&self, load: &Load) -> Result<(), SetupError> {
        if load.hint_lead_ms.is_none() {
            return Ok(());
        }
        let hint = self.template.hint(Duration::ZERO, |body| self.lexicon.write(0..1, body));
        self.hinter.client.try_hint(hint).await
    }

    /// Runs `workload` to its end, or until `stop` completes. Either way there is a report.
    pub async fn run(
        &self,
        workload: Workload,
        stop: impl Future<Output = ()>,
        observer: &mut impl Observer,
    ) -> Run {
        let mut warnings = self.warnings_about(&workload);
        warnings.iter().for_each(|warning| observer.warning(warning));
        let workload = Arc::new(workload);
        let (gathered, mut tally) = self.dispatch(Arc::clone(&workload), stop, observer).await;
        let Gathered { mut outcomes, interrupted, was_capped, hints, first_hint_failure } =
            gathered;

        let requests = workload.trace().requests();
        let mut hits = ExpectedHits::new(workload.trace(), self.block_size, self.lexicon.frame);
        outcomes.sort_unstable_by_key(|outcome| (outcome.sent, outcome.request));
        for outcome in &mut outcomes {
            if outcome.failure.is_none() {
                outcome.expected_cached_tokens = hits.send(&requests[outcome.request]);
            }
            tally.record(outcome);
        }
        outcomes.sort_unstable_by_key(|outcome| outcome.request);

        let mut report = tally.finish();
        warnings.append(&mut report.warnings);
        if was_capped {
            let cap = workload.max_in_flight;
            warnings.push(format!("requests waited in the client for the cap of {cap} in flight"));
        }
        if let Some(HintReport { sent, failed, .. }) = hints
            && let Some(Failure { kind, message }) = first_hint_failure
        {
            warnings
                .push(format!("{failed} of {sent} hints failed, the first with {kind}: {message}"));
        }
        let unsent = (requests.len() - outcomes.len()) as u64;
        Run { report: Report { interrupted, unsent, hints, warnings, ..report }, outcomes }
    }

    /// Runs `trace` at the rates that `sweep` asks for, until it has its answer or `stop` completes.
    pub async fn sweep(
        &self,
        sweep: &mut Sweep,
        (trace, load): (&Trace, &Load),
        stop: impl Future<Output = ()>,
        observer: &mut impl Observer,
    ) -> Result<(), Invalid> {
        let mut stop = pin!(stop);
        while let Some(rate) = sweep.next_rate() {
            let workload = Load { rate: Some(rate), ..load.clone() }.workload(trace.clone())?;
            let run = self.run(workload, &mut stop, observer).await;
            observer.step(sweep.record(rate, run.report));
        }
        Ok(())
    }

    async fn dispatch(
        &self,
        workload: Arc<Workload>,
        stop: impl Future<Output = ()>,
        observer: &mut impl Observer,
    ) -> (Gathered, Tally) {
        let total = workload.trace().requests().len() as u64;
        let seed = self.prompt_seed.unwrap_or_else(rand::random);
        let prompts = Prompts::new(Arc::clone(&self.lexicon), workload.trace(), seed);
        let (events, inbox) = mpsc::channel();
        let (progress, latest) = watch::channel(Progress { total, ..Progress::default() });
        let (failures, known_failures) = watch::channel(Vec::new());
        let (hint_failure, mut known_hint_failure) = watch::channel(None);
        let dispatcher = Arc::new(Dispatcher {
            client: Arc::clone(&self.client),
            hinter: Arc::clone(&self.hinter),
            bodies: Arc::new(Bodies::new(workload, self.template.clone(), prompts)),
            timeout: self.timeout,
            runtime: tokio::runtime::Handle::current(),
            events: events.clone(),
            progress,
            failures,
            hint_failure,
            stopped: watch::Sender::new(false),
        });
        let mut tally = Tally::new(self.targets);
        let mut clock =
            tokio::task::spawn_blocking(move || (dispatcher.run(&inbox, &mut tally), tally));

        let events = EndsOnDrop(events);
        let (mut stop, mut stopping) = (pin!(stop), false);
        let mut told_failures = 0;
        let mut ticks = tokio::time::interval(PROGRESS_EVERY);
        loop {
            tokio::select! {
                ended = &mut clock => {
                    let (mut gathered, tally) = ended.expect("the clock's thread does not panic");
                    gathered.interrupted |= stopping;
                    return (gathered, tally);
                }
                () = &mut stop, if !stopping => {
                    stopping = true;
                    events.0.send(Event::Stop).ok();
                }
                Ok(()) = known_hint_failure.changed() => {
                    known_hint_failure.borrow().iter().for_each(|failure| observer.hint_failure(failure));
                }
                _ = ticks.tick() => {
                    let new = known_failures.borrow()[told_failures..].to_vec();
                    told_failures += new.len();
                    new.iter().filter(|_| !stopping).for_each(|failure| observer.failure(failure));
                    let progress = *latest.borrow();
                    observer.progress(progress);
                }
            }
        }
    }

    fn warnings_about(&self, workload: &Workload) -> Vec<String> {
        let mut warnings = workload.warnings().to_vec();
        if self.served.model.is_none() {
            warnings.push("the server lists no model, so requests name none; pass --model".into());
        }
        if let Some(listed) = &self.served.listed_instead {
            warnings.push(format!("--model is not among the server's models, such as {listed:?}"));
        }
        if !self.lexicon.is_checked {
            let guess =
                "the server cannot count tokens for us, so each word is taken for one token";
            warnings.push(format!("{guess}; pass --tokenizer for exact prompt lengths"));
        }
        let context = self.served.max_model_len.unwrap_or(u64::MAX);
        let requests = workload.trace().requests().iter();
        let too_long = requests.filter(|r| u64::from(r.input_tokens + r.output_tokens) > context);
        if let count @ 1.. = too_long.count() {
            warnings.push(format!(
                "{count} requests are longer than the server's context of {context} tokens; pass \
                 --shrink-to {context}"
            ));
        }
        warnings
    }
}

/// Ends the clock's thread if the future that waits for it is dropped.
struct EndsOnDrop(mpsc::Sender<Event>);

impl Drop for EndsOnDrop {
    fn drop(&mut self) {
        // After a whole run the thread is gone already.
        self.0.send(Event::Dropped).ok();
    }
}

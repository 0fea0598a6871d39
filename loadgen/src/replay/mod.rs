//! Replays a workload against one or several servers on the wall clock.

mod bodies;
mod dispatch;
mod hinter;
mod progress;
mod router;
mod settings;
mod template;

use std::num::NonZeroU32;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use terrace_traces::{Invalid, Trace};
use tokio::sync::watch;

pub use self::progress::Progress;
pub use self::settings::Settings;
use crate::client::{Client, Endpoint, Served, SetupError, invalid};
use crate::expected::Frame;
use crate::load::Load;
use crate::prompt::{Counter, Lexicon, Prompts, Texts, Tokenizer};
use crate::report::{Failure, FailureKind, HintReport, Outcome, Report};
use crate::sweep::{Sweep, SweepRun};
use crate::workload::Workload;
use bodies::Bodies;
use dispatch::{Dispatcher, Event, News};
use hinter::Hinter;
use template::Template;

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
    /// A request has ended, well or not, in the warm-up or after it.
    fn ended(&mut self, _outcome: &Outcome) {}
    /// Called ten times a second.
    fn progress(&mut self, _progress: Progress) {}
    /// A run of a sweep has ended.
    fn step(&mut self, _step: &SweepRun) {}
}

impl Observer for () {}

/// Servers that have answered, and what is known about them.
pub struct Replay {
    clients: Arc<[Client]>,
    hinter: Arc<Hinter>,
    /// What each serves. All are asked for the model of the first.
    served: Vec<Served>,
    template: Template,
    lexicon: Arc<Lexicon>,
    block_size: NonZeroU32,
    timeout: Duration,
    settings: Settings,
    has_run: AtomicBool,
}

impl Replay {
    /// Checks that the servers are there and finds out how to make prompts for them: from
    /// `tokenizer`, or else from the first one's `/tokenize`. It also raises the process's limit on
    /// open files.
    pub async fn connect(
        settings: &Settings,
        tokenizer: Option<&dyn Tokenizer>,
    ) -> Result<Self, SetupError> {
        let timeout_s = settings.timeout_s.unwrap_or(DEFAULT_TIMEOUT_S);
        let timeout =
            Duration::from_secs_f64(Invalid::unless_in("--timeout", timeout_s, 0.001..=1e6)?);
        settings.targets.checked()?;
        // Each request in flight has a socket. If the limit stays, running out is a reported failure.
        rlimit::increase_nofile_limit(1 << 20).ok();

        let probe_timeout =
            settings.timeout_s.map_or(PROBE_TIMEOUT, |_| timeout.max(PROBE_TIMEOUT));
        let new_clients = || clients(settings, timeout.max(probe_timeout), probe_timeout);
        let clients = new_clients()?;
        let client = &clients[0];
        let first = client.served(settings.model.as_deref()).await?;
        let model = first.model.as_deref();
        let mut served = vec![first.clone()];
        for other in &clients[1..] {
            served.push(other.served(model).await?);
        }
        let template = Template::new(client.endpoint(), model, settings)?;
        let counter = tokenizer.map_or(Counter::Server { client, served: &first }, Counter::Local);
        let lexicon = Lexicon::discover(counter, client.endpoint(), settings.prompt_format).await?;
        let block_size = match settings.server_block_size {
            Some(size) => size,
            None => client.block_size(&first).await.unwrap_or(DEFAULT_BLOCK_SIZE),
        };
        Ok(Self {
            clients: clients.into(),
            hinter: Arc::new(Hinter::new(new_clients()?, timeout)),
            served,
            template,
            lexicon: Arc::new(lexicon),
            block_size,
            timeout,
            settings: settings.clone(),
            has_run: AtomicBool::new(false),
        })
    }

    /// Checks that the servers take hints, if `load` has them.
    pub async fn check_hints(&self, load: &Load) -> Result<(), SetupError> {
        for client in self.hinter.clients.iter().filter(|_| load.hint_lead_ms.is_some()) {
            let hint = self.template.hint(Duration::ZERO, |body| {
                self.template.write_field(body, |body| self.lexicon.write(0..1, body));
            });
            client.try_hint(hint).await?;
        }
        Ok(())
    }

    /// Runs `workload` to its end, or until `stop` completes. Either way there is a report.
    pub async fn run(
        &self,
        workload: Workload,
        stop: impl Future<Output = ()>,
        observer: &mut impl Observer,
    ) -> Report {
        let mut warnings = self.warnings_about(&workload);
        warnings.iter().for_each(|warning| observer.warning(warning));
        let (events, inbox) = mpsc::channel();
        let dispatcher = Arc::new(self.dispatcher(workload, events.clone()));
        // Real text is not shortened to make room for a template.
        let frame = self.settings.send_text.map_or(self.lexicon.frame, |_| Frame::default());
        let (shared, judging) =
            (Arc::clone(&dispatcher), (self.settings.targets, self.block_size, frame));
        let mut clock = tokio::task::spawn_blocking(move || shared.run(&inbox, judging));

        let events = EndsOnDrop(events);
        let (mut stop, mut stopping) = (pin!(stop), false);
        let mut told = Told::default();
        let mut ticks = tokio::time::interval(PROGRESS_EVERY);
        let mut report = loop {
            tokio::select! {
                ended = &mut clock => break ended.expect("the clock's thread does not panic"),
                () = &mut stop, if !stopping => {
                    stopping = true;
                    events.0.send(Event::Stop).ok();
                }
                _ = ticks.tick() => told.tell(&dispatcher, observer),
            }
        };
        told.tell(&dispatcher, observer);

        warnings.append(&mut report.warnings);
        if let Some(HintReport { sent, failed: failed @ 1.., .. }) = report.hints
            && let Some(Failure { kind, message }) = told.hint_failure
        {
            warnings
                .push(format!("{failed} of {sent} hints failed, the first with {kind}: {message}"));
        }
        Report { interrupted: report.interrupted || stopping, warnings, ..report }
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
            let report = self.run(workload, &mut stop, observer).await;
            observer.step(sweep.record(rate, report));
        }
        Ok(())
    }

    fn dispatcher(&self, workload: Workload, events: mpsc::Sender<Event>) -> Dispatcher {
        let seed = self.settings.prompt_seed.unwrap_or_else(rand::random);
        let prompts = Prompts::new(Arc::clone(&self.lexicon), workload.trace(), seed);
        let texts = self.settings.send_text.map(|_| Texts {
            endpoint: self.clients[0].endpoint(),
            seed,
            reuses_cache: self.settings.prompt_seed.is_some(),
            // llama.cpp is known to ignore a salt.
            marks_first_pass: self.has_run.swap(true, Ordering::Relaxed)
                || self.served.iter().any(|served| served.is_llama_cpp),
            extra_body: self.settings.extra_body.clone(),
        });
        let total = workload.duration().is_none().then(|| workload.trace().requests().len() as u64);
        let progress = Progress { total, ..Progress::default() };
        Dispatcher {
            clients: Arc::clone(&self.clients),
            routing: self.settings.routing,
            hinter: Arc::clone(&self.hinter),
            bodies: Arc::new(Bodies::new(workload.into(), self.template.clone(), prompts, texts)),
            timeout: self.timeout,
            runtime: tokio::runtime::Handle::current(),
            events,
            news: Mutex::new(News { progress, ..News::default() }),
            stopped: watch::Sender::new(false),
        }
    }

    fn warnings_about(&self, workload: &Workload) -> Vec<String> {
        let mut warnings = workload.warnings().to_vec();
        if self.served[0].model.is_none() {
            warnings.push("the server lists no model, so requests name none; pass --model".into());
        }
        for (index, served) in self.served.iter().enumerate() {
            let (name, model) = (self.clients[index].name(), served.model.as_deref().unwrap_or(""));
            warnings.extend(served.listed_instead.iter().map(|listed| match index {
                0 => format!("--model is not among the server's models, such as {listed:?}"),
                _ => format!("{model:?} is not among the models of {name}, such as {listed:?}"),
            }));
        }
        let requests = workload.trace().requests().iter();
        let made_up = match self.settings.send_text {
            Some(_) => requests.clone().filter(|request| request.text.is_none()).count(),
            None => requests.len(),
        };
        if made_up > 0 && self.settings.send_text.is_some() {
            warnings.push(format!(
                "{made_up} requests have no text in the trace, and get made-up prompts"
            ));
        }
        if made_up > 0 && !self.lexicon.is_checked {
            let guess =
                "the server cannot count tokens for us, so each word is taken for one token";
            warnings.push(format!("{guess}; pass --tokenizer for exact prompt lengths"));
        }
        let context = self.served.iter().filter_map(|served| served.max_model_len).min();
        let context = context.unwrap_or(u64::MAX);
        let too_long = requests.filter(|r| u64::from(r.input_tokens + r.output_tokens) > context);
        if let count @ 1.. = too_long.count() {
            let advice = match self.settings.send_text {
                Some(_) => String::new(),
                None => format!("; pass --shrink-to {context}"),
            };
            warnings.push(format!(
                "{count} requests are longer than the server's context of {context} tokens{advice}"
            ));
        }
        warnings
    }
}

/// A client for each server, of which there is at least one. All load the same route.
fn clients(
    settings: &Settings,
    timeout: Duration,
    probe_timeout: Duration,
) -> Result<Vec<Client>, SetupError> {
    let (connection, needed) =
        (&settings.connection, settings.send_text.and_then(|text| text.endpoint));
    let usual = needed.unwrap_or(Endpoint::Completions);
    let client = |url: &String| Client::new((url, usual), connection, timeout, probe_timeout);
    let clients = connection.urls.iter().map(client).collect::<Result<Vec<_>, _>>()?;
    let endpoint = clients.first().ok_or_else(|| invalid("--url is missing".into()))?.endpoint();
    if clients.iter().any(|client| client.endpoint() != endpoint) {
        return Err(invalid(
            "the addresses of --url name different routes; pass --endpoint".into(),
        ));
    }
    match needed.filter(|&needed| needed != endpoint) {
        Some(Endpoint::Chat) => Err(invalid("--send-text: messages need --endpoint chat".into())),
        Some(_) => Err(invalid("--send-text: token ids need --endpoint completions".into())),
        None => Ok(clients),
    }
}

/// The failures that an observer has been told of.
#[derive(Default)]
struct Told {
    kinds: Vec<FailureKind>,
    hint_failure: Option<Failure>,
}

impl Told {
    /// Passes on what has happened since the last call.
    fn tell(&mut self, dispatcher: &Dispatcher, observer: &mut impl Observer) {
        let mut news = dispatcher.news();
        let elapsed = news.began.map_or(Duration::ZERO, |began| began.elapsed());
        let progress = Progress { elapsed, ..news.progress };
        let outcomes = std::mem::take(&mut news.outcomes);
        let hint_failure = news.first_hint_failure.clone();
        drop(news);
        for outcome in &outcomes {
            let failure = outcome.failure.as_ref().filter(|f| f.kind != FailureKind::Interrupted);
            if let Some(failure) = failure.filter(|failure| !self.kinds.contains(&failure.kind)) {
                self.kinds.push(failure.kind);
                observer.failure(failure);
            }
            observer.ended(outcome);
        }
        if let Some(failure) = hint_failure.filter(|_| self.hint_failure.is_none()) {
            observer.hint_failure(self.hint_failure.insert(failure));
        }
        observer.progress(progress);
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

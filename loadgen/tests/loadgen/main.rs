//! Tests of the load generator, in virtual time and against scripted servers.

mod connecting;
mod fetching;
mod fleets;
mod hinting;
mod pitfalls;
mod prompts;
mod running;
mod steady;
mod virtual_time;
mod waiting;
#[path = "../../examples/mock_server/wire.rs"]
mod wire;

use std::sync::{Arc, Mutex};

use terrace_loadgen::client::{Connection, Endpoint};
use terrace_loadgen::load::Load;
use terrace_loadgen::prompt::Tokenizer;
use terrace_loadgen::replay::{Observer, Replay, Settings};
use terrace_loadgen::report::{Outcome, Report};
use terrace_traces::Trace;
use terrace_traces::read::{self, ReadOptions, Source};
use wire::{Reply, Request};

/// A report, and the outcomes by their numbers.
#[derive(Default)]
struct Run {
    report: Report,
    outcomes: Vec<Outcome>,
}

impl Observer for Run {
    fn ended(&mut self, outcome: &Outcome) {
        let place = self.outcomes.partition_point(|other| other.request < outcome.request);
        self.outcomes.insert(place, outcome.clone());
    }
}

/// A server that lists one model, and keeps the requests to generate that it answered.
struct Server {
    settings: Settings,
    seen: Arc<Mutex<Vec<Request>>>,
}

impl Server {
    fn new(generate: impl Fn(&Request) -> Reply + Send + Sync + 'static) -> Self {
        Self::with_routes(generate, |_| Reply::plain(404, "{}"))
    }

    /// A server that answers at once.
    fn quick() -> Self {
        Self::new(|request| Reply::answer(request, 0, 0))
    }

    /// `other` answers all but the list of models and the requests to generate.
    fn with_routes(
        generate: impl Fn(&Request) -> Reply + Send + Sync + 'static,
        other: impl Fn(&Request) -> Reply + Send + Sync + 'static,
    ) -> Self {
        let seen = Arc::new(Mutex::new(Vec::new()));
        let log = Arc::clone(&seen);
        let script = move |request: Request| match request.path.as_str() {
            "/v1/models" => Reply::plain(200, r#"{"data":[{"id":"m","max_model_len":4096}]}"#),
            "/v1/completions" | "/v1/chat/completions" => {
                log.lock().unwrap().push(request.clone());
                generate(&request)
            }
            _ => other(&request),
        };
        Self { settings: settings(wire::serve(|socket| socket, script).unwrap()), seen }
    }

    fn chat(mut self) -> Self {
        self.settings.connection.endpoint = Some(Endpoint::Chat);
        self
    }

    async fn run_with(&self, trace: Trace, load: &Load, tokenizer: Option<&dyn Tokenizer>) -> Run {
        let replay = Replay::connect(&self.settings, tokenizer).await.unwrap();
        let mut run = Run::default();
        run.report =
            replay.run(load.workload(trace).unwrap(), std::future::pending(), &mut run).await;
        run
    }

    /// Sends the requests one after another.
    async fn run(&self, trace: Trace) -> Report {
        self.run_with(trace, &users(1), None).await.report
    }

    /// Sends one request for `output` tokens.
    async fn ask(&self, output: u32) -> Report {
        self.run(Trace::uniform(1, 8, output).unwrap()).await
    }

    /// The requests since the last call.
    fn take_seen(&self) -> Vec<Request> {
        std::mem::take(&mut self.seen.lock().unwrap())
    }

    fn take_prompts(&self) -> Vec<Vec<String>> {
        self.take_seen().iter().map(Request::prompt).collect()
    }
}

fn settings(url: impl ToString) -> Settings {
    let connection = Connection { urls: vec![url.to_string()], ..Connection::default() };
    Settings { connection, ..Settings::default() }
}

fn users(count: usize) -> Load {
    Load { concurrency: Some(count), ..Load::default() }
}

fn trace(file: &str) -> Trace {
    read::read(Source::Bytes(file.as_bytes()), &ReadOptions::default(), None).unwrap().0
}

fn common_prefix<T: PartialEq>(one: &[T], other: &[T]) -> usize {
    one.iter().zip(other).take_while(|(one, other)| one == other).count()
}

#[track_caller]
fn assert_warns(report: &Report, words: &str) {
    assert!(report.warnings.iter().any(|w| w.contains(words)), "{words:?}: {:?}", report.warnings);
}

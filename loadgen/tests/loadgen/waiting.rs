//! A busy server is waited for until `--timeout`, and no limit of the client's comes first.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use terrace_loadgen::replay::{Replay, Settings};
use terrace_loadgen::report::Report;
use terrace_traces::Trace;

use crate::connecting::tls;
use crate::wire::{self, Reply};
use crate::{settings, users};

/// A connection whose server stops reading for a while, once a long request has begun.
struct Stalling {
    socket: TcpStream,
    stall: Option<Duration>,
    bytes: usize,
}

impl Read for Stalling {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if let Some(stall) = self.stall.take_if(|_| self.bytes > 100_000) {
            std::thread::sleep(stall);
        }
        let bytes = self.socket.read(buffer)?;
        self.bytes += bytes;
        Ok(bytes)
    }
}

impl Write for Stalling {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.socket.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.socket.flush()
    }
}

async fn run(settings: &Settings, requests: usize, input: u32) -> Report {
    let replay = Replay::connect(settings, None).await.unwrap();
    let workload = users(requests).workload(Trace::uniform(requests, input, 2).unwrap()).unwrap();
    replay.run(workload, std::future::pending(), &mut ()).await
}

#[tokio::test]
async fn a_server_that_is_slow_to_read_a_large_prompt_has_until_the_timeout() {
    // Longer than reqwest's TCP user timeout of 30 s.
    let stall = Some(Duration::from_secs(35));
    let stalling = move |socket| Stalling { socket, stall, bytes: 0 };
    let address = wire::serve(stalling, |request| Reply::answer(&request, 0, 0)).unwrap();
    let impatient = Settings { timeout_s: Some(1.0), ..settings(address) };
    let patient = settings(address);
    // The prompt is more than the server's socket can hold.
    let (waited, gave_up) =
        tokio::join!(run(&patient, 1, 2_000_000), run(&impatient, 1, 2_000_000));
    assert_eq!(waited.completed, 1, "{:?}", waited.error_examples);
    let errors: Vec<_> = gave_up.error_examples.into_values().collect();
    assert_eq!(errors, ["no whole answer within 1s (--timeout)"]);
}

#[tokio::test]
async fn a_server_that_is_slow_to_accept_has_until_the_timeout() {
    let (tls, _) = tls();
    // Longer than a question before the run may take without --timeout.
    let slow = move |socket| {
        std::thread::sleep(Duration::from_secs(11));
        tls(socket)
    };
    let address = wire::serve(slow, |request| Reply::answer(&request, 200, 0)).unwrap();
    let mut settings =
        Settings { timeout_s: Some(120.0), ..settings(format!("https://{address}")) };
    settings.connection.insecure = true;
    // The second request needs a connection of its own.
    let report = run(&settings, 2, 8).await;
    assert_eq!(report.completed, 2, "{:?}", report.error_examples);
}

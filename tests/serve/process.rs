//! Runs the binary.

use std::io::{BufRead, BufReader};
use std::ops::Deref;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::client::{Client, until, with};

/// A checkpoint that `transformers` wrote, with random weights and a tokenizer of bytes.
pub(crate) const TINY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/serve/fixtures/tiny");

pub(crate) fn terrace(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_terrace"));
    command.args(arguments.split_whitespace()).env_remove("TERRACE_KV_SECRET");
    command.env_remove("RUST_LOG").env_remove("TERRACE_API_KEY").env_remove("VLLM_API_KEY");
    command.env("UCX_NET_DEVICES", "lo");
    command
}

/// A folder with the shape of a small model, to be filled with dummy weights.
pub(crate) fn shape(changes: Value) -> TempDir {
    let config = json!({
        "model_type": "llama", "vocab_size": 1000, "max_position_embeddings": 2048,
        "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 4,
        "num_attention_heads": 4, "num_key_value_heads": 2, "eos_token_id": null,
    });
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("config.json"), with(config, changes).to_string()).unwrap();
    folder
}

/// Sends a signal to a child that has not been waited for.
pub(crate) fn signal(process: u32, signal: i32) {
    // SAFETY: the call touches no memory.
    assert_eq!(unsafe { libc::kill(process as i32, signal) }, 0);
}

/// A server, which is killed without warning when this is dropped.
pub(crate) struct Served {
    client: Client,
    process: Child,
    log: tempfile::NamedTempFile,
}

impl Served {
    /// `flags` start with the model. It runs on the CPU unless they say otherwise.
    pub(crate) fn new(flags: &str) -> Self {
        let mut command = terrace(&format!("serve {flags}"));
        for default in [["--backend", "cpu"], ["--port", "0"]] {
            command.args(if flags.contains(default[0]) { &[][..] } else { &default });
        }
        Self::spawn(command)
    }

    /// The small model, loading blocks however quick it is to compute them. `TERRACE_TEST_BACKEND`
    /// can put it on a GPU.
    pub(crate) fn dummy(flags: &str) -> Self {
        Self::new(&Self::dummy_flags(shape(json!({})).path(), flags))
    }

    pub(crate) fn dummy_flags(folder: &Path, flags: &str) -> String {
        let backend = std::env::var("TERRACE_TEST_BACKEND").unwrap_or("cpu".into());
        let device = if flags.contains("--kv-device") { "" } else { "--kv-device 8192tok" };
        let host = if backend == "cpu" || flags.contains("--kv-host") { "" } else { "--kv-host 0" };
        format!(
            "{} --load-format dummy --backend {backend} --threads 1 --kv-load always {device} {host} {flags}",
            folder.display()
        )
    }

    pub(crate) fn spawn(mut command: Command) -> Self {
        let log = tempfile::NamedTempFile::new().unwrap();
        command.stdout(Stdio::piped()).stderr(log.reopen().unwrap());
        let (mut process, mut announcement) = (command.spawn().unwrap(), String::new());
        BufReader::new(process.stdout.as_mut().unwrap()).read_line(&mut announcement).unwrap();
        let url = announcement.split_whitespace().last().unwrap_or_default();
        let served = Self { client: Client::new(url.into()), process, log };
        assert!(url.starts_with("http://"), "it did not start: {}", served.log());
        served
    }

    /// Sends it SIGTERM.
    pub(crate) fn terminate(&self) {
        signal(self.id(), libc::SIGTERM);
    }

    pub(crate) fn id(&self) -> u32 {
        self.process.id()
    }

    /// Waits for it to end by itself.
    pub(crate) async fn exit_code(&mut self) -> Option<i32> {
        until("it has ended", async || self.process.try_wait().unwrap().is_some()).await;
        self.process.wait().unwrap().code()
    }

    /// The most memory that it has had at once, where Linux tells.
    pub(crate) fn peak_mib(&self) -> Option<usize> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.process.id())).ok()?;
        let kib = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
        Some(kib.trim_end_matches("kB").trim().parse::<usize>().ok()? >> 10)
    }

    pub(crate) fn log(&self) -> String {
        std::fs::read_to_string(self.log.path()).unwrap()
    }

    pub(crate) async fn until_logged(&self, text: &str) {
        until(&format!("the log says `{text}`"), async || self.log().contains(text)).await;
    }
}

impl Deref for Served {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        self.process.kill().ok();
        self.process.wait().ok();
    }
}

/// Checks that two answers have the same tokens and logprobs: to the bit on a CPU, whose sums do
/// not depend on the batch. On a GPU a near tie may part them, so only the first token counts.
#[track_caller]
pub(crate) fn assert_same(found: &Value, expected: &Value) {
    if std::env::var_os("TERRACE_TEST_BACKEND").is_none() {
        return assert_eq!(found, expected);
    }
    let first = |answer: &Value| answer[0].as_object().unwrap().values().next().unwrap().as_f64();
    assert!((first(found).unwrap() - first(expected).unwrap()).abs() < 0.05, "{found} {expected}");
}

//! The progress bar of one file.

use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use std::sync::OnceLock;

const STYLE: &str = "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}";

/// Appears only once a download starts, so a cached file shows nothing.
pub(crate) struct Bar {
    file: String,
    bar: OnceLock<ProgressBar>,
}

impl Bar {
    pub(crate) fn new(file: &str) -> Self {
        Self { file: file.to_owned(), bar: OnceLock::new() }
    }

    fn start(&self, bytes: u64) -> ProgressBar {
        let bar = ProgressBar::new(bytes)
            .with_style(ProgressStyle::with_template(STYLE).expect("the template is valid"))
            .with_message(self.file.clone())
            .with_finish(ProgressFinish::Abandon);
        if bar.is_hidden() {
            tracing::info!("downloading {} ({})", self.file, indicatif::HumanBytes(bytes));
        }
        bar
    }
}

impl ProgressHandler for Bar {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else { return };
        let done = match event {
            DownloadEvent::Start { total_bytes, .. } => {
                self.bar.get_or_init(|| self.start(*total_bytes));
                0
            }
            DownloadEvent::Progress { files } => {
                files.iter().map(|file| file.bytes_completed).sum()
            }
            DownloadEvent::AggregateProgress { bytes_completed, .. } => *bytes_completed,
            DownloadEvent::Complete => return,
        };
        self.bar.get().inspect(|bar| bar.set_position(done.max(bar.position())));
    }
}

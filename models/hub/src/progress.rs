//! Progress bars on stderr, or a line of log for each where that is no terminal.

use indicatif::{
    HumanBytes, MultiProgress, ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle,
};

const STYLE: &str = "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}";

pub(crate) struct Progress(MultiProgress);

impl Progress {
    pub(crate) fn new(visible: bool) -> Self {
        let target =
            if visible { ProgressDrawTarget::stderr() } else { ProgressDrawTarget::hidden() };
        Self(MultiProgress::with_draw_target(target))
    }

    /// A bar that goes away when it is dropped.
    pub(crate) fn bar(&self, doing: &str, file: &str, bytes: Option<u64>) -> ProgressBar {
        if self.0.is_hidden() {
            let size = bytes.map(|bytes| format!(" ({})", HumanBytes(bytes))).unwrap_or_default();
            tracing::info!("{doing} {file}{size}");
        }
        let bar = ProgressBar::with_draw_target(bytes, ProgressDrawTarget::hidden())
            .with_style(ProgressStyle::with_template(STYLE).expect("the template is valid"))
            .with_message(format!("{doing} {file}"))
            .with_finish(ProgressFinish::AndClear);
        self.0.add(bar)
    }
}

//! When to try again after a failure that may pass.

use std::time::Duration;

use crate::error::{DownloadError, Result};

const RETRIES: u32 = 5;
const FIRST_PAUSE: Duration = Duration::from_millis(500);
/// The hub counts requests in windows of five minutes.
const LONGEST_PAUSE: Duration = Duration::from_secs(300);

/// Pauses that double, unless the hub says how long to wait.
#[derive(Default)]
pub(crate) struct Backoff {
    failures: u32,
}

impl Backoff {
    /// Waits until the next attempt is due, or returns `error` if there is to be none.
    pub(crate) async fn after(&mut self, error: DownloadError) -> Result<()> {
        let Some(pause) = self.pause(&error) else { return Err(error) };
        tracing::warn!("{error}; trying again in {:.1} s", pause.as_secs_f64());
        tokio::time::sleep(pause).await;
        Ok(())
    }

    fn pause(&mut self, error: &DownloadError) -> Option<Duration> {
        let DownloadError::Unavailable { retry_after, .. } = error else { return None };
        // Servers that were started together should not all come back together.
        let doubled = (FIRST_PAUSE * (1 << self.failures)).mul_f64(rand::random_range(1.0..1.25));
        let pause = retry_after.unwrap_or(doubled);
        self.failures += 1;
        (self.failures <= RETRIES && pause <= LONGEST_PAUSE).then_some(pause)
    }
}

/// Repeats `attempt` for as long as a [`Backoff`] allows.
pub(crate) async fn retrying<T, F: Future<Output = Result<T>>>(
    attempt: impl Fn() -> F,
) -> Result<T> {
    let mut backoff = Backoff::default();
    loop {
        match attempt().await {
            Err(error) => backoff.after(error).await?,
            done => return done,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_and_end_unless_the_hub_names_one() {
        let busy = |seconds: Option<u64>| DownloadError::Unavailable {
            file: String::new(),
            cause: String::new(),
            retry_after: seconds.map(Duration::from_secs),
        };
        let mut backoff = Backoff::default();
        for least in [0.5, 1.0, 2.0, 4.0, 8.0] {
            let pause = backoff.pause(&busy(None)).unwrap().as_secs_f64();
            assert!((least..=1.25 * least).contains(&pause), "{pause}");
        }
        assert_eq!(backoff.pause(&busy(None)), None);
        assert_eq!(Backoff::default().pause(&busy(Some(300))), Some(Duration::from_secs(300)));
        assert_eq!(Backoff::default().pause(&busy(Some(301))), None);
        assert_eq!(Backoff::default().pause(&DownloadError::Refused(String::new())), None);
    }
}

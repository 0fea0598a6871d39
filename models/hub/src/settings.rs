//! The environment variables of `huggingface_hub`, with its order of precedence.

use std::io::ErrorKind;
use std::path::PathBuf;
use std::time::Duration;

use reqwest::Url;
use reqwest::header::HeaderValue;

use crate::error::{DownloadError, Result};

const ENDPOINT: &str = "https://huggingface.co";
const ETAG_TIMEOUT: Duration = Duration::from_secs(10);
/// A mirror may be silent while it fetches a file for itself.
const DOWNLOAD_TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) struct Settings {
    pub(crate) endpoint: Url,
    pub(crate) cache: PathBuf,
    pub(crate) token_file: Option<PathBuf>,
    /// The variable that forbids requests, if one does.
    pub(crate) offline: Option<&'static str>,
    /// How long the hub may take to describe a file.
    pub(crate) etag_timeout: Duration,
    /// How long it may be silent while it sends one.
    pub(crate) download_timeout: Duration,
    pub(crate) progress_bars: bool,
}

impl Settings {
    pub(crate) fn from_env() -> Result<Self> {
        let caches = path("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
        let home = path("HF_HOME").or_else(|| Some(caches?.join("huggingface")));
        let in_home = |name| home.as_ref().map(|home| home.join(name));
        let cache = path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE"));
        let cache = cache.or_else(|| in_home("hub"));
        let endpoint = Url::parse(text("HF_ENDPOINT").as_deref().unwrap_or(ENDPOINT)).ok();
        let endpoint = endpoint.filter(|url| ["http", "https"].contains(&url.scheme()));
        let offline = ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]
            .into_iter()
            .find(|name| text(name).is_some());
        Ok(Self {
            endpoint: endpoint.ok_or_else(|| bad("HF_ENDPOINT is not an http or https URL"))?,
            cache: cache
                .ok_or_else(|| bad("there is no home folder to cache it in; set HF_HOME"))?,
            token_file: path("HF_TOKEN_PATH").or_else(|| in_home("token")),
            offline: offline.filter(|name| is_on(name)),
            etag_timeout: seconds("HF_HUB_ETAG_TIMEOUT")?.unwrap_or(ETAG_TIMEOUT),
            download_timeout: seconds("HF_HUB_DOWNLOAD_TIMEOUT")?.unwrap_or(DOWNLOAD_TIMEOUT),
            progress_bars: !is_on("HF_HUB_DISABLE_PROGRESS_BARS"),
        })
    }

    /// The `Authorization` header for the hub, if the user has a token.
    pub(crate) fn authorization(&self) -> Result<Option<HeaderValue>> {
        if is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
            return Ok(None);
        }
        let token = text("HF_TOKEN").or_else(|| text("HUGGING_FACE_HUB_TOKEN"));
        let Some(token) = token.or_else(|| self.stored_token()) else { return Ok(None) };
        let mut header = HeaderValue::from_str(&format!("Bearer {}", token.trim()))
            .map_err(|_| bad("the Hugging Face token has characters that no token has"))?;
        header.set_sensitive(true);
        Ok(Some(header))
    }

    fn stored_token(&self) -> Option<String> {
        let path = self.token_file.as_ref()?;
        // In a shared HF_HOME the file may be another user's, and a public model needs no token.
        let read = std::fs::read_to_string(path).inspect_err(|error| {
            if error.kind() != ErrorKind::NotFound {
                tracing::warn!("cannot read the token in {}: {error}", path.display());
            }
        });
        read.ok().filter(|token| !token.trim().is_empty())
    }
}

fn bad(cause: impl Into<String>) -> DownloadError {
    DownloadError::Settings(cause.into())
}

/// A blank variable counts as unset.
fn text(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.trim().is_empty())
}

fn is_on(name: &str) -> bool {
    text(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
}

/// No shell expands `~` or `$HOME` in a manifest, so `huggingface_hub` does, and we must agree.
fn path(name: &str) -> Option<PathBuf> {
    let value = std::env::var_os(name).filter(|value| !value.is_empty())?;
    let Some(value) = value.to_str() else { return Some(value.into()) };
    let home = || std::env::home_dir()?.into_os_string().into_string().ok();
    let expanded =
        shellexpand::full_with_context_no_errors(value, home, |name| std::env::var(name).ok());
    Some(expanded.into_owned().into())
}

fn seconds(name: &str) -> Result<Option<Duration>> {
    let Some(value) = text(name) else { return Ok(None) };
    let seconds: u64 = value
        .trim()
        .parse()
        .map_err(|_| bad(format!("{name} is not a whole number of seconds")))?;
    Ok((seconds > 0).then(|| Duration::from_secs(seconds.min(u32::MAX.into()))))
}

//! Which files a model needs, and whether they come from the hub or from the cache alone.

use std::path::PathBuf;
use std::time::Duration;

use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use terrace_spec::{
    MODELOPT_CONFIG, ModelSpec, Purpose, SINGLE_WEIGHTS, WEIGHTS_INDEX, weight_files,
};

use crate::cache::{Cache, entries};
use crate::client::{Client, Head};
use crate::error::{DownloadError, Result};
use crate::names::{Commit, RepoId, Revision};
use crate::progress::Progress;
use crate::retry::retrying;
use crate::settings::Settings;
use crate::snapshot::{Presence, Snapshot};

const CONFIG: &str = "config.json";
const CONFIG_EXTRAS: [&str; 2] = ["generation_config.json", MODELOPT_CONFIG];
const TOKENIZER: &str = "tokenizer.json";
const TOKENIZER_EXTRAS: [&str; 4] = [
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
];
const WEIGHTS_SUFFIX: &str = ".safetensors";
const SHARDS_AT_ONCE: usize = 4;

/// How long to wait for the hub before using a whole cached model as it is.
const PATIENCE: Duration = Duration::from_secs(10);

/// The parts of a model to download beside its configuration.
#[derive(Clone, Copy, Debug)]
pub struct Parts {
    /// The tokenizer and the chat template.
    pub tokenizer: bool,
    /// The safetensors files.
    pub weights: bool,
}

/// Whether a file of this name in a model's folder is a part of the model.
pub fn is_model_file(name: &str) -> bool {
    let named = [&[CONFIG, TOKENIZER, WEIGHTS_INDEX][..], &CONFIG_EXTRAS, &TOKENIZER_EXTRAS];
    name.ends_with(WEIGHTS_SUFFIX) || named.concat().contains(&name)
}

/// The folder of the revision's newest commit, or else of the one that is whole in the cache.
pub(crate) async fn download(id: &RepoId, revision: &Revision, parts: Parts) -> Result<PathBuf> {
    let settings = Settings::from_env()?;
    let (cache, progress) =
        (&Cache::new(&settings.cache, id), &Progress::new(settings.progress_bars));
    let known = cache.commit(revision);
    let cached = match &known {
        Some(commit) => gather(Snapshot { cache, progress, commit, client: None }, parts).await,
        None => Err(DownloadError::NotCached(CONFIG.into())),
    };
    if let Some(variable) = settings.offline {
        let offline = DownloadError::Settings(format!("{variable} is set"));
        return cached.map_err(|lack| neither(lack, offline));
    }
    let is_conclusive = matches!(cached, Ok(_) | Err(DownloadError::Spec(_)));
    let latest = async {
        let client = &Client::new(&settings, id)?;
        let commit = &match is_conclusive {
            true => tokio::time::timeout(PATIENCE, resolve(client, revision))
                .await
                .map_err(|_| DownloadError::unavailable(CONFIG, "the hub did not answer"))??,
            false => retrying(|| resolve(client, revision)).await?,
        };
        let folder =
            gather(Snapshot { cache, progress, commit, client: Some(client) }, parts).await?;
        // The revision moves last, and never from weights to none, so that what was whole in the
        // cache still starts without the hub.
        let drops_weights =
            !parts.weights && known.as_ref().is_some_and(|old| has_weights(cache, old));
        if known.as_ref() != Some(commit) && !drops_weights {
            cache.set_commit(revision, commit).unwrap_or_else(|error| tracing::warn!("{error}"));
        }
        Ok(folder)
    };
    match (latest.await, cached) {
        (Ok(folder), _) => Ok(folder),
        (Err(error @ DownloadError::Spec(_)), _) => Err(error),
        (Err(error), Ok(folder)) => {
            tracing::warn!("using the cached copy of {id}, because {error}");
            Ok(folder)
        }
        (Err(error), Err(lack @ DownloadError::Damaged(_))) => Err(neither(lack, error)),
        (Err(error @ DownloadError::Unavailable { .. }), Err(lack)) if is_conclusive => {
            Err(neither(lack, error))
        }
        (Err(error), Err(_)) => Err(error),
    }
}

fn neither(cache: DownloadError, hub: DownloadError) -> DownloadError {
    match (cache, hub) {
        (error @ DownloadError::Spec(_), _) | (_, error @ DownloadError::Neither { .. }) => error,
        (cache, hub) => DownloadError::Neither { cache: cache.into(), hub: hub.into() },
    }
}

fn has_weights(cache: &Cache, commit: &Commit) -> bool {
    entries(cache.snapshot(commit)).any(|path| path.to_string_lossy().ends_with(WEIGHTS_SUFFIX))
}

async fn resolve(client: &Client, revision: &Revision) -> Result<Commit> {
    let cause = match client.head(revision.as_str(), CONFIG).await? {
        Head::Found(commit, _) if revision.commit().is_none_or(|asked| asked == commit) => {
            return Ok(commit);
        }
        Head::Found(other, _) => {
            format!("the hub offers commit {} in place of {revision}", other.as_str())
        }
        Head::Absent { certain: true } => format!("the Hugging Face Hub has no {CONFIG} for it"),
        Head::Absent { certain: false } => {
            format!("the Hugging Face Hub has no model of that name with a revision `{revision}`")
        }
    };
    Err(DownloadError::Refused(cause))
}

/// Fetches the files of `parts`, the small ones first, so that a model that cannot run costs little.
async fn gather(snapshot: Snapshot<'_>, parts: Parts) -> Result<PathBuf> {
    let (snapshot, folder) = (&snapshot, snapshot.folder());
    snapshot.require(CONFIG).await?;
    try_join_all(CONFIG_EXTRAS.map(|file| snapshot.fetch(file))).await?;
    if parts.weights {
        ModelSpec::from_folder(&folder, Purpose::Serve)?;
    }
    if parts.tokenizer {
        try_join_all(TOKENIZER_EXTRAS.map(|file| snapshot.fetch(file))).await?;
        // A model that has none gets a synthetic tokenizer, which must not stand in for a real one.
        if snapshot.fetch(TOKENIZER).await? == Presence::Unknown {
            return Err(DownloadError::NotCached(TOKENIZER.into()));
        }
    }
    if parts.weights && snapshot.fetch(SINGLE_WEIGHTS).await? != Presence::Here {
        if snapshot.fetch(WEIGHTS_INDEX).await? == Presence::Unknown {
            return Err(DownloadError::NotCached(format!("{SINGLE_WEIGHTS} or {WEIGHTS_INDEX}")));
        }
        let fetch = |shard: String| async move { snapshot.require(&shard).await };
        let shards = stream::iter(weight_files(&folder)?).map(fetch);
        shards.buffer_unordered(SHARDS_AT_ONCE).try_collect::<()>().await?;
    }
    Ok(folder)
}

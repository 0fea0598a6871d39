//! Downloads the files of one revision, or finds them in the cache when the hub is out of reach.

use std::path::{Path, PathBuf};
use std::time::Duration;

use hf_hub::{HFClient, HFError, HFRepository, RepoTypeModel};
use terrace_shape::{MODELOPT_CONFIG, SINGLE_WEIGHTS, Shape, WEIGHTS_INDEX, weight_files};

use crate::progress::Bar;
use crate::{HubError, Parts};

const CONFIG: &str = "config.json";
const TOKENIZER_FILES: [&str; 4] =
    ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"];

/// How long to wait for the hub before using a cached model as it is.
const PATIENCE: Duration = Duration::from_secs(10);

pub(crate) async fn download(owner: &str, name: &str, parts: Parts) -> Result<PathBuf, HubError> {
    let failed =
        |error| HubError::Download { model: format!("{owner}/{name}"), cause: explain(error) };
    let repository = HFClient::new().map_err(failed)?.model(owner, name);
    let snapshot = Snapshot::latest(repository).await.map_err(failed)?;
    let folder = &snapshot.folder;

    for file in ["generation_config.json", MODELOPT_CONFIG] {
        snapshot.fetch(file).await.map_err(failed)?;
    }
    if parts.weights {
        Shape::from_folder(folder)?;
    }
    for file in TOKENIZER_FILES.into_iter().filter(|_| parts.tokenizer) {
        snapshot.fetch(file).await.map_err(failed)?;
    }
    if parts.weights && !snapshot.fetch(SINGLE_WEIGHTS).await.map_err(failed)? {
        snapshot.fetch(WEIGHTS_INDEX).await.map_err(failed)?;
        for shard in weight_files(folder)? {
            snapshot.fetch(&shard).await.map_err(failed)?;
        }
    }
    Ok(snapshot.folder)
}

/// One commit of a repository. Its folder in the cache is named by the commit's hash.
struct Snapshot {
    repository: HFRepository<RepoTypeModel>,
    folder: PathBuf,
    offline: bool,
}

impl Snapshot {
    async fn latest(repository: HFRepository<RepoTypeModel>) -> Result<Self, HFError> {
        let config = || repository.download_file().filename(CONFIG);
        let mut offline = std::env::var("HF_HUB_OFFLINE")
            .is_ok_and(|value| ["1", "true", "yes", "on"].contains(&&*value.to_lowercase()));
        let path = match config().local_files_only(true).send().await {
            cached if offline => cached?,
            Err(_) => config().send().await?,
            // Downloading again relinks the file, under any other process that is reading it.
            Ok(cached) => {
                let probe = repository.get_file_metadata().filepath(CONFIG).send();
                match tokio::time::timeout(PATIENCE, probe).await {
                    Ok(Ok(head)) if parent(&cached).ends_with(&head.commit_hash) => cached,
                    Ok(Ok(_)) => config().send().await?,
                    Ok(Err(_)) | Err(_) => {
                        tracing::warn!(
                            "the Hugging Face Hub did not answer; using the cached model"
                        );
                        offline = true;
                        cached
                    }
                }
            }
        };
        Ok(Self { repository, folder: parent(&path).to_owned(), offline })
    }

    /// Puts a file in the folder if the repository has it, and says whether it does.
    async fn fetch(&self, file: &str) -> Result<bool, HFError> {
        let commit = self.folder.file_name().unwrap_or_default().to_string_lossy();
        let download = self.repository.download_file().filename(file).revision(commit);
        match download.local_files_only(self.offline).progress(Bar::new(file)).send().await {
            Ok(_) => Ok(true),
            Err(HFError::EntryNotFound { .. } | HFError::LocalEntryNotFound { .. }) => Ok(false),
            Err(error) => Err(error),
        }
    }
}

fn parent(file: &Path) -> &Path {
    file.parent().expect("a cached file lies in a snapshot folder")
}

fn explain(error: HFError) -> String {
    match error {
        HFError::RepoNotFound { .. } | HFError::EntryNotFound { .. } => {
            "the Hugging Face Hub has no model of that name".into()
        }
        // The hub answers alike for a private model and for one that does not exist.
        HFError::AuthRequired { .. } | HFError::Forbidden { .. } => {
            "the Hugging Face Hub refused it: check the name, and set HF_TOKEN if it is gated"
                .into()
        }
        HFError::LocalEntryNotFound { .. } => "it is not cached, and HF_HUB_OFFLINE is set".into(),
        other => format!("downloading it from the Hugging Face Hub failed: {other}"),
    }
}

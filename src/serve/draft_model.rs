//! Finds the draft model that `--speculative-config` names.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use terrace_hub::at_revision;
use terrace_server::{SpeculativeConfig, SpeculativeMethod, Tokenizer};

use crate::engine_args::EngineArgs;

/// Puts the draft model's folder in the place of its name, and checks that its tokens mean what those
/// of the model in `target` mean. `with_tokenizer` is false if `--tokenizer` stands for both.
pub(super) async fn locate(
    config: &mut SpeculativeConfig,
    engine: &EngineArgs,
    (target, with_tokenizer): (&Path, bool),
) -> Result<()> {
    let SpeculativeMethod::DraftModel(draft) = &mut config.method else { return Ok(()) };
    let revision = draft.revision.as_deref().map(str::parse).transpose();
    let revision = revision.map_err(|error| anyhow!("the draft model's revision: {error}"))?;
    let name = at_revision(&draft.model, revision.as_ref())?;
    let folder = engine.locate_other(&name, with_tokenizer).await.context("the draft model")?;
    if [target, &folder].iter().all(|folder| folder.join("tokenizer.json").exists()) {
        let [ours, theirs] = [Tokenizer::from_folder(target)?, Tokenizer::from_folder(&folder)?];
        // An instruction-tuned model may add or rename special tokens, which only costs a few drafts.
        let differs = |&id: &u32| {
            ours.bytes(id) != theirs.bytes(id) && !ours.is_special(id) && !theirs.is_special(id)
        };
        if let Some(id) = (0..ours.vocab().min(theirs.vocab()) as u32).find(differs) {
            let text = |tokenizer: &Tokenizer| tokenizer.bytes(id).escape_ascii().to_string();
            bail!(
                "the draft model has another vocabulary: token {id} is \"{}\" in it, and \"{}\" in the model; take one with the same tokenizer, or the method ngram",
                text(&theirs),
                text(&ours)
            );
        }
    }
    draft.model = folder.to_str().context("the draft model's folder is not named in UTF-8")?.into();
    Ok(())
}

//! The server's tokenizer, lent to the commands that read traces and make prompts.

use anyhow::Context;
use terrace_hub::{Parts, locate};
use terrace_loadgen::prompt;
use terrace_server::Tokenizer;

/// The tokenizer that `terrace serve` would use for a model.
pub(crate) struct ModelTokenizer(Box<Tokenizer>);

impl ModelTokenizer {
    /// Loads the tokenizer of a hub id or a folder; the synthetic one if there is only a shape.
    pub(crate) async fn load(model: &str) -> anyhow::Result<Self> {
        let load = async {
            let folder = locate(model, Parts { tokenizer: true, weights: false }).await?;
            anyhow::Ok(match folder.join("config.json").exists() {
                true => Tokenizer::from_folder_or_synthetic(&folder)?,
                false => Tokenizer::from_folder(&folder)?,
            })
        };
        load.await.map(Box::new).map(Self).context("cannot load --tokenizer")
    }
}

impl prompt::Tokenizer for ModelTokenizer {
    fn vocab_size(&self) -> u32 {
        self.0.vocab() as u32
    }

    fn is_ordinary(&self, id: u32) -> bool {
        !self.0.is_special(id) && !self.0.bytes(id).is_empty()
    }

    fn decode(&self, ids: &[u32]) -> Result<String, String> {
        self.0.decode(ids).map_err(|error| error.to_string())
    }

    fn encode(&self, text: &str, add_special: bool) -> Result<Vec<u32>, String> {
        self.0.encode(text, add_special).map_err(|error| error.to_string())
    }

    fn encode_chat(&self, text: &str) -> Result<Vec<u32>, String> {
        let message = serde_json::json!({"role": "user", "content": text});
        let prompt = self.0.render_chat(&[message], true).map_err(|error| error.to_string())?;
        self.encode(&prompt, false)
    }
}

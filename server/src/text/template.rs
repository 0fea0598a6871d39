//! A model's chat template, rendered as `transformers` renders it.

use std::collections::BTreeMap;
use std::path::Path;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, Error, ErrorKind, context};
use serde_json::Value;

use super::TokenizerError;

const NAME: &str = "chat template";
const SPECIAL_TOKENS: [&str; 4] = ["bos_token", "eos_token", "pad_token", "unk_token"];

pub(super) struct ChatTemplate(Environment<'static>);

impl ChatTemplate {
    /// The folder's template, if it has one, and the text of its end-of-sequence token.
    pub(super) fn from_folder(
        folder: &Path,
    ) -> Result<(Option<Self>, Option<String>), TokenizerError> {
        let config_path = folder.join("tokenizer_config.json");
        let (config, older) =
            (read_json(&config_path)?, read_json(&folder.join("special_tokens_map.json"))?);
        let token = |name: &'static str| {
            let text = [&config[name], &older[name]]
                .into_iter()
                .find_map(|token| token.as_str().or(token["content"].as_str()));
            Some((name, text?.to_owned()))
        };
        let tokens: BTreeMap<_, _> = SPECIAL_TOKENS.into_iter().filter_map(token).collect();
        let eos_token = tokens.get("eos_token").cloned();

        let own_file = folder.join("chat_template.jinja");
        let (source, path) = match (read(&own_file)?, &config["chat_template"]) {
            (Some(source), _) => (source, own_file),
            (None, Value::Null) => return Ok((None, eos_token)),
            (None, entry) => {
                let default = entry
                    .as_array()
                    .and_then(|list| list.iter().find(|item| item["name"] == "default"));
                let source = default.map_or(entry, |item| &item["template"]).as_str();
                let missing = || {
                    TokenizerError::in_file(&config_path, "`chat_template` has no default template")
                };
                (source.ok_or_else(missing)?.to_owned(), config_path)
            }
        };
        let invalid = |error| {
            TokenizerError::in_file(&path, format!("the chat template does not parse: {error}"))
        };
        Ok((Some(Self::new(source, tokens).map_err(invalid)?), eos_token))
    }

    pub(super) fn new(
        source: String,
        tokens: BTreeMap<&'static str, String>,
    ) -> Result<Self, Error> {
        let mut env = Environment::new();
        env.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        env.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        env.add_function("raise_exception", |message: String| -> Result<String, Error> {
            Err(invalid(message))
        });
        env.add_function("strftime_now", |format: &str| {
            jiff::fmt::strtime::format(format, &jiff::Zoned::now()).map_err(invalid)
        });
        tokens.into_iter().for_each(|(name, text)| env.add_global(name, text));
        env.add_template_owned(NAME, source)?;
        Ok(Self(env))
    }

    pub(super) fn render(
        &self,
        messages: &[Value],
        add_generation_prompt: bool,
    ) -> Result<String, TokenizerError> {
        let context = context! { messages => Serde(messages), add_generation_prompt, tools => (), documents => () };
        let rendered = self.0.get_template(NAME).and_then(|template| template.render(context));
        rendered.map_err(|error| TokenizerError(format!("the chat template refused them: {error}")))
    }
}

fn invalid(cause: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.to_string())
}

fn read(path: &Path) -> Result<Option<String>, TokenizerError> {
    match std::fs::read_to_string(path) {
        Ok(text) => Ok(Some(text.trim_start_matches('\u{feff}').to_owned())),
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(TokenizerError::in_file(path, error)),
    }
}

fn read_json(path: &Path) -> Result<Value, TokenizerError> {
    let parse = |text: String| {
        serde_json::from_str(&text).map_err(|error| TokenizerError::in_file(path, error))
    };
    read(path)?.map_or(Ok(Value::Null), parse)
}

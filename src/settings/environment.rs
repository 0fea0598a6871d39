//! `TERRACE_MAX_MODEL_LEN` for `--max-model-len`, and so on.

use anyhow::{Context, Result, anyhow, bail};
use clap::Command;

use super::setting::{Setting, find, key, nearest};
use crate::vllm;

const PREFIX: &str = "TERRACE_";
/// Those that stand for no flag.
const OTHERS: [&str; 1] = ["kv-secret"];

/// Other programs put variables under our prefix too, so only a near miss is an error.
pub(super) fn read(root: &Command, command: &Command) -> Result<Vec<Setting>> {
    let all = || root.get_subcommands().flat_map(Command::get_arguments).map(key).chain(OTHERS);
    let mut settings = Vec::new();
    for (name, value) in std::env::vars_os() {
        let Some(rest) = name.to_str().and_then(|name| name.strip_prefix(PREFIX)) else { continue };
        let (origin, key) = (format!("{PREFIX}{rest}"), rest.to_lowercase().replace('_', "-"));
        if find(command, &key).is_some() {
            let value = value.into_string().map_err(|_| anyhow!("{origin} is not UTF-8"))?;
            // Kubernetes sets this one in every pod beside a service that is named terrace.
            let is_service_link = key == "port" && value.starts_with("tcp://");
            // An empty key is left to be refused: a server must not start unguarded by mistake.
            if !is_service_link && (!value.is_empty() || key == "api-key") {
                settings.push(Setting { key, values: vec![value], origin });
            }
        } else if let (Err(refusal), "serve") = (vllm::refused::check(&key), command.get_name())
            && !value.is_empty()
        {
            return Err(refusal).context(origin);
        } else if let Some((edits @ 1.., meant)) = nearest(&key, all())
            && edits <= (key.len() / 5).max(1)
        {
            let meant = meant.to_uppercase().replace('-', "_");
            bail!("unknown variable {origin}; did you mean {PREFIX}{meant}?");
        }
    }
    Ok(settings)
}

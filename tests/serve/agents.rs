//! Real coding agents, against a backend that calls their shell tool and then answers.
//!
//! They are not installed for CI. `npm install @openai/codex @mariozechner/pi-coding-agent`, put
//! `node_modules/.bin` on the path, and run `cargo test --test serve agents -- --ignored`.

use std::path::Path;
use std::process::{Command, Stdio};

use serde_json::json;

use crate::formats::XML;

/// Runs the agent that `command` makes from the server's URL and an empty home folder.
async fn takes_two_turns(
    tool: &str,
    parameter: &str,
    command: impl FnOnce(&str, &Path) -> Command,
) {
    let call = format!(
        "Hm.\n</think>\n\n<tool_call>\n<function={tool}>\n<parameter={parameter}>\necho $((6 * 7))zz\n\
        </parameter>\n</function>\n</tool_call><|im_end|>"
    );
    let client = XML.saying_in_turn(&[&call, "So.\n</think>\n\nAll done.<|im_end|>"]).await;
    let home = tempfile::tempdir().unwrap();
    let mut command = command(&client.url, home.path());
    command.current_dir(&home).env("HOME", home.path()).stdin(Stdio::null());
    let output = tokio::task::spawn_blocking(move || command.output()).await.unwrap().unwrap();
    let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(
        output.status.success() && said.contains("42zz") && said.contains("All done."),
        "{said}"
    );
    let (prompts, hits) = (
        client.metric("vllm:prompt_tokens_total").await,
        client.metric("vllm:prefix_cache_hits_total").await,
    );
    println!("{hits} of the {prompts} prompt tokens of both turns were cached");
    // All of the first prompt is, but for a block and what the second turn adds.
    assert!(hits > prompts / 2.0 - 1536.0 && hits > 0.0);
}

#[tokio::test]
#[ignore = "needs codex"]
async fn codex_calls_a_tool_through_the_responses_api() {
    takes_two_turns("exec_command", "cmd", |url, home| {
        let config = format!(
            "model = 'script'\nmodel_provider = 'terrace'\ncheck_for_update_on_startup = false\n\
            analytics.enabled = false\nfeatures.plugins = false\n\
            [model_providers.terrace]\nname = 'Terrace'\nbase_url = '{url}/v1'\nwire_api = 'responses'\n"
        );
        std::fs::write(home.join("config.toml"), config).unwrap();
        let mut command = Command::new("codex");
        // The one command that it runs is the script's.
        command.args(["exec", "--skip-git-repo-check", "--sandbox", "danger-full-access", "Go."]);
        command.env("CODEX_HOME", home);
        command
    })
    .await;
}

#[tokio::test]
#[ignore = "needs pi"]
async fn pi_calls_a_tool_through_the_messages_api() {
    takes_two_turns("bash", "command", |url, home| {
        let models = [json!({"id": "script", "reasoning": true})];
        let provider = json!({"baseUrl": url, "api": "anthropic-messages", "apiKey": "none", "models": models});
        std::fs::write(home.join("models.json"), json!({"providers": {"terrace": provider}}).to_string()).unwrap();
        let mut command = Command::new("pi");
        command.args(["--provider", "terrace", "--model", "script", "--mode", "json", "--print", "Go."]);
        command.env("PI_CODING_AGENT_DIR", home).env("PI_OFFLINE", "1");
        command
    })
    .await;
}

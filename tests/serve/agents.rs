//! Real coding agents, against a backend that calls one of their tools and then answers.
//!
//! They are not installed for CI. `npm install @openai/codex @mariozechner/pi-coding-agent`, put
//! `node_modules/.bin` on the path, and run `cargo test --test serve agents -- --ignored`.

use std::path::Path;
use std::process::{Command, Stdio};

use serde_json::json;

use crate::formats::XML;

const ECHO: &str = "echo $((6 * 7))zz";

/// Runs the agent that `command` makes from the server's URL and an empty home folder. `result` must
/// be in its output, or in the file that it wrote.
async fn takes_two_turns(
    model: &str,
    [tool, parameter, value]: [&str; 3],
    result: &str,
    command: impl FnOnce(&str, &Path) -> Command,
) {
    let call = format!(
        "Hm.\n</think>\n\n<tool_call>\n<function={tool}>\n<parameter={parameter}>\n{value}\n\
        </parameter>\n</function>\n</tool_call><|im_end|>"
    );
    let client = XML.named(model, &[&call, "So.\n</think>\n\nAll done.<|im_end|>"]).await;
    let home = tempfile::tempdir().unwrap();
    let mut command = command(&client.url, home.path());
    command.current_dir(&home).env("HOME", home.path()).stdin(Stdio::null());
    let output = tokio::task::spawn_blocking(move || command.output()).await.unwrap().unwrap();
    let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    let said = said
        + "note.txt: "
        + &std::fs::read_to_string(home.path().join("note.txt")).unwrap_or_default();
    assert!(
        output.status.success() && said.contains(result) && said.contains("All done."),
        "{said}"
    );
    let (prompts, hits) = (
        client.metric("vllm:prompt_tokens_total").await,
        client.metric("vllm:prefix_cache_hits_total").await,
    );
    println!("{hits} of the {prompts} prompt tokens of both turns were cached");
    // All of the first prompt is, but for a block and what the second turn adds. The tools that a
    // search finds change the start of the prompt.
    assert!(hits > prompts / 2.0 - 1536.0 && hits > 0.0 || tool == "tool_search");
}

/// Codex chooses its tools by the name of the model.
async fn codex(model: &str, call: [&str; 3], result: &str) {
    takes_two_turns(model, call, result, |url, home| {
        let config = format!(
            "model = '{model}'\nmodel_provider = 'terrace'\ncheck_for_update_on_startup = false\n\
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

async fn pi(api: &str, path: &str) {
    takes_two_turns("script", ["bash", "command", ECHO], "42zz", |url, home| {
        let models = [json!({"id": "script", "reasoning": true})];
        let provider = json!({"baseUrl": format!("{url}{path}"), "api": api, "apiKey": "none", "models": models});
        std::fs::write(home.join("models.json"), json!({"providers": {"terrace": provider}}).to_string()).unwrap();
        let mut command = Command::new("pi");
        command.args(["--provider", "terrace", "--model", "script", "--mode", "json", "--print", "Go."]);
        command.env("PI_CODING_AGENT_DIR", home).env("PI_OFFLINE", "1");
        command
    })
    .await;
}

#[tokio::test]
#[ignore = "needs codex"]
async fn codex_calls_a_tool_through_the_responses_api() {
    codex("script", ["exec_command", "cmd", ECHO], "42zz").await;
}

#[tokio::test]
#[ignore = "needs codex"]
async fn codex_edits_a_file_with_its_custom_tool() {
    let patch = "*** Begin Patch\n*** Add File: note.txt\n+a \"b\"\n*** End Patch";
    codex("gpt-5.5", ["apply_patch", "input", patch], "note.txt: a \"b\"\n").await;
}

#[tokio::test]
#[ignore = "needs codex"]
async fn codex_searches_for_a_tool() {
    codex("gpt-5.5", ["tool_search", "query", "spawn an agent"], "All done.").await;
}

#[tokio::test]
#[ignore = "needs pi"]
async fn pi_calls_a_tool_through_the_messages_api() {
    pi("anthropic-messages", "").await;
}

#[tokio::test]
#[ignore = "needs pi"]
async fn pi_calls_a_tool_through_chat_completions() {
    pi("openai-completions", "/v1").await;
}

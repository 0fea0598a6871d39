//! Settings from outside the command line: the config file, variables, and the model's defaults.

use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::client::with;
use crate::process::{Served, TINY, terrace};

/// A command that runs in a folder with this `terrace.toml`.
pub(crate) fn configured(toml: &str, arguments: &str) -> (Command, TempDir) {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("terrace.toml"), toml).unwrap();
    let mut command = terrace(arguments);
    command.current_dir(&folder);
    (command, folder)
}

#[tokio::test]
async fn the_command_line_wins_over_variables_and_those_over_the_file() {
    let toml = format!(
        "\u{feff}version = 1\r\nmodel = '{TINY}'\nbackend = 'cpu'\nmax_model_len = 100\nblock-size = 2\n\
         served-model-name = 'file'\nprefill-workers = 1\ndecode-workers = 1\napi-key = ['a', 'b']\n\
         [serve]\nport = 0\nblock-size = 8\n[simulate]\nhardware = 'gb300'"
    );
    let (mut command, _folder) = configured(&toml, "serve --served-model-name flag --workers 1");
    command.envs([
        ("TERRACE_CONFIG", "terrace.toml"),
        ("TERRACE_MAX_MODEL_LEN", "200"),
        ("TERRACE_SERVED_MODEL_NAME", "variable"),
        ("TERRACE_PORT", "tcp://service:8000"),
        ("TERRACE_SERVICE_HOST", "service"),
    ]);
    let server = Served::spawn(command);
    assert_eq!(server.get("/v1/models").await.status(), 401);
    let models: Value = server.authorized("Bearer b").get("/v1/models").await.json().await.unwrap();
    let card = &models["data"][0];
    assert_eq!((&card["id"], &card["max_model_len"]), (&json!("flag"), &json!(200)));
    assert_eq!(server.metric("vllm:cache_config_info 8").await, 1.0);
}

#[test]
fn a_simulation_from_a_file_equals_one_from_flags() {
    let load = "simulate --isl 300 --osl 20 --requests 20 --concurrency 10";
    let toml = "model = 'Llama-3.1-8B'\nmax-num-seqs = 2\nport = 1\n[simulate]\nhardware = 'h100'\njson = true";
    let (mut command, _folder) = configured(toml, &format!("{load} --config terrace.toml"));
    let from_file = command.output().unwrap();
    assert!(String::from_utf8_lossy(&from_file.stderr).contains("simulate has no use for port"));
    let ttft = |stdout: &[u8]| serde_json::from_slice::<Value>(stdout).unwrap()["ttft_ms"].take();
    for (seqs, same) in [(2, true), (3, false)] {
        let flags =
            format!("{load} --model Llama-3.1-8B --hardware h100 --json --max-num-seqs {seqs}");
        assert_eq!(
            ttft(&terrace(&flags).output().unwrap().stdout) == ttft(&from_file.stdout),
            same
        );
    }
}

#[test]
fn compare_and_plan_read_the_file_too() {
    let toml = "model = 'Llama-3.1-8B'\nhardware = 'h100'\nmax-num-seqs = 7\nisl = 300\nosl = 20\n\
        requests = 20\nrate = 2\njson = true\n[compare]\nvary = ['workers=1,2']\n\
        [plan]\nttft-ms = 900\ntpot-ms = 50\nsimulations = 2";
    let run = |name: &str| {
        let (mut command, _folder) = configured(toml, &format!("{name} --config terrace.toml"));
        let output = command.output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        serde_json::from_slice::<Value>(&output.stdout).unwrap()
    };
    assert_eq!(run("compare")["runs"].as_array().unwrap().len(), 2);
    let flags = run("plan")["best"]["simulate_args"].to_string().replace("\",\"", " ");
    assert!(flags.contains("--max-num-seqs 7") && !flags.contains("--config"), "{flags}");
}

#[test]
fn a_mistake_is_named_with_its_place_and_the_likely_fix() {
    let refusal = |mut command: Command| {
        let output = command.output().unwrap();
        assert_eq!(output.status.code(), Some(1));
        String::from_utf8(output.stderr).unwrap()
    };
    for (toml, cause) in [
        ("max-modle-len = 1", "unknown key `max-modle-len`; did you mean `max-model-len`?"),
        ("kv_cache_type = 'fp8'", "did you mean `kv-cache-dtype`?"),
        ("[serv]\nport = 1", "did you mean `serve`?"),
        (
            "[simulate]\nhardwar = 'x'",
            "in [simulate]: unknown key `hardwar`; did you mean `hardware`?",
        ),
        ("zzz = 1", "unknown key `zzz`; the keys are"),
        ("version = 2", "reads `version = 1`, not 2"),
        ("port = 70000", "`port`: invalid value '70000'"),
        ("routing = 'best'", "cache-aware"),
        ("port = [1, 2]", "one value"),
        ("kv-host = '1GB'\nkv_host = '2GB'", "set twice"),
        ("port = 1\napi-key = hunter2", "line 2 is not valid TOML"),
    ] {
        let (command, _folder) = configured(toml, "serve ./none --config terrace.toml");
        let error = refusal(command);
        let is_placed = error.starts_with("error: terrace.toml");
        assert!(is_placed && error.contains(cause) && !error.contains("hunter2"), "{error}");
    }
    for (name, value, cause) in [
        ("TERRACE_APIKEY", "k", "did you mean TERRACE_API_KEY?"),
        ("TERRACE_KV_HOST", "lots", "TERRACE_KV_HOST: invalid value 'lots'"),
        ("TERRACE_CONFIG", "none.toml", "cannot read none.toml"),
    ] {
        let mut command = terrace("serve ./none");
        command.env(name, value);
        let error = refusal(command);
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn bash_completes_a_flag_with_the_script() {
    let script = String::from_utf8(terrace("completions bash").output().unwrap().stdout).unwrap();
    let probe = "COMP_WORDS=(terrace serve --conf); COMP_CWORD=2; _terrace terrace --conf serve; echo ${COMPREPLY[@]}";
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, format!("{script}\n{probe}")).unwrap();
    let output = Command::new("bash").arg(file.path()).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stdout), "--config\n");
}

#[tokio::test]
async fn the_models_sampling_defaults_apply_where_a_request_gives_none() {
    let folder = crate::process::shape(json!({}));
    let flags = Served::dummy_flags(folder.path(), "");
    let plain = Served::new(&flags);
    let text = async |server: &Served, more: Value| {
        let body = json!({"prompt": "?", "seed": 1, "max_tokens": 60});
        server.complete(with(body, more)).await["choices"][0]["text"].take()
    };
    let neutral =
        json!({"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1});
    let (file, unchanged) =
        (folder.path().join("generation_config.json"), text(&plain, json!({})).await);
    for defaults in [
        json!({"temperature": 0.1}),
        json!({"top_p": 0.3}),
        json!({"top_k": 3}),
        json!({"min_p": 0.9}),
        json!({"repetition_penalty": 0.05}),
    ] {
        std::fs::write(&file, defaults.to_string()).unwrap();
        let server = Served::new(&flags);
        let expected = text(&plain, defaults.clone()).await;
        assert!(text(&server, json!({})).await == expected && expected != unchanged, "{defaults}");
        assert_eq!(text(&server, neutral.clone()).await, unchanged);
    }
    let ignoring = Served::new(&format!("{flags} --generation-config vllm"));
    assert_eq!(text(&ignoring, json!({})).await, unchanged);

    std::fs::write(&file, r#"{"top_p": 7}"#).unwrap();
    let output = terrace(&format!("serve --port 0 {flags}")).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("generation_config.json: `top_p`"));
}

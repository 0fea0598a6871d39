//! Launch commands that were written for vLLM, and what an operator sees of the running server.

use reqwest::Method;
use serde_json::{Value, json};

use crate::checkpoints::fixture;
use crate::client::prompt;
use crate::process::{Served, TINY, terrace};
use crate::settings::configured;
use crate::starting::assert_refused;

async fn read(server: &Served, path: &str) -> Value {
    server.get(path).await.json().await.unwrap()
}

async fn finds_a_prompt_again(server: &Served) -> bool {
    server.answer(&prompt(1, 100)).await;
    server.answer(&prompt(1, 100)).await.hits != [0; 4]
}

#[tokio::test]
async fn a_launch_command_of_vllm_works() {
    let server = Served::dummy(
        "--dtype auto --gpu-memory-utilization 0.9 --max_model_len 2k --enable-prefix-caching \
         --trust-remote-code -tp 1 --pipeline-parallel-size=1 --seed 0 --quantization fp8 \
         --kv-cache-dtype fp8_e4m3 --served-model-name a b_c --enable-auto-tool-choice \
         --tool-call-parser hermes --reasoning-parser qwen3 --async-scheduling \
         --enable-expert-parallel --language-model-only --limit-mm-per-prompt image=0 audio=0 \
         --limit-mm-per-prompt.video 0 --max-num-batched-tokens 1K --skip-mm-profiling \
         --tokenizer_mode auto --swap-space=0",
    );
    let cards = read(&server, "/v1/models").await["data"].take();
    assert_eq!([&cards[0]["id"], &cards[1]["id"]], ["a", "b_c"]);
    assert_eq!(read(&server, "/v1/models/b_c").await["max_model_len"], 2000);
    let ask = |model| json!({"model": model, "prompt": [1], "max_tokens": 1});
    assert_eq!(server.complete(ask("b_c")).await["model"], "a");
    server.refused(404, "/v1/completions", ask("c")).await;
    assert!(finds_a_prompt_again(&server).await);
    assert_eq!(read(&server, "/version").await, json!({"version": env!("CARGO_PKG_VERSION")}));
    for text in ["of fp8 weights", "KV cache, in fp8", "--gpu-memory-utilization has no effect"] {
        assert!(server.log().contains(text), "{}", server.log());
    }
}

#[tokio::test]
async fn a_flag_without_effect_is_named_once() {
    let flag = "--kv-transfer layerwise";
    let timed = format!("Llama-3.1-8B --backend timing --hardware h100 {flag}");
    for server in [Served::dummy(flag), Served::new(&timed)] {
        let log = server.log();
        assert_eq!(log.matches("--kv-transfer has no effect").count(), 1, "{log}");
    }
}

#[tokio::test]
async fn the_model_may_follow_its_name_or_be_a_flag() {
    for (flags, workers) in [
        (format!("--served-model-name a {TINY}"), 1),
        (format!("--served-model-name a b --model {TINY} -dp 2"), 2),
    ] {
        let server = Served::new(&format!("{flags} --kv-device 512tok --max-model-len 0.25K"));
        assert_eq!(read(&server, "/v1/models/a").await["max_model_len"], 256);
        assert_eq!(server.log().matches("weights on").count(), workers);
    }
}

#[test]
fn what_cannot_be_honoured_is_refused_by_name_with_advice() {
    for (flags, cause) in [
        ("--tensor_parallel_size 8", "--tensor-parallel-size 8 is not supported: each worker"),
        ("-pp 2", "pass --workers 2"),
        ("-dp 2 --enable-expert-parallel", "--enable-expert-parallel is not supported"),
        ("--dtype half", "pass --dtype auto"),
        ("-q awq", "--quantization awq is not supported"),
        ("--limit-mm-per-prompt image=4,audio=0", "only text"),
        ("--speculative-model small", "put it in --speculative-config"),
        ("--swap-space=16", "--kv-host"),
        ("--tokenizer_mode mistral", "--tokenizer-mode is not supported"),
        ("--attention-backend flashinfer --moe-backend marlin", "--attention-backend is not"),
        ("--attention-backend flashinfer --moe-backend marlin", "--moe-backend is not"),
        ("-O3", "--optimization-level is not supported"),
        ("--mm-encoder-tp-mode data", "only text"),
        ("--chat-template examples/gemma4.jinja", "leave it out for the model's own"),
        ("--gpu-memory-utilization 90", "at most 1"),
        ("--no-enable-prefix-caching --role prefill", "by their prefix"),
    ] {
        assert_refused(&format!("{TINY} {flags}"), cause);
    }
    let (in_file, _folder) = configured("swap_space = 4", "serve ./none --config terrace.toml");
    let mut in_variable = terrace("serve ./none");
    in_variable.env("TERRACE_SWAP_SPACE", "4");
    let (_, folder) = configured("", "");
    let yaml = folder.path().join("hopper.yaml");
    std::fs::write(&yaml, "kv-cache-dtype: fp8").unwrap();
    for (mut command, cause) in [
        (terrace(&format!("serve ./none --config {}", yaml.display())), "not vLLM's YAML"),
        (terrace("serve ./none --use-fp64-gumbel"), "if it is a flag of vLLM, leave it out"),
        (terrace("serve ./none --load-format fastsafetensors --dtype half"), "pass --dtype auto"),
        (in_file, "terrace.toml: vLLM's --swap-space"),
        (in_variable, "TERRACE_SWAP_SPACE: vLLM's --swap-space"),
        (terrace("serve ./none --max-model-len -1"), "leave the flag out"),
        (terrace("serve ./none --allowed-origins chat.example"), "not * or an origin"),
    ] {
        let error = String::from_utf8(command.output().unwrap().stderr).unwrap();
        assert!(error.contains(cause), "{error}");
    }
}

#[tokio::test]
async fn prefix_caching_is_turned_off_by_a_flag_or_in_the_file() {
    assert!(!finds_a_prompt_again(&Served::dummy("--no-enable-prefix-caching")).await);
    let toml = "enable_prefix_caching = false\nserved_model_name = ['a', 'b']\n\
                tensor_parallel_size = 1\nmax_model_len = '1K'";
    let (_, folder) = configured(toml, "");
    let config = format!("--config {}", folder.path().join("terrace.toml").display());
    let server = Served::dummy(&config);
    assert!(!finds_a_prompt_again(&server).await);
    assert_eq!(read(&server, "/v1/models/b").await["max_model_len"], 1024);
    assert!(
        finds_a_prompt_again(&Served::dummy(&format!("{config} --enable-prefix-caching"))).await
    );
}

#[tokio::test]
async fn a_seed_repeats_a_run_but_not_an_answer_within_it() {
    let run = async |flags| {
        let (server, sampled) = (Served::dummy(flags), json!({"temperature": 2, "max_tokens": 20}));
        let first = server.answer_with(&[1], sampled.clone()).await.tokens;
        [first, server.answer_with(&[1], sampled).await.tokens]
    };
    let seeded = run("--seed 1").await;
    assert_ne!(seeded[0], seeded[1]);
    assert_eq!(run("--seed 1").await, seeded);
    assert_ne!(run("--seed 2").await, seeded);
}

#[tokio::test]
async fn only_the_listed_origins_are_open_to_browsers() {
    let page = "https://chat.example";
    for (flags, is_open) in [
        ("", false),
        (r#"--allowed-origins ["https://chat.example.org","http://chat.example"]"#, false),
        (r#"--allowed-origins ["https://a.example","https://Chat.example/"]"#, true),
        (r#"--allowed-origins ["*"]"#, true),
    ] {
        let server = Served::dummy(&format!("--api-key j k {flags}"));
        let from_page = |method| {
            server.http.request(method, format!("{}/v1/models", server.url)).header("origin", page)
        };
        let preflight = from_page(Method::OPTIONS)
            .header("access-control-request-method", "GET")
            .header("access-control-request-headers", "authorization");
        for (request, status) in [
            (preflight, if is_open { 200 } else { 403 }),
            (from_page(Method::GET), if is_open { 401 } else { 403 }),
            (from_page(Method::GET).bearer_auth("k"), if is_open { 200 } else { 403 }),
        ] {
            let request = request.build().unwrap();
            let is_preflight = request.method() == Method::OPTIONS;
            let response = server.http.execute(request).await.unwrap();
            let header = |name| response.headers().get(name).map(|value| value.to_str().unwrap());
            assert_eq!(response.status(), status, "{flags}");
            assert_eq!(header("access-control-allow-origin"), is_open.then_some(page));
            let allowed = (is_open && is_preflight).then_some("authorization");
            assert_eq!(header("access-control-allow-headers"), allowed);
        }
    }
}

#[tokio::test]
async fn a_page_that_is_not_allowed_changes_nothing_and_its_own_origin_may() {
    let server = Served::dummy("");
    let post = async |path: &str, headers: &[(&str, &str)]| {
        let request = server.http.post(format!("{}{path}", server.url));
        let request = headers.iter().fold(request, |all, &(name, value)| all.header(name, value));
        request.send().await.unwrap()
    };
    let (page, rebound) = ("https://chat.example", "http://chat.example");
    for (headers, is_allowed) in [
        (&[("origin", page)][..], false),
        (&[("origin", "null")], false),
        (&[("origin", "http://127.0.0.1:1")], false),
        (&[("origin", page), ("host", "chat.example"), ("sec-fetch-site", "same-site")], false),
        (&[("origin", rebound), ("host", "chat.example")], false),
        (&[], true),
        (&[("origin", &server.url)], true),
        (&[("origin", page), ("host", "chat.example")], true),
        (&[("origin", page), ("sec-fetch-site", "same-origin")], true),
    ] {
        server.answer(&prompt(1, 100)).await;
        let status = post("/reset_prefix_cache", headers).await.status();
        assert_eq!(status, if is_allowed { 200 } else { 403 }, "{headers:?}");
        assert_eq!(server.answer(&prompt(1, 100)).await.hits == [0; 4], is_allowed);
    }
    let error: Value = post("/v1/messages", &[("origin", page)]).await.json().await.unwrap();
    assert_eq!(error["error"]["type"], "permission_error");
    assert!(error["error"]["message"].as_str().unwrap().contains("--allowed-origins"));
}

#[tokio::test]
async fn the_log_has_the_tiers_and_then_the_traffic_in_counts() {
    let quiet = Served::dummy("--disable-log-stats");
    quiet.answer(&[1]).await;
    let (idle, server) = (Served::dummy(""), Served::dummy("--kv-host 4096tok"));
    for text in ["device 8192 tokens (", "host 4096 tokens (", "disk off", "4.0 requests of 2048"] {
        assert!(server.log().contains(text), "{}", server.log());
    }
    assert!(finds_a_prompt_again(&server).await);
    server.until_logged("host 0.0%, remote 0.0%, disk 0.0%").await;
    // A line may fall between the two requests.
    let shares = ["hits in 200 tokens: device 48.0%", "hits in 100 tokens: device 96.0%"];
    crate::client::until("the hits are logged", async || {
        shares.iter().any(|share| server.log().contains(share))
    })
    .await;
    assert!(!quiet.log().contains("tokens/s") && !idle.log().contains("tokens/s"));
}

#[tokio::test]
async fn the_log_counts_the_states_of_a_hybrid_model() {
    let server = Served::new(&format!(
        "{} --tokenizer {TINY} --kv-device 256tok --max-model-len 256",
        fixture("qwen3_5").display()
    ));
    for text in ["device 256 tokens (", "1.0 requests of 256"] {
        assert!(server.log().contains(text), "{}", server.log());
    }
}

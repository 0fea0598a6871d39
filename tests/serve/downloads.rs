//! Models from a hub, which is a mock on loopback.
#![cfg(unix)]

mod hub;
mod repairs;
mod revisions;
mod transfers;
mod user;

use std::fs;
use std::path::Path;

use serde_json::json;

use self::hub::{COMMIT, Fault, MODEL, etag, tiny};
use self::user::{User, fails, files_under, succeeds};
use crate::process::Served;

const SHARD: &str = "model-00001-of-00002.safetensors";
const TEMPLATE: &str = "chat_template.jinja";
const ALWAYS: usize = usize::MAX;
/// A header that spares a test the pauses between attempts.
const AT_ONCE: &str = "retry-after: 0\r\n";

#[tokio::test]
async fn a_model_is_served_from_an_empty_cache_in_the_layout_of_other_tools() {
    for is_mirror in [false, true] {
        let user = User::new();
        user.hub.state().is_mirror = is_mirror;
        let flags = "--backend cpu --threads 1 --port 0 --kv-device 1024tok";
        let served = Served::spawn(user.command(&format!("serve {MODEL} {flags}")));
        let chat = json!({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1});
        assert_eq!(served.post("/v1/chat/completions", chat).await["model"], MODEL);

        user.assert_whole();
        assert_eq!(fs::read_to_string(user.path("refs/main")).unwrap(), COMMIT);
        for (file, bytes) in tiny() {
            let (link, etag) =
                (fs::read_link(user.in_snapshot(&file)).unwrap(), etag(&file, &bytes));
            assert_eq!(link, Path::new("../../blobs").join(&etag));
            assert!(user.cache().join(format!(".locks/models--org--tiny/{etag}.lock")).exists());
        }
        let absent = user.path(&format!(".no_exist/{COMMIT}/model.safetensors"));
        assert_eq!(absent.exists(), !is_mirror, "a bare 404 proves nothing to other tools");

        user.hub.reset();
        succeeds(user.eval(""));
        assert_eq!(user.hub.downloads(), []);
    }
}

#[test]
fn the_cache_is_where_the_variables_of_huggingface_hub_put_it() {
    let variables = [
        ("XDG_CACHE_HOME", "~/xdg", "xdg/huggingface/hub"),
        ("HF_HOME", "$HOME/hf", "hf/hub"),
        ("HUGGINGFACE_HUB_CACHE", "${HOME}/old", "old"),
        ("HF_HUB_CACHE", "~/new", "new"),
    ];
    for (last, (name, _, cache)) in variables.iter().enumerate() {
        let user = User::new();
        let mut command = user.eval("");
        command.envs(variables[..=last].iter().map(|(name, value, _)| (name, value)));
        command.env("HF_ENDPOINT", format!("{}/", user.hub.url));
        succeeds(command);
        assert!(
            user.home.path().join(cache).join("models--org--tiny/refs/main").exists(),
            "{name}"
        );
    }
}

#[test]
fn the_token_goes_to_the_hub_and_to_no_other_server() {
    let cases = [
        (None, Some("Bearer stored")),
        (Some(("HF_TOKEN", "")), Some("Bearer stored")),
        (Some(("HF_TOKEN", "given\n")), Some("Bearer given")),
        (Some(("HUGGING_FACE_HUB_TOKEN", "old")), Some("Bearer old")),
        (Some(("HF_TOKEN_PATH", "~/other")), Some("Bearer other")),
        (Some(("HF_HUB_DISABLE_IMPLICIT_TOKEN", "true")), None),
    ];
    for (variable, sent) in cases {
        let user = User::new();
        fs::create_dir_all(user.cache()).unwrap();
        fs::write(user.cache().with_file_name("token"), "stored\r\n").unwrap();
        fs::write(user.home.path().join("other"), "other").unwrap();
        let mut command = user.eval("");
        command.envs(variable);
        succeeds(command);
        let requests = &user.hub.state().requests;
        assert!(requests.iter().any(|request| request.at_store));
        for request in requests {
            let expected = sent.filter(|_| !request.at_store);
            assert_eq!(request.authorization.as_deref(), expected, "{variable:?} {request:?}");
        }
    }
}

#[test]
fn a_refusal_says_what_to_do_and_is_not_retried() {
    let user = User::new();
    let page = format!("accept its terms at {}/{MODEL}", user.hub.url);
    for (status, headers) in [(401, "x-error-code: GatedRepo\r\n"), (403, "")] {
        user.hub.reset();
        user.hub.fail("HEAD", "*", Fault::Status(status, headers), ALWAYS);
        fails(user.eval(""), &["gated", &page, "set HF_TOKEN"]);
        assert_eq!(user.hub.state().requests.len(), 1);
    }
    // Some gated models show their configuration to anyone.
    user.hub.reset();
    user.hub.fail("HEAD", TEMPLATE, Fault::Status(403, "x-error-code: GatedRepo\r\n"), ALWAYS);
    let mut with_token = user.eval("");
    with_token.env("HF_TOKEN", "hf_x");
    fails(with_token, &["it is gated", &page, "is valid and may read it"]);
    fails(user.command("bench org/other"), &["no model of that name"]);
}

#[test]
fn no_name_from_the_hub_leads_out_of_the_cache() {
    let assert_contained = |user: &User| {
        let files = files_under(user.home.path());
        let is_stray = |path: &&std::path::PathBuf| {
            !path.starts_with(user.cache()) || path.to_string_lossy().contains("escaped")
        };
        assert_eq!(files.iter().find(is_stray), None);
    };
    for name in ["../../../../escaped", "..", "a\\..\\escaped"] {
        let user = User::new();
        user.hub.state().etags.insert(TEMPLATE.into(), name.into());
        fails(user.eval(""), &[TEMPLATE, "no usable ETag"]);
        assert_contained(&user);

        let user = User::new();
        user.hub.state().is_mirror = true;
        user.hub.publish("main", name, tiny());
        fails(user.eval(""), &["no usable X-Repo-Commit"]);
        assert_contained(&user);

        let (user, mut files) = (User::new(), tiny());
        let index = json!({"weight_map": {"lm_head.weight": name}}).to_string();
        files.insert("model.safetensors.index.json".into(), index.into());
        user.hub.publish("main", COMMIT, files);
        fails(user.eval(""), &["..", "file"]);
        assert_contained(&user);
    }
}

//! Reaching a server: keys, TLS, and failing at once when there is none.

use std::net::{TcpListener, TcpStream};
use std::sync::Arc;

use serde_json::json;
use terrace_loadgen::client::SetupError;
use terrace_loadgen::replay::{Replay, Settings};
use terrace_traces::Trace;

use crate::wire::{self, Reply, Request};
use crate::{Server, assert_warns, settings, users};

async fn completed(settings: &Settings) -> Result<u64, String> {
    let replay = Replay::connect(settings, None).await.map_err(|error| error.to_string())?;
    let workload = users(1).workload(Trace::uniform(2, 8, 2).unwrap()).unwrap();
    Ok(replay.run(workload, std::future::pending(), &mut ()).await.completed)
}

#[tokio::test]
async fn an_unreachable_server_is_an_error_that_hides_the_password() {
    let closed = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let error =
        Replay::connect(&settings(format!("http://me:secret@{closed}")), None).await.err().unwrap();
    assert!(matches!(error, SetupError::Unreachable { .. }));
    let message = error.to_string();
    assert!(
        message.starts_with(&format!("cannot reach http://{closed}: Connection refused")),
        "{message}"
    );
}

#[tokio::test]
async fn the_key_and_other_headers_go_with_every_request() {
    let script =
        |request: Request| match (request.header("authorization"), request.header("x-team")) {
            (Some("Bearer sesame"), Some("blue")) => Reply::answer(&request, 0, 0),
            _ => Reply::plain(401, json!({"error": {"message": "who are you?"}})),
        };
    let mut settings = settings(wire::serve(|socket| socket, script).unwrap());
    let refused = completed(&settings).await.unwrap_err();
    assert!(
        refused.contains("HTTP 401: who are you?") && refused.contains("--api-key"),
        "{refused}"
    );
    settings.connection.api_key = Some("sesame".into());
    settings.connection.headers = vec!["X-Team: blue".into()];
    assert_eq!(completed(&settings).await, Ok(2));
    settings.connection.headers = vec!["X-Team: blue\r\nX-Other: 1".into()];
    assert!(completed(&settings).await.unwrap_err().contains("--header"));
}

type TlsStream = rustls::StreamOwned<rustls::ServerConnection, TcpStream>;

/// Adds TLS to a server's sockets, with a new certificate, which is given in PEM.
pub(crate) fn tls() -> (impl Fn(TcpStream) -> TlsStream + Send + Sync, String) {
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    let key = rustls::pki_types::PrivatePkcs8KeyDer::from(made.signing_key.serialize_der());
    let provider = rustls::crypto::aws_lc_rs::default_provider().into();
    let config = rustls::ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth();
    let config =
        Arc::new(config.with_single_cert(vec![made.cert.der().clone()], key.into()).unwrap());
    let tls = move |socket| {
        rustls::StreamOwned::new(
            rustls::ServerConnection::new(Arc::clone(&config)).unwrap(),
            socket,
        )
    };
    (tls, made.cert.pem())
}

#[tokio::test]
async fn a_certificate_must_be_trusted_or_waived() {
    let (tls, pem) = tls();
    let address = wire::serve(tls, |request| Reply::answer(&request, 0, 0)).unwrap();
    let mut settings = settings(format!("https://{address}"));
    let untrusted = completed(&settings).await.unwrap_err();
    assert!(untrusted.contains("--ca-cert"), "{untrusted}");
    settings.connection.insecure = true;
    assert_eq!(completed(&settings).await, Ok(2));
    settings.connection.insecure = false;
    settings.connection.ca_certificates = Some(pem.into());
    assert_eq!(completed(&settings).await, Ok(2));
}

#[tokio::test]
async fn a_request_has_the_servers_model_and_the_users_fields() {
    let mut server = Server::quick().chat();
    server.settings.extra_body =
        json!({"ignore_eos": null, "top_k": 3}).as_object().unwrap().clone();
    let report = server.run(Trace::uniform(1, 4096, 7).unwrap()).await;
    assert_warns(&report, "--shrink-to 4096");
    let mut body = server.take_seen().remove(0).body;
    assert_eq!(body["messages"].take()[0]["role"], "user");
    let expected = json!({
        "model": "m", "stream": true, "stream_options": {"include_usage": true},
        "top_k": 3, "max_tokens": 7, "messages": null,
    });
    assert_eq!(body, expected);

    server.settings.model = Some("other".into());
    server.settings.max_completion_tokens = true;
    assert_warns(&server.ask(7).await, "not among the server's models, such as \"m\"");
    let body = server.take_seen().remove(0).body;
    assert_eq!((&body["model"], &body["max_completion_tokens"]), (&json!("other"), &json!(7)));
    assert_eq!(body.get("max_tokens"), None);

    server.settings.extra_body.insert("stream".into(), false.into());
    assert!(completed(&server.settings).await.unwrap_err().contains("--extra-body"));
}

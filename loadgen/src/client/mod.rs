//! Talks to an OpenAI-compatible server: finds its routes, asks what it serves, and streams answers.

mod answer;
mod probe;
mod routes;

use std::error::Error;
use std::time::Duration;

use reqwest::header::{AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue};
use reqwest::{Certificate, RequestBuilder, Response, redirect};

pub(crate) use answer::Answer;
pub use probe::Served;
pub use routes::Endpoint;
use routes::Routes;
use terrace_traces::write::{FINISH_REASON_HEADER, TOOL_CALLS};

use self::answer::error_message;
use crate::report::{Failure, FailureKind};

/// The most bytes that are read of a body that is no stream.
const MAX_BODY_BYTES: usize = 4 << 20;

/// Which servers to talk to, and how.
#[derive(Clone, Default)]
pub struct Connection {
    /// Each server's address, with or without `/v1` or a whole route.
    pub urls: Vec<String>,
    /// The route to load. By default the one that an address ends with, or else the usual one.
    pub endpoint: Option<Endpoint>,
    /// Sent as a bearer token.
    pub api_key: Option<String>,
    /// More headers, each written `Name: value`.
    pub headers: Vec<String>,
    /// Certificates in PEM to trust in place of the system's.
    pub ca_certificates: Option<Vec<u8>>,
    /// Accept any certificate.
    pub insecure: bool,
}

/// Why a run could not start.
#[derive(Debug, thiserror::Error)]
pub enum SetupError {
    /// A setting makes no sense.
    #[error(transparent)]
    Invalid(#[from] terrace_traces::Invalid),
    /// The server does not answer.
    #[error("cannot reach {url}: {cause}")]
    Unreachable {
        /// The address that was tried.
        url: String,
        /// What went wrong.
        cause: String,
    },
    /// The server wants a key, or another one.
    #[error("{url} refuses access (HTTP {status}: {message}); pass the right --api-key")]
    Unauthorized {
        /// The address that was tried.
        url: String,
        /// The status of its answer.
        status: u16,
        /// The server's words.
        message: String,
    },
    /// Hints were asked for, and the server does not take them.
    #[error("--hint-lead-ms needs POST {route}, which {url} does not take ({}: {})", cause.kind, cause.message)]
    NoHints {
        /// The address that was tried.
        url: String,
        /// The path of the route.
        route: String,
        /// What became of a trial hint.
        cause: Failure,
    },
    /// The tokenizer cannot make prompts of a given length.
    #[error("cannot build prompts with this tokenizer: {0}")]
    Tokenizer(String),
}

pub(crate) fn invalid(reason: String) -> SetupError {
    SetupError::Invalid(terrace_traces::Invalid(reason))
}

/// A pool of connections to one server.
pub(crate) struct Client {
    http: reqwest::Client,
    routes: Routes,
    /// How long to wait for each answer about the server itself.
    probe_timeout: Duration,
}

impl Client {
    /// A client that sets no limit of its own on a request, whose caller gives up after `timeout`.
    pub(crate) fn new(
        (url, usual_endpoint): (&str, Endpoint),
        connection: &Connection,
        timeout: Duration,
        probe_timeout: Duration,
    ) -> Result<Self, SetupError> {
        let routes = Routes::new(url, connection.endpoint, usual_endpoint)?;
        // A request has a connection of its own and is sent once: HTTP/2's limit on streams and
        // silent retries would both hide waiting.
        let mut builder = reqwest::Client::builder()
            .default_headers(headers(connection)?)
            .http1_only()
            .retry(reqwest::retry::never())
            .redirect(redirect::Policy::none())
            .tls_danger_accept_invalid_certs(connection.insecure);
        // Linux closes a connection whose data or keep-alive probes have waited this long, as they
        // do for a server that is too busy to read. reqwest's default is 30 s.
        #[cfg(target_os = "linux")]
        {
            builder = builder.tcp_user_timeout(timeout + Duration::from_secs(1));
        }
        #[cfg(not(target_os = "linux"))]
        let _ = timeout;
        if let Some(pem) = &connection.ca_certificates {
            let certificates = Certificate::from_pem_bundle(pem).ok().filter(|all| !all.is_empty());
            let none = || invalid("--ca-cert holds no certificate in PEM".into());
            builder = builder.tls_certs_only(certificates.ok_or_else(none)?);
        } else if !routes.is_tls() {
            // Loading the system's certificates takes time, and fails where there are none.
            builder = builder.tls_certs_only([]);
        }
        if routes.is_loopback() {
            builder = builder.no_proxy();
        }
        let http = builder.build().map_err(|error| invalid(root_cause(&error)))?;
        Ok(Self { http, routes, probe_timeout })
    }

    pub(crate) fn endpoint(&self) -> Endpoint {
        self.routes.endpoint
    }

    /// The server's address, without credentials.
    pub(crate) fn name(&self) -> String {
        self.routes.name()
    }

    /// Posts `body` and reads the stream into `answer`. The response comes back so that its end can
    /// be read later, which frees the connection for reuse.
    pub(crate) async fn generate(
        &self,
        (body, calls_tool): (Vec<u8>, bool),
        answer: &mut Answer,
        on_first_token: impl FnOnce(),
    ) -> Result<Response, Failure> {
        let mut request = self.http.post(self.routes.generate.clone()).body(body);
        if calls_tool {
            request = request.header(FINISH_REASON_HEADER, TOOL_CALLS);
        }
        let mut response = send(request).await.map_err(transport_failure)?;
        if !response.status().is_success() {
            return Err(refusal(response).await);
        }
        let mut on_first_token = Some(on_first_token);
        while !answer.is_done() {
            match response.chunk().await.map_err(transport_failure)? {
                Some(bytes) => answer.read(&bytes)?,
                None => answer.close()?,
            }
            if let Some(tell) = on_first_token.take_if(|_| answer.first_token().is_some()) {
                tell();
            }
        }
        Ok(response)
    }

    /// Posts a hint.
    pub(crate) async fn prefetch(&self, body: Vec<u8>) -> Result<(), Failure> {
        let request = self.http.post(self.routes.prefetch.clone()).body(body);
        let response = request.send().await.map_err(transport_failure)?;
        if !response.status().is_success() {
            return Err(refusal(response).await);
        }
        bounded_body(response).await;
        Ok(())
    }
}

/// Sends `request`, however long the server takes to accept it. While a server's backlog is full,
/// the system gives up connecting after about two minutes. Nothing has been sent by then, so to
/// connect again repeats no request.
async fn send(request: RequestBuilder) -> reqwest::Result<Response> {
    loop {
        let attempt = request.try_clone().expect("a body in memory can be cloned");
        match attempt.send().await {
            Err(error) if error.is_connect() && error.is_timeout() => {}
            result => return result,
        }
    }
}

fn headers(connection: &Connection) -> Result<HeaderMap, SetupError> {
    let mut headers = HeaderMap::new();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    if let Some(key) = &connection.api_key {
        let mut value = HeaderValue::try_from(format!("Bearer {}", key.trim()))
            .map_err(|_| invalid("the API key has characters that no header may hold".into()))?;
        value.set_sensitive(true);
        headers.insert(AUTHORIZATION, value);
    }
    for (number, header) in (1..).zip(&connection.headers) {
        let parsed = header.split_once(':').and_then(|(name, value)| {
            HeaderName::try_from(name.trim()).ok().zip(HeaderValue::try_from(value.trim()).ok())
        });
        // The header itself may hold a secret, so it is not repeated.
        let malformed =
            || invalid(format!("--header number {number} is not of the form 'Name: value'"));
        let (name, value) = parsed.ok_or_else(malformed)?;
        headers.insert(name, value);
    }
    Ok(headers)
}

/// The innermost cause of an error, which is the one that says something.
pub(crate) fn root_cause(error: &(dyn Error + 'static)) -> String {
    let causes = std::iter::successors(Some(error), |&error| error.source());
    causes.last().unwrap_or(error).to_string()
}

fn transport_failure(error: reqwest::Error) -> Failure {
    let kind = if error.is_connect() { FailureKind::Connect } else { FailureKind::Disconnected };
    Failure::new(kind, &root_cause(&error.without_url()))
}

/// The failure that a response with an error status stands for.
async fn refusal(response: Response) -> Failure {
    let status = response.status();
    let body = bounded_body(response).await;
    let message = match serde_json::from_slice(&body) {
        Ok(json) => error_message(&json),
        Err(_) if body.trim_ascii().is_empty() => status.to_string(),
        Err(_) => String::from_utf8_lossy(&body).into_owned(),
    };
    Failure::new(FailureKind::Http(status.as_u16()), &message)
}

/// As much of a body as arrives, up to the limit.
async fn bounded_body(mut response: Response) -> Vec<u8> {
    let mut body = Vec::new();
    while body.len() < MAX_BODY_BYTES
        && let Ok(Some(bytes)) = response.chunk().await
    {
        body.extend_from_slice(&bytes);
    }
    body
}

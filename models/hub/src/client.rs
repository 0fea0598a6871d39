//! Single requests to the hub for the files of one repository. No failed reply's body is read.

use std::error::Error;
use std::time::Duration;

use reqwest::header::{ACCEPT_ENCODING, AUTHORIZATION, HeaderValue, RANGE};
use reqwest::{Method, Response, StatusCode, Url, redirect};

use crate::checksum::Listing;
use crate::error::{DownloadError, Result};
use crate::names::{Commit, Etag, RepoId};
use crate::settings::Settings;

const MAX_REDIRECTS: usize = 10;

/// What the hub says of a file at some revision.
pub(crate) enum Head {
    Found(Commit, Listing),
    /// `certain` if the hub says that the commit exists and lacks the file. Any server says 404.
    Absent {
        certain: bool,
    },
}

pub(crate) struct Client {
    http: reqwest::Client,
    id: RepoId,
    endpoint: Url,
    authorization: Option<HeaderValue>,
    etag_timeout: Duration,
    download_timeout: Duration,
}

impl Client {
    pub(crate) fn new(settings: &Settings, id: &RepoId) -> Result<Self> {
        // A redirect's own headers describe the file, so redirects are followed here.
        let http = reqwest::Client::builder()
            .redirect(redirect::Policy::none())
            .user_agent(concat!("terrace/", env!("CARGO_PKG_VERSION")))
            .build();
        let no_client = |error| format!("HTTPS cannot be set up: {}", root_cause(error));
        Ok(Self {
            http: http.map_err(|error| DownloadError::Settings(no_client(error)))?,
            id: id.clone(),
            endpoint: settings.endpoint.clone(),
            authorization: settings.authorization()?,
            etag_timeout: settings.etag_timeout,
            download_timeout: settings.download_timeout,
        })
    }

    pub(crate) async fn head(&self, revision: &str, file: &str) -> Result<Head> {
        let mut url = self.url(revision, file);
        let (mut commit, mut etag, mut size) = (None, None, None);
        for _ in 0..=MAX_REDIRECTS {
            let reply = self.send(Method::HEAD, &url, file, 0).await?;
            let (text, next) = (|name| header(&reply, name), redirection(&reply, &url));
            let code = text("x-error-code");
            let is_absent = reply.status() == StatusCode::NOT_FOUND && etag.is_none();
            if is_absent && matches!(code, None | Some("EntryNotFound")) {
                return Ok(Head::Absent { certain: code.is_some() });
            }
            if next.is_none() && reply.status() != StatusCode::OK {
                return Err(self.failure(&reply, revision, file));
            }
            // A store of large files has etags and lengths of its own, so the hub's go first.
            commit = commit.or(text("x-repo-commit").map(str::to_owned));
            let leaves = next.as_ref().is_none_or(|next| next.origin() != url.origin());
            let own_etag = text("etag").filter(|_| leaves && commit.is_some());
            etag = etag.or(text("x-linked-etag").or(own_etag).map(str::to_owned));
            let is_whole = next.is_none() && text("content-encoding").is_none();
            let length = text("x-linked-size").or(text("content-length").filter(|_| is_whole));
            size = size.or(length.and_then(|length| length.parse().ok()));
            let is_described = commit.is_some() && etag.is_some() && (size.is_some() || leaves);
            match next.filter(|_| !is_described) {
                Some(next) => url = next,
                None => return self.found(file, commit, etag, size),
            }
        }
        Err(endless(file))
    }

    fn found(
        &self,
        file: &str,
        commit: Option<String>,
        etag: Option<String>,
        size: Option<u64>,
    ) -> Result<Head> {
        let unusable = |name: &str| {
            let hub = self.hub();
            DownloadError::Refused(format!(
                "{hub} does not answer as a Hugging Face Hub does: its reply for {file} has no \
                 usable {name} header"
            ))
        };
        let commit = commit.as_deref().and_then(Commit::parse);
        let commit = commit.ok_or_else(|| unusable("X-Repo-Commit"))?;
        let etag = etag.as_deref().and_then(Etag::parse).ok_or_else(|| unusable("ETag"))?;
        Ok(Head::Found(commit, Listing { etag, size }))
    }

    /// Asks for a file from byte `from` on. The reply is a 200, or if `from` is above 0 may be a 206
    /// or a 416. It starts at the hub each time, since the address of a large file expires.
    pub(crate) async fn get(&self, commit: &Commit, file: &str, from: u64) -> Result<Response> {
        let mut url = self.url(commit.as_str(), file);
        for _ in 0..=MAX_REDIRECTS {
            let reply = self.send(Method::GET, &url, file, from).await?;
            match (redirection(&reply, &url), reply.status().as_u16(), from) {
                (Some(next), ..) => url = next,
                (None, 200, _) | (None, 206 | 416, 1..) => return Ok(reply),
                _ => return Err(self.failure(&reply, commit.as_str(), file)),
            }
        }
        Err(endless(file))
    }

    /// The next bytes of a reply, if there are more.
    pub(crate) async fn read(
        &self,
        reply: &mut Response,
        file: &str,
    ) -> Result<Option<impl AsRef<[u8]> + use<>>> {
        within(self.download_timeout, file, reply.chunk()).await
    }

    fn url(&self, revision: &str, file: &str) -> Url {
        let mut url = self.endpoint.clone();
        let path = [&*self.id.owner, &self.id.name, "resolve", revision, file];
        url.path_segments_mut().expect("it is an HTTP address").pop_if_empty().extend(path);
        url
    }

    async fn send(&self, method: Method, url: &Url, file: &str, from: u64) -> Result<Response> {
        let limit = if method == Method::HEAD { self.etag_timeout } else { self.download_timeout };
        let mut request =
            self.http.request(method, url.clone()).header(ACCEPT_ENCODING, "identity");
        if let Some(authorization) = self.authorization.as_ref().filter(|_| self.is_hub(url)) {
            request = request.header(AUTHORIZATION, authorization);
        }
        if from > 0 {
            request = request.header(RANGE, format!("bytes={from}-"));
        }
        within(limit, file, request.send()).await
    }

    /// Whether scheme, host and port are those of the hub, which alone may see the token.
    fn is_hub(&self, url: &Url) -> bool {
        url.origin() == self.endpoint.origin()
    }

    /// The hub's address, without a password that it may hold.
    fn hub(&self) -> String {
        self.endpoint.origin().ascii_serialization()
    }

    fn failure(&self, reply: &Response, revision: &str, file: &str) -> DownloadError {
        let (status, server) = (reply.status(), reply.url().origin().ascii_serialization());
        let message = header(reply, "x-error-message").map(|text| format!(" ({text:.300})"));
        let answered = format!("{server} answered {status}{}", message.unwrap_or_default());
        if status.is_server_error() || matches!(status.as_u16(), 408 | 429) {
            let retry_after = retry_after(reply);
            let wait = retry_after.map(|wait| format!(" and asked to wait {} s", wait.as_secs()));
            let cause = answered + &wait.unwrap_or_default();
            return DownloadError::Unavailable { file: file.into(), cause, retry_after };
        }
        DownloadError::Refused(match (header(reply, "x-error-code"), status.as_u16()) {
            (Some("RevisionNotFound"), _) => {
                format!("it has no branch, tag or commit `{revision}`")
            }
            (Some("GatedRepo"), _) => format!("it is gated: {}", self.how_to_get_access()),
            // The hub answers alike for a private model and for one that does not exist.
            (Some("RepoNotFound"), _) => format!(
                "the Hugging Face Hub has no model of that name, or it is private: {}",
                self.how_to_give_a_token()
            ),
            (_, 401 | 403) if self.is_hub(reply.url()) => format!(
                "{answered} for {file}. Check the name. If the model is gated or private, {}",
                self.how_to_get_access()
            ),
            _ => format!("{answered} for {file}"),
        })
    }

    fn how_to_get_access(&self) -> String {
        format!(
            "accept its terms at {}/{}, and {}",
            self.hub(),
            self.id,
            self.how_to_give_a_token()
        )
    }

    fn how_to_give_a_token(&self) -> String {
        let tokens = format!("{}/settings/tokens", self.hub());
        match self.authorization {
            None => format!("set HF_TOKEN to a token from {tokens}, or run `hf auth login`"),
            Some(_) => format!(
                "check at {tokens} that the token from HF_TOKEN or `hf auth login` is valid and may \
                 read it"
            ),
        }
    }
}

pub(crate) fn header<'a>(reply: &'a Response, name: &str) -> Option<&'a str> {
    reply.headers().get(name)?.to_str().ok()
}

fn redirection(reply: &Response, from: &Url) -> Option<Url> {
    let location = header(reply, "location").filter(|_| reply.status().is_redirection())?;
    from.join(location).ok().filter(|url| ["http", "https"].contains(&url.scheme()))
}

/// From `Retry-After`, or from the hub's `RateLimit: "resolvers";r=0;t=55`.
fn retry_after(reply: &Response) -> Option<Duration> {
    let limit = || {
        let limit = header(reply, "ratelimit").filter(|_| reply.status().as_u16() == 429)?;
        limit.split(';').find_map(|part| part.trim().strip_prefix("t="))
    };
    header(reply, "retry-after").or_else(limit)?.parse().ok().map(Duration::from_secs)
}

fn endless(file: &str) -> DownloadError {
    DownloadError::Refused(format!("{file} is redirected more than {MAX_REDIRECTS} times"))
}

async fn within<T>(
    limit: Duration,
    file: &str,
    request: impl Future<Output = reqwest::Result<T>>,
) -> Result<T> {
    let cause = match tokio::time::timeout(limit, request).await {
        Ok(Ok(done)) => return Ok(done),
        Ok(Err(error)) => match error.url().map(|url| url.origin().ascii_serialization()) {
            Some(server) => format!("{server}: {}", root_cause(error)),
            None => root_cause(error),
        },
        Err(_) => format!("the server was silent for {} s", limit.as_secs()),
    };
    Err(DownloadError::unavailable(file, cause))
}

/// Without the address, whose query may hold a signature.
fn root_cause(error: reqwest::Error) -> String {
    let error = error.without_url();
    let causes = std::iter::successors(Some(&error as &dyn Error), |&error| error.source());
    causes.last().expect("the error itself is one").to_string()
}

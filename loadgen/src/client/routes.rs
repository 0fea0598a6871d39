//! A server's routes, from whichever of its addresses the user gave.

use std::net::IpAddr;
use std::str::FromStr;

use reqwest::Url;
use terrace_traces::Invalid;

/// The routes that generate text.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Endpoint {
    /// `/v1/completions`
    Completions,
    /// `/v1/chat/completions`
    Chat,
}

impl Endpoint {
    fn path(self) -> &'static str {
        match self {
            Self::Completions => "/completions",
            Self::Chat => "/chat/completions",
        }
    }
}

impl FromStr for Endpoint {
    type Err = Invalid;

    fn from_str(word: &str) -> Result<Self, Invalid> {
        match word {
            "completions" => Ok(Self::Completions),
            "chat" => Ok(Self::Chat),
            _ => Err(Invalid(format!("{word:?} is neither completions nor chat"))),
        }
    }
}

pub(super) struct Routes {
    pub(super) endpoint: Endpoint,
    pub(super) generate: Url,
    pub(super) models: Url,
    pub(super) prefetch: Url,
    pub(super) tokenize: Url,
    /// llama.cpp's way to render a chat.
    pub(super) apply_template: Url,
    pub(super) metrics: Url,
}

impl Routes {
    pub(super) fn new(
        address: &str,
        endpoint: Option<Endpoint>,
        usual: Endpoint,
    ) -> Result<Self, Invalid> {
        let scheme = if address.contains("://") { "" } else { "http://" };
        let url = Url::parse(&format!("{scheme}{}", address.trim()))
            .map_err(|error| Invalid(format!("--url is not an address: {error}")))?;
        if !matches!(url.scheme(), "http" | "https") {
            return Err(Invalid(format!("--url must be http or https, not {}", url.scheme())));
        }
        let path = url.path().trim_end_matches('/');
        let whole_route = [Endpoint::Chat, Endpoint::Completions]
            .into_iter()
            .find_map(|named| Some((named, path.strip_suffix(named.path())?)));
        let (endpoint, api) = match whole_route {
            Some((named, _)) if endpoint.is_some_and(|endpoint| endpoint != named) => {
                return Err(Invalid(format!("--url ends in {}, against --endpoint", named.path())));
            }
            Some((named, api)) => (named, api.to_owned()),
            None => {
                let root = path.strip_suffix("/v1").unwrap_or(path);
                (endpoint.unwrap_or(usual), format!("{root}/v1"))
            }
        };
        let root = api.strip_suffix("/v1").unwrap_or(&api);
        let at = |base: &str, route: &str| {
            let mut url = url.clone();
            url.set_path(&format!("{base}{route}"));
            url
        };
        Ok(Self {
            endpoint,
            generate: at(&api, endpoint.path()),
            models: at(&api, "/models"),
            prefetch: at(&api, "/kv/prefetch"),
            tokenize: at(root, "/tokenize"),
            apply_template: at(root, "/apply-template"),
            metrics: at(root, "/metrics"),
        })
    }

    /// The server's address without the credentials that the URL may hold.
    pub(super) fn origin(&self) -> String {
        self.generate.origin().ascii_serialization()
    }

    /// That and the path above its routes, which tells apart the servers behind one gateway.
    pub(super) fn name(&self) -> String {
        self.origin() + self.metrics.path().trim_end_matches("/metrics")
    }

    pub(super) fn is_tls(&self) -> bool {
        self.generate.scheme() == "https"
    }

    pub(super) fn is_loopback(&self) -> bool {
        let host = self.generate.host_str().unwrap_or_default().trim_matches(['[', ']']);
        host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_of_address_leads_to_the_same_routes() {
        for end in ["", "/", "/v1", "/v1/", "/v1/completions"] {
            let routes =
                Routes::new(&format!("localhost:8000/llm{end}"), None, Endpoint::Completions)
                    .unwrap();
            assert_eq!(routes.generate.as_str(), "http://localhost:8000/llm/v1/completions");
            assert_eq!(routes.models.as_str(), "http://localhost:8000/llm/v1/models");
            assert_eq!(routes.metrics.as_str(), "http://localhost:8000/llm/metrics");
        }
    }

    #[test]
    fn a_whole_route_is_used_as_it_is_and_chooses_the_endpoint() {
        let address = "https://user:secret@localhost/openai/chat/completions?api-version=1";
        let routes = Routes::new(address, None, Endpoint::Completions).unwrap();
        assert_eq!((routes.endpoint, routes.generate.as_str()), (Endpoint::Chat, address));
        assert_eq!(routes.origin(), "https://localhost");
        assert!(Routes::new(address, Some(Endpoint::Completions), Endpoint::Chat).is_err());
    }
}

//! ZeroMQ's `tcp://HOST:PORT`, and whether it is an address to listen on or one to connect to.

use std::net::{IpAddr, Ipv4Addr};

use serde::Deserialize;

#[derive(Clone, Debug, PartialEq, Eq)]
enum Host {
    /// `*`
    Server,
    Address(IpAddr),
    Name(String),
}

#[derive(Clone, Debug, Deserialize, PartialEq, Eq)]
#[serde(try_from = "String")]
pub(super) struct Endpoint {
    host: Host,
    port: u16,
}

impl TryFrom<String> for Endpoint {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let invalid = || format!("`{text}` is not tcp://HOST:PORT, as in tcp://127.0.0.1:5557");
        let address = text.strip_prefix("tcp://").and_then(|rest| rest.rsplit_once(':'));
        let (host, port) = address.ok_or_else(invalid)?;
        let is_name = |name: &str| {
            !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c))
        };
        let host = match host.trim_matches(['[', ']']).parse() {
            Ok(address) => Host::Address(address),
            Err(_) if host == "*" => Host::Server,
            Err(_) if is_name(host) => Host::Name(host.into()),
            Err(_) => return Err(invalid()),
        };
        let port = if port == "*" { Ok(0) } else { port.parse() };
        Ok(Self { host, port: port.map_err(|_| invalid())? })
    }
}

impl Endpoint {
    pub(super) const DEFAULT: Self =
        Self { host: Host::Address(IpAddr::V4(Ipv4Addr::LOCALHOST)), port: 5557 };

    /// Whether it is the address of a subscriber that listens. vLLM connects to all but `*`, which
    /// leaves no way to listen on loopback alone.
    pub(super) fn is_subscriber(&self) -> bool {
        match self.host {
            Host::Server => false,
            Host::Address(address) => !address.is_loopback() && !address.is_unspecified(),
            Host::Name(_) => true,
        }
    }

    /// The host and port of a rank's socket. `*` reaches only as far as the API does, which listens
    /// on `server`: a line that was copied from vLLM should not open a private server's prompts.
    pub(super) fn of_rank(&self, rank: usize, server: IpAddr) -> Result<(String, u16), String> {
        let host = match &self.host {
            Host::Server => server.to_string(),
            Host::Address(address) => address.to_string(),
            Host::Name(name) => name.clone(),
        };
        let port = if self.port == 0 { 0 } else { usize::from(self.port) + rank };
        let too_high = |_| format!("worker {rank} would need port {port}");
        Ok((host, port.try_into().map_err(too_high)?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_star_follows_the_server_and_only_other_hosts_are_connected_to() {
        for (text, server, expected) in [
            ("tcp://*:5557", "127.0.0.1", ("127.0.0.1", 5558, false)),
            ("tcp://*:5557", "0.0.0.0", ("0.0.0.0", 5558, false)),
            ("tcp://*:*", "::1", ("::1", 0, false)),
            ("tcp://127.0.0.1:5557", "0.0.0.0", ("127.0.0.1", 5558, false)),
            ("tcp://0.0.0.0:0", "127.0.0.1", ("0.0.0.0", 0, false)),
            ("tcp://[::]:1", "127.0.0.1", ("::", 2, false)),
            ("tcp://192.0.2.1:5557", "127.0.0.1", ("192.0.2.1", 5558, true)),
            ("tcp://router.example:5557", "127.0.0.1", ("router.example", 5558, true)),
        ] {
            let endpoint = Endpoint::try_from(text.to_owned()).unwrap();
            let (host, port) = endpoint.of_rank(1, server.parse().unwrap()).unwrap();
            assert_eq!((host.as_str(), port, endpoint.is_subscriber()), expected, "{text}");
        }
        let everywhere = Ipv4Addr::UNSPECIFIED.into();
        assert_eq!(Endpoint::DEFAULT.of_rank(0, everywhere), Ok(("127.0.0.1".into(), 5557)));
        assert!(Endpoint::DEFAULT.of_rank(60_000, everywhere).is_err());
    }
}

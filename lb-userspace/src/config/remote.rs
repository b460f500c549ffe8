//! Settings for talking to other machines: the API over TCP, and etcd.

use std::{fmt, net::SocketAddr, path::PathBuf, str::FromStr};

use super::{
    BackendAddress, Endpoint, Problem,
    http::{ClientTls, KeyPair},
    problem::quote,
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Api {
    pub listen: SocketAddr,
    pub identity: KeyPair,
    pub client_ca: PathBuf,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Etcd {
    pub endpoints: Vec<Server>,
    /// Has no slash at its end.
    pub prefix: String,
    /// `None` for `http://` endpoints.
    pub tls: Option<ClientTls>,
}

/// Parses from and displays as `host:port`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Server {
    /// An IP address or a DNS name.
    pub host: String,
    pub port: u16,
}

impl FromStr for Server {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self, Problem> {
        let (host, port) = match text.parse()? {
            BackendAddress::Ip(Endpoint { ip, port }) => (ip.to_string(), port),
            BackendAddress::Name { name, port } => (name, port),
        };
        let no_port = || Problem::new(format!("{} has no port", quote(text)), "write host:port");
        Ok(Self { host, port: port.ok_or_else(no_port)? })
    }
}

impl fmt::Display for Server {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.host.contains(':') {
            true => write!(f, "[{}]:{}", self.host, self.port),
            false => write!(f, "{}:{}", self.host, self.port),
        }
    }
}

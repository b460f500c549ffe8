//! The HTTP tier's part of a validated config. docs/proxy.md describes each setting.

use std::{collections::BTreeMap, fmt, net::SocketAddr, path::PathBuf, time::Duration};

use hyper::http::{HeaderName, HeaderValue, Method};
use ipnet::IpNet;

use super::Keyword;

/// `[proxy]`: the process as a whole.
#[derive(Clone, Debug, PartialEq)]
pub struct Proxy {
    /// By default, one for each core.
    pub workers: Option<usize>,
    pub max_connections: usize,
    pub stop_timeout: Duration,
    /// The key behind sticky cookies. By default, one is made and kept in the state directory.
    pub secret_file: Option<PathBuf>,
}

/// `[http.NAME]`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Site {
    pub listen: Vec<SocketAddr>,
    pub tls: Option<ServerTls>,
    /// TLS connections that go to a pool unopened, by the name that they ask for.
    pub passthrough: Vec<Passthrough>,
    pub routes: Vec<Route>,
    /// Peers whose `X-Forwarded-*` headers are believed.
    pub trusted_proxies: Vec<IpNet>,
    pub limits: ClientLimits,
    /// Lets `%2F` through.
    pub encoded_slashes: bool,
    /// Where the proxy itself answers health checks.
    pub health_path: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ClientLimits {
    pub header_bytes: usize,
    pub body_bytes: Option<u64>,
    pub header_timeout: Duration,
    pub body_timeout: Duration,
    pub idle_timeout: Duration,
    pub stream_timeout: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ServerTls {
    /// The first serves names that none is for.
    pub certificates: Vec<KeyPair>,
    pub min_version: TlsVersion,
    /// Clients must show a certificate from these roots.
    pub client_ca: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct KeyPair {
    pub cert: PathBuf,
    pub key: PathBuf,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TlsVersion {
    V1_2,
    V1_3,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Passthrough {
    pub hosts: Vec<HostPattern>,
    pub pool: String,
}

/// A name in lower case. `*.example.com` stands for every name below `example.com`.
#[derive(Clone, Debug, PartialEq)]
pub struct HostPattern(pub String);

#[derive(Clone, Debug, PartialEq)]
pub struct Route {
    /// By default, its position, from 0.
    pub name: String,
    pub when: Match,
    /// Pool names and their relative parts. More than one is a split.
    pub pools: BTreeMap<String, u32>,
    /// What the matched part of the path becomes, without a final slash.
    pub rewrite: Option<String>,
    /// The site's policy, with the route's own laid over it.
    pub policy: Policy,
}

/// Every part must hold; an empty one always does.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Match {
    pub hosts: Vec<HostPattern>,
    /// Whole segments in normal form, without a final slash.
    pub path: String,
    pub methods: Vec<Method>,
    pub headers: Vec<(HeaderName, Wanted)>,
    pub query: Vec<(String, Wanted)>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Wanted {
    Present,
    Absent,
    Exactly(String),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Policy {
    pub request_headers: Vec<HeaderEdit>,
    pub response_headers: Vec<HeaderEdit>,
    pub hash: Option<Key>,
    pub sticky: Option<Sticky>,
    /// As given; [`Self::response_timeout`] adds the default.
    pub timeout: Option<Duration>,
    pub retries: u8,
    pub rate_limits: Vec<RateLimit>,
    pub jwt: Option<Jwt>,
    pub api_keys: Option<ApiKeys>,
    pub hook: Option<Hook>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum HeaderEdit {
    Remove(HeaderName),
    Set(HeaderName, HeaderText),
    Add(HeaderName, HeaderText),
}

#[derive(Clone, Debug, PartialEq)]
pub enum HeaderText {
    Given(HeaderValue),
    File(PathBuf),
}

/// The part of a request that is hashed or counted.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Key {
    Client,
    Path,
    /// Whom a JWT or an API key names.
    User,
    Header(HeaderName),
    Cookie(String),
    Query(String),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Sticky {
    pub cookie: String,
    /// By default, until the browser closes.
    pub max_age: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RateLimit {
    pub requests: u32,
    pub per: Duration,
    pub burst: u32,
    pub by: Key,
    /// The route that counts by itself; `None` counts over the whole site.
    pub route: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Jwt {
    pub keys: JwtKeys,
    pub issuer: Option<String>,
    pub audience: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum JwtKeys {
    /// A JWK set, or one public key in PEM.
    Public(PathBuf),
    Secret(PathBuf),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ApiKeys {
    pub file: PathBuf,
    pub header: HeaderName,
}

/// An outside service that is asked about each request.
#[derive(Clone, Debug, PartialEq)]
pub struct Hook {
    pub pool: String,
    pub path: String,
    pub timeout: Duration,
    /// Headers of its consent that the backend gets.
    pub copy_headers: Vec<HeaderName>,
    /// It also gets the body, which may then be no larger than this.
    pub body_bytes: Option<usize>,
    pub fail_open: bool,
}

/// A pool's `http`: how the proxy talks to its backends.
#[derive(Clone, Debug, PartialEq)]
pub struct Upstream {
    pub protocol: HttpVersion,
    pub tls: Option<ClientTls>,
    /// For backends that name none.
    pub port: Option<u16>,
    /// The backends were given as URLs with this path, so requests take it and their host.
    pub url_path: Option<String>,
    pub connect_timeout: Duration,
    /// So many in a row eject a backend.
    pub eject_after: u32,
    pub retry_budget_percent: u16,
    pub max_requests: Option<u64>,
    pub breaker: Option<Breaker>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HttpVersion {
    /// HTTP/2 for gRPC, and HTTP/1.1 for all else.
    Auto,
    Http1,
    Http2,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct ClientTls {
    /// The roots to trust, in place of the system's.
    pub ca: Option<PathBuf>,
    pub identity: Option<KeyPair>,
    /// By default, the backend's own name or address.
    pub server_name: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Breaker {
    pub failure_percent: u8,
    pub min_requests: u32,
    pub open_for: Duration,
}

/// A pool's `follow`: another instance's `Watch` gives its backends.
#[derive(Clone, Debug, PartialEq)]
pub struct Follow {
    pub source: FollowSource,
    /// Its name there; by default, the same.
    pub pool: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum FollowSource {
    Socket(PathBuf),
    Server { host: String, port: u16, tls: ClientTls },
}

impl Site {
    /// Every pool that it sends to or asks.
    pub fn pools(&self) -> impl Iterator<Item = &str> {
        let routed = self.routes.iter().flat_map(|route| {
            route.pools.keys().chain(route.policy.hook.as_ref().map(|hook| &hook.pool))
        });
        routed.chain(self.passthrough.iter().map(|it| &it.pool)).map(String::as_str)
    }
}

impl HostPattern {
    /// `host` has no port.
    pub fn matches(&self, host: &str) -> bool {
        let host = host.strip_suffix('.').unwrap_or(host).as_bytes();
        match self.0.as_bytes() {
            [b'*', suffix @ ..] => {
                host.len() > suffix.len()
                    && host[host.len() - suffix.len()..].eq_ignore_ascii_case(suffix)
            }
            name => host.eq_ignore_ascii_case(name),
        }
    }
}

/// Names the headers and parameters but not their values, which may be secrets.
impl fmt::Display for Match {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let methods: Vec<_> = self.methods.iter().map(Method::as_str).collect();
        let hosts: Vec<_> = self.hosts.iter().map(|host| host.0.as_str()).collect();
        let path = if self.path.is_empty() { "/" } else { &self.path };
        let space = if methods.is_empty() { "" } else { " " };
        write!(f, "{}{space}{}{path}", methods.join("|"), hosts.join("|"))?;
        self.headers.iter().try_for_each(|(name, _)| write!(f, " [{name}]"))?;
        self.query.iter().try_for_each(|(name, _)| write!(f, " [?{}]", name.escape_debug()))
    }
}

impl Default for Proxy {
    fn default() -> Self {
        let stop_timeout = Duration::from_secs(30);
        Self { workers: None, max_connections: 100_000, stop_timeout, secret_file: None }
    }
}

impl Default for ClientLimits {
    fn default() -> Self {
        Self {
            header_bytes: 32 << 10,
            body_bytes: None,
            header_timeout: Duration::from_secs(10),
            body_timeout: Duration::from_secs(60),
            idle_timeout: Duration::from_secs(75),
            stream_timeout: Duration::from_secs(3600),
        }
    }
}

impl Policy {
    /// For a backend to begin its response. A gRPC server may hold its headers back until its
    /// first message, so by default only `stream_timeout` bounds that wait.
    pub fn response_timeout(&self, is_grpc: bool) -> Option<Duration> {
        self.timeout.or((!is_grpc).then_some(Duration::from_secs(60)))
    }
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            request_headers: Vec::new(),
            response_headers: Vec::new(),
            hash: None,
            sticky: None,
            timeout: None,
            retries: 2,
            rate_limits: Vec::new(),
            jwt: None,
            api_keys: None,
            hook: None,
        }
    }
}

impl Default for Upstream {
    fn default() -> Self {
        Self {
            protocol: HttpVersion::Auto,
            tls: None,
            port: None,
            url_path: None,
            connect_timeout: Duration::from_secs(3),
            eject_after: 5,
            retry_budget_percent: 20,
            max_requests: None,
            breaker: None,
        }
    }
}

impl Default for Breaker {
    fn default() -> Self {
        Self { failure_percent: 50, min_requests: 20, open_for: Duration::from_secs(5) }
    }
}

impl Keyword for TlsVersion {
    const WHAT: &str = "TLS version";
    const WORDS: &[(&str, Self)] = &[("1.2", Self::V1_2), ("1.3", Self::V1_3)];
}

impl Keyword for HttpVersion {
    const WHAT: &str = "protocol";
    const WORDS: &[(&str, Self)] =
        &[("auto", Self::Auto), ("http1", Self::Http1), ("http2", Self::Http2)];
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_given_timeout_applies_to_grpc() {
        let minute = Some(Duration::from_secs(60));
        let timeouts = |policy: Policy| [false, true].map(|grpc| policy.response_timeout(grpc));
        assert_eq!(timeouts(Policy::default()), [minute, None]);
        assert_eq!(timeouts(Policy { timeout: minute, ..Policy::default() }), [minute, minute]);
    }
}

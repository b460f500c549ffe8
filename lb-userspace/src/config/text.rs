//! Addresses, ports and durations as text, in both directions.

use std::{
    fmt,
    net::{IpAddr, Ipv6Addr},
    ops::RangeInclusive,
    str::FromStr,
    time::Duration,
};

use ipnet::IpNet;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::{
    limits,
    model::{BackendAddress, Endpoint, Listen},
    problem::{Problem, quote},
};

/// Reads `80`, `8000-8099` or `*`.
pub fn parse_ports(text: &str) -> Result<RangeInclusive<u16>, Problem> {
    if text.trim() == "*" {
        return Ok(Listen::ALL_PORTS);
    }
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let (first, last) = (parse_port(first)?, parse_port(last)?);
    if first > last {
        let cause = format!("the range {first}-{last} runs backwards");
        return Err(Problem::new(cause, format!("write {last}-{first}")));
    }
    Ok(first..=last)
}

pub fn format_ports(ports: &RangeInclusive<u16>) -> String {
    match (ports.start(), ports.end()) {
        _ if *ports == Listen::ALL_PORTS => "*".to_owned(),
        (first, last) if first == last => first.to_string(),
        (first, last) => format!("{first}-{last}"),
    }
}

/// Reads `500ms`, `1.5s` or `1h 30m`.
pub fn parse_duration(text: &str) -> Result<Duration, Problem> {
    // humantime panics on a sum of exactly 2^64 s, which these bounds keep out of reach.
    // It skips spaces within a number.
    let word = text.trim();
    let digits = |number: &str| number.bytes().filter(u8::is_ascii_digit).count();
    let is_modest = word.len() <= 64 && word.split(char::is_alphabetic).all(|it| digits(it) <= 10);
    // Folding case also keeps `5M` from meaning five months.
    let read = || humantime::parse_duration(&word.to_lowercase()).ok();
    is_modest.then(read).flatten().ok_or_else(|| {
        let fix = "write a number and a unit, such as \"500ms\", \"30s\", \"5m\" or \"1h\"";
        Problem::new(format!("{} is not a duration", quote(text)), fix)
    })
}

/// Reads a QUIC-LB server ID from hex digits.
pub fn parse_quic_id(text: &str) -> Result<Vec<u8>, Problem> {
    let lower = text.trim().to_ascii_lowercase();
    let digits = lower.strip_prefix("0x").unwrap_or(&lower).chars();
    let digits: Option<Vec<_>> = digits.map(|digit| digit.to_digit(16)).collect();
    digits
        .filter(|digits| digits.len().is_multiple_of(2))
        .map(|digits| digits.chunks(2).map(|pair| (pair[0] << 4 | pair[1]) as u8).collect())
        .filter(|id: &Vec<u8>| (1..=limits::QUIC_ID_BYTES).contains(&id.len()))
        .ok_or_else(|| {
            let most = limits::QUIC_ID_BYTES;
            let fix = format!("write 1 to {most} bytes as pairs of hex digits, such as \"0a01\"");
            Problem::new(format!("{} is not a QUIC server ID", quote(text)), fix)
        })
}

pub fn format_quic_id(id: &[u8]) -> String {
    id.iter().map(|byte| format!("{byte:02x}")).collect()
}

impl FromStr for Listen {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self, Problem> {
        let lacks = |part| {
            let fix = "write address:port/protocol, such as 192.0.2.10:80/tcp or \
                       [2001:db8::10]:53/udp";
            Problem::new(format!("{} has no {part}", quote(text)), fix)
        };
        let (socket, protocol) = text.rsplit_once('/').ok_or_else(|| lacks("protocol"))?;
        let (host, ports) = split_port(socket);
        let ports = ports.filter(|ports| !ports.is_empty()).ok_or_else(|| lacks("port"))?;
        let (first_port, last_port) = parse_ports(ports)?.into_inner();
        Ok(Self { address: parse_ip(host)?, protocol: protocol.parse()?, first_port, last_port })
    }
}

impl fmt::Display for Listen {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let ports = format_ports(&self.ports());
        f.pad(&format!("{}:{ports}/{}", bracket(self.address), self.protocol))
    }
}

impl FromStr for Endpoint {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self, Problem> {
        let (host, port) = split_port(text);
        Ok(Self { ip: parse_ip(host)?, port: port.map(parse_port).transpose()? })
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.port {
            Some(port) => f.pad(&format!("{}:{port}", bracket(self.ip))),
            None => self.ip.fmt(f),
        }
    }
}

impl FromStr for BackendAddress {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self, Problem> {
        let (host, port) = split_port(text);
        // No top-level domain is a number, so `10.0.2.300` is a mistyped address.
        let last_label = host.trim_end_matches('.').rsplit('.').next().unwrap_or(host);
        if host.contains(':') || last_label.bytes().all(|byte| byte.is_ascii_digit()) {
            return text.parse().map(Self::Ip);
        }
        let name = parse_dns_name(host).map_err(|_| {
            Problem::new(
                format!("{} is neither an IP address nor a DNS name", quote(text)),
                "write one backend, such as 10.0.2.1, 2001:db8::1 or web.example.com",
            )
        })?;
        let address = Self::Name { name, port: port.map(parse_port).transpose()? };
        if address.is_srv() && address.port().is_some() {
            let cause = format!("{} is an SRV name, whose records give the ports", quote(host));
            return Err(Problem::new(cause, "remove the port"));
        }
        Ok(address)
    }
}

impl fmt::Display for BackendAddress {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Ip(endpoint) => endpoint.fmt(f),
            Self::Name { name, port: Some(port) } => f.pad(&format!("{name}:{port}")),
            Self::Name { name, port: None } => f.pad(name),
        }
    }
}

macro_rules! serde_as_text {
    ($($type:ty),+) => {$(
        impl Serialize for $type {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> Deserialize<'de> for $type {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
            }
        }
    )+};
}

serde_as_text!(Listen, Endpoint, BackendAddress);

/// Gives the name in lower case, without a final dot.
pub(super) fn parse_dns_name(text: &str) -> Result<String, Problem> {
    let name = text.strip_suffix('.').unwrap_or(text);
    let is_label = |label: &str| {
        (1..=63).contains(&label.len())
            && !label.starts_with('-')
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    if name.len() > 253 || !name.split('.').all(is_label) {
        let fix = "write a name such as www.example.com, in ASCII";
        return Err(Problem::new(format!("{} is not a DNS name", quote(text)), fix));
    }
    Ok(name.to_ascii_lowercase())
}

pub(super) fn parse_ip(text: &str) -> Result<IpAddr, Problem> {
    text.parse().map(|ip: IpAddr| ip.to_canonical()).map_err(|_| {
        let fix = "write one such as 192.0.2.10 or 2001:db8::10; before a port, [2001:db8::10]:80";
        Problem::new(format!("{} is not an IP address", quote(text)), fix)
    })
}

/// Reads a prefix, or an address as the prefix that holds it alone.
pub(super) fn parse_prefix(text: &str) -> Result<IpNet, Problem> {
    text.parse().or_else(|_| parse_ip(text).map(IpNet::from)).map_err(|_| {
        let cause = format!("{} is neither an address nor a prefix", quote(text));
        Problem::new(cause, "write one such as 10.0.1.1 or 10.0.1.0/24")
    })
}

fn parse_port(text: &str) -> Result<u16, Problem> {
    text.trim().parse().ok().filter(|port| *port != 0).ok_or_else(|| {
        let cause = match text.trim() {
            "" => "the port is empty".to_owned(),
            port => format!("{} is not a port", quote(port)),
        };
        Problem::new(cause, "write a number from 1 to 65535")
    })
}

/// Splits `host`, `host:port`, `[host]` or `[host]:port`. A bare IPv6 address has no port.
fn split_port(text: &str) -> (&str, Option<&str>) {
    let text = text.trim();
    let (host, port) = match text.rsplit_once(':') {
        Some((host, port)) if host.trim_end().ends_with(']') || !host.contains(':') => {
            (host.trim_end(), Some(port.trim()))
        }
        _ => (text, None),
    };
    let inner = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).map(str::trim);
    (inner.filter(|inner| inner.parse::<Ipv6Addr>().is_ok()).unwrap_or(host), port)
}

fn bracket(ip: IpAddr) -> String {
    if ip.is_ipv6() { format!("[{ip}]") } else { ip.to_string() }
}

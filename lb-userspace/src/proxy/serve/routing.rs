//! Finds a normalised request's route, and the parts of it that are hashed or counted.

use std::{
    borrow::Cow,
    net::{IpAddr, Ipv6Addr},
};

use hyper::http::request::Parts;
use percent_encoding::percent_decode_str;

use super::{
    headers::{self, FORWARDED_USER},
    request,
};
use crate::{
    config::http::{Key, Match, Wanted},
    pool::{hash_address, hash_key},
    proxy::live::Route,
};

/// The part of a request that a [`Key`] names, or else its client.
#[derive(Hash)]
pub enum KeyValue<'a> {
    Bytes(Cow<'a, [u8]>),
    Client(IpAddr),
}

pub fn find<'a>(routes: &'a [Route], head: &Parts) -> Option<&'a Route> {
    let mut host = None;
    routes.iter().find(|route| {
        let Match { hosts, path, methods, headers, query } = &route.settings.when;
        below(head.uri.path(), path).is_some()
            && (methods.is_empty() || methods.contains(&head.method))
            && (hosts.is_empty() || {
                let host = host.get_or_insert_with(|| request::host(head));
                hosts.iter().any(|pattern| pattern.matches(host))
            })
            && headers.iter().all(|(name, wanted)| holds(wanted, head.headers.get_all(name).iter()))
            && query.iter().all(|(name, wanted)| holds(wanted, parameters(head, name)))
    })
}

/// What follows `prefix` in `path`. A segment's `;parameters` are passed over, as servlets do.
/// Escapes make no difference, since most backends decode them before they route.
pub fn below<'a>(mut path: &'a str, prefix: &str) -> Option<&'a str> {
    if prefix.is_empty() {
        return Some(path);
    }
    for wanted in prefix.split('/').skip(1) {
        let rest = path.strip_prefix('/')?;
        let segment = &rest[..rest.find('/').unwrap_or(rest.len())];
        let is_wanted = |text| percent_decode_str(text).eq(percent_decode_str(wanted));
        if !is_wanted(segment) && !segment.split_once(';').is_some_and(|(name, _)| is_wanted(name))
        {
            return None;
        }
        path = &rest[segment.len()..];
    }
    Some(path)
}

impl<'a> KeyValue<'a> {
    pub fn of(key: &'a Key, head: &'a Parts, client: IpAddr) -> Self {
        let header = |name| head.headers.get(name).map(|value| value.as_bytes().into());
        let bytes = match key {
            Key::Client => None,
            Key::Path => Some(percent_decode_str(head.uri.path()).into()),
            Key::User => header(&FORWARDED_USER),
            Key::Header(name) => header(name),
            Key::Cookie(name) => headers::cookie(&head.headers, name).map(Cow::from),
            Key::Query(name) => parameters(head, name).next(),
        };
        bytes.filter(|bytes| !bytes.is_empty()).map_or(Self::Client(client), Self::Bytes)
    }

    pub fn pool_hash(&self) -> u32 {
        match self {
            Self::Bytes(bytes) => hash_key(bytes),
            Self::Client(ip) => hash_address(*ip),
        }
    }

    /// One IPv6 client has a whole /64 to choose from.
    pub fn by_subscriber(self) -> Self {
        match self {
            Self::Client(IpAddr::V6(ip)) => {
                Self::Client(Ipv6Addr::from_bits(ip.to_bits() >> 64 << 64).into())
            }
            other => other,
        }
    }
}

fn holds(wanted: &Wanted, mut values: impl Iterator<Item = impl AsRef<[u8]>>) -> bool {
    match wanted {
        Wanted::Present => values.next().is_some(),
        Wanted::Absent => values.next().is_none(),
        Wanted::Exactly(text) => values.any(|value| value.as_ref() == text.as_bytes()),
    }
}

fn parameters<'a>(head: &'a Parts, name: &'a str) -> impl Iterator<Item = Cow<'a, [u8]>> {
    let decode = |text: &'a str| match text.contains('+') {
        true => Cow::Owned(percent_decode_str(&text.replace('+', " ")).collect()),
        false => Cow::from(percent_decode_str(text)),
    };
    let pairs = head.uri.query().into_iter().flat_map(|query| query.split('&'));
    let pairs = pairs.map(|pair| pair.split_once('=').unwrap_or((pair, "")));
    pairs.filter(move |(key, _)| *decode(key) == *name.as_bytes()).map(move |(_, it)| decode(it))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prefix_is_whole_segments() {
        for (path, prefix, rest) in [
            ("/api", "/api", Some("")),
            ("/api/", "/api", Some("/")),
            ("/api/v1/x", "/api/v1", Some("/x")),
            ("/api;a=1/v1;b/x", "/api/v1", Some("/x")),
            ("/a%3Ab;c/x%3Ay", "/a:b", Some("/x%3Ay")),
            ("/a:b", "/a%3Ab", Some("")),
            ("/a;b", "/a%3Bb", Some("")),
            ("/a%253Ab", "/a:b", None),
            ("/a%2Fb", "/a/b", None),
            ("/x", "", Some("/x")),
            ("/apiary", "/api", None),
            ("/apiv1", "/api/v1", None),
            ("/", "/api", None),
        ] {
            assert_eq!(below(path, prefix), rest, "{path} below {prefix}");
        }
    }
}

//! The headers that belong to one hop, and those that only the proxy may write.

use std::{
    cell::Cell,
    net::{IpAddr, SocketAddr},
};

use hyper::{
    HeaderMap,
    header::{self, HeaderName, HeaderValue},
};
use ipnet::IpNet;

use crate::proxy::live::HeaderChange;

pub const FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
pub const FORWARDED_PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");
pub const FORWARDED_HOST: HeaderName = HeaderName::from_static("x-forwarded-host");
pub const FORWARDED_USER: HeaderName = HeaderName::from_static("x-forwarded-user");
pub const FORWARDED_CERT: HeaderName = HeaderName::from_static("x-forwarded-client-cert");
pub const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");

/// hyper keeps a response's map for as long as its connection, so a rare large one is not passed on.
const RECYCLED_CAPACITY: usize = 48;

thread_local! {
    static SPARE: Cell<Option<HeaderMap>> = const { Cell::new(None) };
}

/// What a message said about its own hop.
#[derive(Default)]
pub struct Hop {
    pub is_websocket: bool,
    pub takes_trailers: bool,
    pub is_chunked: bool,
    /// A transfer coding other than one `chunked`, which the next hop would not learn of.
    pub is_coded: bool,
}

/// Keeps a request's map for the next response. hyper reads the next request into that
/// response's, so in HTTP/1.1 none is allocated.
pub fn recycle(mut headers: HeaderMap) {
    if headers.capacity() <= RECYCLED_CAPACITY {
        headers.clear();
        SPARE.set(Some(headers));
    }
}

pub fn empty(capacity: usize) -> HeaderMap {
    SPARE.take().unwrap_or_else(|| HeaderMap::with_capacity(capacity))
}

/// Removes the headers of this hop (RFC 9110, 7.6.1), and says what they held.
pub fn remove_hop(headers: &mut HeaderMap) -> Hop {
    let mut hop = Hop::default();
    let (mut has_own, mut wants_upgrade, mut named) = (false, false, Vec::new());
    for (name, value) in headers.iter().filter(|(name, _)| is_hop(name.as_str())) {
        has_own = true;
        let is = |word: &'static str| move |it: &[u8]| it.eq_ignore_ascii_case(word.as_bytes());
        match *name {
            header::CONNECTION => {
                wants_upgrade |= tokens(value).any(is("upgrade"));
                let others = tokens(value).filter(|it| !is("keep-alive")(it) && !is("close")(it));
                named.extend(others.filter_map(|token| HeaderName::from_bytes(token).ok()));
            }
            header::UPGRADE => hop.is_websocket = is("websocket")(value.as_bytes()),
            header::TE => hop.takes_trailers |= tokens(value).any(is("trailers")),
            header::TRANSFER_ENCODING => {
                hop.is_coded |= hop.is_chunked || !is("chunked")(value.as_bytes());
                hop.is_chunked = true;
            }
            _ => {}
        }
    }
    hop.is_websocket &= wants_upgrade;
    for name in named.into_iter().chain(hop.is_chunked.then_some(header::CONTENT_LENGTH)) {
        headers.remove(name);
    }
    if has_own {
        remove_where(headers, is_hop);
    }
    hop
}

pub fn offer_websocket(headers: &mut HeaderMap) {
    headers.insert(header::CONNECTION, HeaderValue::from_static("upgrade"));
    headers.insert(header::UPGRADE, HeaderValue::from_static("websocket"));
}

/// Removes what a backend would take for the proxy's word. A trusted proxy may say where the
/// request came from, but never who sent it: most pass such headers on unread.
pub fn remove_forgeable(headers: &mut HeaderMap, is_trusted: bool) {
    remove_where(headers, |name| match name {
        "x-forwarded-for" | "x-forwarded-host" | "x-forwarded-port" | "x-forwarded-proto"
        | "x-request-id" => !is_trusted,
        // CGI makes `proxy` into HTTP_PROXY.
        "forwarded" | "proxy" => true,
        _ if name.starts_with('x') => {
            name.get(..12).is_some_and(|start| reads_as(start, "x-forwarded-"))
                || reads_as(name, "x-real-ip")
                || reads_as(name, "x-request-id")
        }
        _ => false,
    });
}

/// Removes a header under every spelling that a backend may take for it.
pub fn remove_alike(headers: &mut HeaderMap, name: &HeaderName) {
    remove_where(headers, |other| reads_as(other, name.as_str()));
}

/// The nearest address in `X-Forwarded-For` that is no trusted proxy's.
pub fn forwarded_client(headers: &HeaderMap, peer: IpAddr, trusted: &[IpNet]) -> IpAddr {
    let mut client = peer;
    for token in headers.get_all(FORWARDED_FOR).iter().rev().flat_map(|value| tokens(value).rev()) {
        let text = str::from_utf8(token).unwrap_or_default();
        let ip = text.parse().or_else(|_| text.parse().map(|it: SocketAddr| it.ip()));
        match ip {
            Ok(ip) if trusted.iter().any(|net| net.contains(&client)) => client = ip.to_canonical(),
            _ => break,
        }
    }
    client
}

/// All the lines of a header as one, with `last` after them.
pub fn joined(
    headers: &HeaderMap,
    name: &HeaderName,
    separator: &str,
    last: Option<&HeaderValue>,
) -> HeaderValue {
    let lines: Vec<_> =
        headers.get_all(name).iter().chain(last).map(HeaderValue::as_bytes).collect();
    lines.join(separator.as_bytes()).try_into().expect("made of valid values")
}

pub fn change(headers: &mut HeaderMap, changes: &[HeaderChange]) {
    for change in changes {
        match change {
            HeaderChange::Remove(name) => remove_alike(headers, name),
            HeaderChange::Set(name, value) => {
                remove_alike(headers, name);
                headers.insert(name, value.clone());
            }
            HeaderChange::Add(name, value) => drop(headers.append(name, value.clone())),
        }
    }
}

pub fn cookie<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a [u8]> {
    let lines = headers.get_all(header::COOKIE).into_iter();
    let mut pairs = lines.flat_map(|line| line.as_bytes().split(|byte| *byte == b';'));
    pairs.find_map(|pair| pair.trim_ascii().strip_prefix(name.as_bytes())?.strip_prefix(b"="))
}

pub fn tokens(value: &HeaderValue) -> impl DoubleEndedIterator<Item = &[u8]> {
    value.as_bytes().split(|byte| *byte == b',').map(<[u8]>::trim_ascii)
}

fn is_hop(name: &str) -> bool {
    matches!(
        name,
        "connection"
            | "keep-alive"
            | "proxy-authenticate"
            | "proxy-authorization"
            | "proxy-connection"
            | "te"
            | "transfer-encoding"
            | "upgrade"
    )
}

/// CGI and its heirs give `x_a`, `x.a` and `x-a` one name.
fn reads_as(name: &str, other: &str) -> bool {
    let fold = |byte: u8| if byte.is_ascii_alphanumeric() { byte } else { b'-' };
    name.len() == other.len() && name.bytes().map(fold).eq(other.bytes().map(fold))
}

/// Allocates nothing. A message has at most a hundred names, and seldom two that must go.
fn remove_where(headers: &mut HeaderMap, must_go: impl Fn(&str) -> bool) {
    while let Some(name) = headers.keys().find(|name| must_go(name.as_str())).cloned() {
        headers.remove(name);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_client_is_the_first_that_is_not_trusted() {
        let trusted = ["10.0.0.0/8".parse().unwrap()];
        for (lines, client) in [
            (&["6.6.6.6, 1.2.3.4", "10.0.0.2"][..], "1.2.3.4"),
            (&["10.0.0.9, 1.2.3.4:99"], "1.2.3.4"),
            (&["6.6.6.6, unknown, 10.0.0.2"], "10.0.0.2"),
            (&[], "10.0.0.1"),
        ] {
            let headers = lines.iter().map(|line| (FORWARDED_FOR, line.parse().unwrap())).collect();
            let found = forwarded_client(&headers, "10.0.0.1".parse().unwrap(), &trusted);
            assert_eq!(found.to_string(), client);
        }
    }
}

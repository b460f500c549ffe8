//! Gives a request one meaning, before anything is decided about it.

use std::{borrow::Cow, net::IpAddr};

use hyper::{
    Method, Uri, Version,
    header::{self, HeaderValue},
    http::request::Parts,
};

use super::{
    client::Client,
    headers::{self, FORWARDED_CERT, FORWARDED_FOR, FORWARDED_PROTO, REQUEST_ID},
};
use crate::{
    config::normalise_path,
    proxy::live::{Rejection, Site},
};

/// As many as hyper takes in HTTP/1.1.
const HEADER_NAMES: usize = 100;

/// What was learnt on the way. The head itself is left in the form of HTTP/1.1.
pub struct Facts {
    /// Behind any trusted proxies.
    pub client: IpAddr,
    pub is_https: bool,
    pub is_grpc: bool,
    pub is_websocket: bool,
}

/// `id` becomes a trusted proxy's own, if it sent one.
pub fn normalise(
    head: &mut Parts,
    id: &mut HeaderValue,
    client: &Client,
    site: &Site,
) -> Result<Facts, Rejection> {
    if head.method == Method::CONNECT {
        return Err(Rejection::Connect);
    }
    if head.headers.keys_len() > HEADER_NAMES {
        return Err(Rejection::HeadersTooLarge);
    }
    let hop = headers::remove_hop(&mut head.headers);
    if hop.is_coded {
        return Err(Rejection::BadFraming);
    }
    settle_host(head)?;
    settle_path(head, site.settings.encoded_slashes)?;

    let is_websocket =
        hop.is_websocket && head.version == Version::HTTP_11 && head.method == Method::GET;
    let headers = &mut head.headers;
    if head.version == Version::HTTP_2 && headers.get_all(header::COOKIE).iter().nth(1).is_some() {
        // RFC 9113, 8.2.3.
        headers.insert(header::COOKIE, headers::joined(headers, &header::COOKIE, "; ", None));
    }
    let content_type = headers.get(header::CONTENT_TYPE).map(HeaderValue::as_bytes);
    let suffix = content_type.and_then(|it| it.strip_prefix(b"application/grpc"));
    let is_grpc = matches!(suffix, Some([] | [b'+' | b';', ..]));
    // hyper answers it when the body is first asked for.
    headers.remove(header::EXPECT);
    if hop.takes_trailers || is_grpc {
        headers.insert(header::TE, HeaderValue::from_static("trailers"));
    }

    let trusted = &site.settings.trusted_proxies;
    let is_trusted = trusted.iter().any(|net| net.contains(&client.peer));
    headers::remove_forgeable(headers, is_trusted);
    let (mut address, mut chain) = (client.peer, client.peer_text.clone());
    let mut is_https = site.tls.is_some();
    if is_trusted {
        address = headers::forwarded_client(headers, client.peer, trusted);
        chain = headers::joined(headers, &FORWARDED_FOR, ", ", Some(&chain));
        is_https = headers.get(FORWARDED_PROTO).map_or(is_https, |proto| proto == "https");
        headers.get(REQUEST_ID).into_iter().for_each(|theirs| *id = theirs.clone());
    }
    let proto = match is_https {
        true => const { HeaderValue::from_static("https") },
        false => const { HeaderValue::from_static("http") },
    };
    headers.insert(FORWARDED_FOR, chain);
    headers.insert(FORWARDED_PROTO, proto);
    headers.insert(REQUEST_ID, id.clone());
    if let Some(identity) = client.identity.get() {
        headers.insert(FORWARDED_CERT, identity.clone());
    }
    Ok(Facts { client: address, is_https, is_grpc, is_websocket })
}

/// The host that a normalised request names, without its port.
pub fn host(head: &Parts) -> &str {
    head.headers.get(header::HOST).and_then(|host| name_in(host.as_bytes())).unwrap_or_default()
}

/// `uri` with the path `start` and `rest`, and its own query.
pub fn with_path(uri: &Uri, start: &str, rest: &str) -> Result<Uri, Rejection> {
    let slash = if start.is_empty() && !rest.starts_with('/') { "/" } else { "" };
    let (mark, query) = uri.query().map_or(("", ""), |query| ("?", query));
    [slash, start, rest, mark, query].concat().try_into().map_err(|_| Rejection::BadPath)
}

fn settle_host(head: &mut Parts) -> Result<(), Rejection> {
    let mut given = head.headers.get_all(header::HOST).iter();
    let (given, second) = (given.next().map(HeaderValue::as_bytes), given.next());
    let target = head.uri.authority().map(|authority| authority.as_str().as_bytes());
    let host = match (target, given) {
        _ if second.is_some() => return Err(Rejection::BadHost),
        (Some(one), Some(other)) if !one.eq_ignore_ascii_case(other) => {
            return Err(Rejection::BadHost);
        }
        (Some(host), _) | (None, Some(host)) => host,
        (None, None) if head.version == Version::HTTP_10 => b"localhost",
        (None, None) => return Err(Rejection::BadHost),
    };
    name_in(host).ok_or(Rejection::BadHost)?;
    if given.is_none() {
        let host = HeaderValue::from_bytes(host).map_err(|_| Rejection::BadHost)?;
        head.headers.insert(header::HOST, host);
    }
    Ok(())
}

/// The name in `name` or `name:port`. It takes no user, escape or list, which servers read differently.
fn name_in(host: &[u8]) -> Option<&str> {
    let is_name = |byte: &u8| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'.' | b'_');
    let is_address = |byte: &u8| byte.is_ascii_hexdigit() || matches!(byte, b':' | b'.');
    let length = match host {
        [b'[', rest @ ..] => {
            let end = rest.iter().position(|byte| !is_address(byte))?;
            (rest[end] == b']').then_some(end + 2)?
        }
        _ => host.iter().position(|byte| !is_name(byte)).unwrap_or(host.len()),
    };
    let is_valid = match &host[length..] {
        [] => true,
        [b':', port @ ..] => port.iter().all(u8::is_ascii_digit),
        _ => false,
    };
    str::from_utf8(&host[..length])
        .ok()
        .filter(|name| is_valid && !name.is_empty() && !name.ends_with(".."))
}

fn settle_path(head: &mut Parts, encoded_slashes: bool) -> Result<(), Rejection> {
    match normalise_path(head.uri.path(), encoded_slashes).map_err(|_| Rejection::BadPath)? {
        Cow::Owned(path) => head.uri = with_path(&head.uri, &path, "")?,
        Cow::Borrowed(path) if head.uri.authority().is_some() => {
            head.uri = match head.uri.path_and_query().filter(|it| it.as_str().starts_with('/')) {
                Some(relative) => relative.clone().into(),
                None => with_path(&head.uri, path, "")?,
            }
        }
        Cow::Borrowed(_) => {}
    }
    Ok(())
}

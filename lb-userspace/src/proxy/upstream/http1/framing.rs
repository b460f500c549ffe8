//! Where a response's head and body end (RFC 9112, 6.3 and 7.1). Pure.

use std::{io, mem::MaybeUninit};

use bytes::{Buf, Bytes};
use httparse::{Header, ParserConfig, Status};
use hyper::{
    HeaderMap, Method, Response, StatusCode,
    body::Frame,
    header::{self, HeaderName, HeaderValue},
};

use crate::proxy::{
    serve::headers::{self, tokens},
    upstream::connections::RESPONSE_HEAD_BYTES,
};

const MOST_HEADERS: usize = 100;
/// Room for those that the proxy adds.
const ADDED_HEADERS: usize = 2;

pub struct Head {
    pub response: Response<()>,
    pub framing: Framing,
    pub keeps_alive: bool,
}

/// What the body has still to bring. Every body that ends properly ends as `Length(0)`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Framing {
    Length(u64),
    UntilClose,
    ChunkSize,
    /// At 0, its line end is due.
    Chunk(u64),
    Trailers,
}

pub enum Step {
    Frame(Frame<Bytes>),
    End,
    /// More must be read first.
    More,
}

/// Takes the final head from `unread`, if all of it is there. Interim ones are dropped.
pub fn take_head(unread: &mut Bytes, method: &Method) -> io::Result<Option<Head>> {
    while !unread.is_empty() {
        let mut fields = [MaybeUninit::uninit(); MOST_HEADERS];
        let mut parsed = httparse::Response::new(&mut []);
        let parser = ParserConfig::default();
        let status = parser.parse_response_with_uninit_headers(&mut parsed, unread, &mut fields);
        let Some(length) = complete(status.map_err(invalid)?, unread)? else { break };
        if length > RESPONSE_HEAD_BYTES {
            return Err(invalid("its head is too large"));
        }
        let status = StatusCode::from_u16(parsed.code.unwrap_or_default()).map_err(invalid)?;
        let (headers, is_http11) = (header_map(parsed.headers, unread)?, parsed.version == Some(1));
        unread.advance(length);
        if !status.is_informational() || status == StatusCode::SWITCHING_PROTOCOLS {
            return Head::new(status, headers, is_http11, method).map(Some);
        }
    }
    Ok(None)
}

impl Head {
    fn new(
        status: StatusCode,
        mut headers: HeaderMap,
        is_http11: bool,
        method: &Method,
    ) -> io::Result<Self> {
        let (mut length, mut lengths, mut is_chunked, mut closes) = (None, 0, false, !is_http11);
        for (name, value) in &headers {
            match *name {
                header::CONTENT_LENGTH => {
                    let digits = value.to_str().ok().filter(|text| !text.starts_with('+'));
                    let given = digits
                        .and_then(|it| it.parse::<u64>().ok())
                        .filter(|it| *it <= i64::MAX as u64);
                    if given.is_none() || length.is_some_and(|earlier| Some(earlier) != given) {
                        return Err(invalid("its length is not one number"));
                    }
                    (length, lengths) = (given, lengths + 1);
                }
                header::TRANSFER_ENCODING => {
                    if is_chunked
                        || !is_http11
                        || !value.as_bytes().eq_ignore_ascii_case(b"chunked")
                    {
                        return Err(invalid("its transfer coding is not chunked"));
                    }
                    is_chunked = true;
                }
                header::CONNECTION => {
                    closes |= tokens(value).any(|it| it.eq_ignore_ascii_case(b"close"))
                }
                _ => {}
            }
        }
        if let Some(length) = length.filter(|_| lengths > 1) {
            headers.insert(header::CONTENT_LENGTH, length.into());
        }
        let framing = match length {
            _ if method == Method::HEAD || matches!(status.as_u16(), 101 | 204 | 304) => {
                Framing::Length(0)
            }
            _ if is_chunked => Framing::ChunkSize,
            Some(length) => Framing::Length(length),
            None => Framing::UntilClose,
        };
        let mut response = Response::new(());
        (*response.status_mut(), *response.headers_mut()) = (status, headers);
        Ok(Self { response, framing, keeps_alive: !(closes || is_chunked && length.is_some()) })
    }
}

impl Framing {
    pub fn step(&mut self, unread: &mut Bytes) -> io::Result<Step> {
        loop {
            match self {
                Self::Length(0) => return Ok(Step::End),
                _ if unread.is_empty() => return Ok(Step::More),
                Self::UntilClose => return Ok(Step::Frame(Frame::data(std::mem::take(unread)))),
                Self::Chunk(0) => match unread[..] {
                    [b'\r'] => return Ok(Step::More),
                    [b'\r', b'\n', ..] => {
                        unread.advance(2);
                        *self = Self::ChunkSize;
                    }
                    _ => return Err(invalid("a chunk is longer than its size")),
                },
                Self::Length(left) | Self::Chunk(left) => {
                    let data = unread.split_to((unread.len() as u64).min(*left) as usize);
                    *left -= data.len() as u64;
                    return Ok(Step::Frame(Frame::data(data)));
                }
                Self::ChunkSize => {
                    let status = httparse::parse_chunk_size(unread).ok();
                    let status = status.filter(|_| unread[0].is_ascii_hexdigit());
                    let status = status.ok_or_else(|| invalid("a chunk has no size"))?;
                    let Some((line, size)) = complete(status, unread)? else {
                        return Ok(Step::More);
                    };
                    unread.advance(line);
                    *self = if size == 0 { Self::Trailers } else { Self::Chunk(size) };
                }
                Self::Trailers => {
                    let mut fields = [httparse::EMPTY_HEADER; MOST_HEADERS];
                    let status = httparse::parse_headers(unread, &mut fields).map_err(invalid)?;
                    let Some((length, fields)) = complete(status, unread)? else {
                        return Ok(Step::More);
                    };
                    let trailers =
                        (!fields.is_empty()).then(|| header_map(fields, unread)).transpose()?;
                    unread.advance(length);
                    *self = Self::Length(0);
                    return Ok(trailers.map_or(Step::End, |it| Step::Frame(Frame::trailers(it))));
                }
            }
        }
    }
}

fn complete<T>(status: Status<T>, unread: &[u8]) -> io::Result<Option<T>> {
    match status {
        Status::Complete(parsed) => Ok(Some(parsed)),
        Status::Partial if unread.len() < RESPONSE_HEAD_BYTES => Ok(None),
        Status::Partial => Err(invalid("its head is too large")),
    }
}

/// The values are slices of `unread`.
fn header_map(fields: &[Header], unread: &Bytes) -> io::Result<HeaderMap> {
    let mut headers = headers::empty(fields.len() + ADDED_HEADERS);
    for field in fields {
        let name = HeaderName::from_bytes(field.name.as_bytes()).map_err(invalid)?;
        // Most responses have it, and it would only be removed again.
        if name == header::CONNECTION && field.value == b"keep-alive" {
            continue;
        }
        let value = HeaderValue::from_maybe_shared(unread.slice_ref(field.value));
        headers.append(name, value.map_err(invalid)?);
    }
    Ok(headers)
}

fn invalid(cause: impl std::fmt::Display) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("the response is not valid HTTP: {cause}"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::fuzz::{damaged_text, seeded};

    /// The body, any trailers, and what is left over, when the bytes come `piece` at a time.
    fn read(wire: &str, piece: usize) -> io::Result<(String, Option<HeaderMap>, String)> {
        let (mut unread, mut framing, mut body, mut trailers) =
            (Bytes::new(), None, Vec::new(), None);
        for bytes in wire.as_bytes().chunks(piece) {
            unread = [&unread[..], bytes].concat().into();
            if framing.is_none() {
                framing = take_head(&mut unread, &Method::GET)?.map(|head| head.framing);
            }
            let Some(framing) = &mut framing else { continue };
            while let Step::Frame(frame) = framing.step(&mut unread)? {
                body.extend(frame.data_ref().into_iter().flatten());
                trailers = frame.into_trailers().ok();
            }
        }
        if !matches!(framing, Some(Framing::Length(0) | Framing::UntilClose)) {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into();
        Ok((text(&body), trailers, text(&unread)))
    }

    #[test]
    fn a_body_is_the_same_however_it_is_cut() {
        let chunks = "transfer-encoding: Chunked\r\n\r\n2;a=b\r\nhe\r\n3\r\nllo\r\n0\r\n";
        for (wire, body, trailers, rest) in [
            ("200 OK\r\ncontent-length: 5\r\n\r\nhelloX".into(), "hello", 0, "X"),
            ("103 Hints\r\na: b\r\n\r\nHTTP/1.1 200 OK\r\n\r\nhello".into(), "hello", 0, ""),
            ("304 Same\r\ncontent-length: 5\r\n\r\nX".into(), "", 0, "X"),
            (format!("200 OK\r\ncontent-length: 1\r\n{chunks}\r\nX"), "hello", 0, "X"),
            (format!("200 OK\r\n{chunks}sum: 1\r\n\r\n"), "hello", 1, ""),
        ] {
            let wire = format!("HTTP/1.1 {wire}");
            for piece in 1..=wire.len() {
                let read = read(&wire, piece).unwrap();
                assert_eq!(
                    (&*read.0, read.1.map_or(0, |it| it.len()), &*read.2),
                    (body, trailers, rest)
                );
            }
        }
    }

    #[test]
    fn a_head_is_too_large_also_if_it_comes_at_once() {
        let wire = format!("HTTP/1.1 200 OK\r\na: {}\r\n\r\n", "b".repeat(RESPONSE_HEAD_BYTES));
        assert!(read(&wire, wire.len()).is_err());
    }

    #[test]
    fn unclear_framing_is_refused() {
        for rest in [
            "content-length: 1\r\ncontent-length: 2\r\n\r\n",
            "content-length: +1\r\n\r\n",
            "content-length: 1, 1\r\n\r\n",
            "content-length : 1\r\n\r\n",
            "transfer-encoding: gzip, chunked\r\n\r\n",
            "transfer-encoding: chunked\r\n\r\n\r\n\r\n",
            "transfer-encoding: chunked\r\n\r\n1\r\nab\r\n",
            "transfer-encoding: chunked\r\n\r\n10000000000000000\r\n",
            &format!("a: {}", "b".repeat(RESPONSE_HEAD_BYTES)),
        ] {
            let error = read(&format!("HTTP/1.1 200 OK\r\n{rest}"), 4096).unwrap_err();
            assert_eq!(error.kind(), io::ErrorKind::InvalidData, "{rest}");
        }
    }

    const RESPONSES: &[&str] = &[
        "HTTP/1.1 200 OK\r\ncontent-length: 5\r\n\r\nhelloX",
        "HTTP/1.1 100 \r\n\r\nHTTP/1.0 200 OK\r\na:\r\n\r\nhello",
        "HTTP/1.1 200 \r\ntransfer-encoding: chunked\r\n\r\n2;a=b\r\nhe\r\nA\r\n0123456789\r\n0\r\na: b\r\n\r\nX",
    ];
    #[rustfmt::skip]
    const WORDS: &[&str] = &[
        "\r\n", "\r", "\n", " ", "\t", ";", ":", "0", "+", "-", "ffffffffffffffff", "é", "\0", "0\r\n\r\n",
        "\r\ncontent-length: 1", "\r\ntransfer-encoding: chunked", "\r\nconnection: close",
    ];

    proptest! {
        #![proptest_config(seeded(1000))]

        #[test]
        fn fuzz_responses(wire in damaged_text(RESPONSES, WORDS), piece in 1..20_usize) {
            let whole = read(&wire, usize::MAX).map_err(|error| error.kind());
            prop_assert_eq!(&read(&wire, piece).map_err(|error| error.kind()), &whole);
            prop_assert!(whole.is_err() || whole.is_ok_and(|(body, ..)| body.len() < wire.len()));
        }
    }
}

//! The start of a client's connection: TLS, and the choice of protocol or passthrough.

use std::{io, sync::Arc};

use hyper::header::HeaderValue;
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use ring::digest::{SHA256, digest};
use rustls::{
    pki_types::CertificateDer,
    server::{Accepted, Acceptor},
};
use socket2::SockRef;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use tokio_rustls::server::StartHandshake;

use super::{client::Client, connection::BUFFERED_BYTES};
use crate::proxy::{
    io::{BATCH_BYTES, Outlet, Socket, Stream},
    live::{Rejection, Site},
};

/// rustls takes no larger hello, but empty records could pad one for ever.
const HELLO_BYTES: usize = 128 << 10;

pub enum Opened {
    Http {
        stream: Stream,
        is_http2: bool,
        /// The socket under `stream`.
        outlet: Arc<Outlet>,
    },
    /// The number of the rule, and what was read to find it.
    Passthrough(TcpStream, usize, Vec<u8>),
}

/// A client that leaves without a word, as a TCP check does, is at no fault.
pub async fn open(
    client: &Client,
    site: &Site,
    mut tcp: TcpStream,
) -> Result<Opened, Option<Rejection>> {
    let mut start = [0; 3];
    let length = tcp.peek(&mut start).await.ok().filter(|length| *length > 0).ok_or(None)?;
    if site.tls.is_none() && site.passthrough.is_empty() {
        let is_http2 = &start[..length] == b"PRI";
        let pipes = (!is_http2).then(|| client.pipes.get_or_init(Default::default).clone());
        if pipes.is_some() {
            // Spliced bytes are sent while they are in the cache, and a slow client pins few pages.
            SockRef::from(&tcp).set_tcp_notsent_lowat(BUFFERED_BYTES as u32).map_err(|_| None)?;
        }
        let socket = Socket::new(tcp, pipes);
        return Ok(Opened::Http { outlet: socket.outlet(), stream: Box::new(socket), is_http2 });
    }
    let (hello, bytes) = read_hello(&mut tcp).await.map_err(|_| Rejection::TlsHandshake)?;
    let rule = site.settings.passthrough.iter().position(|rule| {
        let is_named = |name| rule.hosts.iter().any(|host| host.matches(name));
        rule.hosts.is_empty() || hello.client_hello().server_name().is_some_and(is_named)
    });
    if let Some(rule) = rule {
        return Ok(Opened::Passthrough(tcp, rule, bytes));
    }
    let config = site.tls.clone().ok_or(Rejection::NoRoute)?;
    let handshake = StartHandshake::from_parts(hello, Socket::new(tcp, None)).into_stream(config);
    let mut tls = handshake.await.map_err(|_| Rejection::TlsHandshake)?;
    let (socket, session) = tls.get_mut();
    session.set_buffer_limit(Some(BATCH_BYTES));
    if let Some([certificate, ..]) = session.peer_certificates() {
        client.identity.get_or_init(|| identity(certificate));
    }
    let is_http2 = session.alpn_protocol() == Some(b"h2");
    Ok(Opened::Http { is_http2, outlet: socket.outlet(), stream: Box::new(tls) })
}

async fn read_hello(tcp: &mut TcpStream) -> io::Result<(Accepted, Vec<u8>)> {
    let (mut acceptor, mut bytes, mut given) = (Acceptor::default(), Vec::new(), 0);
    while bytes.len() < HELLO_BYTES {
        bytes.reserve(4096);
        if given == bytes.len() && tcp.read_buf(&mut bytes).await? == 0 {
            break;
        }
        while given < bytes.len() {
            given += acceptor.read_tls(&mut &bytes[given..])?;
        }
        match acceptor.accept() {
            Ok(None) => {}
            Ok(Some(hello)) => return Ok((hello, bytes)),
            Err((_, mut alert)) => {
                let mut record = Vec::new();
                alert.write_all(&mut record)?;
                tcp.write_all(&record).await?;
                break;
            }
        }
    }
    Err(io::ErrorKind::InvalidData.into())
}

/// In the form that Envoy gives `X-Forwarded-Client-Cert`.
fn identity(certificate: &CertificateDer) -> HeaderValue {
    const SEPARATORS: &AsciiSet = &CONTROLS.add(b';').add(b',').add(b'=').add(b'"').add(b' ');
    let mut text = String::from("Hash=");
    text.extend(digest(&SHA256, certificate).as_ref().iter().map(|byte| format!("{byte:02x}")));
    if let Ok(parsed) = webpki::EndEntityCert::try_from(certificate) {
        let uris = parsed.valid_uri_names().map(|name| ("URI", name));
        for (kind, name) in uris.chain(parsed.valid_dns_names().map(|name| ("DNS", name))) {
            text += &format!(";{kind}={}", utf8_percent_encode(name, SEPARATORS));
        }
    }
    text.try_into().expect("controls are escaped")
}

//! The `ping` check: an ICMP echo (RFC 792, RFC 4443).

use std::{
    io,
    sync::{
        LazyLock,
        atomic::{AtomicU16, Ordering},
    },
};

use etherparse::{
    IcmpEchoHeader, Icmpv4Header, Icmpv4Type, Icmpv6Header, Icmpv6Type, icmpv4, icmpv6,
};
use socket2::{Domain, Protocol, SockFilter, Socket, Type};

use super::{Attempt, Failure, Pass};
use crate::health::{Target, Transport};

const ECHO_HEADER: usize = 8;
const IDENTIFIER_OFFSET: u32 = 4;

static NEXT_IDENTIFIER: LazyLock<AtomicU16> = LazyLock::new(|| fastrand::u16(..).into());

pub async fn check(attempt: &Attempt<'_>) -> Result<Pass, Failure> {
    let identifier = NEXT_IDENTIFIER.fetch_add(1, Ordering::Relaxed);
    let socket = icmp_socket(attempt, identifier).map_err(|error| match error.kind() {
        io::ErrorKind::PermissionDenied => {
            Failure::Own("ping needs CAP_NET_RAW, or a group in net.ipv4.ping_group_range".into())
        }
        _ => Failure::own(error),
    })?;
    let socket = attempt.datagrams(socket, Transport::Icmp { identifier })?;

    let token = fastrand::u128(..).to_be_bytes();
    let echo = IcmpEchoHeader { id: identifier, seq: 1 };
    let (header, reply_type) = if attempt.domain() == Domain::IPV6 {
        // The kernel fills in an ICMPv6 checksum.
        let header = Icmpv6Header::new(Icmpv6Type::EchoRequest(echo));
        (header.to_bytes().to_vec(), icmpv6::TYPE_ECHO_REPLY)
    } else {
        let header = Icmpv4Header::with_checksum(Icmpv4Type::EchoRequest(echo), &token);
        (header.to_bytes().to_vec(), icmpv4::TYPE_ECHO_REPLY)
    };
    socket.send(&[&header, &token[..]].concat()).await?;

    let mut packet = [0; 128];
    loop {
        let length = socket.recv(&mut packet).await?;
        // Go by the token, because only some sockets put an IP header first.
        let start = packet[..length].windows(token.len()).position(|bytes| bytes == token);
        let headers = start.map(|start| &packet[..start]);
        let header = headers.and_then(<[u8]>::last_chunk::<ECHO_HEADER>);
        if header.is_some_and(|header| header[0] == reply_type) {
            return Ok(attempt.pass());
        }
    }
}

fn icmp_socket(attempt: &Attempt, identifier: u16) -> io::Result<Socket> {
    let domain = attempt.domain();
    let protocol = if domain == Domain::IPV6 { Protocol::ICMPV6 } else { Protocol::ICMPV4 };
    let open = |kind: Type| Socket::new(domain, kind.nonblocking(), Some(protocol));
    match (open(Type::RAW), &attempt.probe.target) {
        (Ok(socket), _) => socket.attach_filter(&only(identifier, domain)).map(|()| socket),
        // The unprivileged kind picks its own identifier, which a tunnel could not claim.
        (Err(error), Target::Direct(_)) if error.kind() == io::ErrorKind::PermissionDenied => {
            open(Type::DGRAM)
        }
        (Err(error), _) => Err(error),
    }
}

/// A raw socket hears the replies to every probe of its address, and they would crowd out its own.
fn only(identifier: u16, domain: Domain) -> [SockFilter; 5] {
    use libc::{
        BPF_B, BPF_H, BPF_IMM, BPF_IND, BPF_JEQ, BPF_JMP, BPF_LD, BPF_LDX, BPF_MSH, BPF_RET,
    };

    let step = |code: u32, value: u32| SockFilter::new(code as u16, 0, 0, value);
    let skip_ip_header = if domain == Domain::IPV6 { BPF_IMM } else { BPF_B | BPF_MSH };
    [
        step(BPF_LDX | skip_ip_header, 0),
        step(BPF_LD | BPF_H | BPF_IND, IDENTIFIER_OFFSET),
        SockFilter::new((BPF_JMP | BPF_JEQ) as u16, 0, 1, identifier.into()),
        step(BPF_RET, u32::MAX),
        step(BPF_RET, 0),
    ]
}

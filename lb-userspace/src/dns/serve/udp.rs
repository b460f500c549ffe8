//! Queries over UDP. A response leaves from the address that was asked, which on a wildcard socket
//! need not be the one that the kernel would choose.

use std::{
    io::{self, IoSlice, IoSliceMut},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    os::fd::AsRawFd,
    pin::pin,
    sync::Arc,
};

use libc::{in_addr, in_pktinfo, in6_addr, in6_pktinfo};
use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, SockaddrStorage, recvmsg, sendmsg, setsockopt,
    sockopt,
};
use socket2::{Domain, Socket};
use tokio::{io::Interest, net::UdpSocket, sync::Semaphore, task::coop::consume_budget};

use super::Post;
use crate::dns::answer::{Arrival, Warming};

/// Far more than any query needs. A longer one is cut, and so malformed.
const LONGEST_QUERY: usize = 4096;
/// Room for a burst. The kernel lowers it to `net.core.rmem_max`.
const RECEIVE_BUFFER: usize = 4 << 20;

/// Queries that wait for a new pool. Any more are answered with what there is.
static WAITING: Semaphore = Semaphore::const_new(4096);

#[derive(Clone, Copy)]
struct Envelope {
    client: SocketAddr,
    asked: IpAddr,
}

pub fn prepare(socket: &Socket) -> io::Result<()> {
    if socket.domain()? == Domain::IPV4 {
        setsockopt(socket, sockopt::Ipv4PacketInfo, &true)?;
    } else {
        setsockopt(socket, sockopt::Ipv6RecvPacketInfo, &true)?;
        // Without it, IPv6 refuses a source that is this host's only by a local route.
        socket.set_freebind_v6(true)?;
    }
    socket.set_recv_buffer_size(RECEIVE_BUFFER)
}

pub(super) async fn serve(socket: Arc<UdpSocket>, post: Post) {
    let (mut buffer, mut control) = (vec![0; LONGEST_QUERY], nix::cmsg_space!(in6_pktinfo));
    let mut closed = pin!(post.closed());
    loop {
        consume_budget().await;
        let next = || receive(&socket, &mut buffer, &mut control);
        let received = tokio::select! {
            received = socket.async_io(Interest::READABLE, next) => received,
            () = &mut closed => return,
        };
        let Ok(Some((length, envelope))) = received else { continue };
        let query = &buffer[..length];
        let arrival = Arrival { from: envelope.client.ip(), to: envelope.asked, over_tcp: false };
        let response = match post.respond(query, arrival, true) {
            Ok(response) => response,
            Err(Warming) if let Ok(place) = WAITING.try_acquire() => {
                let (socket, post, query) = (socket.clone(), post.clone(), query.to_vec());
                tokio::spawn(async move {
                    send(&socket, post.respond_patiently(&query, arrival).await, envelope);
                    drop(place);
                });
                continue;
            }
            Err(Warming) => post.respond(query, arrival, false).unwrap_or_default(),
        };
        send(&socket, response, envelope);
    }
}

/// `None` for a multicast. The kernel itself refuses to answer from a broadcast address.
fn receive(
    socket: &UdpSocket,
    buffer: &mut [u8],
    control: &mut [u8],
) -> io::Result<Option<(usize, Envelope)>> {
    let (mut data, flags) = ([IoSliceMut::new(buffer)], MsgFlags::empty());
    let message = recvmsg::<SockaddrStorage>(socket.as_raw_fd(), &mut data, Some(control), flags)?;
    let asked = message.cmsgs()?.find_map(|control| match control {
        ControlMessageOwned::Ipv4PacketInfo(info) => {
            Some(Ipv4Addr::from(info.ipi_addr.s_addr.to_ne_bytes()).into())
        }
        ControlMessageOwned::Ipv6PacketInfo(info) => {
            Some(Ipv6Addr::from(info.ipi6_addr.s6_addr).into())
        }
        _ => None,
    });
    let client = message.address.and_then(|address| {
        let v4 = address.as_sockaddr_in().map(|it| SocketAddr::from(*it));
        v4.or_else(|| address.as_sockaddr_in6().map(|it| SocketAddr::from(*it)))
    });
    let ends = client.zip(asked.filter(|it: &IpAddr| !it.is_multicast()));
    Ok(ends.map(|(client, asked)| (message.bytes, Envelope { client, asked })))
}

/// A response that cannot be sent is lost like any datagram, and its client asks again.
fn send(socket: &UdpSocket, response: Option<Vec<u8>>, Envelope { client, asked }: Envelope) {
    let Some(response) = response else { return };
    let (data, client) = ([IoSlice::new(&response)], SockaddrStorage::from(client));
    let send = |source: ControlMessage| {
        sendmsg(socket.as_raw_fd(), &data, &[source], MsgFlags::empty(), Some(&client))
    };
    let _ = match asked {
        IpAddr::V4(asked) => {
            let source = in_addr { s_addr: u32::from_ne_bytes(asked.octets()) };
            let info = in_pktinfo { ipi_ifindex: 0, ipi_spec_dst: source, ipi_addr: source };
            send(ControlMessage::Ipv4PacketInfo(&info))
        }
        IpAddr::V6(asked) => {
            let info =
                in6_pktinfo { ipi6_ifindex: 0, ipi6_addr: in6_addr { s6_addr: asked.octets() } };
            send(ControlMessage::Ipv6PacketInfo(&info))
        }
    };
}

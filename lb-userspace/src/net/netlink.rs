//! Requests to the kernel's routing service.

use std::{cell::Cell, io, iter};

use rtnetlink::{
    packet_core::{
        NLM_F_ACK, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NetlinkBuffer, NetlinkMessage,
        NetlinkPayload,
    },
    packet_route::{AddressFamily, RouteNetlinkMessage},
    sys::{Socket, protocols::NETLINK_ROUTE},
};

/// The kernel sends no larger datagram to a reader that offers this much.
pub(super) const DATAGRAM_SIZE: usize = 32 * 1024;
const DUMP_ATTEMPTS: usize = 8;

/// A connection to the network namespace of the thread that opened it.
///
/// Calls block, but the kernel answers within the system call that asks.
pub struct Netlink {
    socket: Socket,
    sequence: Cell<u32>,
}

struct Reply {
    messages: Vec<RouteNetlinkMessage>,
    /// The table changed while it was dumped, so entries may be missing.
    is_torn: bool,
}

impl Netlink {
    pub fn open() -> io::Result<Self> {
        let mut socket = Socket::new(NETLINK_ROUTE)?;
        socket.bind_auto()?;
        // Lets the kernel filter dumps, which spares us reading a full BGP table.
        socket.set_netlink_get_strict_chk(true)?;
        Ok(Self { socket, sequence: Cell::new(0) })
    }

    pub(crate) fn change(&self, request: RouteNetlinkMessage, flags: u16) -> io::Result<()> {
        self.exchange(request, NLM_F_ACK | flags).map(drop)
    }

    pub(super) fn get(&self, request: RouteNetlinkMessage) -> io::Result<RouteNetlinkMessage> {
        let answer = self.exchange(request, NLM_F_ACK)?.messages.pop();
        answer.ok_or_else(|| io::Error::other("the kernel's answer could not be read"))
    }

    pub(crate) fn dump(
        &self,
        request: RouteNetlinkMessage,
    ) -> io::Result<Vec<RouteNetlinkMessage>> {
        for _ in 0..DUMP_ATTEMPTS {
            let reply = self.exchange(request.clone(), NLM_F_DUMP)?;
            if !reply.is_torn {
                return Ok(reply.messages);
            }
        }
        Err(io::Error::other("the kernel's table kept changing while it was read"))
    }

    fn exchange(&self, request: RouteNetlinkMessage, flags: u16) -> io::Result<Reply> {
        let sequence = self.sequence.get().wrapping_add(1);
        self.sequence.set(sequence);
        let mut request = NetlinkMessage::from(request);
        request.header.flags = NLM_F_REQUEST | flags;
        request.header.sequence_number = sequence;
        request.finalize();
        let mut bytes = vec![0; request.buffer_len()];
        request.serialize(&mut bytes);
        self.socket.send(&bytes, 0)?;

        let mut reply = Reply { messages: Vec::new(), is_torn: false };
        let mut datagram = Vec::with_capacity(DATAGRAM_SIZE);
        loop {
            datagram.clear();
            self.socket.recv(&mut datagram, 0)?;
            for raw in messages(&datagram).filter(|raw| raw.sequence_number() == sequence) {
                reply.is_torn |= raw.flags() & NLM_F_DUMP_INTR != 0;
                match parse(raw) {
                    Some(NetlinkPayload::InnerMessage(message)) => reply.messages.push(message),
                    Some(NetlinkPayload::Error(error)) if error.code.is_some() => {
                        return Err(error.to_io());
                    }
                    Some(NetlinkPayload::Done(done)) if done.code < 0 => {
                        return Err(io::Error::from_raw_os_error(-done.code));
                    }
                    Some(NetlinkPayload::Error(_) | NetlinkPayload::Done(_)) => return Ok(reply),
                    _ => {}
                }
            }
        }
    }
}

pub(crate) fn messages(mut datagram: &[u8]) -> impl Iterator<Item = NetlinkBuffer<&[u8]>> {
    iter::from_fn(move || {
        let length = NetlinkBuffer::new_checked(datagram).ok()?.length() as usize;
        let message = NetlinkBuffer::new(&datagram[..length]);
        datagram = datagram.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some(message)
    })
}

pub(super) fn parse(raw: NetlinkBuffer<&[u8]>) -> Option<NetlinkPayload<RouteNetlinkMessage>> {
    NetlinkMessage::deserialize(raw.into_inner())
        .inspect_err(|error| tracing::debug!("skipped a netlink message: {error}"))
        .ok()
        .map(|message| message.payload)
}

pub(super) fn family_of(ip: std::net::IpAddr) -> AddressFamily {
    if ip.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 }
}

/// Treats the errors that mean "it is already so" as success.
pub(super) fn tolerate(result: io::Result<()>, errors: &[i32]) -> io::Result<()> {
    match result {
        Err(error) if error.raw_os_error().is_some_and(|code| errors.contains(&code)) => Ok(()),
        other => other,
    }
}

//! Asks this host's TCP whether a segment is its own. XDP and TC programs can both call it.

use aya_ebpf::{
    EbpfContext,
    bindings::{
        BPF_F_CURRENT_NETNS, BPF_TCP_LISTEN, BPF_TCP_NEW_SYN_RECV, BPF_TCP_TIME_WAIT, bpf_sock,
    },
    helpers::{bpf_sk_release, bpf_skc_lookup_tcp, bpf_tcp_check_syncookie, bpf_tcp_sock},
    programs::TcContext,
};
use lb_common::{agent::Promise, hash::Flow};

use crate::{frame::Window, headers::tcp, verifier::opaque};

/// What a flow leads to in the program's network namespace. DNAT is not applied.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Socket {
    Absent,
    Listener,
    /// A listener, whose SYN cookie the segment carries.
    Cookie,
    HalfOpen,
    /// Established or closing.
    Connected,
    /// The same, but left by an earlier connection with these ports: it sent nothing like what
    /// the segment acknowledges.
    Abandoned,
    /// Also a socket that its owner has closed, and that waits for the client's FIN.
    TimeWait,
}

/// A TCP header without its options, as it lies in the packet.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct Segment([u32; 5]);

impl Socket {
    /// `flow` runs from client to VIP. `segment` matters only for SYN cookies.
    #[inline(always)]
    pub fn find(ctx: &impl EbpfContext, flow: &Flow, segment: &Segment) -> Self {
        Self::look_up(ctx, flow, segment, |_| Self::Connected)
    }

    /// Also tells [`Socket::Abandoned`], which only a TC program can.
    #[inline(always)]
    pub fn find_exactly(ctx: &TcContext, flow: &Flow, segment: &Segment) -> Self {
        // An acknowledgement may be overtaken by later ones, or itself overtake the note of
        // what was sent.
        const BEHIND: u32 = 4 << 20;
        const AHEAD: u32 = 1 << 20;
        Self::look_up(ctx, flow, segment, |socket| {
            // SAFETY: the socket is held, and the helper gives null unless it is a full one.
            let Some(state) = (unsafe { bpf_tcp_sock(socket).as_ref() }) else {
                return Self::Connected;
            };
            let oldest = state.snd_una.wrapping_sub(BEHIND);
            let span = state.snd_nxt.wrapping_add(AHEAD).wrapping_sub(oldest);
            let fits = segment.acknowledgement().wrapping_sub(oldest) <= span;
            if fits || !segment.has(tcp::ACK) { Self::Connected } else { Self::Abandoned }
        })
    }

    #[inline(always)]
    fn look_up(
        ctx: &impl EbpfContext,
        flow: &Flow,
        segment: &Segment,
        judge_connected: impl FnOnce(*mut bpf_sock) -> Self,
    ) -> Self {
        // An IP header as far as the cookie check reads it, then the ports: so it ends in the
        // tuple that the look-up takes. A plain zero would be written by a call, a byte at a time.
        let mut words = [opaque(0); 11];
        let (header_length, tuple_length) = if flow.ipv6 == 0 {
            words[0] = 0x45;
            words[3] = flow.source[0] as u32;
            words[4] = flow.destination[0] as u32;
            words[5] = flow.ports;
            (20, 12)
        } else {
            words[0] = 0x60;
            let [source, destination] = [flow.source, flow.destination];
            for (at, word) in
                [source[0], source[1], destination[0], destination[1]].iter().enumerate()
            {
                words[2 + 2 * at] = *word as u32;
                words[3 + 2 * at] = (*word >> 32) as u32;
            }
            words[10] = flow.ports;
            (40, 36)
        };
        let header = words.as_mut_ptr();
        // SAFETY: the tuple and both headers lie within their buffers, which the helpers only
        // read. The socket is valid until it is released.
        unsafe {
            let tuple = header.add(if flow.ipv6 == 0 { 3 } else { 2 }).cast();
            let netns = BPF_F_CURRENT_NETNS as u64;
            let socket = bpf_skc_lookup_tcp(ctx.as_ptr(), tuple, tuple_length, netns, 0);
            if socket.is_null() {
                return Self::Absent;
            }
            let found = match (*socket).state {
                BPF_TCP_LISTEN => {
                    let tcp = (&raw const *segment).cast_mut().cast();
                    match bpf_tcp_check_syncookie(
                        socket.cast(),
                        header.cast(),
                        header_length,
                        tcp,
                        20,
                    ) {
                        0 => Self::Cookie,
                        _ => Self::Listener,
                    }
                }
                BPF_TCP_NEW_SYN_RECV => Self::HalfOpen,
                BPF_TCP_TIME_WAIT => Self::TimeWait,
                _ => judge_connected(socket),
            };
            bpf_sk_release(socket.cast());
            found
        }
    }

    /// Whether an ICMP error about its flow is this host's.
    #[inline(always)]
    pub fn is_open(self) -> bool {
        matches!(self, Self::Connected | Self::HalfOpen)
    }

    /// Whether a segment that opens no connection is this host's. `fits` says whether it
    /// acknowledges the latest SYN or FIN that the host sent in its flow, if that is known.
    ///
    /// The client may have abandoned a half-open or closed socket, and be using the same ports
    /// with another backend. Such a socket would reset or swallow that connection's segments.
    #[inline(always)]
    pub fn keeps(self, segment: &Segment, fits: Option<bool>) -> bool {
        match (self, fits) {
            (Self::Connected | Self::Cookie, _) | (Self::HalfOpen, None) => true,
            (_, Some(fits)) => fits,
            (Self::TimeWait, None) => segment.has(tcp::FIN | tcp::RST),
            (Self::Absent | Self::Listener | Self::Abandoned, None) => false,
        }
    }
}

impl Segment {
    #[inline(always)]
    pub fn read(header: Window<20>) -> Self {
        Self([header.get(0), header.get(4), header.get(8), header.get(12), header.get(16)])
    }

    #[inline(always)]
    pub fn sequence(&self) -> u32 {
        u32::from_be(self.0[1])
    }

    #[inline(always)]
    pub fn acknowledgement(&self) -> u32 {
        u32::from_be(self.0[2])
    }

    #[inline(always)]
    pub fn fits(&self, promise: Promise) -> bool {
        !self.has(tcp::ACK) || self.acknowledgement() == promise.acknowledgement
    }

    /// With options.
    #[inline(always)]
    pub fn header_length(&self) -> u32 {
        (self.0[3] >> 4 & 15) * 4
    }

    #[inline(always)]
    pub fn flags(&self) -> u8 {
        (self.0[3] >> 8) as u8
    }

    #[inline(always)]
    pub fn has(&self, any_of: u8) -> bool {
        self.flags() & any_of != 0
    }
}

//! The flow hash. Balancers and agents of different releases must agree on it,
//! so it is part of the stored format and never changes.

/// An IP address as two little-endian words. IPv4 fills the low half of the first.
pub type Address = [u64; 2];

/// A flow, seen in the direction from client to VIP.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Flow {
    pub source: Address,
    pub destination: Address,
    /// Both ports as they lie in the packet, read as one little-endian word.
    pub ports: u32,
    /// The IP protocol number.
    pub protocol: u16,
    /// 1 for IPv6, 0 for IPv4.
    pub ipv6: u16,
}

impl Flow {
    pub fn new(client: core::net::SocketAddr, vip: core::net::SocketAddr, protocol: u8) -> Self {
        Self {
            source: address(client.ip()),
            destination: address(vip.ip()),
            ports: u32::from(client.port().swap_bytes()) | u32::from(vip.port().swap_bytes()) << 16,
            protocol: protocol.into(),
            ipv6: vip.is_ipv6().into(),
        }
    }

    /// Chooses the slot, alike on every machine.
    #[inline(always)]
    pub fn hash(&self) -> u32 {
        (self.keyed_hash(0) >> 32) as u32
    }

    /// With a secret `key`, a hash that senders cannot aim.
    #[inline(always)]
    pub fn keyed_hash(&self, key: u64) -> u64 {
        let mut state = mix(key ^ (u64::from(self.ports) | u64::from(self.protocol) << 32));
        if self.ipv6 == 0 {
            state = mix(state ^ (self.source[0] | self.destination[0] << 32));
        } else {
            state = mix(state ^ self.destination[0]);
            state = mix(state ^ self.destination[1]);
            state = mix(state ^ self.source[0]);
            state = mix(state ^ self.source[1]);
        }
        state.wrapping_mul(MULTIPLIER)
    }

    /// The same flow with only its client address left, for source affinity.
    #[inline(always)]
    pub fn source_only(&self) -> Self {
        Self { source: self.source, ipv6: self.ipv6, ..Self::default() }
    }

    /// Whether it is TCP or UDP.
    #[inline(always)]
    pub fn has_ports(&self) -> bool {
        use crate::wire::protocol::{TCP, UDP};
        matches!(self.protocol as u8, TCP | UDP)
    }

    /// The destination port in network byte order.
    #[inline(always)]
    pub fn destination_port(&self) -> u16 {
        (self.ports >> 16) as u16
    }

    /// The flow that replies to this one belong to.
    #[inline(always)]
    pub fn reversed(&self) -> Self {
        Self {
            source: self.destination,
            destination: self.source,
            ports: self.ports.rotate_left(16),
            ..*self
        }
    }
}

/// Maps a hash evenly onto `0..size` without dividing.
#[inline(always)]
pub fn slot(hash: u32, size: u32) -> u32 {
    ((u64::from(hash) * u64::from(size)) >> 32) as u32
}

/// The least hash that [`slot`] puts in `slot` or beyond.
pub fn first_hash(slot: u32, size: u32) -> u64 {
    (u64::from(slot) << 32).div_ceil(size.into())
}

/// The hash that picks the pool of a split, independent of the slot within that pool.
#[inline(always)]
pub fn split_hash(hash: u32) -> u32 {
    (mix(mix(hash.into())) >> 32) as u32
}

pub fn address(ip: core::net::IpAddr) -> Address {
    match ip {
        core::net::IpAddr::V4(ip) => [u32::from_le_bytes(ip.octets()).into(), 0],
        core::net::IpAddr::V6(ip) => {
            let bits = u128::from_le_bytes(ip.octets());
            [bits as u64, (bits >> 64) as u64]
        }
    }
}

/// One round of multiply and fold. eBPF has no 128-bit product, which rules out XXH3.
#[inline(always)]
pub fn mix(value: u64) -> u64 {
    let product = value.wrapping_mul(MULTIPLIER);
    product ^ product >> 32
}

const MULTIPLIER: u64 = 0xd6e8_feb8_6659_fd93;

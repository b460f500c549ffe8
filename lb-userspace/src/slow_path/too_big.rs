//! Reads a router's error about a tunnel packet that was too big.

use std::net::IpAddr;

use etherparse::{icmpv4, icmpv6};
use lb_common::wire::{
    FOU_IPV4_PORT, FOU_IPV6_PORT, GUE_PORT,
    protocol::{GRE, ICMP, ICMPV6, IPV4, IPV6, UDP},
};

use crate::net::packet::{Layout, read_u16, split_frame};

#[derive(Debug, PartialEq, Eq)]
pub struct TooBig {
    pub source: IpAddr,
    pub backend: IpAddr,
    pub mtu: u32,
}

/// `None` unless it quotes a tunnel packet from the address that it was sent to, and that
/// packet really exceeds the MTU that it names.
pub fn read(frame: &[u8]) -> Option<TooBig> {
    let (_, packet) = split_frame(frame)?;
    let error = Layout::of(packet)?;
    let quote = &packet[error.quote(packet)?..error.end];
    let [kind, code, _, _, mtu @ ..] = *packet[error.transport..].first_chunk::<8>()?;
    let (mtu, length) = match (error.protocol, kind, code) {
        (ICMP, icmpv4::TYPE_DEST_UNREACH, icmpv4::CODE_DST_UNREACH_NEED_FRAG) => {
            (u32::from_be_bytes(mtu) & 0xffff, read_u16(quote, 2)?.into())
        }
        (ICMPV6, icmpv6::TYPE_PACKET_TOO_BIG, _) => {
            (u32::from_be_bytes(mtu), u32::from(read_u16(quote, 4)?) + 40)
        }
        _ => return None,
    };
    let quoted = Layout::of(quote)?;
    let is_tunnel = match quoted.protocol {
        IPV4 | IPV6 | GRE => true,
        UDP => matches!(
            read_u16(quote, quoted.transport + 2)?,
            GUE_PORT | FOU_IPV4_PORT | FOU_IPV6_PORT
        ),
        _ => false,
    };
    let report = TooBig { source: quoted.source, backend: quoted.destination, mtu };
    (is_tunnel && quoted.source == error.destination && length > mtu).then_some(report)
}

#[cfg(test)]
mod tests {
    use etherparse::{Icmpv4Type, Icmpv6Type, PacketBuilder, icmpv4::DestUnreachableHeader};
    use proptest::prelude::*;

    use super::*;
    use crate::fuzz::{PACKET, damaged, seeded};

    const BALANCER: [u8; 4] = [10, 0, 1, 1];
    const BACKEND: [u8; 4] = [10, 0, 2, 1];

    fn error(quoted_source: [u8; 4], port: u16, next_hop_mtu: u16) -> Vec<u8> {
        let (mut quote, mut frame) = (Vec::new(), Vec::new());
        PacketBuilder::ipv4(quoted_source, BACKEND, 64)
            .udp(0xc000, port)
            .write(&mut quote, &[0; 1472])
            .unwrap();
        PacketBuilder::ethernet2([2; 6], [4; 6])
            .ipv4([10, 0, 1, 254], BALANCER, 64)
            .icmpv4(Icmpv4Type::DestinationUnreachable(
                DestUnreachableHeader::FragmentationNeeded { next_hop_mtu },
            ))
            .write(&mut frame, &quote[..28])
            .unwrap();
        frame
    }

    #[test]
    fn only_an_error_about_our_tunnel_counts() {
        let genuine = error(BALANCER, GUE_PORT, 1400);
        let expected = TooBig { source: BALANCER.into(), backend: BACKEND.into(), mtu: 1400 };
        assert_eq!(read(&genuine), Some(expected));
        assert_eq!(read(&error(BALANCER, 53, 1400)), None);
        assert_eq!(read(&error(BACKEND, GUE_PORT, 1400)), None);
        assert_eq!(read(&error(BALANCER, GUE_PORT, 1500)), None);
        (0..genuine.len() - 4).for_each(|length| assert_eq!(read(&genuine[..length]), None));
    }

    fn error_of_ipv6() -> Vec<u8> {
        let (mut quote, mut frame) = (Vec::new(), Vec::new());
        let tunnel = PacketBuilder::ipv6([1; 16], [2; 16], 64).udp(0xc000, GUE_PORT);
        tunnel.write(&mut quote, &[0; 1452]).unwrap();
        PacketBuilder::ethernet2([2; 6], [4; 6])
            .ipv6([3; 16], [1; 16], 64)
            .icmpv6(Icmpv6Type::PacketTooBig { mtu: 1400 })
            .write(&mut frame, &quote[..48])
            .unwrap();
        frame
    }

    proptest! {
        #![proptest_config(seeded(2000))]

        #[test]
        fn fuzz_errors(frame in damaged(&[error(BALANCER, GUE_PORT, 1400), error_of_ipv6()], PACKET)) {
            let Some(TooBig { source, backend, mtu }) = read(&frame) else { return Ok(()) };
            let error = Layout::of(split_frame(&frame).unwrap().1).unwrap();
            prop_assert_eq!(source, error.destination);
            prop_assert!(source.is_ipv4() == backend.is_ipv4() && mtu < 65_535 + 40);
            prop_assert_eq!(error.protocol == ICMP, source.is_ipv4());
        }
    }
}

//! Splits an IP packet, or a fragment of one, into smaller fragments.
//!
//! It is the client's packet that is split, not the tunnel's, so a backend unwraps each piece alone.

use etherparse::{IpFragOffset, IpNumber, Ipv4Header, Ipv6Header};

use crate::net::packet::{read_u16, split_frame, write_u16};

/// Fragment offsets count in this many bytes.
const UNIT: usize = 8;
const END_OF_OPTIONS: u8 = 0;
const NO_OPERATION: u8 = 1;
const COPIED: u8 = 0x80;
const FRAGMENT_HEADER: usize = 8;
const MORE_FRAGMENTS: u16 = 1;

/// Frames, in order, whose IP packets have at most `mtu` bytes. `None` if the packet is
/// malformed, may not be split, or has headers that leave no room.
pub fn split(frame: &[u8], mtu: usize) -> Option<Vec<Vec<u8>>> {
    let (ethernet, packet) = split_frame(frame)?;
    match packet.first()? >> 4 {
        4 => split_ipv4(ethernet, packet, mtu),
        6 => split_ipv6(ethernet, packet, mtu),
        _ => None,
    }
}

/// A part of the payload, and its place in the whole datagram.
struct Piece<'a> {
    data: &'a [u8],
    offset: usize,
    has_more: bool,
}

impl<'a> Piece<'a> {
    fn cut(self, room: usize) -> Option<impl Iterator<Item = Piece<'a>>> {
        let size = room / UNIT * UNIT;
        let end = self.offset + self.data.len();
        let is_sound = !self.data.is_empty()
            && end <= usize::from(u16::MAX)
            && (!self.has_more || end.is_multiple_of(UNIT));
        (is_sound && size > 0).then(|| {
            self.data.chunks(size).zip((self.offset..).step_by(size)).map(move |(data, offset)| {
                Piece { data, offset, has_more: self.has_more || offset + data.len() < end }
            })
        })
    }
}

fn split_ipv4(ethernet: &[u8], packet: &[u8], mtu: usize) -> Option<Vec<Vec<u8>>> {
    let (mut header, rest) = Ipv4Header::from_slice(packet).ok()?;
    // Writing a new checksum must not bless a damaged header. 0xffff is the other zero.
    let is_intact = header.header_checksum % 0xffff == header.calc_header_checksum() % 0xffff;
    if !is_intact || header.dont_fragment && !header.is_fragmenting_payload() {
        return None;
    }
    let whole = Piece {
        data: rest.get(..header.payload_len().ok()?.into())?,
        offset: usize::from(header.fragment_offset.value()) * UNIT,
        has_more: header.more_fragments,
    };
    let pieces = whole.cut(mtu.checked_sub(header.header_len())?)?.map(|piece| {
        if piece.offset != 0 {
            blank_uncopied_options(header.options.as_mut_slice())?;
        }
        header.fragment_offset = IpFragOffset::try_new((piece.offset / UNIT) as u16).ok()?;
        header.more_fragments = piece.has_more;
        header.set_payload_len(piece.data.len()).ok()?;
        header.header_checksum = header.calc_header_checksum();
        Some([ethernet, &header.to_bytes(), piece.data].concat())
    });
    pieces.collect()
}

/// Only options with the copy bit belong in fragments after the first (RFC 791).
fn blank_uncopied_options(mut options: &mut [u8]) -> Option<()> {
    while let Some(&kind) = options.first().filter(|kind| **kind != END_OF_OPTIONS) {
        let length = match kind {
            NO_OPERATION => 1,
            _ => *options.get(1).filter(|length| **length >= 2)?,
        };
        let (option, rest) = options.split_at_mut_checked(length.into())?;
        if kind & COPIED == 0 {
            option.fill(NO_OPERATION);
        }
        options = rest;
    }
    Some(())
}

/// Only a packet that its sender has fragmented is split: its identification is the sender's own.
fn split_ipv6(ethernet: &[u8], packet: &[u8], mtu: usize) -> Option<Vec<Vec<u8>>> {
    let (header, _) = Ipv6Header::from_slice(packet).ok()?;
    let packet = packet.get(..Ipv6Header::LEN + usize::from(header.payload_length))?;
    let (mut next, mut start) = (header.next_header, Ipv6Header::LEN);
    while next != IpNumber::IPV6_FRAGMENTATION_HEADER {
        let precedes_fragments = matches!(
            next,
            IpNumber::IPV6_HEADER_HOP_BY_HOP
                | IpNumber::IPV6_ROUTE_HEADER
                | IpNumber::IPV6_DESTINATION_OPTIONS
        );
        let [following, units] =
            *packet.get(start..)?.first_chunk().filter(|_| precedes_fragments)?;
        (next, start) = (following.into(), start + (usize::from(units) + 1) * UNIT);
    }

    let (headers, data) = packet.split_at_checked(start + FRAGMENT_HEADER)?;
    let place = read_u16(headers, start + 2)?;
    let whole = Piece { data, offset: (place & !7).into(), has_more: place & MORE_FRAGMENTS != 0 };
    let pieces = whole.cut(mtu.checked_sub(headers.len())?)?.map(|piece| {
        let mut frame = [ethernet, headers, piece.data].concat();
        let packet = &mut frame[ethernet.len()..];
        write_u16(packet, 4, (packet.len() - Ipv6Header::LEN) as u16)?;
        write_u16(packet, start + 2, piece.offset as u16 | u16::from(piece.has_more))?;
        Some(frame)
    });
    pieces.collect()
}

#[cfg(test)]
mod tests {
    use etherparse::{
        EtherType, Ethernet2Header, Ipv6FragmentHeader, NetSlice, SlicedPacket,
        defrag::IpDefragPool,
    };
    use proptest::prelude::*;

    use super::*;
    use crate::fuzz::{PACKET, damaged, seeded};

    const RECORD_ROUTE: [u8; 7] = [7, 7, 4, 0, 0, 0, 0];
    const ROUTER_ALERT: [u8; 4] = [148, 4, 0, 0];
    /// Has no header of its own for etherparse to judge.
    const PROTOCOL: IpNumber = IpNumber::EXPERIMENTAL_AND_TESTING_0;

    fn ethernet(ether_type: EtherType, is_tagged: bool) -> Vec<u8> {
        let mut header =
            Ethernet2Header { source: [2; 6], destination: [4; 6], ether_type }.to_bytes().to_vec();
        if is_tagged {
            header.splice(12..12, [0x81, 0, 0, 3]);
        }
        header
    }

    fn ipv4(data: &[u8], is_tagged: bool, change: impl FnOnce(&mut Ipv4Header)) -> Vec<u8> {
        let mut header = Ipv4Header::new(0, 64, PROTOCOL, [10, 0, 0, 1], [10, 0, 0, 2]).unwrap();
        (header.identification, header.dont_fragment) = (7, false);
        change(&mut header);
        header.set_payload_len(data.len()).unwrap();
        header.header_checksum = header.calc_header_checksum();
        [&ethernet(EtherType::IPV4, is_tagged), &header.to_bytes()[..], data].concat()
    }

    fn with_options(header: &mut Ipv4Header) {
        header.options = [&RECORD_ROUTE[..], &ROUTER_ALERT, &[0]].concat()[..].try_into().unwrap();
    }

    /// An atomic fragment, behind a hop-by-hop header if `has_options`.
    fn ipv6(data: &[u8], is_tagged: bool, has_options: bool) -> Vec<u8> {
        let fragment = Ipv6FragmentHeader::new(PROTOCOL, IpFragOffset::ZERO, false, 7).to_bytes();
        let (next, options) =
            if has_options { (0, &[44, 0, 1, 4, 0, 0, 0, 0][..]) } else { (44, &[][..]) };
        let payload = [options, &fragment, data].concat();
        let header = Ipv6Header {
            payload_length: payload.len() as u16,
            next_header: next.into(),
            ..<_>::default()
        };
        [&ethernet(EtherType::IPV6, is_tagged), &header.to_bytes()[..], &payload].concat()
    }

    #[test]
    fn later_pieces_keep_only_the_options_that_are_copied() {
        let pieces = split(&ipv4(&[9; 100], false, with_options), 100).unwrap();
        assert_eq!(pieces[0][34..45], [&RECORD_ROUTE[..], &ROUTER_ALERT].concat());
        assert_eq!(pieces[1][34..45], [&[NO_OPERATION; 7][..], &ROUTER_ALERT].concat());
    }

    #[test]
    fn what_may_not_be_split_is_refused() {
        let data = [9; 200];
        let mut damaged = ipv4(&data, false, |_| ());
        damaged[22] += 1;
        let mut unfragmented = ipv6(&data, false, false);
        unfragmented[20] = PROTOCOL.0;
        for frame in [
            ipv4(&data, false, |header| header.dont_fragment = true),
            ipv4(&data, false, |header| header.fragment_offset = 8190.try_into().unwrap()),
            ipv4(&data[1..], false, |header| header.more_fragments = true),
            ipv4(&data, false, |header| header.options = [7, 0, 0, 0].into()),
            damaged,
            unfragmented,
        ] {
            assert_eq!(split(&frame, 100), None, "{frame:x?}");
        }
        assert_eq!(split(&ipv4(&data, false, |_| ()), 27), None);
    }

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn fuzz_pieces_of_pieces_fit_and_reassemble_in_reverse(
            (is_ipv6, is_tagged, has_options) in any::<(bool, bool, bool)>(),
            length in 1500..9000_usize,
            first_mtu in 600..4000_usize,
            mtu in 68..1500_usize,
            padding in 0..4_usize,
        ) {
            let data: Vec<u8> = (0..length).map(|at| (at % 251) as u8).collect();
            let mut frame = match (is_ipv6, has_options) {
                (true, _) => ipv6(&data, is_tagged, has_options),
                (false, true) => ipv4(&data, is_tagged, with_options),
                (false, false) => ipv4(&data, is_tagged, |_| ()),
            };
            frame.resize(frame.len() + padding, 0xee);
            let fragments = split(&frame, first_mtu).unwrap();
            let pieces: Vec<_> = fragments.iter().flat_map(|it| split(it, mtu).unwrap()).collect();

            let mut pool = IpDefragPool::<(), ()>::new();
            let mut whole = None;
            for piece in pieces.iter().rev() {
                let (ethernet, packet) = split_frame(piece).unwrap();
                prop_assert!(packet.len() <= mtu && frame.starts_with(ethernet) && whole.is_none());
                let sliced = SlicedPacket::from_ethernet(piece).unwrap();
                if let Some(NetSlice::Ipv4(ip)) = &sliced.net {
                    let header = ip.header().to_header();
                    prop_assert_eq!(header.header_checksum, header.calc_header_checksum());
                }
                whole = pool.process_sliced_packet(&sliced, (), ()).unwrap();
            }
            prop_assert_eq!(whole.map(|whole| whole.payload), Some(data));
        }
    }

    fn samples() -> Vec<Vec<u8>> {
        let data: Vec<u8> = (0..48).collect();
        let later = |header: &mut Ipv4Header| {
            (header.fragment_offset, header.more_fragments) = (8180.try_into().unwrap(), true);
        };
        let of_ipv4 = [ipv4(&data, false, with_options), ipv4(&data, true, later)];
        [of_ipv4, [ipv6(&data, false, true), ipv6(&data, true, false)]].concat()
    }

    /// Mends an IPv4 header's checksum, which would else stop nearly every edit.
    fn sealed(mut frame: Vec<u8>) -> Vec<u8> {
        let start = split_frame(&frame).map_or(0, |(ethernet, _)| ethernet.len());
        if let Ok((header, _)) = Ipv4Header::from_slice(&frame[start..]) {
            write_u16(&mut frame, start + 10, header.calc_header_checksum());
        }
        frame
    }

    proptest! {
        #![proptest_config(seeded(2000))]

        #[test]
        fn fuzz_splitting(frame in damaged(&samples(), PACKET).prop_map(sealed), mtu in 20..100_usize) {
            let Some(pieces) = split(&frame, mtu) else { return Ok(()) };
            prop_assert!(pieces.len() * UNIT <= frame.len());
            for piece in &pieces {
                prop_assert!(split_frame(piece).unwrap().1.len() <= mtu);
            }
            // Two steps give the same smallest pieces only if no byte or flag was lost.
            let smallest = |frame: &Vec<u8>| (0..=mtu).find_map(|mtu| split(frame, mtu));
            if let Some(direct) = smallest(&frame) {
                let by_steps: Option<Vec<_>> = pieces.iter().map(smallest).collect();
                prop_assert_eq!(by_steps.map(|pieces| pieces.concat()), Some(direct));
            }
        }
    }
}

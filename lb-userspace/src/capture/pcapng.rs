//! The blocks of a pcapng file, for tshark and Wireshark.

use crate::api::proto::CapturedPacket;

const SECTION_HEADER: u32 = 0x0a0d_0d0a;
const INTERFACE_DESCRIPTION: u32 = 1;
const INTERFACE_STATISTICS: u32 = 5;
const ENHANCED_PACKET: u32 = 6;
const BYTE_ORDER: u32 = 0x1a2b_3c4d;
const ETHERNET: u32 = 1;

const COMMENT: u16 = 1;
const INTERFACE_NAME: u16 = 2;
const PACKETS_DROPPED: u16 = 5;
const TIME_RESOLUTION: u16 = 9;
const NANOSECONDS: u8 = 9;

/// Starts a file: version 1.0, of unknown length, with one interface.
pub fn head() -> Vec<u8> {
    let options = [(INTERFACE_NAME, &b"lodestone"[..]), (TIME_RESOLUTION, &[NANOSECONDS])];
    let section = block(SECTION_HEADER, &[BYTE_ORDER, 1, u32::MAX, u32::MAX], &[], &[]);
    [section, block(INTERFACE_DESCRIPTION, &[ETHERNET, 0], &[], &options)].concat()
}

pub fn packet(packet: &CapturedPacket, comment: &str) -> Vec<u8> {
    let CapturedPacket { unix_ns, frame, length, .. } = packet;
    let fields = [0, (unix_ns >> 32) as u32, *unix_ns as u32, frame.len() as u32, *length];
    block(ENHANCED_PACKET, &fields, frame, &[(COMMENT, comment.as_bytes())])
}

/// Ends a file with the number of packets that are missing from it.
pub fn tail(unix_ns: u64, missed: u64) -> Vec<u8> {
    let fields = [0, (unix_ns >> 32) as u32, unix_ns as u32];
    block(INTERFACE_STATISTICS, &fields, &[], &[(PACKETS_DROPPED, &missed.to_le_bytes())])
}

fn block(kind: u32, fields: &[u32], data: &[u8], options: &[(u16, &[u8])]) -> Vec<u8> {
    let mut body: Vec<u8> = fields.iter().flat_map(|field| field.to_le_bytes()).collect();
    let mut append = |bytes: &[u8]| {
        body.extend(bytes);
        body.resize(body.len().next_multiple_of(4), 0);
    };
    append(data);
    for (code, value) in options.iter().chain([&(0, &[][..])]) {
        append(&[code.to_le_bytes(), (value.len() as u16).to_le_bytes()].concat());
        append(value);
    }
    let length = (body.len() as u32 + 12).to_le_bytes();
    [&kind.to_le_bytes()[..], &length, &body, &length].concat()
}

//! Reads a query and writes its response: the header, EDNS (RFC 6891) and sizes.

use hickory_proto::{
    op::{Edns, Header, Message, MessageType, Metadata, OpCode, Query, ResponseCode},
    rr::{
        Name, Record, RecordType,
        rdata::opt::{ClientSubnet, EdnsCode, EdnsOption},
    },
    serialize::binary::{BinDecodable, BinDecoder},
};
use ipnet::IpNet;

const PLAIN_SIZE: u16 = 512;
/// Fits IPv6's least MTU, so no response is fragmented.
const EDNS_SIZE: u16 = 1232;
const DNSSEC_OK: u32 = 0x8000;
/// Room for EDNS, a signature, and the SOA of a transfer. More would only cost time.
const MOST_RECORDS: usize = 4;

pub struct Request {
    metadata: Metadata,
    question: Option<Query>,
    edns: Option<Extension>,
    pub subnet: Option<IpNet>,
    is_well_formed: bool,
}

#[derive(Default)]
pub struct Response {
    pub code: ResponseCode,
    pub answers: Vec<Record>,
    pub authorities: Vec<Record>,
    pub additionals: Vec<Record>,
    /// How many bits of the client's address it depends on.
    pub scope: u8,
}

#[derive(Clone, Copy)]
struct Extension {
    size: u16,
    version: u8,
    dnssec_ok: bool,
}

impl Request {
    /// `None` for a scrap, and for a response: two servers must never answer each other for ever.
    pub fn read(bytes: &[u8]) -> Option<Self> {
        let mut decoder = BinDecoder::new(bytes);
        let header = Header::read(&mut decoder).ok()?;
        let metadata = Some(header.metadata).filter(|it| it.message_type == MessageType::Query)?;
        let mut request =
            Self { metadata, question: None, edns: None, subnet: None, is_well_formed: false };
        request.is_well_formed = request.read_sections(&header, &mut decoder).is_some();
        Some(request)
    }

    /// Or else the code that the request is turned down with.
    pub fn question(&self) -> Result<&Query, ResponseCode> {
        if self.edns.is_some_and(|edns| edns.version > 0) {
            return Err(ResponseCode::BADVERS);
        }
        if self.metadata.op_code != OpCode::Query {
            return Err(ResponseCode::NotImp);
        }
        self.question.as_ref().filter(|_| self.is_well_formed).ok_or(ResponseCode::FormErr)
    }

    /// Also says whether it had to be truncated.
    pub fn write(
        self,
        response: Response,
        subnet: Option<IpNet>,
        over_tcp: bool,
    ) -> (Option<Vec<u8>>, bool) {
        let Response { code, answers, authorities, additionals, scope } = response;
        let mut metadata = Metadata::response_from_request(&self.metadata);
        metadata.response_code = code;
        metadata.authoritative = matches!(code, ResponseCode::NoError | ResponseCode::NXDomain);
        let mut message = Message::response(metadata.id, metadata.op_code);
        (message.metadata, message.answers) = (metadata, answers);
        (message.authorities, message.additionals) = (authorities, additionals);
        message.queries.extend(self.question);
        message.edns = self.edns.map(|asked| {
            let mut edns = Edns::new();
            edns.set_max_payload(EDNS_SIZE).set_dnssec_ok(asked.dnssec_ok);
            if let Some(subnet) = subnet {
                let echo = ClientSubnet::new(subnet.addr(), subnet.prefix_len(), scope);
                edns.options_mut().insert(EdnsOption::Subnet(echo));
            }
            edns
        });

        let udp_size = self.edns.map_or(PLAIN_SIZE, |it| it.size.clamp(PLAIN_SIZE, EDNS_SIZE));
        let room = usize::from(if over_tcp { u16::MAX } else { udp_size });
        let fit = |message: &Message| message.to_vec().ok().filter(|bytes| bytes.len() <= room);
        // Additional records are a courtesy, and leaving them out is no truncation (RFC 2181, 9).
        let whole = fit(&message).or_else(|| {
            message.additionals.clear();
            fit(&message)
        });
        let truncated = whole.is_none();
        (whole.or_else(|| fit(&message.truncate())), truncated)
    }

    /// Records are only stepped over. Decoding them whole would lose EDNS to any fault in an
    /// option, and let strangers write hickory's warnings to the log.
    fn read_sections(&mut self, header: &Header, decoder: &mut BinDecoder) -> Option<()> {
        let counts = header.counts;
        match counts.queries {
            0 => {}
            1 => self.question = Some(Query::read(decoder).ok()?),
            _ => return None,
        }
        let first_additional = usize::from(counts.answers) + usize::from(counts.authorities);
        let records = first_additional + usize::from(counts.additionals);
        for position in 0..Some(records).filter(|count| *count <= MOST_RECORDS)? {
            let owner = Name::read(decoder).ok()?;
            let (kind, size) = (number(decoder)?, number(decoder)?);
            let flags = decoder.read_u32().ok()?.unverified();
            let data = counted(decoder)?;
            if RecordType::from(kind) != RecordType::OPT {
                continue;
            }
            let (version, dnssec_ok) = ((flags >> 16) as u8, flags & DNSSEC_OK != 0);
            let earlier = self.edns.replace(Extension { size, version, dnssec_ok });
            if earlier.is_some() || position < first_additional || !owner.is_root() || version > 0 {
                return None;
            }
            self.read_options(&mut BinDecoder::new(data))?;
        }
        Some(())
    }

    fn read_options(&mut self, decoder: &mut BinDecoder) -> Option<()> {
        while !decoder.is_empty() {
            let (code, data) = (number(decoder)?, counted(decoder)?);
            if EdnsCode::from(code) != EdnsCode::Subnet {
                continue;
            }
            // No spare bytes, no bits beyond the prefix, and no scope (RFC 7871, 6).
            let option = ClientSubnet::try_from(data).ok()?;
            let subnet = IpNet::new(option.addr(), option.source_prefix()).ok()?;
            let is_exact = usize::from(option.len()) == data.len() && subnet == subnet.trunc();
            if !is_exact || option.scope_prefix() != 0 || self.subnet.replace(subnet).is_some() {
                return None;
            }
        }
        Some(())
    }
}

impl Response {
    pub fn error(code: ResponseCode) -> Self {
        Self { code, ..Self::default() }
    }
}

fn number(decoder: &mut BinDecoder) -> Option<u16> {
    Some(decoder.read_u16().ok()?.unverified())
}

/// Bytes that follow their count.
fn counted<'a>(decoder: &mut BinDecoder<'a>) -> Option<&'a [u8]> {
    let length = number(decoder)?;
    Some(decoder.read_slice(length.into()).ok()?.unverified())
}

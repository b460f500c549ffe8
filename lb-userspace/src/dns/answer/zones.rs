//! Which names exist, and what each holds (RFC 1034, 4.3.2).

use std::{collections::HashMap, net::IpAddr, sync::Arc};

use hickory_proto::{
    op::{Query, ResponseCode},
    rr::{
        Name, RData, Record, RecordType,
        rdata::{HINFO, NS, SOA},
    },
};

use super::{
    Warming,
    source::{Client, Source},
    wire::Response,
};
use crate::config::dns::{Server, lineage};

/// Of the records that only a new config changes.
const STATIC_TTL: u32 = 3600;
/// No secondary ever reads the serial or the timers, and every instance gives the same.
const SERIAL: u32 = 1;
const REFRESH: i32 = 7200;
const RETRY: i32 = 900;
const EXPIRE: i32 = 1_209_600;

pub struct Zones {
    /// With every name between a zone and those below it.
    nodes: HashMap<Name, Node>,
    /// The most labels that any of them has.
    depth: usize,
}

struct Node {
    zone: Arc<Zone>,
    addresses: Addresses,
}

struct Zone {
    apex: Name,
    soa: SOA,
    name_servers: Arc<[Name]>,
    negative_ttl: u32,
}

enum Addresses {
    None,
    Fixed(Vec<IpAddr>),
    /// Whichever of this server's was asked.
    Own,
    Pooled(Source),
}

impl Zones {
    /// `source` gives what answers for each of the server's names.
    pub fn new(server: &Server, mut source: impl FnMut(&str) -> Source) -> Self {
        let listed: Arc<[_]> = server.name_servers.iter().map(|it| name(&it.name)).collect();
        let zones: HashMap<_, _> = (server.zones.iter())
            .map(|apex| (apex.as_str(), Arc::new(Zone::new(apex, &listed, server))))
            .collect();
        let mut nodes = HashMap::new();
        let mut add = |owner: &str, addresses| {
            let mut addresses = Some(addresses);
            for domain in lineage(owner) {
                let Some(zone) = server.zone_of(domain) else { return };
                let empty = || Node { zone: zones[zone].clone(), addresses: Addresses::None };
                let node = nodes.entry(name(domain)).or_insert_with(empty);
                if let Some(addresses) = addresses.take() {
                    node.addresses = addresses;
                }
            }
        };
        server.zones.iter().for_each(|apex| add(apex, Addresses::None));
        if listed.is_empty() {
            server.zones.iter().for_each(|apex| add(&own_name(apex), Addresses::Own));
        }
        for listed in &server.name_servers {
            add(&listed.name, Addresses::Fixed(listed.addresses.clone()));
        }
        server.names.keys().for_each(|owner| add(owner, Addresses::Pooled(source(owner))));
        Self { depth: nodes.keys().map(|it| it.iter().len()).max().unwrap_or(0), nodes }
    }

    /// `own` is the address that was asked. Records take their name, and so its case, from the question.
    pub(super) fn answer(
        &self,
        question: &Query,
        client: &Client,
        own: IpAddr,
    ) -> Result<Response, Warming> {
        let (asked, kind) = (&question.name, question.query_type);
        let Node { zone, addresses } = match self.find(asked) {
            Ok(node) => node,
            Err(Some(zone)) => return Ok(zone.denial(ResponseCode::NXDomain, u32::MAX)),
            Err(None) => return Ok(Response::error(ResponseCode::Refused)),
        };
        let is_apex = *asked == zone.apex;
        let record = |data| Record::from_rdata(asked.clone(), STATIC_TTL, data);
        let mut response = Response::default();
        match (kind, addresses) {
            (RecordType::A | RecordType::AAAA, Addresses::Pooled(source)) => {
                let wanted = usize::from(kind == RecordType::AAAA);
                let Some((chosen, scope)) = source.choose(wanted, client)? else {
                    // Unlike a denial, this sends resolvers to another server, or to their stale copy.
                    return Ok(Response::error(ResponseCode::ServFail));
                };
                if chosen.is_empty() {
                    response = zone.denial(ResponseCode::NoError, source.ttl);
                }
                response.answers.extend(chosen.iter().map(|it| address(asked, source.ttl, *it)));
                return Ok(Response { scope, ..response });
            }
            (RecordType::A | RecordType::AAAA, _) => {
                response.answers = addresses.fixed(asked, own);
                response.answers.retain(|record| record.record_type() == kind);
            }
            (RecordType::SOA, _) if is_apex => {
                response.answers.push(record(RData::SOA(zone.soa.clone())));
            }
            (RecordType::NS, _) if is_apex => {
                for server in zone.name_servers.iter() {
                    response.answers.push(record(RData::NS(NS(server.clone()))));
                    let glue = self.nodes.get(server).map(|it| it.addresses.fixed(server, own));
                    response.additionals.extend(glue.into_iter().flatten());
                }
            }
            // RFC 8482, 4.2.
            (RecordType::ANY, _) if is_apex || !matches!(addresses, Addresses::None) => {
                let note = HINFO::new("RFC8482".into(), String::new());
                response.answers.push(record(RData::HINFO(note)));
            }
            _ => {}
        }
        if response.answers.is_empty() {
            response = zone.denial(ResponseCode::NoError, u32::MAX);
        }
        Ok(response)
    }

    /// The name's node, or the wildcard of its closest encloser (RFC 4592). Or else its zone, if any.
    fn find(&self, asked: &Name) -> Result<&Node, Option<&Zone>> {
        if let Some(node) = self.nodes.get(asked) {
            return Ok(node);
        }
        let mut above = (1..asked.iter().len().min(self.depth + 1)).rev();
        let encloser = above.find_map(|labels| self.nodes.get_key_value(&asked.trim_to(labels)));
        let (encloser, node) = encloser.ok_or(None)?;
        let wildcard = encloser.prepend_label(&b"*"[..]).ok();
        wildcard.and_then(|it| self.nodes.get(&it)).ok_or(Some(&node.zone))
    }
}

impl Zone {
    fn new(apex: &str, listed: &Arc<[Name]>, server: &Server) -> Self {
        let name_servers =
            if listed.is_empty() { [name(&own_name(apex))].into() } else { listed.clone() };
        let mailbox = server.hostmaster.as_ref().and_then(|it| it.split_once('@'));
        let (user, domain) = mailbox.unwrap_or(("hostmaster", apex));
        let mailbox = name(domain).prepend_label(user.as_bytes()).expect("the config leaves room");
        let negative_ttl = server.negative_ttl.as_secs() as u32;
        let primary = name_servers[0].clone();
        let soa = SOA::new(primary, mailbox, SERIAL, REFRESH, RETRY, EXPIRE, negative_ttl);
        Self { apex: name(apex), soa, name_servers, negative_ttl }
    }

    /// The SOA's TTL says how long it may be cached (RFC 2308, 3).
    fn denial(&self, code: ResponseCode, longest_ttl: u32) -> Response {
        let ttl = self.negative_ttl.min(longest_ttl);
        let soa = Record::from_rdata(self.apex.clone(), ttl, RData::SOA(self.soa.clone()));
        Response { authorities: vec![soa], ..Response::error(code) }
    }
}

impl Addresses {
    fn fixed(&self, owner: &Name, own: IpAddr) -> Vec<Record> {
        match self {
            Self::Fixed(all) => all.iter().map(|it| address(owner, STATIC_TTL, *it)).collect(),
            Self::Own => vec![address(owner, STATIC_TTL, own)],
            Self::None | Self::Pooled(_) => Vec::new(),
        }
    }
}

fn address(owner: &Name, ttl: u32, address: IpAddr) -> Record {
    Record::from_rdata(owner.clone(), ttl, address.into())
}

fn own_name(apex: &str) -> String {
    format!("ns.{apex}")
}

fn name(text: &str) -> Name {
    Name::from_labels(text.split('.').map(str::as_bytes)).expect("the config checks names")
}

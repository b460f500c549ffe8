//! From a query's bytes to its response's.

mod counters;
mod offer;
mod regions;
mod source;
#[cfg(test)]
mod tests;
mod wire;
mod zones;

use std::{net::IpAddr, sync::Arc};

pub use counters::Counters;
use hickory_proto::{
    op::{Query, ResponseCode},
    rr::{DNSClass, RecordType},
};
pub use offer::{Choices, Health, Offer, SharedOffer, family};
pub use regions::{Database, Regions};
use source::Client;
pub use source::Source;
use wire::{Request, Response};
pub use zones::Zones;

use crate::config;

/// One `[dns.NAME]`, ready to answer.
pub struct Server {
    pub settings: config::dns::Server,
    pub zones: Zones,
    pub regions: Regions,
    pub counters: Arc<Counters>,
}

/// How a query came.
#[derive(Clone, Copy)]
pub struct Arrival {
    pub from: IpAddr,
    pub to: IpAddr,
    pub over_tcp: bool,
}

/// A new pool's first checks are under way, so asking again in a moment gives a better answer.
#[derive(Debug)]
pub struct Warming;

impl Server {
    /// `None` for what deserves no response. It gives [`Warming`] only if the caller `can_wait`.
    pub fn respond(
        &self,
        query: &[u8],
        arrival: Arrival,
        can_wait: bool,
    ) -> Result<Option<Vec<u8>>, Warming> {
        let Some(request) = Request::read(query) else {
            self.counters.count_ignored();
            return Ok(None);
        };
        let subnet = request.subnet.filter(|_| self.settings.client_subnet);
        let response = match request.question() {
            Ok(question) => {
                // A prefix of no length asks that the client stay unknown (RFC 7871, 7.1.2).
                let told = subnet.filter(|it| it.prefix_len() > 0).map(|it| it.addr());
                let address = told.unwrap_or(arrival.from);
                let client = Client { address, regions: &self.regions, can_wait };
                let response = self.look_up(question, &client, arrival.to)?;
                Response { scope: told.map_or(0, |_| response.scope), ..response }
            }
            Err(code) => Response::error(code),
        };
        let code = response.code;
        let (bytes, truncated) = request.write(response, subnet, arrival.over_tcp);
        self.counters.count(code, arrival.over_tcp, truncated);
        Ok(bytes)
    }

    fn look_up(&self, question: &Query, client: &Client, own: IpAddr) -> Result<Response, Warming> {
        let is_transfer = matches!(question.query_type, RecordType::AXFR | RecordType::IXFR);
        if question.query_class != DNSClass::IN || is_transfer {
            return Ok(Response::error(ResponseCode::Refused));
        }
        self.zones.answer(question, client, own)
    }
}

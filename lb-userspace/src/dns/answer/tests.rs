use std::{collections::BTreeMap, net::Ipv4Addr};

use hickory_proto::{
    op::{Edns, Message, MessageType},
    rr::{
        Name,
        rdata::opt::{ClientSubnet, EdnsOption},
    },
};
use ipnet::IpNet;
use proptest::{collection::vec, prelude::*, sample::Index};

use super::*;
use crate::config::dns::Region;

const ARRIVAL: Arrival = Arrival {
    from: IpAddr::V4(Ipv4Addr::new(198, 51, 100, 2)),
    to: IpAddr::V4(Ipv4Addr::new(192, 0, 2, 53)),
    over_tcp: false,
};

fn server() -> Server {
    let text = "[dns.a]\nlisten = \"0.0.0.0:53\"\nzones = \"example.com\"\n\
        names = { name = \"*.example.com\", pool = \"web\" }\n[pool.web]";
    let settings = config::parse("a.toml", text).unwrap().dns.remove("a").unwrap();
    let source = |it: &str| Source::new(&settings.names[it], Arc::default(), |_| Arc::default());
    let zones = Zones::new(&settings, source);
    let regions = Regions::new(&settings.regions, None);
    Server { settings, zones, regions, counters: Arc::default() }
}

fn query(subnet: ClientSubnet) -> Vec<u8> {
    let mut message = Message::query();
    message.metadata.id = 7;
    message.add_query(Query::query(Name::from_ascii("example.com.").unwrap(), RecordType::NS));
    let mut edns = Edns::new();
    edns.options_mut().insert(EdnsOption::Subnet(subnet));
    message.set_edns(edns).to_vec().unwrap()
}

#[test]
fn a_bad_client_subnet_is_a_format_error_that_keeps_edns() {
    for (address, source, scope, code) in [
        ("10.1.16.0", 20, 0, ResponseCode::NoError),
        ("10.1.17.0", 20, 0, ResponseCode::FormErr),
        ("10.1.16.0", 20, 8, ResponseCode::FormErr),
    ] {
        let query = query(ClientSubnet::new(address.parse().unwrap(), source, scope));
        let response = server().respond(&query, ARRIVAL, false).unwrap().unwrap();
        let response = Message::from_vec(&response).unwrap();
        assert_eq!((response.response_code, response.edns.is_some()), (code, true));
    }
}

proptest! {
    #![proptest_config(crate::fuzz::seeded(1000))]

    #[test]
    fn a_damaged_query_gets_a_sound_response_or_none(
        damage in vec(any::<(Index, u8)>(), 0..4),
        length in 8..80_usize,
    ) {
        let mut query = query("10.1.2.0/24".parse().unwrap());
        for (place, byte) in damage {
            *place.get_mut(&mut query) = byte;
        }
        query.truncate(length);
        let server = server();
        let response = server.respond(&query, ARRIVAL, false).unwrap();
        prop_assert_eq!(response.is_some(), query.len() >= 12 && query[2] & 0x80 == 0);
        if let Some(response) = response {
            prop_assert_eq!(&response[..2], &query[..2]);
            prop_assert_eq!(Message::from_vec(&response).unwrap().message_type, MessageType::Response);
            prop_assert!(server.respond(&response, ARRIVAL, false).unwrap().is_none());
        }
    }

    /// Every prefix is within the first byte, so 256 addresses stand for all.
    #[test]
    fn the_longest_prefix_wins_throughout_the_scope(
        prefixes in vec((any::<u8>(), 0..=8_u8), 0..10),
        client: u8,
    ) {
        let address = |byte| IpAddr::from([byte, 1, 2, 3]);
        let prefixes = prefixes.iter().map(|it| IpNet::new_assert(address(it.0), it.1).trunc());
        let named: BTreeMap<_, _> = prefixes
            .map(|it| (it.to_string(), Region { prefixes: vec![it], areas: Vec::new() }))
            .collect();
        let (region, scope) =
            Regions::new(&named, None).locate(address(client), |it| it.parse::<IpNet>().ok());
        let holds_for = |bits| {
            let network = IpNet::new_assert(address(client), bits);
            (0..=255).map(address).filter(|it| network.contains(it)).all(|member| {
                let matching = named.values().map(|it| it.prefixes[0]).filter(|it| it.contains(&member));
                matching.max_by_key(IpNet::prefix_len) == region
            })
        };
        prop_assert!(holds_for(scope));
        prop_assert!(scope == 0 || !holds_for(scope - 1));
    }
}

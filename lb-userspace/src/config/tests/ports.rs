use std::{collections::BTreeMap, ops::RangeInclusive};

use proptest::{collection::vec, prelude::*};

use super::*;
use crate::config::ports::check_overlaps;

fn service(ports: RangeInclusive<u16>, except_ports: Vec<RangeInclusive<u16>>) -> Service {
    let listen = format!("192.0.2.10:{}/tcp", format_ports(&ports)).parse().unwrap();
    Service { except_ports, ..Service::new(vec![listen], "web") }
}

#[test]
fn excepted_ports_go_to_a_wider_listen_or_to_the_host() {
    let services = BTreeMap::from([
        ("all".to_owned(), service(Listen::ALL_PORTS, vec![22..=22])),
        ("range".to_owned(), service(8000..=8099, vec![8050..=8050])),
        ("one".to_owned(), service(8000..=8000, vec![])),
    ]);
    let map = port_map(&services);
    let ranges: Vec<_> =
        map.values().flatten().map(|it| (it.first_port, it.last_port, it.service)).collect();
    let expected = [
        (1, 21, "all"),
        (23, 7999, "all"),
        (8000, 8000, "one"),
        (8001, 8049, "range"),
        (8050, 8050, "all"),
        (8051, 8099, "range"),
        (8100, 65535, "all"),
    ];
    assert_eq!(ranges, expected);
}

/// The highest ports, where arithmetic could overflow.
const PORTS: RangeInclusive<u16> = 65_520..=65_535;

fn ports() -> impl Strategy<Value = RangeInclusive<u16>> {
    (PORTS, PORTS).prop_map(|(a, b)| a.min(b)..=a.max(b))
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn the_map_agrees_with_asking_port_by_port(listens in vec((ports(), vec(ports(), 0..3)), 1..5)) {
        let services = listens.into_iter().enumerate();
        let services: BTreeMap<_, _> = services.map(|(n, (ports, except))| (n.to_string(), service(ports, except))).collect();
        let map = port_map(&services);
        let ranges: Vec<_> = map.values().flatten().collect();
        prop_assert!(ranges.is_sorted_by(|a, b| a.last_port < b.first_port));

        let mut all_nest = true;
        for port in PORTS {
            let mut claims: Vec<_> = services.iter().filter_map(|(name, service)| {
                let listen = service.listen[0];
                let excepted = listen.is_range() && service.except_ports.iter().any(|it| it.contains(&port));
                (listen.ports().contains(&port) && !excepted).then_some((listen, name.as_str()))
            }).collect();
            claims.sort_by_key(|(listen, _)| listen.ports().len());
            all_nest &= claims.is_sorted_by(|(a, _), (b, _)| a != b && b.first_port <= a.first_port && a.last_port <= b.last_port);
            let found = ranges.iter().find(|it| (it.first_port..=it.last_port).contains(&port));
            prop_assert_eq!(found.map(|it| it.service), claims.first().map(|claim| claim.1));
        }
        prop_assert_eq!(check_overlaps(&services).is_ok(), all_nest);
    }
}

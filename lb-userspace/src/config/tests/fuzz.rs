//! Addresses and whole configs, damaged.

use std::{
    fmt::{Debug, Display},
    net::SocketAddr,
    str::FromStr,
};

use proptest::prelude::*;
use serde_json::{Value, json};

use super::{values::EVERYTHING, *};
use crate::{
    agent,
    fuzz::{TEXT, assert_readable, damaged_text, reshaped},
    health::Recipe,
};

/// With [`EVERYTHING`], these hold every key.
const PROXY: &str = include_str!("proxy.toml");
const DNS: &str = include_str!("dns.toml");

#[rustfmt::skip]
const ADDRESSES: &[&str] = &[
    "192.0.2.10:80/tcp", "[2001:db8::10]:8000-8099/udp", "10.0.0.1:*/tcp", "10.0.2.1", "10.0.2.1:80",
    "2001:db8::1", "[::ffff:10.0.0.1]:443", "[::1]", "web.example.com.:8443", "_a._tcp.b", "1-65535",
    "1h 30m", "1.5s", "18446744073709551615s 999999999ns", "0x0a01",
];

fn values() -> Vec<Value> {
    #[rustfmt::skip]
    let words = [
        "", "*", "0s", "10ms", "7days", "18446744073709551615s 1000ms", "0.0.0.0", "::", "127.0.0.1",
        "192.0.2.10", "10.0.2.1:80", "::ffff:10.0.1.1", "10.0.1.1/24", "0.0.0.0/0", "0.0.0.0:80",
        "https://a.test/b/", "a.test", "*.a.test", "/", "nat", "l2", "gue", "quic", "source", "none",
        "ping", "udp", "ring", "random", "least-latency", "address", "client", "latency", "user",
    ];
    let others = json!([0, 1, 2, -1, 65_535, 65_536, i64::MAX, 0.5, true, false, [], {}, [[]]]);
    words.map(Value::from).into_iter().chain(others.as_array().unwrap().clone()).collect()
}

/// A sample, and a config made from it.
fn reshaped_config() -> impl Strategy<Value = (Config, String)> {
    let of = |sample| {
        let as_toml = |document| toml::to_string(&document).unwrap_or_default();
        (
            Just(accept(sample)),
            reshaped(toml::from_str(sample).unwrap(), values()).prop_map(as_toml),
        )
    };
    prop_oneof![of(EVERYTHING), of(PROXY), of(DNS)]
}

fn reads_back<T>(text: &str)
where
    T: FromStr<Err = Problem> + Display + PartialEq + Debug,
{
    let read = text.parse::<T>().inspect_err(|problem| assert_readable(problem)).ok();
    assert_eq!(format!(" {}\t", text.to_ascii_uppercase()).parse().ok(), read, "as typed");
    if let Some(value) = read {
        assert_eq!(value.to_string().parse(), Ok(value));
    }
}

fn accept_or_explain(text: &str) -> Option<Config> {
    let explain = |error: &Error| {
        assert_readable(error);
        assert_readable(&error.problem);
        assert!(
            ["lb.toml:", "= help: "].iter().all(|it| error.to_string().contains(it)),
            "{error}"
        );
        assert!(error.line.is_none_or(|line| line <= text.split('\n').count()), "{error}");
    };
    parse("lb.toml", text).inspect_err(explain).ok()
}

/// What each daemon does with a config before it touches the host.
fn put_to_use(config: &Config, text: &str) {
    let file = Source { name: "lb.toml".into(), text: text.into() };
    for role in Role::all() {
        let Ok(part) = config.clone().part_for(role) else { continue };
        let desired = Desired::start_as(role, file.clone(), None).unwrap().desired;
        assert_eq!(desired.config(), &part);
        part.pools.keys().for_each(|pool| drop(Recipe::new(&part, pool, |_| true)));
    }
    assert_readable(agent::print(config));
    for ranges in port_map(&config.services).values() {
        assert!(ranges.is_sorted_by(|a, b| a.last_port < b.first_port));
    }
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn fuzz_addresses(text in damaged_text(ADDRESSES, TEXT)) {
        reads_back::<Listen>(&text);
        reads_back::<Endpoint>(&text);
        reads_back::<BackendAddress>(&text);
        reads_back::<Server>(&text);
        if let Some(socket) = text.parse::<SocketAddr>().ok().filter(|it| it.port() != 0 && !text.contains('%')) {
            let endpoint = Endpoint { ip: socket.ip().to_canonical(), port: Some(socket.port()) };
            prop_assert_eq!(text.parse(), Ok(BackendAddress::Ip(endpoint)));
        }
        if let Ok(ports) = parse_ports(&text) {
            prop_assert_eq!(parse_ports(&format_ports(&ports)), Ok(ports));
        }
        if let Ok(id) = parse_quic_id(&text) {
            prop_assert_eq!(parse_quic_id(&format_quic_id(&id)), Ok(id));
        }
        if let Ok(time) = parse_duration(&text) {
            prop_assert_eq!(parse_duration(&text.to_ascii_uppercase()), Ok(time));
        }
    }
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn fuzz_the_text_of_a_config(text in damaged_text(&[EVERYTHING, PROXY, DNS], TEXT)) {
        accept_or_explain(&text);
    }

    #[test]
    fn fuzz_the_values_of_a_config((sample, text) in reshaped_config()) {
        let Some(config) = accept_or_explain(&text) else { return Ok(()) };
        put_to_use(&config, &text);
        let [forth, back] = [diff(&sample, &config), diff(&config, &sample)];
        prop_assert_eq!(forth.is_empty(), back.is_empty());
        prop_assert!(forth.is_empty() || sample != config);
    }
}

#[test]
fn a_duration_of_2_to_the_64_seconds_is_refused() {
    for text in ["18446744073709551615s 1000ms", "1844674407 3709551615s 1000ms"] {
        assert!(parse_duration(text).is_err());
    }
}

#[test]
fn every_address_is_read_alike() {
    let other = PROXY.replace("2001:db8::1\"", "::ffff:10.0.0.1\"").replace(":443\"", ":443/TCP\"");
    assert_eq!(accept(&other), accept(&PROXY.replace("2001:db8::1\"", "10.0.0.1\"")));
}

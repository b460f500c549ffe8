//! Answers that depend on where the client is.

use crate::{maxmind::database, rig::*};

fn pools() -> [String; 4] {
    [("web", "10.0.0.1"), ("eu", "10.0.0.2"), ("de", "10.0.0.3"), ("west", "10.0.0.4")]
        .map(|(name, backend)| pool(name, &[backend], UNCHECKED))
}

#[track_caller]
fn assert_located(rig: &Rig, subnet: &str, scope: u8, address: &str) {
    let reply = rig.dig(&format!("{WWW} +subnet={subnet}"));
    reply.has(&format!("CLIENT-SUBNET: {subnet}/{scope}\n")).has(&format!("IN A {address}\n"));
}

#[test]
fn the_longest_prefix_chooses_the_pool_and_bounds_the_scope() {
    let settings = r#"regions.eu.prefixes = ["198.18.0.0/16", "127.0.0.7", "2001:db8:e::/48"]
        regions.de.prefixes = ["198.18.128.0/24"]
        names = [
            { name = "www.example.com", pool = "web", regions = { eu = "eu", de = "de" } },
            { name = "same.example.com", pool = "web" },
        ]"#;
    let rig = Rig::start(&config(settings, &pools()));
    assert_eq!(rig.short(WWW), ["10.0.0.1"]);
    assert_eq!(rig.short("-b 127.0.0.7 www.example.com"), ["10.0.0.2"]);
    assert_located(&rig, "198.18.128.0/24", 24, "10.0.0.3");
    assert_located(&rig, "198.18.1.0/24", 17, "10.0.0.2");
    assert_located(&rig, "198.19.1.0/24", 16, "10.0.0.1");
    assert_located(&rig, "2001:db8:e:100::/56", 48, "10.0.0.2");
    rig.dig("same.example.com +subnet=198.18.1.0/24").has("198.18.1.0/24/0");
    rig.dig("no.www.example.com +subnet=198.18.1.0/24").has("198.18.1.0/24/0");
    rig.dig("-b 127.0.0.7 www.example.com +subnet=0.0.0.0/0").has("0.0.0.0/0/0").has("A 10.0.0.2");

    // A region with no backend falls back to the name's own pool, and then to any other.
    rig.host.lodestone("backend drain eu 10.0.0.2");
    assert_located(&rig, "198.18.1.0/24", 17, "10.0.0.1");
    rig.host.lodestone("backend drain web 10.0.0.1");
    assert_located(&rig, "198.18.1.0/24", 17, "10.0.0.3");

    rig.host.write("deaf.toml", config(&format!("client_subnet = false\n{settings}"), &pools()));
    rig.host.lodestone("apply deaf.toml --prune");
    rig.dig("www.example.com +subnet=198.18.128.0/24").lacks("CLIENT-SUBNET").has("A 10.0.0.1");
}

#[test]
fn a_maxmind_database_places_clients_and_follows_its_file() {
    let host = host();
    let networks = [
        "198.18.0.0/20 EU FR",
        "198.18.16.0/22 EU DE BY",
        "198.18.32.0/24 NA US CA",
        "198.18.33.0/24 NA US NY",
        "198.18.64.0/18 EU AT",
        "2001:db8::/32 EU DE",
    ];
    host.write("world.mmdb", database(&networks));
    let settings = r#"geo_database = "world.mmdb"
        regions.eu.continents = "eu"
        regions.de.countries = "DE"
        regions.at.countries = "AT"
        regions.west = { subdivisions = "US-CA", prefixes = "198.18.8.0/21" }
        names = { name = "www.example.com", pool = "web", regions = { eu = "eu", de = "de", west = "west" } }"#;
    let rig = Rig::on(host, &config(settings, &pools()));
    assert_located(&rig, "198.18.1.0/24", 21, "10.0.0.2");
    assert_located(&rig, "198.18.9.0/24", 21, "10.0.0.4");
    assert_located(&rig, "198.18.17.0/24", 22, "10.0.0.3");
    assert_located(&rig, "198.18.32.0/24", 24, "10.0.0.4");
    assert_located(&rig, "198.18.33.0/24", 24, "10.0.0.1");
    assert_located(&rig, "198.18.65.0/24", 18, "10.0.0.2");
    assert_located(&rig, "198.18.40.0/24", 21, "10.0.0.1");
    assert_located(&rig, "2001:db8:1::/48", 32, "10.0.0.3");

    rig.host.write("world.mmdb", "half a download");
    rig.host.wait_for_status("it warns", |it| it.0["warnings"].to_string().contains("world.mmdb"));
    assert_located(&rig, "198.18.1.0/24", 21, "10.0.0.2");
    let refusal = rig.host.try_lodestone("upgrade");
    assert!(refusal.stderr.contains("dns.public.geo_database"), "{refusal:?}");

    rig.host.write("world.mmdb", database(&["198.18.0.0/15 EU DE"]));
    rig.wait_for_answer("www.example.com +subnet=198.18.1.0/24", &["10.0.0.3"]);
    assert_eq!(rig.host.status().0["warnings"].to_string(), "[]");
}

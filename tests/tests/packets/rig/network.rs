//! The addresses and config sections that the tests share.

use std::net::IpAddr;

pub use lb_tests::VIP;
use lb_tests::{DualStack, Family, LOOPBACK};
use lodestone::{config::Endpoint, plan::NextHop};

pub const BALANCER: DualStack = DualStack {
    v4: std::net::Ipv4Addr::new(10, 0, 1, 11),
    v6: std::net::Ipv6Addr::new(0xfd00, 1, 0, 0, 0, 0, 0, 11),
};
pub const BALANCER_MAC: [u8; 6] = [0x02, 0xb1, 0xb2, 0xb3, 0xb4, 0xb5];
pub const ROUTER_MAC: [u8; 6] = [0x06, 0xc1, 0xc2, 0xc3, 0xc4, 0xc5];

pub fn client(family: Family, number: u16) -> IpAddr {
    let [high, low] = number.to_be_bytes();
    match family {
        Family::V4 => [198, 18, high, low].into(),
        Family::V6 => [0x2001, 0xdb8, 0xc, 0, 0, 0, 1, number].into(),
    }
}

/// Its number is its last byte.
pub fn backend(family: Family, number: u8) -> IpAddr {
    match family {
        Family::V4 => [10, 0, 2, number].into(),
        Family::V6 => [0xfd00, 2, 0, 0, 0, 0, 0, number.into()].into(),
    }
}

/// An IPv4 backend.
pub fn endpoint(number: u8) -> Endpoint {
    backend(Family::V4, number).into()
}

pub fn family_of(ip: IpAddr) -> Family {
    if ip.is_ipv4() { Family::V4 } else { Family::V6 }
}

pub fn last_byte(ip: IpAddr) -> u8 {
    match ip {
        IpAddr::V4(ip) => ip.octets()[3],
        IpAddr::V6(ip) => ip.octets()[15],
    }
}

/// The way to a backend, unless a test sets another.
pub fn next_hop(backend: IpAddr) -> NextHop {
    NextHop {
        device: LOOPBACK,
        vlan: None,
        source_mac: BALANCER_MAC,
        destination_mac: [0x0a, 0xd1, 0xd2, 0xd3, 0xd4, last_byte(backend)],
        source: BALANCER.of(family_of(backend)),
        mtu: 1500,
        on_link: true,
    }
}

/// The service `sPORT`, on TCP and UDP of both VIPs.
pub fn service(port: u16, pool: &str, more: &str) -> String {
    service_in(&Family::BOTH, port, pool, more)
}

/// `pool` is a name, or a split in braces.
pub fn service_in(families: &[Family], port: u16, pool: &str, more: &str) -> String {
    let listen = families.iter().flat_map(|&family| {
        ["tcp", "udp"].map(|protocol| format!("{}/{protocol}", VIP.port(family, port)))
    });
    let listen: Vec<_> = listen.collect();
    let pool = if pool.starts_with('{') { pool.to_owned() } else { format!("{pool:?}") };
    format!("[service.s{port}]\nlisten = {listen:?}\npool = {pool}\n{more}\n")
}

/// A pool of IPv4 backends.
pub fn pool(name: &str, backends: &[u8], more: &str) -> String {
    pool_in(Family::V4, name, backends, more)
}

pub fn pool_in(family: Family, name: &str, backends: &[u8], more: &str) -> String {
    let backends = backends.iter().map(|&number| format!("'{}'", backend(family, number)));
    pool_of(name, backends, more)
}

/// `backends` are TOML values. The table is small, because tests build many.
pub fn pool_of(name: &str, backends: impl IntoIterator<Item = String>, more: &str) -> String {
    let backends = backends.into_iter().collect::<Vec<_>>().join(", ");
    let size = if more.contains("table_size") { "" } else { "table_size = 1021" };
    format!("[pool.{name}]\nbackends = [{backends}]\n{size}\n{more}\n")
}

/// A service on port 80, and its pool `web`.
pub fn web(backends: &[u8]) -> String {
    service(80, "web", "") + &pool("web", backends, "")
}

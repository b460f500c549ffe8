use std::net::Ipv4Addr;

use super::*;
use crate::config::limits::*;

/// Services of one listen each, nested as deeply as can be, and pools of these sizes.
pub fn large(listens: usize, pools: &[usize]) -> String {
    let mut text = NODE.to_owned();
    for n in 0..listens {
        let (last, pool) = (n + 1, n % pools.len());
        text += &format!("[service.s{n}]\nlisten = '192.0.2.10:1-{last}/tcp'\npool = 'p{pool}'\n");
    }
    for (n, size) in pools.iter().enumerate() {
        let backends = (0..*size as u32).map(|n| format!("'{}',", Ipv4Addr::from(0x0a00_0001 + n)));
        text += &format!("[pool.p{n}]\nbackends = [{}]\n", backends.collect::<String>());
    }
    text
}

#[test]
fn a_config_at_every_limit_is_accepted() {
    let mut pools = vec![27; POOLS];
    pools[0] = BACKENDS_IN_POOL;
    pools[1] += BACKENDS - pools.iter().sum::<usize>();
    let config = accept(&large(LISTENS, &pools));
    assert_eq!(port_map(&config.services).values().flatten().count(), 16_384);
    assert_eq!(config.pools.len(), 1024);
    assert_eq!(config.pools.values().map(|pool| pool.backends.len()).sum::<usize>(), 32_000);
}

#[test]
fn one_more_than_a_limit_is_refused_briefly() {
    let listens = (1..=LISTENS).map(|port| format!("'192.0.2.11:{port}/tcp',")).collect::<String>();
    for (text, says) in [
        (
            large(1, &[1]) + &format!("[service.more]\npool = 'p0'\nlisten = [{listens}]"),
            "16385 listens",
        ),
        (large(1, &[0; POOLS + 1]), "1025 pools"),
        (large(1, &[BACKENDS_IN_POOL + 1]), "4097 backends in one pool"),
        (large(1, &[4000, 4000, 4000, 4000, 4000, 4000, 4000, 4000, 1]), "32001 backends in all"),
        ("#".repeat(FILE_BYTES + 1), "16 MiB"),
        (format!("{NODE}xdp_mode = '{}'", "x".repeat(100_000)), "lb.toml:3:12"),
        (format!("a = {}", "[".repeat(100_000)), "invalid TOML"),
    ] {
        let report = refuse(&text).to_string();
        assert!(report.contains(says) && report.len() < 1000, "{report}");
    }
    assert!(load("/dev/zero".as_ref()).unwrap_err().to_string().contains("16 MiB"));
}

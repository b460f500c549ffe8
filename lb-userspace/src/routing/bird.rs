//! bird.conf, for BIRD 2.

use std::fmt::Write;

use anyhow::Result;

use super::{Bgp, Family, MISSES};
use crate::{config::Config, net::Holder};

/// It names no VIP, so it stays right when they change.
pub fn bird(config: &Config, bgp: &Bgp) -> Result<String> {
    bgp.vips(config)?;
    let Bgp { local_as, peer_as, .. } = bgp;
    let (table, interval) = (config.node.route_table, bgp.interval.as_millis());
    let protocol = Holder::Balancer as u8;
    let mut text = String::from("# Exports the VIPs that Lodestone can serve.\nlog syslog all;\n");
    if let Some(id) = bgp.router_id {
        writeln!(text, "router id {id};")?;
    }
    write!(
        text,
        r#"
protocol device {{}}

protocol bfd {{
    interface "*" {{ interval {interval} ms; multiplier {MISSES}; }};
}}
"#
    )?;
    for version in bgp.families().into_iter().map(Family::version) {
        write!(
            text,
            "
ipv{version} table lodestone{version};

protocol kernel lodestone_vips{version} {{
    kernel table {table};
    learn;
    ipv{version} {{
        table lodestone{version};
        import where krt_source = {protocol};
        export none;
    }};
}}
"
        )?;
    }
    for (number, &peer) in (1..).zip(&bgp.peers) {
        let version = Family::of(peer).version();
        write!(
            text,
            "
protocol bgp lodestone_peer{number} {{
    local as {local_as};
    neighbor {peer} as {peer_as};
    direct;
    bfd on;
    # A restart must withdraw the VIPs, since it may be the whole host's.
    graceful restart off;
    long lived graceful restart off;
    connect delay time 1;
    connect retry time 5;
    error wait time 1, 30;
    ipv{version} {{
        table lodestone{version};
        import none;
        export all;
        next hop self;
    }};
}}
"
        )?;
    }
    Ok(text)
}

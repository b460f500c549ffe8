//! frr.conf, for FRR 8.4 and later.

use std::{collections::BTreeSet, fmt::Write, net::IpAddr};

use anyhow::{Result, ensure};

use super::{Bgp, Family, MISSES};
use crate::config::Config;

const MAIN_TABLE: u8 = libc::RT_TABLE_MAIN;
const LAST_IMPORTABLE_TABLE: u8 = 252;

/// FRR cannot tell Lodestone's routes from others, so a prefix list names the VIPs.
pub fn frr(config: &Config, bgp: &Bgp) -> Result<String> {
    let (vips, table) = (bgp.vips(config)?, config.node.route_table);
    let mut text = String::from(
        "! Exports the VIPs that Lodestone can serve. Needs bgpd and bfdd in /etc/frr/daemons.\n",
    );
    let source = if table == MAIN_TABLE {
        "kernel".into()
    } else {
        ensure!(
            table <= LAST_IMPORTABLE_TABLE && vips.iter().all(IpAddr::is_ipv4),
            "FRR cannot import these VIPs from kernel table {table}: it takes only IPv4 routes, \
             from tables up to {LAST_IMPORTABLE_TABLE}. Set route_table = {MAIN_TABLE} under \
             [node], which is the main table"
        );
        writeln!(text, "ip import-table {table}\n!")?;
        format!("table {table}")
    };
    let families = vips.iter().copied().map(Family::of).collect();
    write_filters(&mut text, &vips, &families)?;
    write_sessions(&mut text, bgp)?;
    for family in families {
        let version = family.version();
        writeln!(text, " address-family ipv{version} unicast")?;
        writeln!(text, "  redistribute {source} route-map lodestone-vips{version}")?;
        for peer in bgp.peers.iter().filter(|peer| Family::of(**peer) == family) {
            writeln!(text, "  neighbor {peer} activate")?;
            writeln!(text, "  neighbor {peer} route-map lodestone-nothing in")?;
            writeln!(text, "  neighbor {peer} route-map lodestone-vips{version} out")?;
        }
        writeln!(text, " exit-address-family")?;
    }
    Ok(text + "exit\n")
}

fn write_filters(
    text: &mut String,
    vips: &BTreeSet<IpAddr>,
    families: &BTreeSet<Family>,
) -> Result<()> {
    for &family in families {
        let (name, bits) = (format!("lodestone-vips{}", family.version()), family.host_bits());
        let ip = if family == Family::V4 { "ip" } else { "ipv6" };
        for (number, vip) in (1..).zip(vips.iter().filter(|vip| Family::of(**vip) == family)) {
            writeln!(text, "{ip} prefix-list {name} seq {number} permit {vip}/{bits}")?;
        }
        writeln!(text, "route-map {name} permit 10")?;
        writeln!(text, " match {ip} address prefix-list {name}\nexit\n!")?;
    }
    Ok(writeln!(text, "route-map lodestone-nothing deny 10\nexit\n!")?)
}

fn write_sessions(text: &mut String, bgp: &Bgp) -> Result<()> {
    let Bgp { local_as, peer_as, .. } = bgp;
    let interval = bgp.interval.as_millis();
    write!(
        text,
        "bfd
 profile lodestone
  receive-interval {interval}
  transmit-interval {interval}
  detect-multiplier {MISSES}
 exit
exit
!
router bgp {local_as}
 no bgp default ipv4-unicast
 bgp graceful-restart-disable
"
    )?;
    if let Some(id) = bgp.router_id {
        writeln!(text, " bgp router-id {id}")?;
    }
    for peer in &bgp.peers {
        writeln!(text, " neighbor {peer} remote-as {peer_as}")?;
        writeln!(text, " neighbor {peer} timers connect 5")?;
        writeln!(text, " neighbor {peer} bfd")?;
        writeln!(text, " neighbor {peer} bfd profile lodestone")?;
    }
    Ok(())
}

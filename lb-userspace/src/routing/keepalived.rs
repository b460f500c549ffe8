//! keepalived.conf, for keepalived 2.

use std::{collections::BTreeSet, fmt::Write, net::IpAddr, path::PathBuf, time::Duration};

use anyhow::{Context, Result, bail, ensure};

use super::{Family, vips};
use crate::config::{Announce, Config};

/// What the config cannot know about VRRP.
#[derive(Clone, Debug)]
pub struct Vrrp {
    pub id: u8,
    pub priority: u8,
    /// By default, the first of `node.interfaces`.
    pub interface: Option<String>,
    /// Advertisements go to these, or else by multicast.
    pub peers: BTreeSet<IpAddr>,
    /// Between advertisements.
    pub interval: Duration,
    /// How long the balancer may be unready, as it is in a restart, and keep the VIPs.
    pub grace: Duration,
    /// The `lodestone` binary and the daemon's socket, as absolute paths.
    pub program: PathBuf,
    pub socket: PathBuf,
}

/// One instance holds every VIP, so they move together and need only one VRRP id.
pub fn keepalived(config: &Config, vrrp: &Vrrp) -> Result<String> {
    let Vrrp { id, priority, .. } = vrrp;
    let vips = held_vips(config)?;
    let advertised = advertised_vip(&vips, &vrrp.peers)?;
    let interface = plain("the interface", interface(config, vrrp)?)?;
    let program = plain("--program", &vrrp.program.to_string_lossy())?;
    let socket = plain("--socket", &vrrp.socket.to_string_lossy())?;
    // Else one dead service would take every VIP from both balancers.
    let any = if config.services.len() > 1 { " --any" } else { "" };
    // The first failure starts the grace, and each further one is a second later.
    let fall = vrrp.grace.as_secs_f64().ceil() as u32 + 1;
    let interval = vrrp.interval.as_secs_f64();
    let mut text = format!(
        r#"# Holds the VIPs on one of the balancers that are ready.
global_defs {{
    enable_script_security
    script_user root
}}

vrrp_script lodestone_ready_{id} {{
    script "{program} ready{any} --socket {socket}"
    interval 1
    timeout 1
    rise 1
    fall {fall}
    weight 0
    init_fail
}}

vrrp_instance lodestone_{id} {{
    version 3
    interface {interface}
    virtual_router_id {id}
    priority {priority}
    advert_int {interval:.2}
    # A balancer that comes back does not move the VIPs a second time.
    state BACKUP
    nopreempt
    garp_master_refresh 60
"#
    );
    write_list(&mut text, "track_script", [format!("lodestone_ready_{id}")])?;
    write_list(&mut text, "unicast_peer", vrrp.peers.iter().map(IpAddr::to_string))?;
    write_list(&mut text, "virtual_ipaddress", [address(advertised)])?;
    // These stay out of the advertisements, which both balancers must agree on.
    let others = vips.into_iter().filter(|vip| *vip != advertised);
    write_list(&mut text, "virtual_ipaddress_excluded", others.map(address))?;
    Ok(text + "}\n")
}

fn held_vips(config: &Config) -> Result<BTreeSet<IpAddr>> {
    let held = vips(config, Announce::None);
    let mut services = config.services.iter();
    if let Some((name, _)) = services.find(|(_, service)| service.announce == Announce::Address) {
        bail!(
            "service.{name} has announce = \"address\", so both balancers would hold its VIP; \
             remove that line, and keepalived holds it"
        );
    }
    ensure!(
        !held.is_empty(),
        "no service leaves its VIP to keepalived; add one, or remove `announce` from one"
    );
    Ok(held)
}

/// Its family is that of the advertisements.
fn advertised_vip(vips: &BTreeSet<IpAddr>, peers: &BTreeSet<IpAddr>) -> Result<IpAddr> {
    let suits = |vip: &IpAddr| peers.iter().all(|peer| peer.is_ipv4() == vip.is_ipv4());
    vips.iter().copied().find(suits).context(
        "every --peer must be of one address family, and one that a VIP has; name each peer once",
    )
}

fn interface<'a>(config: &'a Config, vrrp: &Vrrp) -> Result<&'a String> {
    let names = &config.node.interfaces;
    let is_wanted = |name: &&String| vrrp.interface.as_ref().is_none_or(|wanted| wanted == *name);
    names.iter().find(is_wanted).with_context(|| {
        format!("--interface must be one of node.interfaces: {}", names.join(", "))
    })
}

fn address(vip: IpAddr) -> String {
    // A deprecated address is never chosen as a source.
    let lifetime = if vip.is_ipv6() { " preferred_lft 0" } else { "" };
    format!("{vip}/{}{lifetime}", Family::of(vip).host_bits())
}

fn write_list(
    text: &mut String,
    name: &str,
    items: impl IntoIterator<Item = String>,
) -> Result<()> {
    let lines: String = items.into_iter().map(|item| format!("        {item}\n")).collect();
    if !lines.is_empty() {
        writeln!(text, "    {name} {{\n{lines}    }}")?;
    }
    Ok(())
}

fn plain(what: &str, text: &str) -> Result<String> {
    match text.chars().find(|&letter| !letter.is_alphanumeric() && !"/._-+@".contains(letter)) {
        Some(letter) => bail!(
            "{what} {text:?} holds {letter:?}, which keepalived may take as syntax; use a name \
             of letters, digits and /._-+@"
        ),
        None => Ok(text.into()),
    }
}

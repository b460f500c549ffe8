//! The commands that make a backend of a stock Linux host, with no agent.

use std::{collections::BTreeSet, net::IpAddr};

use lb_common::wire::{FOU_IPV4_PORT, FOU_IPV6_PORT, GUE_PORT, protocol};

use super::{rules, sysctl};
use crate::config::{Config, Forward};

const MTU: u32 = 1500;
/// Holds a copy of the main routes with a lower MSS.
const TABLE: u32 = 6080;
/// Just before the main table's.
const RULE_PRIORITY: u32 = 32_000;

/// A shell script, one command to a line. It does not depend on the host that prints it.
pub fn print(config: &Config) -> String {
    let script = Script {
        vips: rules::vips(config),
        modes: rules::services(config).map(|service| service.forward).collect(),
        mentions_ipv6: mentions_ipv6(config),
    };
    if script.vips.is_empty() {
        return "# No service here needs anything of its backends.\n".into();
    }
    let sections = [
        ("Hold the VIPs, without answering for them or sending from them.", script.hold()),
        (
            "Unwrap. These take tunnels from any sender, so let only the balancers reach them.",
            script.unwrap(),
        ),
        (
            "Advertise an MSS that leaves room for the tunnel at MTU 1500. Repeat the last\n\
             # line of each family whenever the host's routes change.",
            script.lower_mss(),
        ),
    ];
    let sections = sections.iter().filter(|(_, commands)| !commands.is_empty());
    let sections =
        sections.map(|(purpose, commands)| format!("# {purpose}\n{}\n", commands.join("\n")));
    sections.collect::<Vec<_>>().join("\n")
}

struct Script {
    vips: BTreeSet<IpAddr>,
    modes: BTreeSet<Forward>,
    /// If not, the host may have no IPv6 at all.
    mentions_ipv6: bool,
}

impl Script {
    fn hold(&self) -> Vec<String> {
        let mut commands = Vec::new();
        if self.first_vip(false).is_some() {
            commands.push(set(sysctl::ARP_IGNORE, 1));
            commands.push(set(sysctl::ARP_ANNOUNCE, 2));
        }
        commands.extend(self.vips.iter().map(|&vip| add_address(vip, "lo")));
        commands
    }

    fn unwrap(&self) -> Vec<String> {
        let mut commands = Vec::new();
        if self.uses(&[Forward::Gue, Forward::Fou, Forward::Ipip]) {
            if self.first_vip(false).is_some() {
                commands.extend(self.device("ipip"));
            }
            if self.first_vip(true).is_some() {
                // Only the module's own device takes packets between any two addresses.
                commands.push("ip link show sit0 >/dev/null 2>&1 || modprobe sit".into());
                commands.push("ip link set sit0 up".into());
            }
            if self.mentions_ipv6 {
                commands.extend(self.device("ip6tnl"));
            }
        }
        if self.uses(&[Forward::Gre]) {
            commands.extend(self.device("gre"));
            if self.mentions_ipv6 {
                commands.extend(self.device("ip6gre"));
            }
        }
        if self.uses(&[Forward::Gue, Forward::Fou]) {
            commands.push("ip fou show >/dev/null 2>&1 || modprobe fou".into());
        }
        let fou = self.uses(&[Forward::Fou]);
        for (is_used, port, holds) in [
            (self.uses(&[Forward::Gue]), GUE_PORT, "gue".to_owned()),
            (
                fou && self.first_vip(false).is_some(),
                FOU_IPV4_PORT,
                format!("ipproto {}", protocol::IPV4),
            ),
            (
                fou && self.first_vip(true).is_some(),
                FOU_IPV6_PORT,
                format!("ipproto {}", protocol::IPV6),
            ),
        ] {
            if is_used {
                commands.push(format!("ip fou add port {port} {holds}"));
                commands.extend(
                    self.mentions_ipv6.then(|| format!("ip fou add port {port} {holds} -6")),
                );
            }
        }
        commands
    }

    fn device(&self, kind: &str) -> Vec<String> {
        let name = format!("lb-{kind}");
        let mut commands = vec![format!("ip link add name {name} up type {kind} external")];
        if let Some(vip) = self.first_vip(false) {
            // Loose filtering overrides a strict `all`, but only on a device with an address.
            commands.push(add_address(vip, &name));
            commands.push(set(&format!("net/ipv4/conf/{name}/rp_filter"), 2));
        }
        commands
    }

    fn lower_mss(&self) -> Vec<String> {
        let overheads = self.modes.iter().map(|mode| mode.overhead(self.mentions_ipv6));
        let Some(overhead) = overheads.max().filter(|&bytes| bytes > 0) else { return Vec::new() };
        let mut commands = Vec::new();
        for (ipv6, ip) in [(false, "ip -4"), (true, "ip -6")] {
            if self.first_vip(ipv6).is_none() {
                continue;
            }
            for vip in self.vips.iter().filter(|vip| vip.is_ipv6() == ipv6) {
                commands.push(format!(
                    "{ip} rule add from {vip} priority {RULE_PRIORITY} table {TABLE}"
                ));
            }
            let mss = rules::largest_segment(MTU - overhead, ipv6);
            // `show` prints some things that `replace` does not take.
            commands.push(format!(
                "{ip} -oneline route show | sed -E 's/\\\\| (dead|linkdown|(rt_)?offload|(expires|nhid|error|advmss) [^ ]+)//g; \
                 s/^/route replace table {TABLE} advmss {mss} /' | {ip} -batch -"
            ));
        }
        commands
    }

    fn uses(&self, any_of: &[Forward]) -> bool {
        any_of.iter().any(|mode| self.modes.contains(mode))
    }

    fn first_vip(&self, ipv6: bool) -> Option<IpAddr> {
        self.vips.iter().copied().find(|vip| vip.is_ipv6() == ipv6)
    }
}

fn mentions_ipv6(config: &Config) -> bool {
    let backends = config.pools.values().flat_map(|pool| &pool.backends);
    let backends = backends.filter_map(|backend| backend.address.endpoint()).map(|it| it.ip);
    let balancers = config.fleet.balancers.iter().map(|prefix| prefix.addr());
    rules::vips(config).into_iter().chain(backends).chain(balancers).any(|ip| ip.is_ipv6())
}

pub fn add_address(vip: IpAddr, device: &str) -> String {
    match vip {
        IpAddr::V4(_) => format!("ip address replace {vip}/32 dev {device} scope host"),
        IpAddr::V6(_) => {
            format!("ip address replace {vip}/128 dev {device} preferred_lft 0 nodad noprefixroute")
        }
    }
}

fn set(path: &str, value: i32) -> String {
    format!("sysctl -w {}={value}", path.replace('/', "."))
}

//! Walks a made-up packet through the host's nftables rules, which hold those of iptables-nft too.
//!
//! Where the fate hangs on something unknown, such as the client's address, it says so.

use std::{fmt::Display, fs, net::IpAddr, process::Command, sync::OnceLock};

use ipnet::IpNet;
use lb_common::wire::protocol;
use serde_json::Value;

use super::Findings;

/// nftables itself allows no deeper jumps.
const DEEPEST: u8 = 16;
/// Chains that jump to each other could otherwise take exponential time.
const MOST_RULES: u32 = 1_000_000;
const INWARD: &[&str] = &["prerouting", "input"];
const OUTWARD: &[&str] = &["output", "postrouting"];

pub struct Firewall {
    items: &'static [Value],
    has_dnat: bool,
}

/// What is `None` is unknown.
#[derive(Clone, Copy, Default)]
pub struct Packet<'a> {
    pub is_leaving: bool,
    pub is_reply: bool,
    pub device: Option<&'a str>,
    pub ipv6: bool,
    pub destination: Option<IpAddr>,
    pub protocol: u8,
    pub port: Option<u16>,
}

/// How a walk through a chain ends on the path that is certain.
enum End {
    Accept,
    Drop(String),
    Return,
}

struct Walk<'a> {
    firewall: &'a Firewall,
    packet: &'a Packet<'a>,
    /// A base chain, which names the table.
    base: &'a Value,
    rules_left: u32,
    /// The first rules that might have accepted or dropped it.
    may_accept: Option<String>,
    may_drop: Option<String>,
}

impl<'a> Packet<'a> {
    pub fn arriving(device: &'a str, ipv6: bool, protocol: u8, port: Option<u16>) -> Self {
        Self { device: Some(device), ipv6, protocol, port, ..Self::default() }
    }

    pub fn leaving(device: &'a str) -> Self {
        Self { is_leaving: true, ..Self::arriving(device, false, protocol::TCP, None) }
    }

    pub fn reply(device: &'a str) -> Self {
        Self { is_reply: true, ..Self::arriving(device, false, protocol::TCP, None) }
    }

    /// A rule that lets it through.
    fn rule(&self) -> String {
        let device = if self.is_leaving { "oifname" } else { "iifname" };
        match (self.port, self.protocol) {
            _ if self.is_leaving || self.is_reply => format!("{device} \"lodestone*\""),
            (Some(port), protocol::TCP) => format!("tcp dport {port}"),
            (Some(port), _) => format!("udp dport {port}"),
            (None, number) => match self.destination {
                Some(IpAddr::V4(vip)) => format!("ip daddr {vip}"),
                Some(IpAddr::V6(vip)) => format!("ip6 daddr {vip}"),
                None => format!("meta l4proto {number}"),
            },
        }
    }
}

impl Firewall {
    /// Notes what cannot be read.
    pub fn read(findings: &mut Findings) -> Option<Self> {
        let has_tables =
            |file| fs::read(format!("/proc/thread-self/net/{file}")).is_ok_and(|it| !it.is_empty());
        if has_tables("ip_tables_names") || has_tables("ip6_tables_names") {
            let about = findings.about("firewall", "iptables-legacy");
            about.not_checked("its tables are in use", "read `iptables-legacy-save`");
        }
        let rules = ruleset().inspect_err(|why| {
            let how = "install nftables, and use sudo";
            findings.about("firewall", "nftables").not_checked(why, how);
        });
        rules.ok().map(|items| Self { items, has_dnat: Self::translates() })
    }

    /// Whether some rule changes packets' destinations.
    pub fn translates() -> bool {
        let rules = ruleset().unwrap_or_default().iter();
        rules.flat_map(|item| list(&item["rule"]["expr"])).any(|step| {
            ["dnat", "redirect", "tproxy"].iter().any(|&verb| {
                step.get(verb).is_some() || text(&step["xt"]["name"]).eq_ignore_ascii_case(verb)
            })
        })
    }

    pub fn judge(&self, packet: &Packet, subject: impl Display, findings: &mut Findings) {
        let hooks = if packet.is_leaving { OUTWARD } else { INWARD };
        let families = ["inet", if packet.ipv6 { "ip6" } else { "ip" }];
        let chains = self.items.iter().map(|item| &item["chain"]).filter(|chain| {
            hooks.contains(&text(&chain["hook"])) && families.contains(&text(&chain["family"]))
        });
        let (about, mut doubt) = (findings.about("firewall", subject), None);
        for base in chains {
            let [family, table, name] = ["family", "table", "name"].map(|key| text(&base[key]));
            let mut walk = Walk {
                firewall: self,
                packet,
                base,
                rules_left: MOST_RULES,
                may_accept: None,
                may_drop: None,
            };
            let dropper = match walk.chain(name, 0) {
                End::Drop(rule) => Some(rule),
                End::Return if base["policy"] == "drop" => {
                    Some(format!("the policy of {family} {table} {name}"))
                }
                _ => None,
            };
            // After DNAT it has another port, or is forwarded instead.
            let may_be_led_away =
                base["hook"] == "input" && packet.destination.is_some() && self.has_dnat;
            let may_accept = walk.may_accept.or(may_be_led_away.then(|| "a DNAT rule".into()));
            match (dropper, may_accept) {
                (Some(dropper), None) => {
                    let rule = packet.rule();
                    let fix =
                        format!("run `nft insert rule {family} {table} {name} '{rule} accept'`");
                    return about.fault(format!("{dropper} drops it"), fix);
                }
                (Some(dropper), Some(rule)) => {
                    doubt = Some(format!("{dropper} drops it, unless {rule} matches"));
                }
                (None, _) => doubt = doubt.or(walk.may_drop.map(|it| format!("{it} may drop it"))),
            }
        }
        match doubt {
            Some(doubt) => about.not_checked(doubt, "read `nft -a list ruleset`"),
            None => about.ok("no nftables rule drops it"),
        }
    }
}

impl<'a> Walk<'a> {
    fn chain(&mut self, name: &str, depth: u8) -> End {
        for rule in self.in_table("rule").filter(|rule| rule["chain"] == name) {
            let [family, table] = ["family", "table"].map(|key| text(&rule[key]));
            let place = || format!("rule {} of {family} {table} {name}", rule["handle"]);
            if depth > DEEPEST || self.rules_left == 0 {
                self.doubt(true, true, place);
                break;
            }
            self.rules_left -= 1;
            let mut is_certain = true;
            for (verb, value) in list(&rule["expr"]).filter_map(|it| it.as_object()?.iter().next())
            {
                let end = match &**verb {
                    "match" => match self.matches(value) {
                        Some(false) => break,
                        known => {
                            is_certain &= known.is_some();
                            continue;
                        }
                    },
                    "accept" => End::Accept,
                    "drop" | "reject" => End::Drop(place()),
                    "xt" if value["name"] == "REJECT" => End::Drop(place()),
                    "return" => End::Return,
                    "jump" | "goto" => match self.chain(text(&value["target"]), depth + 1) {
                        End::Return if verb == "jump" => break,
                        end => end,
                    },
                    "vmap" | "queue" => {
                        self.doubt(true, true, place);
                        break;
                    }
                    "xt" if value["name"] == "comment" => continue,
                    "xt" | "limit" | "quota" | "meter" | "ct count" => {
                        is_certain = false;
                        continue;
                    }
                    _ => continue,
                };
                match end {
                    _ if is_certain => return end,
                    End::Drop(_) => self.doubt(false, true, place),
                    End::Accept => self.doubt(true, false, place),
                    End::Return => self.doubt(true, self.base["policy"] == "drop", place),
                }
                break;
            }
        }
        End::Return
    }

    fn doubt(&mut self, may_accept: bool, may_drop: bool, place: impl Fn() -> String) {
        if may_accept {
            self.may_accept.get_or_insert_with(&place);
        }
        if may_drop {
            self.may_drop.get_or_insert_with(&place);
        }
    }

    /// `None` if it cannot be known.
    fn matches(&self, test: &Value) -> Option<bool> {
        let (packet, left) = (self.packet, &test["left"]);
        let (header, field) = (text(&left["payload"]["protocol"]), text(&left["payload"]["field"]));
        let family = if packet.ipv6 { "ip6" } else { "ip" };
        let transport = match packet.protocol {
            protocol::TCP => "tcp",
            protocol::UDP => "udp",
            protocol::GRE => "gre",
            protocol::IPV4 => "ipencap",
            _ => "ipv6",
        };
        if !["", "th", "ether", family, transport].contains(&header) {
            return Some(false);
        }
        let key = [field, text(&left["meta"]["key"]), text(&left["ct"]["key"])].concat();
        let device = if packet.is_leaving { ["oif", "oifname"] } else { ["iif", "iifname"] };
        let is = |right: &Value| match &*key {
            "dport" => number_is(packet.port?.into(), right),
            "daddr" if header == family => address_is(packet.destination?, right),
            "l4proto" | "protocol" | "nexthdr" if header == family || key == "l4proto" => {
                Some(right == transport || right == packet.protocol)
            }
            "nfproto" => Some(right == if packet.ipv6 { "ipv6" } else { "ipv4" }),
            "state" => Some(right == if packet.is_reply { "established" } else { "new" }),
            key if device.contains(&key) => match (packet.device, right.as_str()?) {
                (None, "lo") => Some(false),
                (own, name) => Some(match name.strip_suffix('*') {
                    Some(start) => own?.starts_with(start),
                    None => own? == name,
                }),
            },
            _ => None,
        };
        let is_any = self
            .members(&test["right"])?
            .into_iter()
            .try_fold(false, |is_any, member| Some(is_any || is(member)?))?;
        match text(&test["op"]) {
            "==" | "in" => Some(is_any),
            "!=" => Some(!is_any),
            _ => None,
        }
    }

    fn members(&self, right: &'a Value) -> Option<Vec<&'a Value>> {
        Some(match (right, text(right).strip_prefix('@')) {
            (_, Some(name)) => {
                list(&self.in_table("set").find(|it| it["name"] == name)?["elem"]).collect()
            }
            (Value::Array(members), _) => members.iter().collect(),
            _ if right["set"].is_array() => list(&right["set"]).collect(),
            _ => vec![right],
        })
    }

    fn in_table(&self, kind: &'static str) -> impl Iterator<Item = &'a Value> + use<'a> {
        let (items, base) = (self.firewall.items.iter().map(move |item| &item[kind]), self.base);
        items.filter(move |it| it["table"] == base["table"] && it["family"] == base["family"])
    }
}

fn ruleset() -> Result<&'static [Value], &'static String> {
    static RULESET: OnceLock<Result<Vec<Value>, String>> = OnceLock::new();
    let read = || {
        let output = Command::new("nft").args(["--json", "list", "ruleset"]).output();
        let output = output.map_err(|error| format!("cannot run nft: {error}"))?;
        let mut listing: Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
        match listing.get_mut("nftables").map(Value::take) {
            Some(Value::Array(items)) if output.status.success() => Ok(items),
            _ => Err(format!("nft failed: {}", String::from_utf8_lossy(&output.stderr).trim())),
        }
    };
    RULESET.get_or_init(read).as_deref()
}

fn number_is(number: u64, right: &Value) -> Option<bool> {
    let [first, last] = [0, 1].map(|end| right["range"][end].as_u64().or(right.as_u64()));
    Some((first?..=last?).contains(&number))
}

fn address_is(ip: IpAddr, right: &Value) -> Option<bool> {
    let address = |value: &Value| text(value).parse::<IpAddr>().ok();
    if let Some(length) = right["prefix"]["len"].as_u64() {
        let prefix = IpNet::new(address(&right["prefix"]["addr"])?, length as u8).ok()?;
        return Some(prefix.contains(&ip));
    }
    let [first, last] = [0, 1].map(|end| address(&right["range"][end]).or(address(right)));
    Some((first?..=last?).contains(&ip))
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

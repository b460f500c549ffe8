//! A site with one backend whose agent runs, and ways to put packets to that agent.

use std::{
    collections::BTreeMap,
    io::Read,
    net::{IpAddr, SocketAddr},
};

use aya::{
    TestRun, TestRunOptions,
    programs::{SchedClassifier, loaded_programs},
};
use lb_tests::{DEADLINE, Family, Host, Machine, Process, Site, VIP};
use lodestone::agent::{self, Settings};
use socket2::{Domain, Protocol, Socket, Type};

use crate::craft::{self, ACK, LAST_TRY, SYN, Wrap};

pub const READY: &str = "this host is a backend";

pub struct Rig {
    pub agent: Process,
    pub site: Site,
}

/// What a program did with a frame.
#[derive(Debug, PartialEq)]
pub enum Fate {
    Passed(Vec<u8>),
    Sent(Vec<u8>),
    Dropped,
}

pub struct Program(SchedClassifier);

/// A TCP client that sends only what it is told to.
pub struct Puppet<'a> {
    rig: &'a Rig,
    replies: Socket,
    pub address: SocketAddr,
    pub vip: SocketAddr,
}

impl Rig {
    pub fn new() -> Self {
        let site = Site::builder().backends(1).build();
        let config = config(&site);
        Self::with(site, &config)
    }

    pub fn with(site: Site, config: &str) -> Self {
        Self { agent: start(&site.backends[0], config), site }
    }

    pub fn backend(&self) -> &Machine {
        &self.site.backends[0]
    }

    /// `inner` as the balancer would send it.
    pub fn wrapped(&self, wrap: Wrap, outer: Family, inner: &[u8]) -> Vec<u8> {
        wrap.around(inner, self.site.balancer().ip.of(outer), self.backend().ip.of(outer))
    }

    /// Sends `inner` over the wire, from the balancer's host.
    pub fn send(&self, wrap: Wrap, outer: Family, inner: &[u8]) {
        send_raw(
            self.site.balancer(),
            &self.wrapped(wrap, outer, inner),
            self.backend().ip.of(outer),
        );
    }

    /// The program at `ingress` or `egress` of the backend's interface.
    pub fn program(&self, direction: &str) -> Program {
        let id = program_id(self.backend(), "eth0", direction).expect("a filter");
        let info = loaded_programs().flatten().find(|info| info.id() == id).unwrap();
        Program(SchedClassifier::from_program_info(info, "agent".into()).unwrap())
    }

    pub fn run(&self, packet: &[u8]) -> Fate {
        let program = self.program("ingress");
        self.backend().run(|| program.run(&craft::frame(packet)))
    }

    pub fn counters(&self) -> BTreeMap<&'static str, u64> {
        counters(self.backend())
    }

    /// Its host ignores the replies, so as not to reset them.
    pub fn puppet(&self, family: Family, port: u16) -> Puppet<'_> {
        let client = &self.site.client;
        client.sh(&format!(
            "nft 'add table inet puppet
             add chain inet puppet out {{ type filter hook output priority 0; }}
             add rule inet puppet out tcp sport {port} drop'"
        ));
        let address = client.ip.port(family, port);
        let replies = raw_socket(client, address.ip(), Protocol::TCP);
        replies.set_read_timeout(Some(DEADLINE)).unwrap();
        Puppet { rig: self, replies, address, vip: VIP.port(family, 80) }
    }
}

impl Program {
    /// Call it inside the backend, whose sockets the program then sees.
    pub fn run(&self, frame: &[u8]) -> Fate {
        let mut out = vec![0; frame.len() + 256];
        let options =
            TestRunOptions { data_in: Some(frame), data_out: Some(&mut out), ..Default::default() };
        let result = self.0.test_run(options).unwrap();
        out.truncate(result.data_size_out as usize);
        match result.return_value as i32 {
            -1 => Fate::Passed(out),
            2 => Fate::Dropped,
            7 => Fate::Sent(out),
            other => panic!("the verdict {other}"),
        }
    }
}

impl Puppet<'_> {
    pub const SEQUENCE: u32 = 1000;

    /// Sends a SYN, and returns the acknowledgement that the answer calls for.
    pub fn open(&self) -> u32 {
        self.deliver(&craft::tcp(self.address, self.vip, SYN, Self::SEQUENCE - 1, 0));
        self.wait_for(SYN)
    }

    /// Opens a connection and finishes the handshake.
    pub fn connect(&self) -> u32 {
        let ack = self.open();
        self.deliver(&self.segment(ACK, ack));
        ack
    }

    pub fn segment(&self, flags: u8, ack: u32) -> Vec<u8> {
        craft::tcp(self.address, self.vip, flags, Self::SEQUENCE, ack)
    }

    pub fn deliver(&self, packet: &[u8]) {
        self.rig.send(Wrap::Gue(LAST_TRY), Family::V4, packet);
    }

    /// Waits for a segment with `flag`, and returns its sequence number plus one.
    pub fn wait_for(&self, flag: u8) -> u32 {
        let mut buffer = [0; 2000];
        loop {
            let length = (&self.replies).read(&mut buffer).expect("a reply");
            let tcp = &buffer[if self.address.is_ipv4() { 20 } else { 0 }..length];
            if tcp[2..4] == self.address.port().to_be_bytes() && tcp[13] & flag != 0 {
                return u32::from_be_bytes(tcp[4..8].try_into().unwrap()).wrapping_add(1);
            }
        }
    }
}

/// TCP port 80 and UDP ports 5000 to 5099 but 5050 of both VIPs, checked at TCP port 81.
pub fn config(site: &Site) -> String {
    let udp = Family::BOTH.map(|family| format!("{}-5099/udp", VIP.port(family, 5000)));
    let web =
        site.config(&site.backend_ips(Family::V4), "", "check = { type = \"tcp\", port = 81 }");
    format!("{web}\n[service.media]\nlisten = {udp:?}\nexcept_ports = [5050]\npool = \"web\"\n")
}

pub fn start(host: &Host, config: &str) -> Process {
    let mut agent = host.start_agent(config);
    agent.wait_for_log(READY);
    agent
}

pub fn counters(host: &Host) -> BTreeMap<&'static str, u64> {
    let settings = Settings { state_dir: host.state_dir(), pin_dir: host.pin_dir() };
    host.run(|| agent::counters(&settings)).unwrap().expect("an agent").into_iter().collect()
}

pub fn program_id(host: &Host, interface: &str, direction: &str) -> Option<u32> {
    let filters = host.sh(&format!("tc filter show dev {interface} {direction}"));
    let own = filters.lines().find(|line| line.contains("lodestone"))?;
    own.split(" id ").nth(1)?.split(' ').next()?.parse().ok()
}

pub fn send_raw(from: &Host, packet: &[u8], to: IpAddr) {
    let socket = raw_socket(from, to, libc::IPPROTO_RAW.into());
    socket.send_to(packet, &SocketAddr::new(to, 0).into()).unwrap();
}

/// Puts a container behind `host`, and publishes its port 80 on port 80 of the VIPs.
pub fn container(host: &Host) -> Host {
    let container = host.lab().host("container");
    container.wire("eth0", host, "docker0", 1500);
    for (outside, inside, length) in [("172.17.0.1", "172.17.0.2", 24), ("fd17::1", "fd17::2", 64)]
    {
        host.add_address("docker0", &format!("{outside}/{length}"));
        container.add_address("eth0", &format!("{inside}/{length}"));
        container.sh(&format!("ip route add default via {outside}"));
    }
    host.sysctl("net.ipv4.ip_forward", 1);
    host.sysctl("net.ipv6.conf.all.forwarding", 1);
    host.sh("nft 'add table inet publish
        add chain inet publish in { type nat hook prerouting priority dstnat; }
        add rule inet publish in meta nfproto ipv4 tcp dport 80 dnat ip to 172.17.0.2
        add rule inet publish in meta nfproto ipv6 tcp dport 80 dnat ip6 to fd17::2'");
    container
}

fn raw_socket(host: &Host, peer: IpAddr, protocol: Protocol) -> Socket {
    let domain = Domain::for_address(SocketAddr::new(peer, 0));
    host.run(|| Socket::new(domain, Type::RAW, Some(protocol))).unwrap()
}

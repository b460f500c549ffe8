//! A DNS tier on port 53 of one host, with backends on its loopback.

use std::{
    collections::BTreeMap,
    net::{IpAddr, TcpListener, UdpSocket},
    os::unix::net::UnixStream,
};

use hickory_proto::{
    op::{Message, Query},
    rr::{Name, RecordType},
};
use lb_tests::{Host, Lab, Process, wait_until};
use serde_json::Value;

pub const WWW: &str = "www.example.com";
/// Quick to fail a closed port, and slow to fail a starved process.
pub const CHECK: &str = r#"check = { type = "tcp", interval = "250ms", rise = 1, fall = 2 }"#;
pub const UNCHECKED: &str = "check = \"none\"";

pub struct Rig {
    pub dns: Process,
    pub host: Host,
}

/// What dig printed, with single spaces between words.
#[derive(Debug)]
pub struct Reply(pub String);

pub fn host() -> Host {
    Lab::new().host("dns")
}

/// A config with the server `public`, and its `settings`.
pub fn config(settings: &str, pools: &[String]) -> String {
    format!("[dns.public]\nlisten = [\"0.0.0.0:53\", \"[::]:53\"]\n{settings}\n{}", pools.concat())
}

/// The one name [`WWW`], from the pool `web`, with further `keys`.
pub fn www(keys: &str) -> String {
    format!("names = [{{ name = \"{WWW}\", pool = \"web\", {keys} }}]")
}

/// An address may be followed by more keys, as in `"127.0.0.2, weight = 3"`.
pub fn pool(name: &str, backends: &[&str], settings: &str) -> String {
    let backends = backends.iter().map(|backend| {
        let (address, keys) = backend.split_once(',').unwrap_or((backend, ""));
        format!("{{ address = \"{address}\", {keys} }},")
    });
    format!("[pool.{name}]\nbackends = [{}]\n{settings}\n", backends.collect::<String>())
}

/// A backend that passes a `tcp` check for as long as it is held.
pub fn backend(host: &Host, address: &str) -> TcpListener {
    host.listen((address.parse::<IpAddr>().unwrap(), 80).into())
}

/// For the A records of [`WWW`].
pub fn query(id: u16) -> Message {
    let mut message = Message::query();
    message.metadata.id = id;
    message.add_query(Query::query(Name::from_ascii(format!("{WWW}.")).unwrap(), RecordType::A));
    message
}

pub fn receive(socket: &UdpSocket) -> Message {
    let mut buffer = [0; 2048];
    let length = socket.recv(&mut buffer).expect("a response");
    Message::from_vec(&buffer[..length]).unwrap()
}

impl Rig {
    pub fn start(config: &str) -> Self {
        Self::on(host(), config)
    }

    pub fn on(host: Host, config: &str) -> Self {
        host.write("lodestone.toml", config);
        let mut dns = host.spawn_lodestone("dns --config lodestone.toml");
        wait_until("the API listens", || {
            dns.assert_running();
            UnixStream::connect(host.socket()).is_ok()
        });
        host.wait_for_status("every backend is checked", |it| {
            !it.0.to_string().contains("unknown")
        });
        Self { dns, host }
    }

    /// Asks 127.0.0.1 once, unless `arguments` name a server.
    #[track_caller]
    pub fn dig(&self, arguments: &str) -> Reply {
        let server = if arguments.contains('@') { "" } else { "@127.0.0.1" };
        let output = self.host.sh(&format!("dig -r +tries=1 +timeout=50 {server} {arguments}"));
        let lines = output.lines().map(|line| Vec::from_iter(line.split_whitespace()).join(" "));
        Reply(Vec::from_iter(lines).join("\n"))
    }

    /// The answers' data, in order.
    #[track_caller]
    pub fn short(&self, arguments: &str) -> Vec<String> {
        self.dig(&format!("+short {arguments}")).0.lines().map(String::from).collect()
    }

    /// How often each address comes in the answers to so many queries for [`WWW`].
    #[track_caller]
    pub fn tally(&self, queries: usize) -> Vec<(String, usize)> {
        let mut counts = BTreeMap::new();
        for address in self.short(&format!("{WWW} ").repeat(queries)) {
            *counts.entry(address).or_default() += 1;
        }
        counts.into_iter().collect()
    }

    /// Waits until these are all the addresses that dig's `arguments` get.
    #[track_caller]
    pub fn wait_for_answer(&self, arguments: &str, addresses: &[&str]) {
        wait_until(&format!("{arguments} is {addresses:?}"), || {
            let mut answer = self.short(arguments);
            answer.sort();
            answer == addresses
        });
    }

    pub fn client(&self) -> UdpSocket {
        let socket = self.host.udp("127.0.0.1:0".parse().unwrap());
        socket.connect("127.0.0.1:53").unwrap();
        socket
    }

    pub fn server_status(&self) -> Value {
        self.host.status().0["dns"]["servers"][0].take()
    }
}

impl Reply {
    #[track_caller]
    pub fn has(&self, text: &str) -> &Self {
        assert!(self.0.contains(text), "no {text:?} in:\n{}", self.0);
        self
    }

    #[track_caller]
    pub fn lacks(&self, text: &str) -> &Self {
        assert!(!self.0.contains(text), "{text:?} in:\n{}", self.0);
        self
    }

    /// An authoritative response with no answer, and the SOA of `zone`.
    #[track_caller]
    pub fn denies(&self, status: &str, zone: &str) -> &Self {
        self.has(&format!("status: {status}")).has("flags: qr aa rd; QUERY: 1, ANSWER: 0");
        self.has(&format!("AUTHORITY SECTION:\n{zone}. ")).has(" IN SOA ")
    }
}

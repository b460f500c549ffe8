//! A proxy on port 8080 before apps on 9001 and up, and ways to send it requests.

use std::{
    collections::BTreeMap,
    io::{Read, Write},
    net::{Ipv4Addr, TcpStream},
    os::unix::net::UnixStream,
};

use lb_tests::{Host, Lab, Process, wait_until};
use serde_json::Value;

use crate::app::App;

pub const URL: &str = "http://127.0.0.1:8080";

pub struct Rig {
    pub proxy: Process,
    pub apps: Vec<App>,
    pub host: Host,
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub head: String,
    pub body: String,
}

/// A config with the site `site` on port 8080. `rest` follows the site's own `settings`.
pub fn config(settings: &str, rest: &str) -> String {
    format!(
        "[proxy]\nworkers = 2\n[http.site]\nlisten = [\"127.0.0.1:8080\"]\n{settings}\n{rest}\n"
    )
}

pub fn pool(name: &str, ports: &[u16], settings: &str) -> String {
    let backends: Vec<_> = ports.iter().map(|port| format!("127.0.0.1:{port}")).collect();
    format!("[pool.{name}]\nbackends = {backends:?}\n{settings}\n")
}

pub fn host() -> Host {
    Lab::new().host("proxy")
}

pub const TO_WEB: &str = "routes = [{ pool = \"web\" }]";

impl Rig {
    pub fn start(apps: u16, config: &str) -> Self {
        Self::on(host(), apps, config)
    }

    /// One route to the pool `web`, which has all the apps.
    pub fn web(apps: u16, site: &str, pool_settings: &str) -> Self {
        let ports: Vec<_> = (9001..9001 + apps).collect();
        Self::start(
            apps,
            &config(&format!("{TO_WEB}\n{site}"), &pool("web", &ports, pool_settings)),
        )
    }

    pub fn on(host: Host, apps: u16, config: &str) -> Self {
        let apps = (9001..9001 + apps).map(|port| App::start(&host, port)).collect();
        host.write("lodestone.toml", config);
        let mut proxy = host.spawn_lodestone("proxy --config lodestone.toml");
        wait_until("the proxy's API listens", || {
            proxy.assert_running();
            UnixStream::connect(host.socket()).is_ok()
        });
        host.wait_for_status("every backend is checked", |it| {
            !it.0.to_string().contains("unknown")
        });
        Self { proxy, apps, host }
    }

    /// Runs curl, with `arguments` as a shell reads them.
    #[track_caller]
    pub fn curl(&self, arguments: &str) -> Reply {
        Reply::parse(&self.host.sh(&format!("curl -sSi --path-as-is {arguments}")))
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Reply {
        self.raw(&format!("GET {path} HTTP/1.1\r\nhost: a.test\r\nconnection: close\r\n\r\n"))
    }

    /// Sends exactly these bytes, and reads until the proxy closes the connection.
    #[track_caller]
    pub fn raw(&self, request: &str) -> Reply {
        Reply::parse(&read_to_close(&mut self.send(request)))
    }

    pub fn send(&self, bytes: &str) -> TcpStream {
        let mut stream = self.host.connect((Ipv4Addr::LOCALHOST, 8080).into()).unwrap();
        stream.write_all(bytes.as_bytes()).unwrap();
        stream
    }

    /// Starts a request to `/hold`, and waits until an app has it.
    pub fn hold(&self) -> TcpStream {
        let before = self.requests();
        let stream = self.send("GET /hold HTTP/1.1\r\nhost: a.test\r\nconnection: close\r\n\r\n");
        wait_until("an app holds the request", || self.requests() != before);
        stream
    }

    pub fn websocket(&self) -> TcpStream {
        let mut stream = self.send(
            "GET /socket HTTP/1.1\r\nhost: a.test\r\nconnection: keep-alive, Upgrade\r\n\
             upgrade: websocket\r\nsec-websocket-key: dGhlIHNhbXBsZSBub25jZQ==\r\n\r\n",
        );
        let reply = Reply::read(&mut stream);
        assert_eq!((reply.status, reply.header("upgrade")), (101, Some("websocket")));
        stream
    }

    /// How many of `count` requests each app's port answered.
    pub fn spread(&self, path: &str, count: usize) -> BTreeMap<u16, usize> {
        let mut spread = BTreeMap::new();
        (0..count).for_each(|_| *spread.entry(self.get(path).port()).or_default() += 1);
        spread
    }

    /// How many requests each app has had.
    pub fn requests(&self) -> Vec<u64> {
        self.apps.iter().map(|app| app.requests.get()).collect()
    }

    pub fn rejections(&self, reason: &str) -> u64 {
        let status = self.host.status().0;
        let sites = status["proxy"]["sites"].as_array().unwrap().iter();
        let all = sites.flat_map(|site| site["rejections"].as_array().unwrap());
        all.filter(|it| it["reason"] == reason).map(|it| it["count"].as_u64().unwrap()).sum()
    }
}

impl Reply {
    #[track_caller]
    pub fn parse(text: &str) -> Self {
        let (head, body) =
            text.split_once("\r\n\r\n").unwrap_or_else(|| panic!("no reply: {text:?}"));
        match head.split(' ').nth(1).unwrap().parse().unwrap() {
            100 => Self::parse(body),
            status => Self { status, head: head.into(), body: body.into() },
        }
    }

    /// Reads one reply of known length, and leaves the connection open.
    pub fn read(stream: &mut TcpStream) -> Self {
        let (mut head, mut byte) = (String::new(), [0]);
        while !head.ends_with("\r\n\r\n") {
            stream.read_exact(&mut byte).unwrap();
            head.push(byte[0].into());
        }
        let mut reply = Self::parse(&head);
        let length = reply.header("content-length").map_or(0, |length| length.parse().unwrap());
        stream.take(length).read_to_string(&mut reply.body).unwrap();
        reply
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        let mut lines = self.head.lines().filter_map(|line| line.split_once(": "));
        lines.find(|(found, _)| found.eq_ignore_ascii_case(name)).map(|(_, value)| value)
    }

    /// The request, as the app saw it.
    #[track_caller]
    pub fn seen(&self) -> Value {
        assert_eq!(self.status, 200, "{self:#?}");
        serde_json::from_str(&self.body).unwrap()
    }

    #[track_caller]
    pub fn port(&self) -> u16 {
        self.seen()["port"].as_u64().unwrap() as u16
    }
}

/// A reset ends it too.
#[track_caller]
pub fn read_to_close(stream: &mut TcpStream) -> String {
    let mut bytes = Vec::new();
    if let Err(error) = stream.read_to_end(&mut bytes) {
        assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset, "it was never closed");
    }
    String::from_utf8_lossy(&bytes).into()
}

#[track_caller]
pub fn assert_echoes(socket: &mut TcpStream) {
    // The masked "Hello" of RFC 6455, 5.7.
    let frame = [0x81, 0x85, 0x37, 0xfa, 0x21, 0x3d, 0x7f, 0x9f, 0x4d, 0x51, 0x58];
    let mut echo = [0; 11];
    socket.write_all(&frame).unwrap();
    socket.read_exact(&mut echo).unwrap();
    assert_eq!(echo, frame);
}

/// Makes `NAME.pem` and `NAME.key`, signed by `ca.pem`, which is made with the first.
pub fn certificate(host: &Host, name: &str, alternative_names: &str) {
    let request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2";
    host.sh(&format!(
        "[ -f ca.pem ] || {request} -subj /CN=ca -keyout ca.key -out ca.pem
         {request} -subj /CN={name} -CA ca.pem -CAkey ca.key -keyout {name}.key -out {name}.pem \
             -addext basicConstraints=CA:FALSE -addext 'subjectAltName={alternative_names}'"
    ));
}

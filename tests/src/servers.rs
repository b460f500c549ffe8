//! Applications for backends to run.

use std::{
    fs,
    net::{Ipv4Addr, SocketAddr, UdpSocket},
    path::PathBuf,
    process::Command,
    sync::{Arc, Weak},
    thread,
    time::Duration,
};

use socket2::{Domain, Socket, Type};

use crate::{Host, Process, wait_until};

/// nginx on port 80 of every address of a host. Dropping it kills it.
///
/// - `/` answers with the host's name and the client's address; see [`crate::http::Reply`].
/// - `/health` answers 200, or 500 after `set_healthy(false)`.
/// - `/files/NAME` takes `PUT` and serves `GET`.
pub struct Nginx {
    pub process: Process,
    dir: PathBuf,
}

/// Answers each datagram with the host's name, a space, and the datagram. Stops when dropped.
pub struct UdpEcho {
    _socket: Arc<UdpSocket>,
}

impl Nginx {
    pub fn start(host: &Host) -> Self {
        Self::start_with(host, "")
    }

    /// `directives` are added to the server block: `listen 8080;`, say.
    pub fn start_with(host: &Host, directives: &str) -> Self {
        let dir = host.dir().join("nginx");
        fs::create_dir_all(dir.join("files")).expect("the host's folder is writable");
        let config = nginx_config(host.name(), directives);
        fs::write(dir.join("nginx.conf"), config).expect("the host's folder is writable");
        let mut command = Command::new("nginx");
        command.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(&dir);
        let mut process = host.spawn("nginx", &mut command);
        wait_until("nginx listens", || {
            process.assert_running();
            host.connect((Ipv4Addr::LOCALHOST, 80).into()).is_ok()
        });
        Self { process, dir }
    }

    /// Where `/files/NAME` is stored.
    pub fn file(&self, name: &str) -> PathBuf {
        self.dir.join("files").join(name)
    }

    pub fn set_healthy(&self, healthy: bool) {
        let flag = self.dir.join("sick");
        let changed = if healthy { fs::remove_file(flag) } else { fs::write(flag, "") };
        changed.expect("a change of health");
    }
}

impl UdpEcho {
    /// `address` is exact, so that replies come from it. The host need not hold it yet.
    pub fn start(host: &Host, address: SocketAddr) -> Self {
        let socket = host.run(|| {
            let socket = Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
            socket.set_freebind_v4(true)?;
            socket.bind(&address.into())?;
            socket.set_read_timeout(Some(Duration::from_millis(100)))?;
            std::io::Result::Ok(socket)
        });
        let socket = Arc::new(UdpSocket::from(socket.expect("a free UDP address")));
        let (weak, prefix) = (Arc::downgrade(&socket), format!("{} ", host.name()));
        thread::spawn(move || echo(&weak, prefix.as_bytes()));
        Self { _socket: socket }
    }
}

fn echo(socket: &Weak<UdpSocket>, prefix: &[u8]) {
    let mut buffer = vec![0; usize::from(u16::MAX)];
    while let Some(socket) = socket.upgrade() {
        if let Ok((length, client)) = socket.recv_from(&mut buffer) {
            // A reply that cannot be sent is a lost datagram, which the client notices.
            let _ = socket.send_to(&[prefix, &buffer[..length]].concat(), client);
        }
    }
}

fn nginx_config(name: &str, directives: &str) -> String {
    format!(
        r#"daemon off;
master_process off;
user root;
pid nginx.pid;
events {{ worker_connections 16384; }}
http {{
    access_log off;
    client_body_temp_path temp;
    proxy_temp_path temp;
    fastcgi_temp_path temp;
    scgi_temp_path temp;
    uwsgi_temp_path temp;
    client_max_body_size 0;
    client_header_timeout 1h;
    keepalive_timeout 1h;
    keepalive_requests 1000000000;
    sendfile on;
    server {{
        listen 80 backlog=4096;
        listen [::]:80 backlog=4096;
        root .;
        add_header X-Backend {name} always;
        add_header X-Client $remote_addr always;
        location / {{ return 200 "{name} $remote_addr\n"; }}
        location = /health {{
            if (-f $document_root/sick) {{ return 500 "sick\n"; }}
            return 200 "ok\n";
        }}
        location /files/ {{ dav_methods PUT; }}
        {directives}
    }}
}}
"#
    )
}

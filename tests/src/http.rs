//! A small client for the lab's nginx. It never reconnects, so a broken connection shows.

use std::{
    collections::BTreeMap,
    io::{self, BufRead, BufReader, Read, Write},
    net::{IpAddr, SocketAddr, TcpStream},
};

use crate::Host;

/// One TCP connection, held for as many requests as are made on it.
pub struct Connection(BufReader<TcpStream>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reply {
    pub status: u16,
    /// The name of the host that answered.
    pub backend: String,
    /// The client's address as that host saw it.
    pub client: IpAddr,
    pub body: Vec<u8>,
}

/// Asks for `/` on a new connection.
pub fn get(from: &Host, server: SocketAddr) -> io::Result<Reply> {
    Connection::open(from, server)?.get("/")
}

/// Counts who answers `requests` new connections, all of which must succeed.
#[track_caller]
pub fn spread(from: &Host, server: SocketAddr, requests: usize) -> BTreeMap<String, usize> {
    let mut counts = BTreeMap::new();
    let replies =
        from.run(|| (0..requests).map(|_| get(from, server)).collect::<io::Result<Vec<_>>>());
    match replies {
        Ok(replies) => {
            replies.into_iter().for_each(|it| *counts.entry(it.backend).or_default() += 1)
        }
        Err(error) => panic!("a request to {server} failed: {error}"),
    }
    counts
}

impl Connection {
    pub fn open(from: &Host, server: SocketAddr) -> io::Result<Self> {
        from.connect(server).map(Self::from)
    }

    pub fn stream(&self) -> &TcpStream {
        self.0.get_ref()
    }

    /// The name of the host at the other end.
    pub fn backend(&mut self) -> io::Result<String> {
        Ok(self.get("/")?.backend)
    }

    pub fn get(&mut self, path: &str) -> io::Result<Reply> {
        self.request("GET", path, &[])
    }

    pub fn put(&mut self, path: &str, body: &[u8]) -> io::Result<Reply> {
        self.request("PUT", path, body)
    }

    fn request(&mut self, method: &str, path: &str, body: &[u8]) -> io::Result<Reply> {
        let length = body.len();
        let head =
            format!("{method} {path} HTTP/1.1\r\nHost: lab\r\nContent-Length: {length}\r\n\r\n");
        self.stream().write_all(head.as_bytes())?;
        self.stream().write_all(body)?;

        let status = parse(self.line()?.split(' ').nth(1).unwrap_or_default())?;
        let mut headers = BTreeMap::new();
        while let Some((name, value)) = self.line()?.split_once(": ") {
            headers.insert(name.to_ascii_lowercase(), value.to_owned());
        }
        let header = |name: &str| headers.get(name).map(String::as_str);
        let mut body = vec![0; parse(header("content-length").unwrap_or("0"))?];
        self.0.read_exact(&mut body)?;
        let backend = header("x-backend").unwrap_or_default().into();
        Ok(Reply { status, backend, client: parse(header("x-client").unwrap_or_default())?, body })
    }

    fn line(&mut self) -> io::Result<String> {
        let mut line = String::new();
        match self.0.read_line(&mut line)? {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            _ => Ok(line.trim_end().into()),
        }
    }
}

impl From<TcpStream> for Connection {
    fn from(stream: TcpStream) -> Self {
        Self(BufReader::new(stream))
    }
}

fn parse<T: std::str::FromStr>(text: &str) -> io::Result<T> {
    text.parse().map_err(|_| io::Error::other(format!("unexpected {text:?} in a reply")))
}

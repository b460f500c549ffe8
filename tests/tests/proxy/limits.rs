//! Requests that are ambiguous, too large or too slow.

use std::{
    io::{Read, Write},
    net::TcpStream,
    thread::sleep,
    time::Duration,
};

use lb_tests::{Nginx, wait_until};

use crate::rig::*;

/// With an empty SETTINGS frame.
const PREFACE: &str = "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";
const DATA: u8 = 0;
const HEADERS: u8 = 1;
const GOAWAY: u8 = 7;
const WINDOW_UPDATE: u8 = 8;

fn write_frame(client: &mut TcpStream, kind: u8, flags: u8, stream: u8, payload: &[u8]) {
    let head = [0, 0, payload.len() as u8, kind, flags, 0, 0, 0, stream];
    client.write_all(&[&head[..], payload].concat()).unwrap();
}

/// Passes over frames up to one of this kind, and returns its length.
#[track_caller]
fn read_frame(client: &mut TcpStream, kind: u8) -> u32 {
    loop {
        let mut head = [0; 9];
        client.read_exact(&mut head).expect("the connection is open");
        let length = u32::from_be_bytes([0, head[0], head[1], head[2]]);
        client.read_exact(&mut vec![0; length as usize]).expect("the frame is whole");
        if head[3] == kind {
            return length;
        }
    }
}

#[test]
fn an_ambiguous_request_reaches_no_backend() {
    let rig = Rig::web(1, "", "");
    for (request, status) in [
        ("POST / HTTP/1.1\r\nhost: a\r\ncontent-length: 1\r\ncontent-length: 2", 400),
        ("POST / HTTP/1.1\r\nhost: a\r\ncontent-length: +1", 400),
        ("POST / HTTP/1.1\r\nhost: a\r\ntransfer-encoding: gzip, chunked", 400),
        (
            "POST / HTTP/1.1\r\nhost: a\r\ntransfer-encoding: chunked\r\ntransfer-encoding: chunked",
            400,
        ),
        ("POST / HTTP/1.1\r\nhost: a\r\ntransfer-encoding: xchunked", 400),
        ("POST / HTTP/1.1\r\nhost: a\r\ntransfer-encoding : chunked", 400),
        ("POST / HTTP/1.0\r\nhost: a\r\ntransfer-encoding: chunked", 400),
        ("GET / HTTP/1.1\r\nhost: a\r\nx: folded\r\n line", 400),
        ("GET / HTTP/1.1", 400),
        ("GET / HTTP/1.1\r\nhost: a\r\nhost: b", 400),
        ("GET / HTTP/1.1\r\nhost: a@b", 400),
        ("GET / HTTP/1.1\r\nhost: a:1, b", 400),
        ("GET http://b/ HTTP/1.1\r\nhost: a", 400),
        ("GET /../x HTTP/1.1\r\nhost: a", 400),
        ("GET /a%2fb HTTP/1.1\r\nhost: a", 400),
        ("GET /a\\b HTTP/1.1\r\nhost: a", 400),
        ("GET /a/..;/b HTTP/1.1\r\nhost: a", 400),
        ("GET /a%00 HTTP/1.1\r\nhost: a", 400),
        ("CONNECT 127.0.0.1:9001 HTTP/1.1\r\nhost: a", 405),
    ] {
        let mut stream = rig.send(&format!("{request}\r\n\r\n"));
        assert_eq!(Reply::read(&mut stream).status, status, "{request}");
    }
    assert_eq!(rig.requests(), [0]);
    assert_eq!([rig.rejections("bad-path"), rig.rejections("bad-host")], [5, 5]);
}

#[test]
fn two_lengths_become_one_and_end_the_connection() {
    let rig = Rig::web(1, "", "");
    let seen = rig.raw(
        "POST / HTTP/1.1\r\nhost: a\r\ncontent-length: 4\r\ntransfer-encoding: chunked\r\n\r\n\
         2\r\nhi\r\n0\r\n\r\nGET /second HTTP/1.1\r\nhost: a\r\n\r\n",
    );
    assert_eq!(seen.seen()["body"], "hi");
    assert!(seen.seen()["headers"]["content-length"].is_null());
    assert_eq!(rig.requests(), [1]);
}

#[test]
fn a_bad_body_is_not_held_against_the_backend() {
    let rig = Rig::web(2, "limits.body_bytes = 10", "http.eject_after = 1");
    let chunked =
        "POST / HTTP/1.1\r\nhost: a\r\nconnection: close\r\ntransfer-encoding: chunked\r\n\r\n";
    assert_eq!(rig.raw(&format!("{chunked}2\r\nhi\r\nzz\r\n")).status, 400);
    assert_eq!(rig.raw(&format!("{chunked}b\r\nhello world\r\n0\r\n\r\n")).status, 413);
    assert_eq!(rig.curl(&format!("-d 'hello world' {URL}/")).status, 413);
    assert_eq!(rig.curl(&format!("-d 'ten bytes!' {URL}/")).status, 200);
    assert_eq!(rig.host.status().0["pools"][0]["requests"]["errors"], 0);
}

#[test]
fn a_client_that_is_answered_early_can_finish_sending_and_read_the_answer() {
    let rig = Rig::web(1, "limits.body_bytes = 10", "");
    let body = vec![b'x'; 8 << 20];
    for offer in ["", "connection: upgrade\r\nupgrade: h2c\r\n"] {
        let mut client = rig.send(&format!(
            "PUT / HTTP/1.1\r\nhost: a\r\n{offer}content-length: {}\r\n\r\n",
            body.len()
        ));
        client.write_all(&body).expect("no reset");
        assert_eq!(Reply::parse(&read_to_close(&mut client)).status, 413);
    }
}

#[test]
fn headers_meet_their_limits() {
    let rig = Rig::web(1, "", "");
    let many: String = (0..101).map(|number| format!("-H 'x-{number}: 1' ")).collect();
    for version in ["--http1.1", "--http2-prior-knowledge"] {
        let sized =
            |bytes| rig.curl(&format!("{version} -H 'x: {}' {URL}/", "a".repeat(bytes))).status;
        assert_eq!([sized(31_000), sized(33_000)], [200, 431], "{version}");
        assert_eq!(rig.curl(&format!("{version} {many} {URL}/")).status, 431, "{version}");
    }
}

#[test]
fn a_slow_client_is_cut_off() {
    let limits = "limits = { header_timeout = \"500ms\", body_timeout = \"500ms\" }";
    let host = host();
    let nginx = Nginx::start(&host);
    std::fs::File::create(nginx.file("big")).unwrap().set_len(1 << 30).unwrap();
    let rig = Rig::on(host, 0, &config(&format!("{TO_WEB}\n{limits}"), &pool("web", &[80], "")));
    let _silent = rig.send("");
    let _stalled = rig.send("PUT /files/x HTTP/1.1\r\nhost: a\r\ncontent-length: 9\r\n\r\nabc");
    let _deaf = rig.send("GET /files/big HTTP/1.1\r\nhost: a\r\n\r\n");
    let _closed_window = rig.host.spawn_sh("nghttp", &format!("nghttp -w 0 {URL}/files/big"));
    let mut dripping = rig.send("GET / HTTP/1.1\r\nhost: a\r\n\r\n");
    assert_eq!(Reply::read(&mut dripping).status, 200);
    wait_until("dripping a head gains no time", || dripping.write_all(b"G").is_err());
    wait_until("all five are cut", || rig.rejections("slow-client") == 5);
    rig.host.wait_for_status("nothing is held", |it| {
        it.0["proxy"]["connections"] == 0 && it.0["flows"] == 0
    });
}

#[test]
fn an_http2_download_that_keeps_moving_outlasts_the_body_timeout() {
    let host = host();
    let nginx = Nginx::start(&host);
    std::fs::File::create(nginx.file("big")).unwrap().set_len(1 << 30).unwrap();
    let site = format!("{TO_WEB}\nlimits.body_timeout = \"3s\"");
    let rig = Rig::on(host, 0, &config(&site, &pool("web", &[80], "")));
    let mut client = rig.send(PREFACE);
    // GET http://a/files/big in HPACK, with END_STREAM and END_HEADERS.
    write_frame(&mut client, HEADERS, 5, 1, b"\x82\x86\x04\x0a/files/big\x01\x01a");
    for _ in 0..200 {
        let length = read_frame(&mut client, DATA);
        sleep(Duration::from_millis(20));
        for stream in [0, 1] {
            write_frame(&mut client, WINDOW_UPDATE, 0, stream, &length.to_be_bytes());
        }
    }
    assert_eq!(rig.rejections("slow-client"), 0);
}

#[test]
fn an_unused_http2_connection_is_idle_once_its_preface_is_whole() {
    let rig = Rig::web(1, "limits = { header_timeout = \"3s\", idle_timeout = \"4s\" }", "");
    let (mut unused, _unfinished) = (rig.send(PREFACE), rig.send(&PREFACE[..20]));
    read_frame(&mut unused, GOAWAY);
    wait_until("only the unfinished one is cut", || rig.rejections("slow-client") == 1);
}

#[test]
fn a_slow_backend_is_no_slow_client() {
    let rig = Rig::web(1, "limits = { body_timeout = \"1s\", idle_timeout = \"200ms\" }", "");
    rig.apps[0].delay_millis.set(1500);
    let mut stream = rig.send("PUT / HTTP/1.1\r\nhost: a\r\ncontent-length: 2\r\n\r\nhi");
    assert_eq!(Reply::read(&mut stream).seen()["body"], "hi");
    assert_eq!(read_to_close(&mut stream), "", "closed when idle");
    assert_eq!(rig.rejections("slow-client"), 0);
}

#[test]
fn connections_beyond_the_limit_are_closed() {
    let settings = config(TO_WEB, &pool("web", &[9001], ""));
    let rig = Rig::start(1, &settings.replace("[proxy]", "[proxy]\nmax_connections = 1"));
    let _held = rig.hold();
    assert_eq!(read_to_close(&mut rig.send("")), "");
    assert_eq!(rig.rejections("too-many-connections"), 1);
}

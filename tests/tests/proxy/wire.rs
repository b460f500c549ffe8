//! Exactly what goes to an HTTP/1.1 backend, and what becomes of each way in which it can answer.

use std::{
    fs,
    io::{Read, Write},
    net::{Ipv4Addr, TcpListener, TcpStream},
    thread::{self, sleep},
    time::Duration,
};

use lb_tests::{DEADLINE, wait_for};

use crate::rig::*;

const GET: &str = "GET / HTTP/1.1\r\nhost: a\r\n\r\n";
const POST: &str = "POST / HTTP/1.1\r\nhost: a\r\ncontent-length: 2\r\n\r\nhi";
const OK: &str = "HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok";

/// The test itself is the backend.
fn start() -> (Rig, TcpListener) {
    let rig = Rig::start(0, &config(TO_WEB, &pool("web", &[9001], "check = \"none\"")));
    let backend = rig.host.listen((Ipv4Addr::LOCALHOST, 9001).into());
    backend.set_nonblocking(true).unwrap();
    (rig, backend)
}

fn accept(backend: &TcpListener) -> TcpStream {
    let (stream, _) = wait_for("the proxy connects", || backend.accept().ok());
    stream.set_read_timeout(Some(DEADLINE)).unwrap();
    stream
}

#[track_caller]
fn read_until(stream: &mut TcpStream, end: &str) -> String {
    let (mut text, mut byte) = (String::new(), [0]);
    while !text.ends_with(end) {
        assert_eq!(stream.read(&mut byte).unwrap(), 1, "it ended after {text:?}");
        text.push(byte[0].into());
    }
    text
}

fn write(stream: &mut TcpStream, text: &str) {
    stream.write_all(text.as_bytes()).unwrap();
}

#[test]
fn both_bodies_stream_at_once_with_their_trailers() {
    let (rig, backend) = start();
    let mut client = rig.send(
        "POST / HTTP/1.1\r\nhost: a\r\nte: trailers\r\ntransfer-encoding: chunked\r\n\r\n3\r\none\r\n",
    );
    let mut server = accept(&backend);
    read_until(&mut server, "transfer-encoding: chunked\r\n\r\n3\r\none\r\n");
    write(
        &mut server,
        "HTTP/1.1 200 OK\r\ntrailer: sum\r\ntransfer-encoding: chunked\r\n\r\n3\r\nONE\r\n",
    );
    read_until(&mut client, "ONE\r\n");
    write(&mut client, "3\r\ntwo\r\n0\r\nsum: 6\r\nx-forwarded-for: 6.6.6.6\r\n\r\n");
    assert_eq!(read_until(&mut server, "\r\n\r\n"), "3\r\ntwo\r\n0\r\nsum: 6\r\n\r\n");
    write(&mut server, "0\r\nsum: 3\r\n\r\n");
    assert_eq!(read_until(&mut client, "\r\n\r\n"), "0\r\nsum: 3\r\n\r\n");

    write(&mut client, GET);
    assert!(read_until(&mut server, "\r\n\r\n").starts_with("GET / HTTP/1.1\r\n"), "it is kept");
}

#[test]
fn a_connection_is_kept_only_after_a_clean_exchange() {
    let (rig, backend) = start();
    let mut client = rig.send("");
    for reply in [
        &format!("{OK}{OK}"),
        &OK.replace("1.1", "1.0"),
        &OK.replace("OK\r\n", "OK\r\nconnection: close\r\n"),
    ] {
        write(&mut client, GET);
        let mut server = accept(&backend);
        read_until(&mut server, "\r\n\r\n");
        write(&mut server, reply);
        assert_eq!(Reply::read(&mut client).body, "ok");
        assert_eq!(read_to_close(&mut server), "", "{reply}");
    }

    write(&mut client, "PUT / HTTP/1.1\r\nhost: a\r\ncontent-length: 9\r\n\r\nhalf");
    let mut server = accept(&backend);
    read_until(&mut server, "content-length: 9\r\n\r\nhalf");
    write(&mut server, &OK.replace("200", "413"));
    assert_eq!((Reply::read(&mut client).status, read_to_close(&mut server)), (413, String::new()));
}

#[test]
fn a_kept_connection_that_the_backend_closes_fails_no_request() {
    let (rig, backend) = start();
    let mut client = rig.send(GET);
    let serve = |client: &mut TcpStream, end| {
        let mut server = accept(&backend);
        read_until(&mut server, end);
        write(&mut server, OK);
        assert_eq!(Reply::read(client).body, "ok");
        server
    };
    let mut server = serve(&mut client, "\r\n\r\n");
    write(&mut client, GET);
    read_until(&mut server, "\r\n\r\n");
    drop(server);

    let mut server = serve(&mut client, "\r\n\r\n");
    write(&mut server, "HTTP/1.1 408 Idle\r\n\r\n");
    assert_eq!(read_to_close(&mut server), "");
    write(&mut client, POST);
    serve(&mut client, "\r\n\r\nhi");
    assert_eq!(rig.host.status().0["pools"][0]["requests"]["errors"], 0);
}

#[test]
fn a_post_takes_no_connection_that_has_long_been_idle() {
    let (rig, backend) = start();
    let mut client = rig.send(GET);
    let mut idle = accept(&backend);
    read_until(&mut idle, "\r\n\r\n");
    write(&mut idle, OK);
    assert_eq!(Reply::read(&mut client).body, "ok");
    rig.host.wait_for_status("the connection is put back", |it| it.0["flows"] == 0);
    sleep(Duration::from_millis(1100));
    write(&mut client, POST);
    read_until(&mut accept(&backend), "\r\n\r\nhi");
    assert_eq!(read_to_close(&mut idle), "");
}

#[test]
fn a_response_that_is_cut_short_never_looks_whole() {
    let (rig, backend) = start();
    for (reply, is_whole) in [
        ("HTTP/1.0 200 OK\r\n\r\nuntil the close", true),
        ("HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\nhalf", false),
        ("HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n4\r\nhalf\r\n", false),
        ("HTTP/1.1 101 Unasked\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n", false),
    ] {
        for version in ["--http1.1", "--http2-prior-knowledge"] {
            let mut curl = rig.host.spawn_sh("curl", &format!("curl -sf {version} {URL}/"));
            let mut server = accept(&backend);
            read_until(&mut server, "\r\n\r\n");
            write(&mut server, reply);
            drop(server);
            assert_eq!(curl.wait().success(), is_whole, "{version} {reply}");
        }
    }
}

#[test]
fn a_client_that_leaves_frees_its_backend() {
    let (rig, backend) = start();
    let client = rig.send(GET);
    let mut server = accept(&backend);
    read_until(&mut server, "\r\n\r\n");
    drop(client);
    assert_eq!(read_to_close(&mut server), "");
}

#[test]
fn responses_that_are_cut_short_eject_their_backend() {
    let settings = "check = \"none\"\nscheduler = \"round-robin\"\nhttp.eject_after = 2";
    let rig = Rig::start(1, &config(TO_WEB, &pool("web", &[9001, 9002], settings)));
    let backend = rig.host.listen((Ipv4Addr::LOCALHOST, 9002).into());
    backend.set_nonblocking(true).unwrap();
    let serve = |request: &str, reply: &str| {
        assert_eq!(rig.get("/").port(), 9001);
        let mut client = rig.send(request);
        let mut server = accept(&backend);
        read_until(&mut server, "\r\n\r\n");
        write(&mut server, reply);
        read_until(&mut client, "ok");
        (client, server)
    };
    let cut = || {
        let (mut client, server) = serve(GET, &OK.replace(": 2", ": 9"));
        drop(server);
        read_to_close(&mut client);
    };
    cut();
    serve(GET, &OK.replace("OK\r\n", "OK\r\nconnection: close\r\n"));
    cut();
    let upload = "PUT / HTTP/1.1\r\nhost: a\r\ntransfer-encoding: chunked\r\n\r\n";
    let (mut client, mut server) = serve(upload, &OK.replace(": 2", ": 9"));
    write(&mut client, "no size\r\n");
    read_to_close(&mut server);
    assert_eq!(rig.host.status().0["pools"][0]["requests"]["errors"], 2, "the client's own fault");
    assert!(!rig.host.lodestone("status").contains("ejected"), "a whole one came in between");

    cut();
    rig.host.wait_for_state("web", "127.0.0.1:9002", "down");
    assert!(rig.host.lodestone("status").contains("its response was cut short"));
}

#[test]
fn a_backend_that_gives_up_on_a_stalled_client_is_not_blamed() {
    let (rig, backend) = start();
    let mut client = rig.send(GET);
    let mut server = accept(&backend);
    read_until(&mut server, "\r\n\r\n");
    write(&mut server, &format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n", 1 << 30));
    server.set_write_timeout(Some(Duration::from_secs(2))).unwrap();
    while server.write_all(&[b'!'; 1 << 16]).is_ok() {}
    drop(server);
    assert!(read_to_close(&mut client).ends_with('!'));
    assert_eq!(rig.host.status().0["pools"][0]["requests"]["errors"], 0);
}

/// Text that shows any byte that is lost, repeated or out of place.
fn counting(bytes: usize) -> String {
    (0..bytes / 8).map(|number| format!("{number:07},")).collect()
}

#[test]
fn spliced_bodies_keep_their_order_and_reach_only_their_own_client() {
    let (rig, backend) = start();
    let body = counting(6 << 20);
    let whole = format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{body}", body.len());
    let mut chunked = String::from("HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n");
    let mut rest = &body[..];
    for size in [1_000_001, 1, 70_000, 20_000].into_iter().cycle() {
        let (chunk, after) = rest.split_at(size.min(rest.len()));
        (chunked, rest) = (chunked + &format!("{:x}\r\n{chunk}\r\n", chunk.len()), after);
        if chunk.is_empty() {
            break;
        }
    }

    let pipe_ends = || {
        let files = fs::read_dir(format!("/proc/{}/fd", rig.proxy.id())).unwrap();
        let targets = files.filter_map(|file| fs::read_link(file.ok()?.path()).ok());
        targets.filter(|target| target.to_string_lossy().starts_with("pipe:")).count()
    };
    let before = pipe_ends();

    // This one leaves with bytes in its pipes.
    let leaving = rig.send(GET);
    let mut server = accept(&backend);
    read_until(&mut server, "\r\n\r\n");
    write(&mut server, &format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n", 1 << 30));
    server.set_write_timeout(Some(Duration::from_millis(100))).unwrap();
    while server.write_all(&[b'!'; 1 << 16]).is_ok() {}
    drop((leaving, server));

    let fetch = format!("curl -sSf -o 1 {URL}/ -o 2 {URL}/ -o 3 {URL}/");
    let mut curl = rig.host.spawn_sh("curl", &fetch);
    let mut server = accept(&backend);
    for reply in [&whole, &chunked, &whole] {
        read_until(&mut server, "\r\n\r\n");
        write(&mut server, reply);
    }
    assert!(curl.wait().success());
    rig.host.write("body", &body);
    rig.host.sh("cmp 1 body && cmp 2 body && cmp 3 body");
    assert!(pipe_ends() > before, "nothing was spliced");
}

#[test]
fn short_responses_wait_for_a_client_that_is_behind() {
    let (rig, backend) = start();
    let mut client = rig.send(GET);
    let mut server = accept(&backend);
    read_until(&mut server, "\r\n\r\n");
    write(&mut server, OK);
    assert_eq!(Reply::read(&mut client).body, "ok");

    // The backend answers one request at a time, until the proxy has no room to ask for more.
    const REQUESTS: usize = 400;
    let body = counting(3000);
    let reply = format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{body}", body.len());
    write(&mut client, &GET.repeat(REQUESTS));
    thread::scope(|scope| {
        scope.spawn(|| {
            for _ in 0..REQUESTS {
                read_until(&mut server, "\r\n\r\n");
                write(&mut server, &reply);
            }
        });
        sleep(Duration::from_millis(500));
        (0..REQUESTS).for_each(|_| assert_eq!(Reply::read(&mut client).body, body));
    });
}

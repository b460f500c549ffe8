//! Backends by DNS name.

use hickory_proto::{op::ResponseCode, rr::RecordType};
use lodestone::{config::BackendAddress, health::Discovery};

use crate::{name_server::NameServer, *};

const WEB: &str = "web.example";

#[test]
fn addresses_follow_the_records() {
    host().block_on(async || {
        let server = NameServer::start().await;
        server.serve(&[
            "web.example A 10.0.0.2",
            "web.example A 0.0.0.0",
            "web.example AAAA fd00::1",
        ]);
        let mut discovery = following(&server, WEB);
        assert!(discovery.is_pending(WEB));
        expect(&mut discovery, WEB, Some(80), "10.0.0.2:80, [fd00::1]:80").await;
        assert!(!discovery.is_pending(WEB));

        server.serve(&["web.example A 10.0.0.3", "web.example A 10.0.0.2"]);
        expect(&mut discovery, WEB, None, "10.0.0.2, 10.0.0.3").await;

        discovery.set([].into());
        assert_eq!(describe(&discovery, WEB, None), "");
    });
}

#[test]
fn the_last_good_answer_outlasts_errors_and_empty_answers() {
    host().block_on(async || {
        let server = NameServer::start().await;
        server.serve(&["web.example A 10.0.0.1"]);
        let mut discovery = following(&server, WEB);
        expect(&mut discovery, WEB, None, "10.0.0.1").await;

        server.serve(&[]);
        expect(&mut discovery, WEB, None, "10.0.0.1, no such name").await;
        server.serve(&["web.example SRV 1 1 1 other.example"]);
        expect(&mut discovery, WEB, None, "10.0.0.1, no address").await;
        server.fail(|_| Some(ResponseCode::ServFail));
        expect(&mut discovery, WEB, None, "10.0.0.1, the name server says: server failure").await;

        let other = NameServer::start().await;
        other.serve(&["web.example A 10.0.0.2"]);
        discovery.set_resolvers(&[other.address]);
        expect(&mut discovery, WEB, None, "10.0.0.2").await;
    });
}

#[test]
fn an_error_in_one_family_keeps_its_backends_while_the_other_moves_on() {
    host().block_on(async || {
        let server = NameServer::start().await;
        server.serve(&["web.example A 10.0.0.1", "web.example AAAA fd00::1"]);
        let mut discovery = following(&server, WEB);
        expect(&mut discovery, WEB, None, "10.0.0.1, fd00::1").await;

        server.fail(|kind| (kind == RecordType::AAAA).then_some(ResponseCode::ServFail));
        server.serve(&["web.example A 10.0.0.2"]);
        let expected = "10.0.0.2, fd00::1, the name server says: server failure";
        expect(&mut discovery, WEB, None, expected).await;
    });
}

#[test]
fn srv_records_give_ports_weights_and_backups() {
    const NAME: &str = "_http._tcp.web.example";
    host().block_on(async || {
        let server = NameServer::start().await;
        server.serve(&[
            "_http._tcp.web.example SRV 10 60 8080 a.example",
            "_http._tcp.web.example SRV 10 0 8081 a.example",
            "_http._tcp.web.example SRV 10 5 80 gone.example",
            "_http._tcp.web.example SRV 20 7 80 b.example",
            "a.example A 10.0.0.1",
            "b.example AAAA fd00::2",
        ]);
        let mut discovery = following(&server, NAME);
        let found = "10.0.0.1:8080 x60, 10.0.0.1:8081 x1, [fd00::2]:80 x7 backup";
        expect(&mut discovery, NAME, None, found).await;

        server.serve(&["_http._tcp.web.example SRV 0 0 0 ."]);
        expect(&mut discovery, NAME, None, &format!("{found}, no address")).await;
    });
}

#[test]
fn a_name_that_never_resolved_has_a_problem_and_no_answer() {
    host().block_on(async || {
        let mut discovery = following(&NameServer::start().await, WEB);
        expect(&mut discovery, WEB, None, "no such name").await;
        assert!(!discovery.is_pending(WEB));
        assert!(discovery.answer(&BackendAddress::Name { name: WEB.into(), port: None }).is_none());
    });
}

fn following(server: &NameServer, name: &str) -> Discovery {
    let mut discovery = Discovery::new(&[server.address]);
    discovery.set([name.to_owned()].into());
    discovery
}

async fn expect(discovery: &mut Discovery, name: &str, port: Option<u16>, expected: &str) {
    let changed = tokio::time::timeout(DEADLINE, discovery.recv()).await.expect("a change");
    assert_eq!(changed, name);
    assert_eq!(describe(discovery, name, port), expected);
}

/// The answer, then the problem.
fn describe(discovery: &Discovery, name: &str, port: Option<u16>) -> String {
    let answer = discovery.answer(&BackendAddress::Name { name: name.into(), port });
    let backends = answer.into_iter().flatten().map(|found| {
        let weight = found.weight.map(|weight| format!(" x{weight}")).unwrap_or_default();
        format!("{}{weight}{}", found.endpoint, if found.backup { " backup" } else { "" })
    });
    backends.chain(discovery.problem(name).map(Into::into)).collect::<Vec<_>>().join(", ")
}

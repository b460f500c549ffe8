//! The other side is tonic's server, as in an agent.

use std::{io, time::Duration};

use futures_util::{StreamExt, stream::BoxStream};
use proptest::{prop_assert, proptest};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex},
    time::timeout,
};
use tonic::{Request, Response, Status, Streaming, transport::Server};

use super::*;
use crate::agent::reports::{
    SUBSCRIBE,
    proto::{Holding, Pool, Ports, Report, Subscription, agent_server},
};
use crate::fuzz::{PACKET, damaged, seeded};

const LARGEST: usize = 1 << 20;
const REFUSAL: &str = "100% sure: caf\u{e9} is not listed";

/// Sends each address back as a holding's slots, and refuses a subscription that is draining.
struct Echo;

#[tonic::async_trait]
impl agent_server::Agent for Echo {
    type SubscribeStream = BoxStream<'static, Result<Report, Status>>;

    async fn subscribe(
        &self,
        request: Request<Streaming<Subscription>>,
    ) -> Result<Response<Self::SubscribeStream>, Status> {
        let answer = |subscription: Result<Subscription, Status>| match subscription? {
            Subscription { draining: true, .. } => Err(Status::permission_denied(REFUSAL)),
            subscription => Ok(echo_of(subscription)),
        };
        Ok(Response::new(request.into_inner().map(answer).boxed()))
    }
}

fn echo_of(Subscription { serial, pools, .. }: Subscription) -> Report {
    let ports = pools.into_iter().flat_map(|pool| pool.ports);
    let pools = ports.map(|ports| Holding { connections: 0, slots: ports.address }).collect();
    Report { serial, pools, ..Report::default() }
}

fn subscription(serial: u64, bytes: usize) -> Subscription {
    let ports = vec![Ports { address: vec![serial as u8; bytes], ..Ports::default() }];
    Subscription { serial, pools: vec![Pool { ports }], draining: false }
}

struct Rig {
    call: Call,
    socket: DuplexStream,
    /// All that the server has sent.
    heard: Vec<u8>,
    random: fastrand::Rng,
}

impl Rig {
    fn new(mut server: Server, path: &str) -> Self {
        let (socket, theirs) = duplex(4 * LARGEST);
        let only = tokio_stream::once(io::Result::Ok(theirs)).chain(tokio_stream::pending());
        let router = server.add_service(agent_server::AgentServer::new(Echo));
        tokio::spawn(router.serve_with_incoming(only));
        let (call, random) = (Call::open(path, LARGEST), fastrand::Rng::with_seed(1));
        Self { call, socket, heard: Vec::new(), random }
    }

    async fn ask(&mut self, subscription: &Subscription) -> Result<Report> {
        self.call.send(subscription);
        loop {
            if let Some(report) = self.call.next_message()? {
                return Ok(report);
            }
            self.exchange().await;
        }
    }

    /// Reads in pieces of any size.
    async fn exchange(&mut self) {
        self.socket.write_all(self.call.output()).await.unwrap();
        self.call.note_written(self.call.output().len());
        let most = if self.random.bool() { 12 } else { 40_000 };
        let mut piece = vec![0; self.random.usize(1..most)];
        let read = timeout(Duration::from_secs(60), self.socket.read(&mut piece));
        let length = read.await.expect("the call is stuck").unwrap();
        assert!(length > 0, "the server hung up");
        self.call.receive(&piece[..length]);
        self.heard.extend(&piece[..length]);
    }
}

#[tokio::test]
async fn messages_of_any_size_pass_through_windows_of_any_size() {
    for window in [1000, FIRST_WINDOW, 4 * WINDOW] {
        let mut rig = Rig::new(Server::builder().initial_stream_window_size(window), SUBSCRIBE);
        // In all, they use our own window up several times.
        let sizes = [0, 1, LARGEST_FRAME, 70_000, 900_000, 900_000, 900_000, 5];
        for (serial, bytes) in (1..).zip(sizes) {
            let asked = subscription(serial, bytes);
            assert!(rig.ask(&asked).await.unwrap() == echo_of(asked));
            assert!(rig.call.has_sent_all());
            assert_eq!(rig.call.messages.capacity() + rig.call.unsent.capacity(), 0);
        }
    }
}

#[tokio::test]
async fn pings_are_answered() {
    let server = Server::builder().http2_keepalive_interval(Some(Duration::from_millis(1)));
    let mut rig = Rig::new(server, SUBSCRIBE);
    rig.ask(&subscription(1, 0)).await.unwrap();
    // The server sends no ping while one is unanswered.
    while rig.heard.windows(5).filter(|header| *header == [0, 0, 8, PING, 0]).count() < 3 {
        assert_eq!(rig.call.next_message::<Report>().unwrap(), None);
        rig.exchange().await;
    }
}

#[tokio::test]
async fn the_end_of_a_call_says_why() {
    let mut rig = Rig::new(Server::builder(), SUBSCRIBE);
    rig.ask(&subscription(1, 0)).await.unwrap();
    let refused = rig.ask(&Subscription { draining: true, ..subscription(2, 0) }).await;
    assert_eq!(refused.unwrap_err().to_string(), format!("{REFUSAL:?}"));
    assert!(rig.call.is_answered());

    let mut rig = Rig::new(Server::builder(), "/another.Service/Method");
    assert!(rig.ask(&subscription(1, 0)).await.is_err() && !rig.call.is_answered());

    let mut rig = Rig::new(Server::builder(), SUBSCRIBE);
    let too_long = rig.ask(&subscription(1, LARGEST)).await.unwrap_err();
    assert!(too_long.to_string().ends_with("is too long"), "{too_long}");

    let mut call = Call::open(SUBSCRIBE, LARGEST);
    call.receive(b"HTTP/1.1 400 Bad Request\r\n\r\n");
    assert_eq!(call.next_message::<Report>().unwrap_err().to_string(), MALFORMED);
}

#[tokio::test]
async fn fuzz_damaged_answers_never_panic_or_pile_up() {
    let mut rig = Rig::new(Server::builder(), SUBSCRIBE);
    rig.ask(&subscription(1, 20)).await.unwrap();
    rig.ask(&Subscription { draining: true, ..subscription(2, 0) }).await.unwrap_err();
    proptest!(seeded(3000), |(bytes in damaged(&[&rig.heard], PACKET))| {
        let mut call = Call::open(SUBSCRIBE, LARGEST);
        call.note_written(call.output().len());
        call.receive(&bytes);
        while let Ok(Some(Report { .. })) = call.next_message() {}
        prop_assert!(call.input.len() + call.messages.len() + call.output.len() <= bytes.len());
    });
}

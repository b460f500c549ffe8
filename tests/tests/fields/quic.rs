//! QUIC-LB connection IDs, with quinn at both ends.

use std::{
    net::{SocketAddr, UdpSocket},
    sync::Arc,
    time::Duration,
};

use lb_tests::{DEADLINE, Family, Site};
use quinn::{
    ClientConfig, ConnectionId, ConnectionIdGenerator, Endpoint, EndpointConfig, ServerConfig,
    TokioRuntime,
    rustls::{RootCertStore, pki_types::PrivatePkcs8KeyDer},
};
use tokio::runtime::Runtime;

use crate::{
    client::{family_of, payload},
    rig::{Rig, pool, vip},
};

const SERVER_NAME: &str = "quic.test";

/// The first byte's top three bits are the config, and the server ID follows in plain text.
struct ServerIds([u8; 2]);

impl ConnectionIdGenerator for ServerIds {
    fn generate_cid(&mut self) -> ConnectionId {
        let nonce = fastrand::u64(..).to_be_bytes();
        ConnectionId::new(&[&[fastrand::u8(..32)][..], &self.0, &nonce].concat())
    }

    fn cid_len(&self) -> usize {
        11
    }

    fn cid_lifetime(&self) -> Option<Duration> {
        None
    }
}

#[test]
fn a_connection_keeps_its_backend_when_the_client_moves_in_mid_transfer() {
    let site = Site::builder().backends(3).build();
    let services = [("gue", Family::V4), ("ipip", Family::V6), ("nat", Family::V4)];
    let services = services
        .map(|(forward, family)| (forward, vip(u8::from(forward == "nat")).port(family, 443)));
    let mut config = site.config_head();
    for (forward, address) in services {
        config += &format!(
            "[service.{forward}]\nlisten = \"{address}/udp\"\npool = \"quic\"\n\
             forward = {forward:?}\naffinity = \"quic\"\n"
        );
    }
    let backends = site.backends.iter().zip(1..);
    let backends =
        backends.map(|(it, id)| format!("{{ address = \"{}\", quic_id = \"0a0{id}\" }}", it.ip.v4));
    config += &pool("quic", &Vec::from_iter(backends), "");
    let rig = Rig::launch(site, &config);
    rig.client().add_address("eth0", "198.51.100.3/24");
    rig.client().add_address("eth0", "2001:db8:c::3/64");

    let runtime = rig.client().run(|| Runtime::new().unwrap());
    let _inside = runtime.enter();
    let (server_config, client_config) = configs();
    for (backend, id) in rig.site.backends.iter().zip(1..) {
        let mut ids = EndpointConfig::default();
        ids.cid_generator(move || Box::new(ServerIds([0x0a, id])));
        let socket = backend.udp("[::]:443".parse().unwrap());
        let server =
            Endpoint::new(ids, Some(server_config.clone()), socket, Arc::new(TokioRuntime));
        runtime.spawn(echo_streams(server.unwrap()));
    }
    rig.lb().wait_until_all_up();

    for (_, server) in services {
        let other = if server.is_ipv4() { "198.51.100.3:0" } else { "[2001:db8:c::3]:0" };
        let homes = [rig.client().ip.port(family_of(server), 0), other.parse().unwrap()];
        let sockets = homes.repeat(10).into_iter().map(|home| rig.client().udp(home));
        let sockets: Vec<_> = sockets.collect();
        let mut by_flow_hash = sockets.iter().map(|socket| {
            let source = socket.local_addr().unwrap();
            let json = rig.lb().lodestone(&format!("explain {source} {server}/udp --json"));
            serde_json::from_str::<serde_json::Value>(&json).unwrap()["backend"].take()
        });
        let first = by_flow_hash.next().unwrap();
        assert!(by_flow_hash.any(|it| it != first), "the flow hash alone would keep it in place");

        let transfer = transfer_while_moving(sockets, server, client_config.clone());
        runtime.block_on(tokio::time::timeout(DEADLINE, transfer)).expect("a finished transfer");
    }
}

async fn transfer_while_moving(
    mut sockets: Vec<UdpSocket>,
    server: SocketAddr,
    config: ClientConfig,
) {
    let first = sockets.remove(0);
    let endpoint = Endpoint::new(<_>::default(), None, first, Arc::new(TokioRuntime)).unwrap();
    let connection = endpoint.connect_with(config, server, SERVER_NAME).unwrap().await.unwrap();
    let (mut send, mut receive) = connection.open_bi().await.unwrap();

    let part = payload(20_000);
    send.write_all(&part).await.unwrap();
    for socket in sockets {
        // One part is always on its way.
        send.write_all(&part).await.unwrap();
        let mut echoed = vec![0; part.len()];
        receive.read_exact(&mut echoed).await.unwrap();
        assert!(echoed == part);
        endpoint.rebind(socket).unwrap();
    }
    send.finish().unwrap();
    assert!(receive.read_to_end(part.len()).await.unwrap() == part);
}

async fn echo_streams(server: Endpoint) {
    while let Some(incoming) = server.accept().await {
        tokio::spawn(async move {
            let connection = incoming.await.unwrap();
            let (mut send, mut receive) = connection.accept_bi().await.unwrap();
            tokio::io::copy(&mut receive, &mut send).await.unwrap();
            send.finish().unwrap();
            connection.closed().await;
        });
    }
}

fn configs() -> (ServerConfig, ClientConfig) {
    let made = rcgen::generate_simple_self_signed([SERVER_NAME.into()]).unwrap();
    let key = PrivatePkcs8KeyDer::from(made.signing_key.serialize_der());
    let mut roots = RootCertStore::empty();
    roots.add(made.cert.der().clone()).unwrap();
    (
        ServerConfig::with_single_cert(vec![made.cert.der().clone()], key.into()).unwrap(),
        ClientConfig::with_root_certificates(Arc::new(roots)).unwrap(),
    )
}

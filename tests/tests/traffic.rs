//! Real connections over veth.

use lb_tests::{Family, Nginx, Site, UdpEcho, http};

#[test]
fn the_lab_carries_traffic_and_leaves_nothing() {
    let site = Site::builder().backends(1).routed_backends(1).build();
    for backend in &site.backends {
        let nginx = Nginx::start(backend);
        for family in Family::BOTH {
            let server = backend.ip.port(family, 80);
            let mut connection = http::Connection::open(&site.client, server).unwrap();
            let reply = connection.get("/").unwrap();
            assert_eq!(
                (&*reply.backend, reply.client),
                (backend.name(), site.client.ip.of(family))
            );
            connection.put("/files/a", &[7; 100_000]).unwrap();
            assert_eq!(connection.get("/files/a").unwrap().body, [7; 100_000]);
            nginx.set_healthy(false);
            assert_eq!(connection.get("/health").unwrap().status, 500);
            nginx.set_healthy(true);
            assert_eq!(connection.get("/health").unwrap().status, 200);

            let _echo = UdpEcho::start(backend, server);
            let socket = site.client.udp(site.client.ip.port(family, 0));
            socket.send_to(b"x", server).unwrap();
            assert_eq!(socket.recv(&mut [0; 16]).unwrap(), 4);
        }
    }
    site.balancer().lodestone("--help");
    site.client.sh("sleep 4321 &");
    let dir = site.lab.dir().to_owned();
    drop(site);
    assert!(!dir.exists());
}

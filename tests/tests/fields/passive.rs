//! Ejection of backends whose clients cannot finish the handshake.

use std::{
    collections::VecDeque,
    net::SocketAddr,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    thread,
    time::Duration,
};

use lb_tests::{Machine, Site, http, wait_until};
use socket2::{Domain, Socket, Type};

use crate::{
    client::{Spoofer, during, reached},
    rig::{Rig, STEADY, b, field, packets, pooled, web},
};

/// Each call starts a connection to every server, and gives up on the oldest.
fn impatient_clients(servers: Vec<SocketAddr>) -> impl FnMut() + Send {
    let mut sockets = VecDeque::new();
    move || {
        for &server in &servers {
            let socket = Socket::new(Domain::IPV4, Type::STREAM.nonblocking(), None).unwrap();
            let started = socket.connect(&server.into()).err().and_then(|it| it.raw_os_error());
            assert!(matches!(started, None | Some(libc::EINPROGRESS)));
            sockets.push_back(socket);
        }
        sockets.drain(..sockets.len().saturating_sub(100));
    }
}

/// It still answers the balancer's probes.
fn lose_the_way_to_clients(backend: &Machine) {
    backend.sh("ip route add blackhole 198.51.100.0/24");
}

#[test]
fn a_backend_that_cannot_reach_clients_is_ejected_for_a_growing_time_and_half_the_pool_stays() {
    let site = Site::builder().backends(4).build();
    let brief = format!("passive = {{ eject_for = \"1s\" }}\n{STEADY}");
    let config = site.config_head()
        + &pooled("one", web(0), &[b(1), b(2)], ["", STEADY])
        + &pooled("brief", web(1), &[b(1), b(2)], ["", &brief])
        + &pooled("most", web(2), &[1, 2, 3, 4].map(b), ["", STEADY]);
    let rig = Rig::start(site, &config);
    rig.site.backends[1..].iter().for_each(lose_the_way_to_clients);
    during(rig.client(), 100, impatient_clients([0, 1, 2].map(web).into()), || {
        wait_until("it relapses", || rig.daemon.log().contains("ejected for 2s"));
    });

    let status = rig.lb().status();
    let reason = field(&status, "one", b(2), "reason").to_string();
    assert!(reason.contains("cannot finish the handshake"), "{reason}");
    assert_eq!(reached(rig.client(), web(0)), ["b1"]);
    let is_down = |number| status.state("most", b(number)) == Some("down");
    assert!(!is_down(1));
    assert_eq!((2..=4).filter(|&number| is_down(number)).count(), 2);
}

#[test]
fn a_spoofed_syn_flood_ejects_nobody_and_fails_no_request() {
    const BURSTS_A_SECOND: u32 = 20;
    const BURST: usize = 50;
    // Under source affinity, SYNs from one address all go to one backend.
    let pools = [
        ("even", ["", ""], u16::MAX),
        ("aimed", ["affinity = \"source\"", ""], 1),
        ("counted", ["", "scheduler = \"least-connections\""], u16::MAX),
    ];
    let site = Site::builder().backends(3).build();
    let mut config = site.config_head();
    for ((name, [service, pool], _), number) in pools.into_iter().zip(0..) {
        let pool = format!("{pool}\n{STEADY}");
        config += &pooled(name, web(number), &[1, 2, 3].map(b), [service, &pool]);
    }
    let rig = Rig::start(site, &config);
    let mut spoofers = [0, 1, 2].map(|number| Spoofer::new(&rig.site, web(number)));
    let request = || (0..3).for_each(|number| drop(http::get(rig.client(), web(number)).unwrap()));
    let bursts = AtomicU32::new(0);
    let flood = || {
        spoofers.iter_mut().zip(pools).for_each(|(it, (.., sources))| it.send(BURST, sources));
        bursts.fetch_add(1, Relaxed);
    };
    during(rig.client(), 50, request, || {
        // The pools learn what is usual, and the flood lasts twice as long as an ejection takes.
        thread::sleep(Duration::from_secs(2));
        during(rig.client(), BURSTS_A_SECOND, flood, || {
            wait_until("the flood is over", || bursts.load(Relaxed) >= 6 * BURSTS_A_SECOND);
        });
    });
    assert!(packets(rig.lb(), "forwarded") > 18_000);
    assert!(!rig.daemon.log().contains("ejected"));
}

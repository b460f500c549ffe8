//! Counters by service and backend.

use lodestone::dataplane::{BackendCounters, Traffic};

use crate::rig::*;

#[test]
fn services_and_backends_count_the_clients_ip_bytes_on_both_paths() {
    let others = service(81, "web", "flow_table = false") + &service(82, "api", "");
    let rig = Rig::new(&(web(&[1]) + &others + &pool("api", &[1], "")));
    for port in [80, 81, 81, 82] {
        let padded = [udp(V4, 1, port).sized(30).frame(), vec![0; 16]].concat();
        rig.ends("padded", &padded, Reason::Forwarded);
        rig.backend_of(&udp(V6, 1, port).sized(970));
        rig.send(&udp(V4, 1, port).sized(1500).frame());
        rig.ends("cut off", &padded[..43], Reason::Malformed);
    }
    let counters = rig.dataplane().counters();
    let rounds = |rounds: u64| Traffic { packets: 2 * rounds, bytes: 1000 * rounds };
    assert_eq!(["s80", "s81", "s82"].map(|name| counters.service(name)), [1, 2, 1].map(rounds));
    let backends = ["web", "api"].map(|pool| counters.backend(pool, endpoint(1)).traffic);
    assert_eq!(backends, [3, 1].map(rounds));
}

#[test]
fn handshakes_are_counted_once_each() {
    let mut rig = Rig::new(&web(&[1]));
    let sequences: [(&[u8], _); 5] = [
        (&[SYN, ACK, ACK, FIN | ACK], (1, 1)),
        (&[SYN, SYN, SYN, ACK], (1, 1)),
        (&[SYN, SYN], (1, 0)),
        (&[SYN, RST], (1, 0)),
        (&[ACK, ACK], (0, 0)),
    ];
    let mut expected = (0, 0);
    // The second round is in settled slots.
    for first_flow in [0, 100] {
        for (flow, (sequence, (opened, confirmed))) in (first_flow..).zip(sequences) {
            assert!(sequence.iter().all(|&flags| rig.backend_of(&tcp(V4, flow, 80, flags)) == 1));
            expected = (expected.0 + opened, expected.1 + confirmed);
            let counted = rig.dataplane().counters().backend("web", endpoint(1));
            assert_eq!((counted.opened, counted.confirmed), expected, "{sequence:?}");
        }
        rig.sweep();
    }
}

#[test]
fn a_newcomer_starts_at_zero_even_in_a_new_generation() {
    let config = |port, backend| service(port, "web", "") + &pool("web", &[backend], "");
    let mut rig = Rig::new(&config(81, 1));
    let forwarded = |rig: &Rig| rig.dataplane().counters().reason(Reason::Forwarded);
    let before = forwarded(&rig);
    for (number, is_new_generation) in [(2, false), (3, true)] {
        let port = 80 + u16::from(number);
        rig.connect(port - 1, 0..5);
        // The old numbers become free.
        rig.planner.pools.clear();
        rig.configure("");
        rig.sweep();
        match is_new_generation {
            true => rig.reconfigure(&config(port, number)),
            false => rig.configure(&config(port, number)),
        }
        let counters = rig.dataplane().counters();
        assert_eq!(counters.service(&format!("s{port}")), Traffic::default());
        assert_eq!(counters.backend("web", endpoint(number)), BackendCounters::default());
    }
    assert_eq!(forwarded(&rig), before + 20);
}

#[test]
fn numbers_past_the_near_counters_are_counted_and_carried_over() {
    let count = lb_common::maps::NEAR_COUNTERS as u16 + 2;
    let spare = (0..count)
        .map(|n| format!("{{ address = '10.9.{}.{}', weight = 0 }}", n / 250, n % 250 + 1));
    let config =
        (1..=count).map(|port| service_in(&[V4], 1000 + port, "web", "")).collect::<String>()
            + &service_in(&[V4], 999, "spare", "")
            + &pool_of("spare", spare, "table_size = 65537")
            + &pool("web", &[1], "");
    let mut rig = Rig::alone(SMALL_NODE, &config);
    let packet = tcp(V4, 1, 1000 + count, ACK);
    for packets in [2, 4] {
        assert_eq!([(); 2].map(|()| rig.backend_of(&packet)), [1; 2]);
        let counters = rig.dataplane().counters();
        assert_eq!(counters.service(&format!("s{}", 1000 + count)).packets, packets);
        assert_eq!(counters.service(&format!("s{}", 999 + count)).packets, 0);
        assert_eq!(counters.backend("web", endpoint(1)).traffic.packets, packets);
        if packets == 2 {
            rig.reconfigure(&config);
        }
    }
}

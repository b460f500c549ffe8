//! What the daemon asks of the program: `explain`, probes, and the replies to probes.

use lodestone::dataplane::{Choice, PuntKind};

use crate::rig::*;

#[test]
fn explain_names_the_backend_and_changes_nothing() {
    let mut rig = Rig::new(&web(&[1]));
    let replay = rig.dataplane().replay();
    let syn = tcp(V6, 1, 80, SYN);
    let before = rig.dataplane().counters().reasons;
    let new = replay.explain(&syn.frame()).unwrap();
    assert_eq!((new.service.as_deref(), new.pool.as_deref()), (Some("s80"), Some("web")));
    assert_eq!(
        (new.backend, new.choice, new.is_recorded),
        (Some(endpoint(1)), Choice::Slot, false)
    );
    assert_eq!((new.reason, new.mtu), (Reason::Forwarded, 1468));
    let counters = rig.dataplane().counters();
    assert_eq!((counters.service("s80").packets, counters.reasons), (0, before));
    assert!(!replay.explain(&syn.frame()).unwrap().is_recorded);

    rig.backend_of(&syn);
    rig.configure(&web(&[2]));
    let known = replay.explain(&syn.flags(ACK).frame()).unwrap();
    assert_eq!((known.owner, known.backend), (Some(endpoint(2)), Some(endpoint(1))));
    assert_eq!((known.choice, known.is_recorded), (Choice::FlowTable, true));

    let other = replay.explain(&tcp(V6, 1, 22, SYN).frame()).unwrap();
    assert_eq!((other.reason, other.service, other.backend), (Reason::NotForService, None, None));
}

#[test]
fn a_probe_goes_to_the_chosen_backend_whatever_its_state() {
    let mut rig = Rig::new(&web(&[1, 2]));
    rig.drain("web", 2);
    let replay = rig.dataplane().replay();
    for forward in TUNNELS.into_iter().chain([Forward::L2]) {
        for family in Family::BOTH {
            let probe = tcp(family, 1, 8080, SYN);
            let sent = replay.send_to(&probe.frame(), "web", endpoint(2), forward).unwrap();
            let (hop, backend) = (next_hop(backend(V4, 2)), backend(V4, 2));
            assert_eq!(sent.frame, wrapped_via(hop, forward, backend, 0x2000, &probe.ip()));
            let unknown = replay.send_to(&probe.frame(), "web", endpoint(3), forward).unwrap();
            assert_eq!((unknown.reason, unknown.device), (Reason::NoBackend, None));
        }
    }
    assert_eq!(rig.dataplane().counters().backend("web", endpoint(2)).traffic.packets, 0);
}

#[test]
fn replies_to_a_claimed_port_go_to_the_daemon_while_the_claim_lasts() {
    let mut rig = Rig::new(&web(&[1]));
    for family in Family::BOTH {
        let (local, vip) = (BALANCER.port(family, 0x1234), VIP.port(family, 80));
        let claim = rig.dataplane().replay().claim_port(local.port(), vip.ip());
        let probe = udp(family, 1, 80).between(local, vip);
        let replies = [
            probe.reversed(),
            probe.reversed().flags(SYN | ACK),
            ping(local.ip(), vip.ip()).pong(),
            probe.too_big(client(family, 9), 1400, 100),
        ];
        let frames = replies.map(|reply| reply.frame());
        let punts = rig.punts_of(|rig| {
            frames.iter().for_each(|frame| rig.ends("claimed", frame, Reason::ProbeReply));
            let stranger = probe.between((client(family, 9), 80).into(), local);
            rig.ends("from another host", &stranger.frame(), Reason::NotForService);
        });
        assert!(punts.iter().all(|punt| punt.kind == PuntKind::ProbeReply));
        assert!(punts.iter().map(|punt| &punt.frame).eq(&frames));
        drop(claim);
        frames.iter().for_each(|frame| rig.ends("released", frame, Reason::NotForService));
    }
}

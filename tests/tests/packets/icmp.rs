//! Pings to a VIP, and ICMP errors about the replies that backends send from it.

use crate::{
    modes::{self, all_modes},
    rig::*,
};

#[test]
fn a_vip_answers_ping() {
    let rig = Rig::new(&web(&[1]));
    for family in Family::BOTH {
        let request = ping(client(family, 1), VIP.of(family));
        let Transport::Icmp { kind, .. } = request.transport else { unreachable!() };
        let zeros = icmp(request.from.ip(), request.to.ip(), kind, 0, [0; 4], vec![0; 8]);
        for (case, request) in [
            ("plain", request.clone()),
            ("nothing but zeros", zeros),
            ("last hop", Packet { hop_limit: 1, class: 0xb8, ..request.clone() }),
            ("jumbo", request.sized(8000)),
        ] {
            rig.sends(case, &request.frame(), Reason::Ping, &returning(&request.pong().ip()));
        }
    }
}

#[test]
fn a_vip_answers_ping_only_while_it_can_serve() {
    let mut rig = Rig::new(&web(&[1]));
    let request = ping(client(V4, 1), VIP.of(V4)).frame();
    rig.drain("web", 1);
    rig.ends("drained", &request, Reason::NotServing);
    rig.change_pool("web", |pool| pool.enable(endpoint(1)));
    rig.ends("enabled", &request, Reason::Ping);
    rig.roads.insert(backend(V4, 1), None);
    rig.apply();
    rig.ends("no road", &request, Reason::NotServing);
    rig.configure(&(web(&[1]) + &service(81, "other", "") + &pool("other", &[2], "")));
    rig.ends("another service can", &request, Reason::Ping);
}

#[test]
fn the_hosts_icmp_is_left_alone() {
    let mut rig = Rig::new(&web(&[1]));
    for family in Family::BOTH {
        let (client, vip) = (client(family, 1), VIP.of(family));
        let ssh = tcp(family, 1, 22, ACK).reversed();
        let stranger = tcp(family, 1, 80, ACK).reversed().between((client, 80).into(), ssh.to);
        let from_vip = tcp(family, 1, 80, ACK).reversed();
        let before_ports = if family == V4 { 23 } else { 43 };
        for (case, packet) in [
            ("a ping to the host", ping(client, BALANCER.of(family))),
            ("an echo reply", ping(vip, client).pong()),
            ("a neighbour solicitation", icmp(client, vip, 135, 0, [0; 4], vec![0; 16])),
            ("a redirect", icmp(client, vip, 5, 0, [0; 4], from_vip.ip())),
            ("an error about another port", ssh.too_big(client, 1400, 100)),
            ("an error about another host", stranger.too_big(client, 1400, 100).to_address(vip)),
            ("an error without ports", from_vip.too_big(client, 1400, before_ports)),
        ] {
            rig.ends(&format!("{case}, {family:?}"), &packet.frame(), Reason::NotForService);
        }
    }
    rig.planner.host.addresses.insert(VIP.of(V4));
    rig.planner.host.shared_vips.insert(VIP.of(V4));
    rig.apply();
    let request = ping(client(V4, 1), VIP.of(V4));
    rig.ends("a VIP that is the host's only address", &request.frame(), Reason::NotForService);
}

#[test]
fn every_kind_of_error_is_wrapped_in_every_mode() {
    let rig = Rig::new(&modes::config());
    // Unreachable, too big, time exceeded, parameter problem.
    let kinds = [(V4, [(3, 3), (3, 4), (11, 0), (12, 0)]), (V6, [(1, 4), (2, 0), (3, 0), (4, 0)])];
    for mode in all_modes() {
        for (family, kinds) in kinds {
            let reply = udp(family, 1, mode.port).reversed();
            let shortest = reply.ip()[..reply.ip().len() - reply.payload.len()].to_vec();
            let first_fragment = reply.clone().sized(400).fragments(200).remove(0);
            let quotes = [reply.ip(), shortest, reply.clone().with_options().ip(), first_fragment];
            for ((kind, code), quote) in kinds.into_iter().zip(quotes) {
                let error = icmp(client(family, 9), VIP.of(family), kind, code, [0; 4], quote);
                let expected = wrapped(mode.forward, mode.backend, &error.ip());
                let case = format!("{kind}/{code}, {mode:?}");
                rig.sends(&case, &error.frame(), Reason::IcmpError, &expected);
            }
        }
    }
}

#[test]
fn an_error_reaches_its_flows_backend_on_any_balancer() {
    let mut rig = Rig::new(&web(&[1, 2, 3, 4]));
    let error = |ack: &Packet| ack.reversed().too_big(client(V4, 999), 1400, 28);
    // Like a second balancer, this one has not seen the flows yet.
    let chosen: Vec<_> =
        (0..50).map(|flow| rig.backend_of(&error(&tcp(V4, flow, 80, ACK)))).collect();
    assert_eq!(rig.sweep().total(), 0, "errors make no entries");
    let flows = rig.connect(80, 0..50);
    assert!(flows.iter().map(|(_, backend)| backend).eq(&chosen));

    rig.configure(&web(&[5]));
    let errors: Vec<_> = flows.iter().map(|(ack, backend)| (error(ack), *backend)).collect();
    rig.assert_kept("after the pool changed", &errors);
}

//! VLANs, bonds and several devices. Every frame arrives by the index `LOOPBACK`, so the
//! tests vary what the plan says of that index.

use lb_tests::LOOPBACK;
use lodestone::plan::{Device, Interface, NextHop};

use crate::{
    modes::{self, all_modes},
    mtu::assert_too_big,
    rig::*,
};

pub const OTHER_DEVICE: u32 = 7;

pub fn interface(device: u32, receivers: &[u32], vlan: Option<u16>) -> Interface {
    let name = format!("eth{device}");
    let device = Device { name: name.clone(), index: device };
    Interface { name, device, receivers: receivers.into(), vlan, mtu: 1500 }
}

fn set_interfaces(rig: &mut Rig, interfaces: &[Interface], device: u32, vlan: Option<u16>) {
    rig.planner.host.interfaces = interfaces.into();
    for backend in Family::BOTH.map(|family| backend(family, 1)) {
        rig.set_hop(backend, NextHop { device, vlan, ..next_hop(backend) });
    }
}

#[test]
fn a_frame_leaves_by_its_backends_vlan() {
    let mut rig = Rig::new(&modes::config());
    let interfaces = [None, Some(3), Some(4094)].map(|vlan| interface(LOOPBACK, &[LOOPBACK], vlan));
    for vlan in [None, Some(3), Some(4094)] {
        set_interfaces(&mut rig, &interfaces, LOOPBACK, vlan);
        for mode in all_modes() {
            for family in Family::BOTH {
                let packet = tcp(family, 1, mode.port, ACK);
                let hop = NextHop { vlan, ..next_hop(mode.backend) };
                let expected =
                    wrapped_via(hop, mode.forward, mode.backend, FIRST_TRY, &packet.ip());
                // The last two carry a priority, on VLAN 3 and on none.
                let tagged = [3, 4094, 0xa003, 0xa000].map(|tag| tagged(&packet.frame(), tag));
                for frame in tagged.into_iter().chain([packet.frame()]) {
                    let case = format!("{mode:?} to {vlan:?}");
                    let fate = rig.sends(&case, &frame, Reason::Forwarded, &expected);
                    assert_eq!(fate.action, Action::Transmit, "{case}");
                }
            }
        }
    }
}

#[test]
fn other_vlans_reach_the_host_unchanged() {
    let mut rig = Rig::new(&modes::config());
    let frames = all_modes().into_iter().take(2).map(|mode| tcp(V4, 1, mode.port, SYN).frame());
    let frames: Vec<_> = frames.chain([ping(client(V6, 1), VIP.of(V6)).frame()]).collect();
    for frame in &frames {
        rig.ends("no VLAN is ours", &tagged(frame, 3), Reason::OtherInterface);
    }
    set_interfaces(&mut rig, &[interface(LOOPBACK, &[LOOPBACK], Some(3))], LOOPBACK, Some(3));
    for frame in &frames {
        rig.ends("another VLAN", &tagged(frame, 4), Reason::OtherInterface);
        rig.ends("untagged", frame, Reason::OtherInterface);
        rig.ends("two tags", &tagged(&tagged(frame, 3), 3), Reason::NotForService);
    }
}

#[test]
fn answers_go_back_by_the_senders_vlan_and_device() {
    let mut rig = Rig::new(&web(&[1]));
    let interfaces =
        [interface(LOOPBACK, &[LOOPBACK], Some(3)), interface(OTHER_DEVICE, &[OTHER_DEVICE], None)];
    set_interfaces(&mut rig, &interfaces, OTHER_DEVICE, None);
    for family in Family::BOTH {
        let request = ping(client(family, 1), VIP.of(family));
        let reply = tagged(&returning(&request.pong().ip()), 3);
        let fate = rig.sends("ping", &tagged(&request.frame(), 3), Reason::Ping, &reply);
        assert_eq!(fate.action, Action::Transmit);

        let packet = tcp(family, 1, 80, ACK).sized(1500);
        let error = tagged(&returning(&told_too_big(&packet, 1468)), 3);
        assert_too_big(&rig, "too big", &tagged(&packet.frame(), 3), &error);
    }
}

#[test]
fn only_a_backend_behind_another_device_needs_a_redirect() {
    const BOND: u32 = 9;
    let mut rig = Rig::new(&modes::config());
    let other = interface(OTHER_DEVICE, &[OTHER_DEVICE], None);
    let plain = interface(LOOPBACK, &[LOOPBACK], None);
    let bond = interface(BOND, &[BOND, LOOPBACK, 2], None);
    for (interfaces, device, action) in [
        (vec![plain.clone(), other.clone()], LOOPBACK, Action::Transmit),
        (vec![plain, other.clone()], OTHER_DEVICE, Action::Redirect),
        (vec![bond.clone()], BOND, Action::Transmit),
        (vec![bond.clone(), other.clone()], BOND, Action::Transmit),
        (vec![bond, other], OTHER_DEVICE, Action::Redirect),
    ] {
        set_interfaces(&mut rig, &interfaces, device, None);
        for mode in all_modes() {
            let (case, packet) = (format!("{mode:?} to {device}"), udp(V6, 1, mode.port));
            let expected = wrapped(mode.forward, mode.backend, &packet.ip());
            let fate = rig.sends(&case, &packet.frame(), Reason::Forwarded, &expected);
            assert_eq!(fate.action, action, "{case}");
            let replayed = rig.dataplane().replay().run(&packet.frame(), LOOPBACK).unwrap();
            assert_eq!(replayed.device, Some(device), "{case}");
        }
    }
}

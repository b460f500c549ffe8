//! With many tables, slots are read through a cache, which must never name another owner.

use lb_common::slot_cache::WORTHWHILE_SLOTS;
use lodestone::config::Endpoint;

use crate::{hand_back::handed_back, rig::*};

const LARGEST_TABLE: u64 = 655_373;

/// Port 80 has the flow table and port 81 has none. Idle pools bring the cache into use.
fn config(backends: &[u8], settings: &str) -> String {
    let size = format!("table_size = {LARGEST_TABLE}");
    let idle = (0..WORTHWHILE_SLOTS.div_ceil(LARGEST_TABLE)).map(|number| {
        let name = format!("idle{number}");
        service(100 + number as u16, &name, "") + &pool(&name, &[9], &size)
    });
    service(80, "web", "")
        + &service(81, "web", "flow_table = false")
        + &pool("web", backends, settings)
        + &idle.collect::<String>()
}

fn stateless_backends(rig: &Rig) -> Vec<u8> {
    let backend = |flow: u16| {
        let packet = tcp(Family::BOTH[usize::from(flow % 2)], flow, 81, ACK);
        let owner = rig.dataplane().replay().explain(&packet.frame()).unwrap().owner;
        let backend = rig.backend_of(&packet);
        assert_eq!(owner.map(|Endpoint { ip, .. }| last_byte(ip)), Some(backend), "flow {flow}");
        backend
    };
    (0..60).map(backend).collect()
}

#[test]
fn cached_slots_follow_every_change() {
    let mut rig = Rig::alone(SMALL_NODE, &config(&[1, 2], ""));
    let unsettled = stateless_backends(&rig);
    assert_eq!(rig.wire().cached_slots(), []);
    rig.sweep();
    for _ in 0..2 {
        assert_eq!(stateless_backends(&rig), unsettled);
    }
    assert_ne!(rig.wire().cached_slots(), []);

    // Past this budget, only an unsettled slot leads a packet to the flow table.
    let busy = |rig: &Rig, packet: &Packet| rig.backend_in_flood(&[Spending::Refresh], packet);
    let learnt = tcp(V4, 500, 80, ACK);
    let owner = rig.backend_of(&learnt);
    rig.ends("handed back", &handed_back(backend(V4, owner), 0, &learnt), Reason::HandedOn);
    let mut flows = rig.connect(80, 0..20);
    flows.push((learnt, 3 - owner));

    // The last table takes the place of the first.
    for (backends, size) in
        [(&[1, 2][..], 1021), (&[2, 3, 4], 1021), (&[5, 6], 251), (&[7, 8], 1021)]
    {
        rig.configure(&config(backends, &format!("table_size = {size}")));
        for _ in 0..2 {
            assert!(stateless_backends(&rig).iter().all(|it| backends.contains(it)));
            assert!(flows.iter().all(|(ack, backend)| busy(&rig, ack) == *backend));
            rig.sweep();
        }
    }

    let is_any_worn = |rig: &Rig| rig.wire().cached_slots().iter().any(|word| word.is_worn());
    (0..500).for_each(|flow| _ = rig.backend_of(&tcp(V4, flow, 81, ACK)));
    assert!(is_any_worn(&rig));
    rig.sweep();
    assert!(!is_any_worn(&rig));
}

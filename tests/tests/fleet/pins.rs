//! The pinned maps as the first release left them, which every later one must take over. Never
//! change an expected value: a new layout gets a new version.

use std::{fmt::Write, fs, mem::offset_of};

use aya::maps::{Array, Map, MapData, MapInfo};
use bytemuck::{Zeroable, cast};
use lb_common::{
    agent::{Promise, Reason, Refusal, Translated},
    flows::{FlowEntry, Register, state},
    hash::Flow,
    maps::{Constants, Link},
    nat::{Session, phase},
    packet::{PuntHeader, PuntKind},
    tap::Orders,
};
use lb_tests::{Host, Signal, Site, wait_for};
use serde_json::Value;

use crate::{B1, B2};

const PINS: &str = "/sys/fs/bpf/lodestone";
const SECRET: u64 = 0x0123_4567_89ab_cdef;
/// Stands for the pool `web`.
const WEB: u64 = 0x22fd_8ad0_bcfe_2d1f;
/// Each map's type, the sizes of its key and value, its entries and its flags.
const SHAPES: &str = "\
agent/v1/COUNTERS PerCpuArray [4, 8, 32, 0]
agent/v1/PROMISES LruHash [40, 8, 65536, 0]
agent/v1/REFUSALS LruHash [24, 40, 1024, 0]
agent/v1/TAP_FRAMES RingBuf [0, 0, 1048576, 0]
agent/v1/TAP_MISSES PerCpuArray [4, 8, 2, 0]
agent/v1/TAP_ORDERS Array [4, 32888, 1, 1024]
agent/v1/TRANSLATED Hash [40, 24, 524288, 1]
balancer/v1/FLOWS Array [4, 128, 12500, 1024]
balancer/v1/PUNTS RingBuf [0, 0, 4194304, 0]
balancer/v1/REGISTER Array [4, 2097160, 1, 1024]
balancer/v1/SESSIONS Array [4, 128, 1, 1024]
";

fn config(site: &Site) -> String {
    format!(
        "{}[service.web]\nlisten = '203.0.113.10:80/udp'\npool = 'web'\n\
         [pool.web]\nbackends = ['{B1}', '{B2}']\ncheck = 'none'",
        site.config_head()
    )
}

fn pinned<const WORDS: usize>(host: &Host, name: &str) -> Array<MapData, [u64; WORDS]> {
    let map = host.run(|| MapData::from_pin(format!("{PINS}/balancer/v1/{name}"))).unwrap();
    Map::Array(map).try_into().unwrap()
}

fn shapes() -> String {
    let mut shapes = String::new();
    for folder in ["agent/v1", "balancer/v1"] {
        let entries = fs::read_dir(format!("{PINS}/{folder}")).unwrap();
        let mut paths: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
        paths.sort();
        for path in paths {
            let (name, map) =
                (path.file_name().unwrap().display(), MapInfo::from_pin(&path).unwrap());
            let numbers = [map.key_size(), map.value_size(), map.max_entries(), map.map_flags()];
            writeln!(shapes, "{folder}/{name} {:?} {numbers:?}", map.map_type().unwrap()).unwrap();
        }
    }
    shapes
}

#[test]
fn a_register_and_a_flow_of_layout_1_keep_their_meaning() {
    let site = Site::builder().backends(2).build();
    let (lb, config) = (site.balancer(), config(&site));
    let mut agent = lb.start_agent(&config);
    agent.wait_for_log("this host is a backend");
    lb.start_balancer(&config).stop(Signal::SIGTERM);
    let shapes = lb.run(shapes);
    assert!(SHAPES.lines().all(|shape| shapes.lines().any(|it| it == shape)), "{shapes}");

    // The secret, and then the numbers 5 and 9 for the backends of the pool `web`.
    let mut register = vec![0; size_of::<Register>() / 8];
    register[0] = SECRET;
    register[21..25].copy_from_slice(&[WEB, 0x6501_000a, 0, 4 << 32]);
    register[37..41].copy_from_slice(&[WEB, 0x6601_000a, 0, 4 << 32]);
    let register = <&[u64; 262_145]>::try_from(&*register).unwrap();
    pinned(lb, "REGISTER").set(0, register, 0).unwrap();

    let _daemon = lb.start_balancer(&config);
    lb.wait_until_all_up();
    let (client, mut flows) =
        (site.client.udp("198.51.100.2:49152".parse().unwrap()), pinned::<16>(lb, "FLOWS"));
    let mut bucket = wait_for("the flow is confirmed in its bucket", || {
        client.send_to(b"?", "203.0.113.10:80").unwrap();
        flows.get(&7450, 0).ok().filter(|bucket| bucket[0] >> 14 & 7 == 4)
    });
    assert_eq!(bucket[0] >> 32, 0xa12e_6fc5);
    for (number, backend) in [(5, B1), (9, B2)] {
        bucket[0] = bucket[0] & !(0x7fff << 17) | number << 17;
        flows.set(7450, bucket, 0).unwrap();
        let answer = lb.lodestone("explain --json 198.51.100.2:49152 203.0.113.10:80/udp");
        assert_eq!(answer.parse::<Value>().unwrap()["backend"], backend, "{answer}");
    }
}

#[test]
fn the_balancers_entries_keep_layout_1() {
    use state::*;
    let states =
        [EMPTY, TCP_OPENING, TCP_OPEN, TCP_ADOPTED, UDP_OPEN, UDP_OPENING, AFFINITY, TCP_CLOSING];
    assert_eq!(states, [0, 1, 2, 3, 4, 5, 6, 7]);
    assert_eq!(FlowEntry(0x1234_5678_e003_0005).seconds_left(0x4001), Some(4));
    assert_eq!(offset_of!(Register, uses), 1_048_584);

    let ends = ["10.0.1.11:2000", "10.0.2.1:443"].map(|end| end.parse().unwrap());
    let inside = Flow::new(ends[0], ends[1], 6);
    assert_eq!(cast::<_, [u64; 5]>(inside), [0x0b01_000a, 0, 0x0102_000a, 0, 0x6_bb01_d007]);
    let constants = Constants { secret: SECRET, nat_sessions: 262_144, ..Constants::zeroed() };
    assert_eq!(Session::place(&inside, &constants), 113_621);
    let link = Link { macs: [1, 2, 3], device: 4, mtu: 5, vlan: 6 };
    assert_eq!(cast::<_, [u32; 6]>(link), [1, 2, 3, 4, 5, 6]);
    let parts =
        [offset_of!(Session, outside), offset_of!(Session, inside), offset_of!(Session, back)];
    assert_eq!(parts, [8, 48, 88]);
    use phase::*;
    assert_eq!([REPLIED, ESTABLISHED, CLIENT_DONE, BACKEND_DONE, RESET], [1, 2, 4, 8, 16]);

    // The old program fills the ring until the new one is swapped in.
    assert_eq!(cast::<_, [u32; 3]>(PuntHeader { kind: 1, receiver: 2, mtu: 3 }), [1, 2, 3]);
    use PuntKind::*;
    assert_eq!(
        [Oversize, EarlyFragment, ProbeReply, TunnelTooBig].map(|it| it as u8),
        [0, 1, 2, 3]
    );
}

#[test]
fn the_agents_entries_keep_layout_1() {
    assert_eq!(cast::<_, [u32; 2]>(Promise { acknowledgement: 7, is_translated: 1 }), [7, 1]);
    let Translated { seen, opening, closing, client_finished, server_finished, reset, .. } =
        cast([1_u32, 0, 2, 3, 0x06_05_04, 0]);
    assert_eq!(
        (seen, opening, closing, [client_finished, server_finished, reset]),
        (1, 2, 3, [4, 5, 6])
    );
    let refusal = Refusal { source: [1, 2], ipv6: 3, reason: 4 };
    assert_eq!(cast::<_, [u32; 6]>(refusal), [1, 0, 2, 0, 3, 4]);
    let orders =
        [offset_of!(Orders, interval), offset_of!(Orders, client), offset_of!(Orders, backends)];
    assert_eq!(orders, [16, 32, 116]);

    let reasons: Vec<_> = Reason::ALL.iter().map(|reason| reason.name()).collect();
    let numbered = "not_tunnel not_for_vip unwrapped last_try handed_back stranger not_for_service \
                    malformed congested stray no_memory";
    assert!(reasons.join(" ").starts_with(numbered), "{reasons:?}");
}

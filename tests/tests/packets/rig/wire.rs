//! The program that faces the wire, and a look at what it keeps for this thread's CPU.

use std::mem::offset_of;

use aya::{
    maps::{Array, Map, MapData, MapInfo},
    programs::{TestRun, TestRunOptions, Xdp, loaded_programs},
};
use aya_obj::programs::XdpAttachType;
use lb_common::{
    maps::{Budget, Cpu, POOL_CAPACITY, Spending},
    packet::Packet,
    reason::Reason,
};
use nix::sched::sched_getcpu;

pub struct Wire(Xdp);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Drop,
    Pass,
    Transmit,
    Redirect,
}

type CpuBytes = [u8; size_of::<Cpu>()];

/// No IP packet, so the general path passes it.
const OTHER_FRAME: [u8; 60] = [0xee; 60];

impl Wire {
    pub fn open(program_id: u32) -> Self {
        let info = loaded_programs().flatten().find(|program| program.id() == program_id).unwrap();
        Self(Xdp::from_program_info(info, "lodestone".into(), XdpAttachType::Interface).unwrap())
    }

    pub fn run(&self, frame: &[u8]) -> (Action, Vec<u8>) {
        let mut output = vec![0; frame.len() + 128];
        let options = TestRunOptions {
            data_in: Some(frame),
            data_out: Some(&mut output),
            ..Default::default()
        };
        let result = self.0.test_run(options).unwrap();
        output.truncate(result.data_size_out as usize);
        let action = match result.return_value {
            1 => Action::Drop,
            2 => Action::Pass,
            3 => Action::Transmit,
            4 => Action::Redirect,
            other => panic!("the program returned {other}"),
        };
        (action, output)
    }

    /// Whether the packets that `send` has forwarded all took the fast path.
    pub fn stays_fast(&self, send: impl FnOnce()) -> bool {
        self.run(&OTHER_FRAME);
        send();
        let reason = self.read_cpu()[offset_of!(Cpu, packet) + offset_of!(Packet, reason)];
        reason == Reason::NotForService as u8
    }

    /// Runs `attempt` as if a flood had used up these budgets. They last for one jiffy, which
    /// no test run can be sure to fill, so `attempt` is repeated until one fits into a jiffy.
    pub fn while_flooded<T>(&self, spent: &[Spending], mut attempt: impl FnMut() -> T) -> T {
        let mut cpus = self.cpus();
        let number = sched_getcpu().unwrap() as u32;
        let jiffy_of = |cpu: &CpuBytes| -> [u8; 4] {
            cpu[offset_of!(Cpu, packet) + offset_of!(Packet, jiffy)..][..4].try_into().unwrap()
        };
        lb_tests::wait_for("an attempt fits into one jiffy", || {
            self.run(&OTHER_FRAME);
            let mut cpu = cpus.get(&number, 0).unwrap();
            let jiffy = jiffy_of(&cpu);
            for &spending in spent {
                let budget = offset_of!(Cpu, budgets) + spending as usize * size_of::<Budget>();
                for (field, value) in [
                    (offset_of!(Budget, exhausted_in), jiffy),
                    (offset_of!(Budget, jiffy), jiffy),
                    (offset_of!(Budget, spent), spending.per_second().to_ne_bytes()),
                ] {
                    cpu[budget + field..][..4].copy_from_slice(&value);
                }
            }
            cpus.set(number, cpu, 0).unwrap();
            let result = attempt();
            self.run(&OTHER_FRAME);
            let mut cpu = cpus.get(&number, 0).unwrap();
            cpu[offset_of!(Cpu, budgets)..][..Spending::COUNT * size_of::<Budget>()].fill(0);
            cpus.set(number, cpu, 0).unwrap();
            (jiffy_of(&cpu) == jiffy).then_some(result)
        })
    }

    /// Puts every round robin back at its start.
    pub fn rewind_turns(&self) {
        let mut cpu = self.read_cpu();
        cpu[offset_of!(Cpu, turns)..][..size_of::<[u32; POOL_CAPACITY]>()].fill(0);
        self.cpus().set(sched_getcpu().unwrap() as u32, cpu, 0).unwrap();
    }

    fn read_cpu(&self) -> CpuBytes {
        self.cpus().get(&(sched_getcpu().unwrap() as u32), 0).unwrap()
    }

    fn cpus(&self) -> Array<MapData, CpuBytes> {
        let mut ids = self.0.info().unwrap().map_ids().unwrap().unwrap().into_iter();
        let id = ids.find(|&id| MapInfo::from_id(id).unwrap().name() == b"CPUS").unwrap();
        Map::Array(MapData::from_id(id).unwrap()).try_into().unwrap()
    }
}

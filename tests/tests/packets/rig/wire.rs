//! The program that faces the wire, and a look at what it keeps for this thread's CPU.

use aya::{
    maps::{Map, MapData, MapInfo},
    programs::{TestRun, TestRunOptions, Xdp, loaded_programs},
};
use aya_obj::programs::XdpAttachType;
use lb_common::{
    maps::{Cpu, Spending},
    reason::Reason,
    shared::Shared,
    slot_cache::CachedSlots,
};
use lodestone::dataplane::Mapped;
use nix::sched::sched_getcpu;

pub struct Wire {
    program: Xdp,
    cpus: Mapped<Cpu>,
    slot_cache: Mapped<Shared<CachedSlots>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Drop,
    Pass,
    Transmit,
    Redirect,
}

/// No IP packet, so the general path passes it.
const OTHER_FRAME: [u8; 60] = [0xee; 60];

impl Wire {
    pub fn open(program_id: u32) -> Self {
        let info = loaded_programs().flatten().find(|program| program.id() == program_id).unwrap();
        let map = |name: &str| {
            let mut ids = info.map_ids().unwrap().unwrap().into_iter();
            let id = ids.find(|&id| MapInfo::from_id(id).unwrap().name() == name.as_bytes());
            Map::Array(MapData::from_id(id.unwrap()).unwrap())
        };
        Self {
            cpus: Mapped::new(&map("CPUS")).unwrap(),
            slot_cache: Mapped::new(&map("SLOT_CACHE")).unwrap(),
            program: Xdp::from_program_info(info, "lodestone".into(), XdpAttachType::Interface)
                .unwrap(),
        }
    }

    pub fn run(&self, frame: &[u8]) -> (Action, Vec<u8>) {
        let mut output = vec![0; frame.len() + 128];
        let options = TestRunOptions {
            data_in: Some(frame),
            data_out: Some(&mut output),
            ..Default::default()
        };
        let result = self.program.test_run(options).unwrap();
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
        self.cpu().packet.get().reason == Reason::NotForService as u8
    }

    /// Runs `attempt` as if a flood had used up these budgets. They last for one jiffy, which
    /// no test run can be sure to fill, so `attempt` is repeated until one fits into a jiffy.
    pub fn while_flooded<T>(&self, spent: &[Spending], mut attempt: impl FnMut() -> T) -> T {
        let cpu = self.cpu();
        lb_tests::wait_for("an attempt fits into one jiffy", || {
            let jiffy = self.jiffy();
            for &spending in spent {
                let budget = &cpu.budgets[spending as usize];
                budget.exhausted_in.set(jiffy);
                budget.jiffy.set(jiffy);
                budget.spent.set(spending.per_second());
            }
            let result = attempt();
            for budget in &cpu.budgets {
                let fields = [&budget.exhausted_in, &budget.jiffy, &budget.spent, &budget.refused];
                fields.iter().for_each(|field| field.set(0));
            }
            (self.jiffy() == jiffy).then_some(result)
        })
    }

    /// Puts every round robin back at its start.
    pub fn rewind_turns(&self) {
        self.cpu().turns.iter().for_each(|turn| turn.set(0));
    }

    /// The words of the slot cache that hold something.
    pub fn cached_slots(&self) -> Vec<CachedSlots> {
        self.slot_cache.iter().map(Shared::get).filter(|word| word.0 != 0).collect()
    }

    pub fn verifier_steps(&self) -> u32 {
        self.program.info().unwrap().verified_instruction_count().unwrap()
    }

    pub fn jiffy(&self) -> u32 {
        self.run(&OTHER_FRAME);
        self.cpu().packet.get().jiffy
    }

    pub fn cpu(&self) -> &Cpu {
        &self.cpus[sched_getcpu().unwrap()]
    }
}

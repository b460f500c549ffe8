//! The maps, and look-ups in them. All are arrays, whose look-ups the kernel inlines.

use aya_ebpf::{
    bindings::BPF_F_MMAPABLE,
    btf_maps,
    helpers::{bpf_get_smp_processor_id, generated::bpf_jiffies64},
    macros::{btf_map, map},
    maps::{Array, RingBuf},
};
use lb_common::{
    flows::{Bucket, Register},
    index::{Entry, Index, Key, Root},
    maps::*,
    nat::Session,
    packet::PUNT_RING,
    shared::Shared,
};
use lb_ebpf::verifier::{opaque, opaque_ref};

// The daemon sets the sizes that are 1 here.
#[map]
static CONTROL: Array<Control> = Array::with_max_entries(1, BPF_F_MMAPABLE);
#[map]
static CPUS: Array<Cpu> = Array::with_max_entries(1, BPF_F_MMAPABLE);
#[map]
static COUNTERS: Array<Counter> = Array::with_max_entries(1, BPF_F_MMAPABLE);
#[map]
static ARENA: Array<Chunk> = Array::with_max_entries(1, BPF_F_MMAPABLE);
#[map]
pub static SLOT_CACHE: Array<Shared<u64>> = Array::with_max_entries(1, BPF_F_MMAPABLE);
#[map]
pub static FLOWS: Array<Bucket> = Array::with_max_entries(1, BPF_F_MMAPABLE);
#[map]
pub static SESSIONS: Array<Session> = Array::with_max_entries(1, BPF_F_MMAPABLE);
#[map]
static REGISTER: Array<Register> = Array::with_max_entries(1, BPF_F_MMAPABLE);
#[map]
pub static PUNTS: RingBuf = RingBuf::with_byte_size(PUNT_RING, 0);
/// No program reads this. Writing to a map of maps makes the daemon wait for all running ones.
#[btf_map]
static GRACE: btf_maps::ArrayOfMaps<btf_maps::Array<u32, 1>, 1> = btf_maps::ArrayOfMaps::new();

#[unsafe(no_mangle)]
static CONSTANTS: Constants = Constants {
    secret: 0,
    flow_buckets: 0,
    nat_sessions: 0,
    replay_cpu: 0,
    jiffies_per_second: 0,
    tcp_seconds: 0,
    udp_seconds: 0,
};

#[inline(always)]
pub fn constants() -> &'static Constants {
    // The loader overwrites the zeros, so the compiler must not fold them.
    opaque_ref(&CONSTANTS)
}

#[inline(always)]
pub fn control() -> Option<&'static Control> {
    CONTROL.get(0)
}

#[inline(always)]
pub fn cpu_number() -> u32 {
    // SAFETY: the helper takes nothing and cannot fail.
    unsafe { bpf_get_smp_processor_id() }
}

#[inline(always)]
pub fn cpu(number: u32) -> Option<&'static Cpu> {
    CPUS.get(number)
}

#[inline(always)]
pub fn jiffies() -> u64 {
    // SAFETY: the helper takes nothing and cannot fail.
    unsafe { bpf_jiffies64() }
}

#[inline(always)]
pub fn seconds(jiffies: u64) -> u32 {
    (jiffies / u64::from(constants().jiffies_per_second.max(1))) as u32
}

#[inline(always)]
pub fn index(control: &Control) -> &Index {
    // Opaque, so that its fields are read at short offsets from one register.
    opaque_ref(&control.indexes[control.current_index.get() as usize & 1])
}

#[inline(always)]
pub fn root(index: &Index) -> &Root {
    // SAFETY: the daemon leaves an index alone until every reader has left it.
    unsafe { &*index.root.as_ptr() }
}

#[inline(always)]
pub fn find<'a>(index: &'a Index, key: &Key) -> Option<&'a Entry> {
    let (pilot, position) = root(index).positions(key);
    let position = position ^ index.pilots[usize::from(pilot)].get();
    // SAFETY: as in `root`.
    let entry = unsafe { &*index.entries[usize::from(position)].as_ptr() };
    key.matches(&entry.key).then_some(entry)
}

#[inline(always)]
pub fn backend(control: &Control, number: u16) -> Backend {
    control.backends[usize::from(number) % BACKEND_CAPACITY].get()
}

#[inline(always)]
pub fn road(control: &Control, number: u16) -> &Road {
    let road = &control.roads[backend(control, number).half()];
    // SAFETY: the daemon leaves a road alone until every reader has left it.
    unsafe { &*road[usize::from(number) % BACKEND_CAPACITY].as_ptr() }
}

#[inline(always)]
pub fn pool(control: &Control, number: u16) -> &Pool {
    &control.pools[usize::from(number) % POOL_CAPACITY]
}

#[inline(always)]
pub fn cell(index: u32) -> Option<&'static Shared<u16>> {
    let chunk = ARENA.get(index / CELLS_PER_CHUNK as u32)?;
    Some(&chunk[index as usize % CELLS_PER_CHUNK])
}

/// Zero outside the arena: no backend, and no pool.
#[inline(always)]
pub fn read_cell(index: u32) -> u16 {
    cell(index).map_or(0, Shared::get)
}

/// Sets bits in a cell without undoing what the daemon writes there at the same time.
#[inline(always)]
pub fn set_cell_bits(index: u32, bits: u16) {
    let Some(chunk) = ARENA.get(index / CELLS_PER_CHUNK as u32) else { return };
    // SAFETY: a chunk is a whole number of aligned words.
    let words: &[Shared<u64>; CELLS_PER_CHUNK / 4] = unsafe { &*chunk.as_ptr().cast() };
    let word = &words[index as usize % CELLS_PER_CHUNK / 4];
    let old = word.get();
    word.replace(old, old | u64::from(bits) << (index % 4 * 16));
}

/// In a span of sorted pairs, the first pair whose key is at least `key`.
#[inline(always)]
pub fn first_pair_from(pairs: Span, key: u32) -> u32 {
    search_pairs(pairs.start(), pairs.len() / 2, key)
}

/// Exported, so that the verifier checks it once, and not again on every path that calls it.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn search_pairs(start: u32, count: u32, key: u32) -> u32 {
    let (mut low, mut high) = (0, count);
    // A whole word, because older verifiers lose count when it shares a place on the stack.
    for _ in 0..24_u64 {
        if low >= high {
            break;
        }
        let middle = (low + high) / 2;
        // Arithmetic in place of a branch gives the verifier one path, not 2^24.
        let is_below = u32::from(read_cell(start + middle * 2)).wrapping_sub(key) >> 31;
        let below = opaque(is_below).wrapping_neg();
        low += (middle + 1 - low) & below;
        high -= (high - middle) & !below;
    }
    low
}

#[inline(always)]
pub fn pair(pairs: Span, position: u32) -> Option<(u16, u16)> {
    let first = pairs.start() + position * 2;
    (position < pairs.len() / 2).then(|| (read_cell(first), read_cell(first + 1)))
}

#[inline(always)]
pub fn counter(cpu: &Cpu, counted: Counted, number: u16) -> Option<&Counter> {
    cpu.counter(counted, number, far_counter)
}

#[inline(always)]
fn far_counter<'a>(position: u32) -> Option<&'a Counter> {
    core::hint::cold_path();
    COUNTERS.get(position)
}

/// Adds a packet to its service's and its backend's totals.
#[inline(always)]
pub fn count(cpu: &Cpu, service: u16, backend: u16, bytes: u32) {
    add_packet(counter(cpu, Counted::Backend, backend), bytes);
    add_packet(counter(cpu, Counted::Service, service), bytes);
}

#[inline(always)]
fn add_packet(counter: Option<&Counter>, bytes: u32) {
    if let Some(counter) = counter {
        counter.packets.add(1);
        counter.bytes.add(bytes.into());
    }
}

/// Takes `amount` from a budget that refills steadily, saves up for a second, and may be overdrawn.
#[inline(always)]
pub fn spend_many(cpu: &Cpu, spending: Spending, jiffy: u32, amount: u32) -> bool {
    let budget = &cpu.budgets[spending as usize];
    let per_jiffy = spending.per_second() / constants().jiffies_per_second.max(1);
    let refill = u64::from(jiffy.wrapping_sub(budget.jiffy.get())) * u64::from(per_jiffy);
    let spent = u64::from(budget.spent.get()).saturating_sub(refill) as u32;
    let is_left = spent < spending.per_second();
    if is_left {
        budget.jiffy.set(jiffy);
        budget.spent.set(spent + amount);
    }
    is_left
}

/// Refusals of this many times a budget are a flood, which cuts the budget by as much.
const FLOOD_FACTOR: u32 = 10;

/// Takes one from this jiffy's budget, if any is left.
#[inline(always)]
pub fn spend(cpu: &Cpu, spending: Spending, jiffy: u32) -> bool {
    let budget = &cpu.budgets[spending as usize];
    if budget.jiffy.get() != jiffy {
        let allowed = spending.per_second() / constants().jiffies_per_second.max(1);
        // So few of a flood's SYNs are real that recording them is mostly waste.
        let is_flood = jiffy.wrapping_sub(budget.jiffy.get()) == 1
            && budget.refused.get() > allowed * FLOOD_FACTOR;
        budget.jiffy.set(jiffy);
        budget.spent.set(if is_flood { allowed - allowed / FLOOD_FACTOR } else { 0 });
        budget.refused.set(0);
    }
    let spent = budget.spent.get();
    if spent * constants().jiffies_per_second >= spending.per_second() {
        budget.exhausted_in.set(jiffy);
        return false;
    }
    budget.spent.set(spent + 1);
    true
}

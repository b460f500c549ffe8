//! What the config says about a packet's addresses.
//!
//! The tables are filled before the programs load, and never change. So each CPU keeps its latest
//! answers, and most packets need no helper call, however large the tables are.

use aya_ebpf::{
    macros::map,
    maps::{HashMap, LpmTrie, lpm_trie},
};
use lb_common::{
    agent::{Key, KeyData, Rule},
    hash::{Flow, mix},
};
use lb_ebpf::verifier::{copy, opaque};

#[map]
static BALANCERS: LpmTrie<KeyData, u8> = LpmTrie::with_max_entries(1, 0);
#[map]
static OWN_ADDRESSES: HashMap<Key, u8> = HashMap::with_max_entries(1, 0);
#[map]
static RULES: LpmTrie<KeyData, Rule> = LpmTrie::with_max_entries(1, 0);

/// Each question has one place here, and takes it from whichever other held it.
pub struct Answers {
    routes: [Answer<5>; 64],
    rules: [Answer<3>; 256],
}

/// Whom an outer header is from and for.
#[derive(Clone, Copy)]
pub struct Route(u64);

impl Answers {
    #[inline(always)]
    pub fn route(&mut self, outer: &Flow) -> Route {
        let Flow { source, destination, ipv6, .. } = *outer;
        let question =
            [source[0], source[1], destination[0], destination[1], ASKED | u64::from(ipv6)];
        let answer = Answer::place(&mut self.routes, question);
        if !is_same(&answer.question, &question) {
            answer.set(question, look_up_route(outer));
        }
        Route(answer.value)
    }

    /// `None` unless the flow's destination is a VIP.
    #[inline(always)]
    pub fn rule(&mut self, flow: &Flow) -> Option<Rule> {
        let port = u64::from(flow.destination_port()) << 32 | u64::from(flow.protocol) << 16;
        let question =
            [flow.destination[0], flow.destination[1], ASKED | port | u64::from(flow.ipv6)];
        let answer = Answer::place(&mut self.rules, question);
        if !is_same(&answer.question, &question) {
            answer.set(question, look_up_rule(flow));
        }
        (answer.value != NO_RULE).then(|| bytemuck::cast(answer.value))
    }
}

impl Route {
    const FROM_BALANCER: u64 = 1;
    const FOR_THIS_HOST: u64 = 2;

    #[inline(always)]
    pub fn is_from_balancer(self) -> bool {
        self.0 & Self::FROM_BALANCER != 0
    }

    #[inline(always)]
    pub fn is_for_this_host(self) -> bool {
        self.0 & Self::FOR_THIS_HOST != 0
    }
}

/// `==` would be a call that compares bytes.
#[inline(always)]
pub fn is_same<const WORDS: usize>(one: &[u64; WORDS], other: &[u64; WORDS]) -> bool {
    let mut difference = 0;
    for (one, other) in one.iter().zip(other) {
        difference |= one ^ other;
    }
    difference == 0
}

/// Set in every question, so that none matches an unused place.
const ASKED: u64 = 1 << 63;
const NO_RULE: u64 = u64::MAX;

struct Answer<const WORDS: usize> {
    question: [u64; WORDS],
    value: u64,
}

impl<const WORDS: usize> Answer<WORDS> {
    #[inline(always)]
    fn place<const N: usize>(answers: &mut [Self; N], question: [u64; WORDS]) -> &mut Self {
        let mut folded = 0_u64;
        for word in question {
            folded = folded.rotate_left(13) ^ word;
        }
        &mut answers[opaque((mix(mix(folded)) >> 32) as u32) as usize % N]
    }

    #[inline(always)]
    fn set(&mut self, question: [u64; WORDS], value: u64) {
        copy(&mut self.question, &question);
        self.value = value;
    }
}

#[inline(never)]
fn look_up_route(outer: &Flow) -> u64 {
    let [source, destination] = [
        Key::address(outer.ipv6 != 0, outer.source),
        Key::address(outer.ipv6 != 0, outer.destination),
    ];
    let from = if BALANCERS.get(trie_key(&source)).is_some() { Route::FROM_BALANCER } else { 0 };
    if OWN_ADDRESSES.get_ptr(destination).is_some() { from | Route::FOR_THIS_HOST } else { from }
}

#[inline(never)]
fn look_up_rule(flow: &Flow) -> u64 {
    let key = Key::port(flow.ipv6 != 0, flow.destination, flow.protocol, flow.destination_port());
    RULES.get(trie_key(&key)).map_or(NO_RULE, |&rule| bytemuck::cast(rule))
}

/// aya's key is packed, and would be written a byte at a time.
#[inline(always)]
fn trie_key(key: &Key) -> &lpm_trie::Key<KeyData> {
    // SAFETY: both are a 32-bit length followed by the same plain bytes.
    unsafe { &*(&raw const *key).cast() }
}

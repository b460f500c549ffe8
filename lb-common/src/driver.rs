//! What the benchmark and its driver program tell each other.

/// The part of a frame that the driver restores before each packet: all that a balancer changes.
pub const RESTORED_WORDS: usize = 10;
/// The length of every bare frame; it leaves a SYN whole words of options in both families.
pub const FRAME_LENGTH: usize = 82;
/// What GUE in IPv4 adds to a frame.
pub const TUNNEL_LENGTH: usize = 32;
/// The most flows whose packets can come from their backends.
pub const MAX_SENDERS: u32 = 1 << 16;

/// Values of [`Run::shape`].
pub mod shape {
    pub const IPV4: u64 = 0;
    pub const IPV6: u64 = 1;
    /// From a flow's [`super::Sender`] to its NAT port.
    pub const NAT_REPLY: u64 = 2;
    /// An IPv4 packet in GUE, from its flow's [`super::Sender`].
    pub const HANDED_BACK: u64 = 3;
}

/// The backend that a balancer gave a flow to, and the source port that it saw.
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Sender {
    pub address: u32,
    pub port: u32,
}

/// One test run: packets that warm the caches, then packets that are timed.
#[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Run {
    /// The frame's first bytes. The driver fills in the client, the VIP and the ports.
    pub template: [u64; RESTORED_WORDS],
    pub length: u64,
    pub shape: u64,
    /// The checksums of the template's first IPv4 header and of its last, not yet inverted.
    pub outer_sum: u64,
    pub inner_sum: u64,
    /// The last four bytes of the first VIP, and its port.
    pub vip_end: u64,
    pub vip_port: u64,
    /// How many VIPs in a row the flows are spread over.
    pub vips: u64,
    /// Each packet adds `step` to `cursor`, whose upper half is a fraction of `flows`.
    pub cursor: u64,
    pub step: u64,
    /// All ones to scramble the cursor, which picks flows at random; zero to take them in order.
    pub scramble: u64,
    pub flows: u64,
    pub warm_up_packets: u64,
    pub total_packets: u64,
    /// What the program under test should leave: the length, and the destination MAC.
    pub expected_length: u64,
    pub expected_mac: u64,

    /// The driver's results.
    pub sent: u64,
    pub as_expected: u64,
    pub started_ns: u64,
    pub ended_ns: u64,
}

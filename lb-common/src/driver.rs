//! What the benchmark and its driver program tell each other.

/// The part of a frame that the driver restores before each packet: every header.
pub const RESTORED_WORDS: usize = 10;
/// The length of every frame; it leaves a SYN whole words of options in both families.
pub const FRAME_LENGTH: usize = 82;

/// One test run: packets that warm the caches, then packets that are timed.
#[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Run {
    /// The frame's first bytes. The driver fills in the client, the VIP and the ports.
    pub template: [u64; RESTORED_WORDS],
    pub ipv6: u64,
    /// The IPv4 header's checksum over the template, not yet inverted.
    pub header_sum: u64,
    /// The last four bytes of the first VIP, and its port.
    pub vip_end: u64,
    pub vip_port: u64,
    /// The bits of a flow's number that are added to the VIP.
    pub vip_mask: u64,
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

//! What a probe tells a pool.

use std::time::Duration;

/// The result of running one check once against one backend.
#[derive(Clone, Debug, PartialEq)]
pub enum ProbeResult {
    Pass {
        latency: Duration,
        /// The load or queue depth that the backend reported, in a unit that its pool shares.
        load: Option<f64>,
    },
    Fail {
        /// One line for `status`, such as "HTTP 503" or "no answer in 500ms".
        reason: String,
        /// Something came back from the backend itself: a reset, a handshake, a wrong reply.
        answered: bool,
    },
}

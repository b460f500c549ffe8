//! Draws traffic for ready VIPs to this host: by holding the address, or by a route that a
//! routing daemon exports.

mod announcer;
mod frames;
mod record;
mod vacancy;

pub(super) use announcer::Announcer;
pub use announcer::undo;
pub use vacancy::is_free_on_link;

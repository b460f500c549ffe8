//! Shows packets as they arrived, each with what the balancer or the agent did with it.
//!
//! A request becomes an [`Order`], which opens a tap. [`start`] then streams what the tap gives.

mod order;
pub mod pcapng;
mod session;
mod summary;

pub use order::{Order, Reasons};
pub use session::{Events, Source, start};
pub use summary::summarise;

//! A worker's side towards backends: choosing one, connecting, sending, and trying again.

mod connections;
mod dial;
mod forward;
mod http1;
mod lease;
mod relayed;
mod upload;

pub use connections::Connections;
pub use dial::Connector;
pub use forward::{Call, Forwarded, cause};
pub use lease::{Choice, Lease};
pub use relayed::Relayed;
pub use upload::Upload;

//! The host's network, as the kernel sees it: interfaces, addresses and the road to each backend.
//!
//! [`Network`] follows it for the daemon. [`Netlink`] answers single questions.

mod address;
pub mod announce;
mod check;
mod events;
mod follower;
mod host;
mod host_sockets;
mod link;
mod neighbours;
mod netlink;
mod network;
mod offloads;
pub(crate) mod packet;
mod ports;
mod roads;
mod route;
mod survey;

pub use address::{Address, Holder};
pub use check::check;
pub use events::LinkChanges;
pub use link::{LOOPBACK, Link, LinkKind};
pub use netlink::Netlink;
pub(crate) use netlink::messages;
pub use network::{Handle, Network, Update};
pub use offloads::explain_xdp_refusal;
pub use roads::NoRoad;
pub(crate) use route::OwnRoute;
pub use survey::{Listener, Survey};

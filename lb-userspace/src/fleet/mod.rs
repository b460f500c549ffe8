//! A config and overrides that several daemons share through etcd. docs/fleet.md has the rules.
//!
//! Only the [`Link`]'s task talks to etcd. It asks the daemon what to write, and tells it what it read.

mod agreement;
mod etcd;
mod link;
mod record;
mod session;

pub use agreement::{Digests, Member, compare};
pub use link::{Job, Link, peek};
pub use record::{Cut, Found, Head, Shared, Unreadable};

//! The agent, run as users run it.

mod craft;
mod hand_off;
mod lifecycle;
mod reports;
mod rig;
mod traffic;
mod unwrap;

//! Daemons that share a real etcd, and the API over TCP.

mod certificates;
mod outage;
mod rig;
mod sharing;
mod tcp;

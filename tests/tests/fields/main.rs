//! What operators meet in the field, with real sockets, daemons, agents and servers.

mod checks;
mod client;
mod headers;
mod health;
mod lifecycle;
mod modes;
#[path = "../health/name_server.rs"]
mod name_server;
mod nat;
mod passive;
mod ports;
mod quic;
mod rig;
mod roads;
mod schedulers;
mod sizes;

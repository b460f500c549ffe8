//! Reads, checks and compares configs. Uses neither aya nor tokio.

mod defaults;
mod keyword;
pub mod limits;
mod model;
mod ports;
mod problem;
mod text;

pub use keyword::Keyword;
pub use model::*;
pub use ports::{PortMap, PortRange, port_map};
pub use problem::{Place, Problem};
pub use text::{format_ports, format_quic_id, parse_duration, parse_ports, parse_quic_id};

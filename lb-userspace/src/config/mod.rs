//! Reads, checks and compares configs. Uses neither aya nor tokio.
//!
//! A [`Source`] is decoded and held to the rules, which gives a [`Config`].
//! [`Desired`] lays API changes and DNS answers over it, by the same rules.

mod decode;
mod defaults;
mod desired;
mod diff;
pub mod dns;
mod error;
mod flags;
pub mod http;
mod keyword;
pub mod limits;
mod model;
mod path;
mod ports;
mod problem;
mod remote;
mod role;
mod rules;
mod source;
#[cfg(test)]
mod tests;
mod text;

pub use desired::{
    Answers, Change, Desired, Document, Edit, Member, Overrides, Rebased, Refusal, Resolved, State,
};
pub use diff::{Diff, Difference, DifferenceKind, diff};
pub use error::Error;
pub use flags::Flags;
pub use keyword::Keyword;
pub use model::*;
pub use path::normalise_path;
pub use ports::{PortMap, PortRange, port_map};
pub use problem::{Place, Problem};
pub use remote::{Api, Etcd, Server};
pub use role::Role;
pub use source::{Source, load, parse};
pub use text::{format_ports, format_quic_id, parse_duration, parse_ports, parse_quic_id};

/// The keys and their types as a JSON Schema, for editors.
pub const SCHEMA: &str = include_str!("schema.json");

mod desired;
mod diff;
mod dns;
mod documents;
mod fuzz;
mod limits;
mod ports;
mod refusals;
mod values;

use super::*;
use crate::fuzz::seeded;

const NODE: &str = "[node]\ninterfaces = [\"eth0\"]\n";
const LISTEN: &str = "listen = \"192.0.2.10:80/tcp\"";

/// A config of one service and its pool `web`, each with these lines.
fn web(service: &str, pool: &str) -> String {
    let listen = if service.contains("listen") { "" } else { LISTEN };
    format!("{NODE}[service.web]\npool = \"web\"\n{listen}\n{service}\n[pool.web]\n{pool}\n")
}

#[track_caller]
fn accept(text: &str) -> Config {
    parse("lb.toml", text).unwrap_or_else(|error| panic!("{error}"))
}

#[track_caller]
fn refuse(text: &str) -> Error {
    parse("lb.toml", text).err().unwrap_or_else(|| panic!("accepted:\n{text}"))
}

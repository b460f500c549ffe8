//! Whole paths over veth, each beside what people use today, and beside what veth itself costs.

mod packets;
mod streams;

use anyhow::{Context, Result};
use lb_tests::{Host, median};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Path {
    /// Packets a second, beside nftables
    Packets,
    /// New connections a second, beside HAProxy
    Connections,
    /// One upload, beside plain routing
    Upload,
}

pub fn run(only: Option<Path>) -> Result<()> {
    let wants = |path| only.is_none_or(|only| only == path);
    if wants(Path::Packets) {
        packets::compare()?;
    }
    if wants(Path::Connections) {
        streams::compare_connections()?;
    }
    if wants(Path::Upload) {
        streams::compare_uploads()?;
    }
    Ok(())
}

const NAME_WIDTH: usize = 44;

/// Makes a host forward packets by the link that they came by, without sending redirects.
fn route_on_one_link(host: &Host) {
    host.sysctl("net.ipv4.ip_forward", 1);
    for scope in ["all", "eth0"] {
        host.sysctl(&format!("net.ipv4.conf.{scope}.send_redirects"), 0);
    }
}

/// Measures each of the named ways in turn, and returns their medians.
fn in_turns<T, const N: usize>(
    rounds: usize,
    ways: &[(&str, T); N],
    mut measure: impl FnMut(&T) -> Result<f64>,
) -> Result<[f64; N]> {
    let mut turns = [const { Vec::new() }; N];
    for _ in 0..rounds {
        for ((name, way), turns) in ways.iter().zip(&mut turns) {
            turns.push(measure(way).with_context(|| name.to_string())?);
        }
    }
    Ok(turns.map(median))
}

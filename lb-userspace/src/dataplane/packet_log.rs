//! Logs the packets that the program drops, when asked to.

use std::{sync::Weak, thread, time::Duration};

use anyhow::Result;
use aya::Ebpf;
use aya_log::EbpfLogger;
use lb_common::reason::Reason;

use super::generation::Maps;

/// Reads the program's log for as long as its generation lives.
pub fn start(ebpf: &mut Ebpf, generation: Weak<Maps>) -> Result<()> {
    let mut logger = EbpfLogger::init_with_logger(ebpf, Drops)?;
    thread::Builder::new().name("packet log".into()).spawn(move || {
        while generation.strong_count() > 0 {
            logger.flush();
            thread::sleep(Duration::from_millis(50));
        }
    })?;
    Ok(())
}

/// Each line starts with a reason's number.
struct Drops;

impl log::Log for Drops {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        let line = record.args().to_string();
        if let Some((number, packet)) = line.split_once(' ')
            && let Some(reason) = number.parse().ok().and_then(|n: usize| Reason::ALL.get(n))
        {
            tracing::info!("dropped {packet}: {} ({})", reason.name(), reason.meaning());
        }
    }

    fn flush(&self) {}
}

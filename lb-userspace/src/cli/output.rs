//! Writing to the terminal. Text from users and backends is shown as text, never obeyed.

use std::io::{self, IsTerminal, Write};

use anyhow::Result;
use comfy_table::{CellAlignment, Table, presets};
use serde::Serialize;
use tracing_subscriber::prelude::*;

use super::{Options, servers::OUTLET};
use crate::{api::proto::Changes, observe::events};

/// A failure that the command has already described.
#[derive(Debug, thiserror::Error)]
#[error("failed")]
pub struct Reported;

#[derive(Debug, thiserror::Error)]
#[error("cannot write the output: {0}")]
pub struct Unwritten(pub io::Error);

impl Unwritten {
    pub fn kind(&self) -> io::ErrorKind {
        self.0.kind()
    }
}

/// Prints `value` as JSON if that was asked for, and otherwise as `describe` puts it.
pub fn report<T: Serialize>(
    options: &Options,
    value: &T,
    describe: impl FnOnce(&T) -> String,
) -> Result<()> {
    print(&if options.json { serde_json::to_string_pretty(value)? } else { describe(value) })
}

pub fn changes(options: &Options, changes: &Changes) -> Result<()> {
    report(options, changes, |Changes { changes }| match changes.is_empty() {
        true => "nothing to change".into(),
        false => changes.join("\n"),
    })
}

pub fn print(text: &str) -> Result<()> {
    let Some(text) = through_outlet(harmless(text.trim_end())) else { return Ok(()) };
    Ok(writeln!(io::stdout(), "{text}").map_err(Unwritten)?)
}

pub fn error(error: &anyhow::Error) {
    let text = harmless(&format!("{error:#}"));
    let text = text.strip_prefix("error: ").unwrap_or(&text);
    let Some(text) = through_outlet(format!("error: {}", text.trim_end())) else { return };
    // With stderr gone there is nobody left to tell.
    let _ = writeln!(io::stderr(), "{text}");
}

fn through_outlet(text: String) -> Option<String> {
    OUTLET.try_with(|outlet| outlet.pass(&text)).unwrap_or(Some(text))
}

pub fn note(text: &str) {
    let _ = writeln!(io::stderr(), "note: {text}");
}

/// Sends the library's log to stderr, and its events to the journal.
pub fn start_log() {
    tracing_subscriber::fmt()
        .with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal())
        .with_target(false)
        .log_internal_errors(false)
        .finish()
        .with(events::Recorder::new(events::journal()))
        .init();
}

/// Aligned columns. A heading that starts with `>` is that of a column of numbers.
pub fn table(headings: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING);
    table.set_header(headings.iter().map(|heading| heading.trim_start_matches('>')));
    table.add_rows(rows);
    for (column, heading) in table.column_iter_mut().zip(headings) {
        column.set_padding((2, 0));
        if heading.starts_with('>') {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.trim_fmt()
}

/// "forwarded", "dropped (no_backend)".
pub fn verdict(verdict: &str, reason: &str) -> String {
    if verdict == reason { verdict.into() } else { format!("{verdict} ({reason})") }
}

/// "1 backend", "2 backends".
pub fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

pub fn harmless(text: &str) -> String {
    text.replace(|letter: char| letter.is_control() && letter != '\n', "\u{fffd}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn terminal_escapes_are_defused() {
        assert_eq!(harmless("a\x1b[2J\rb\nc"), "a\u{fffd}[2J\u{fffd}b\nc");
    }
}

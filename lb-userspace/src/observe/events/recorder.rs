//! Picks the events out of the log.

use std::fmt;

use tracing::{
    Level, Subscriber,
    field::{Field, Visit},
};
use tracing_subscriber::layer::{Context, Layer};

use super::Journal;
use crate::api::proto::Event;

/// In bytes. The log has the rest.
const LONGEST_TEXT: usize = 1024;

pub struct Recorder(Journal);

impl Recorder {
    pub fn new(journal: &Journal) -> Self {
        Self(journal.clone())
    }
}

impl<S: Subscriber> Layer<S> for Recorder {
    fn on_event(&self, line: &tracing::Event<'_>, _: Context<'_, S>) {
        let level = match *line.metadata().level() {
            Level::ERROR => "error",
            Level::WARN => "warning",
            _ if line.metadata().fields().field("kind").is_some() => "info",
            _ => return,
        };
        let mut event = Event { level: level.into(), kind: "fault".into(), ..Event::default() };
        line.record(&mut event);
        self.0.add(event);
    }
}

impl Visit for Event {
    fn record_str(&mut self, field: &Field, text: &str) {
        let place = match field.name() {
            "kind" => &mut self.kind,
            "message" => &mut self.message,
            "reason" => &mut self.reason,
            "by" => &mut self.by,
            "service" => &mut self.service,
            "pool" => &mut self.pool,
            "backend" => &mut self.backend,
            _ => return,
        };
        let (kept, rest) = text.split_at(text.floor_char_boundary(LONGEST_TEXT));
        *place = if rest.is_empty() { kept.into() } else { format!("{kept}…") };
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.record_str(field, &format!("{value:?}"));
    }
}

//! A problem shown in its place: file, line, column and the line itself.

use std::ops::Range;

use annotate_snippets::{AnnotationKind, Level, Origin, Renderer, Snippet};
use toml::de::DeTable;

use super::problem::{Place, Problem, Step};

/// Displays as a report of several lines, ready to follow `error: `.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{report}")]
pub struct Error {
    pub problem: Box<Problem>,
    /// Counted from 1; `None` for a flag or for the file as a whole.
    pub line: Option<usize>,
    pub column: Option<usize>,
    report: String,
}

/// A longer line was not written by hand, and showing it would not help.
const LONGEST_SHOWN_LINE: usize = 2000;

impl Error {
    /// For a problem with a whole file, or with a flag.
    pub(super) fn about(name: &str, problem: Problem) -> Self {
        let report = format!("{name}: {}\n  = help: {}", problem.cause, problem.fix);
        Self { problem: Box::new(problem), line: None, column: None, report }
    }

    pub(super) fn syntax(name: &str, text: &str, error: &toml::de::Error) -> Self {
        let line = error.span().map(|span| around(text, span.start).concat()).unwrap_or_default();
        let fix = if error.message().contains("duplicate") {
            "keep one of the two, or merge them"
        } else if line.contains(['“', '”', '‘', '’', '\u{a0}']) {
            "this line has typographic quotes or a no-break space; type plain ones"
        } else if line.contains('\r') {
            "save the file with LF or CRLF line endings"
        } else {
            "write `key = value`, with text and addresses in \"quotes\" and lists in [a, b]"
        };
        let problem = Problem::new(format!("invalid TOML: {}", error.message()), fix);
        match error.span() {
            Some(span) => Self::at(name, text, span, problem),
            None => Self::about(name, problem),
        }
    }

    pub(super) fn in_document(name: &str, text: &str, root: &DeTable, problem: Problem) -> Self {
        match locate(root, &problem.place) {
            Some(span) => Self::at(name, text, span, problem),
            None => Self::about(name, problem),
        }
    }

    pub(super) fn at(name: &str, text: &str, span: Range<usize>, problem: Problem) -> Self {
        let line = text.bytes().take(span.start).filter(|byte| *byte == b'\n').count() + 1;
        let [head, tail] = around(text, span.start);
        let column = head.chars().count() + 1;

        let shown = format!("{head}{tail}");
        let title = Level::ERROR.no_name().primary_title(&problem.cause);
        let group = if shown.len() > LONGEST_SHOWN_LINE {
            title.element(Origin::path(name).line(line).char_column(column))
        } else {
            let marked = head.len()..head.len() + tail.floor_char_boundary(span.len());
            let label = Some(problem.place.to_string()).filter(|label| !label.is_empty());
            let snippet = Snippet::source(&shown).path(name).line_start(line);
            title.element(snippet.annotation(AnnotationKind::Primary.span(marked).label(label)))
        };
        let report = Renderer::plain().render(&[group.element(Level::HELP.message(&problem.fix))]);
        Self { problem: Box::new(problem), line: Some(line), column: Some(column), report }
    }
}

/// The line that holds `offset`, split there.
fn around(text: &str, offset: usize) -> [&str; 2] {
    let (before, after) = text.split_at(text.floor_char_boundary(offset));
    [before.rsplit('\n').next(), after.lines().next()].map(Option::unwrap_or_default)
}

/// Follows `place` as far as the document goes, so a missing key is shown at its table.
fn locate(root: &DeTable, place: &Place) -> Option<Range<usize>> {
    let (mut table, mut array, mut span) = (Some(root), None::<&toml::de::DeArray>, None);
    for step in &place.0 {
        let found = match step {
            Step::Key(name) | Step::KeyItself(name) => {
                let entry = table.and_then(|table| table.get_key_value(name.as_str()));
                entry.map(|(key, value)| {
                    let shows_key =
                        matches!(step, Step::KeyItself(_)) || value.get_ref().is_table();
                    (if shows_key { key.span() } else { value.span() }, value)
                })
            }
            Step::Index(index) => match array {
                Some(array) => array.get(*index).map(|value| (value.span(), value)),
                // A lone value stands for a list of one.
                None => continue,
            },
        };
        let Some((found_span, value)) = found else { break };
        (table, array) = (value.get_ref().as_table(), value.get_ref().as_array());
        span = Some(found_span);
    }
    span
}

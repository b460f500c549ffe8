//! What was looked at, what was seen, and what to do about it.

use std::fmt::Display;

use crate::api::proto::Finding;

#[derive(Default)]
pub struct Findings(pub Vec<Finding>);

/// From best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Ok,
    NotChecked,
    /// It may be meant, or harmless.
    Warning,
    Fault,
}

/// A finding that awaits its outcome.
#[must_use]
pub struct About<'a> {
    findings: &'a mut Findings,
    check: &'static str,
    subject: String,
}

impl Outcome {
    pub const ALL: [Self; 4] = [Self::Ok, Self::NotChecked, Self::Warning, Self::Fault];

    pub fn name(self) -> &'static str {
        ["ok", "not_checked", "warning", "fault"][self as usize]
    }
}

impl Findings {
    pub fn about(&mut self, check: &'static str, subject: impl Display) -> About<'_> {
        About { findings: self, check, subject: subject.to_string() }
    }

    pub fn with(&self, outcome: Outcome) -> impl Iterator<Item = &Finding> {
        self.0.iter().filter(move |finding| finding.outcome == outcome.name())
    }
}

impl About<'_> {
    pub fn ok(self, seen: impl Display) {
        self.add(Outcome::Ok, seen, "");
    }

    pub fn not_checked(self, why: impl Display, how: impl Display) {
        self.add(Outcome::NotChecked, why, how);
    }

    pub fn warning(self, seen: impl Display, fix: impl Display) {
        self.add(Outcome::Warning, seen, fix);
    }

    pub fn fault(self, seen: impl Display, fix: impl Display) {
        self.add(Outcome::Fault, seen, fix);
    }

    /// For a message of another module, which gives its fix after a semicolon.
    pub fn quote(self, outcome: Outcome, message: impl Display) {
        let message = format!("{message:#}");
        let (seen, fix) = message.split_once("; ").unwrap_or((&message, ""));
        self.add(outcome, seen, fix);
    }

    pub fn add(self, outcome: Outcome, seen: impl Display, fix: impl Display) {
        self.findings.0.push(Finding {
            check: self.check.into(),
            subject: self.subject,
            outcome: outcome.name().into(),
            seen: format!("{seen:#}"),
            fix: fix.to_string(),
        });
    }
}

//! What is wrong with a setting, where it is, and how to put it right.

use std::fmt;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{cause}; {fix}")]
pub struct Problem {
    pub place: Place,
    pub cause: String,
    pub fix: String,
}

/// The way from the top of a config to one value, such as `pool.web.backends[2]`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Place(pub(super) Vec<Step>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Step {
    Key(String),
    Index(usize),
    /// The key's own spelling, not its value.
    KeyItself(String),
}

impl Problem {
    pub fn new(cause: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { place: Place::default(), cause: cause.into(), fix: fix.into() }
    }

    pub fn at(self, place: Place) -> Self {
        Self { place, ..self }
    }
}

impl Place {
    pub fn of(keys: &[&str]) -> Self {
        Self(keys.iter().map(|key| Step::Key((*key).to_owned())).collect())
    }

    pub fn key(mut self, key: &str) -> Self {
        self.0.push(Step::Key(key.to_owned()));
        self
    }

    pub(super) fn key_itself(mut self, key: &str) -> Self {
        self.0.push(Step::KeyItself(key.to_owned()));
        self
    }

    pub(super) fn key_at(&self, depth: usize) -> Option<&str> {
        match self.0.get(depth)? {
            Step::Key(key) | Step::KeyItself(key) => Some(key),
            Step::Index(_) => None,
        }
    }

    pub fn index(mut self, index: usize) -> Self {
        self.0.push(Step::Index(index));
        self
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for (position, step) in self.0.iter().enumerate() {
            match step {
                Step::Key(key) | Step::KeyItself(key) => {
                    write!(f, "{}{}", if position == 0 { "" } else { "." }, excerpt(key))?;
                }
                Step::Index(index) => write!(f, "[{index}]")?,
            }
        }
        Ok(())
    }
}

/// A user's text, made safe to show in a message.
pub(super) fn quote(text: &str) -> String {
    format!("`{}`", excerpt(text))
}

/// Refuses a count beyond its limit.
pub(super) fn at_most(count: usize, limit: usize, what: &str) -> Result<(), Problem> {
    if count <= limit {
        return Ok(());
    }
    let cause = format!("{count} {what} are more than the limit of {limit}");
    Err(Problem::new(cause, format!("remove at least {}", count - limit)))
}

/// The fix for a word that is not among `choices`: the nearest one, or else a list.
pub(super) fn choose<'a>(word: &str, choices: impl IntoIterator<Item = &'a str>) -> String {
    const LISTED: usize = 16;
    let word = excerpt(word).trim().to_lowercase();
    let choices: Vec<_> = choices.into_iter().collect();
    let likeness = |choice: &str| strsim::jaro_winkler(&word, &choice.to_lowercase());
    let is_near =
        |choice: &str| likeness(choice) > 0.85 || strsim::damerau_levenshtein(&word, choice) == 1;
    let near = choices.iter().filter(|choice| is_near(choice));
    if let Some(nearest) = near.max_by(|a, b| likeness(a).total_cmp(&likeness(b))) {
        return format!("did you mean {}?", quote(nearest));
    }
    let listed: Vec<_> = choices.iter().take(LISTED).map(|choice| quote(choice)).collect();
    let more = if choices.len() > LISTED { ", ..." } else { "" };
    match listed.as_slice() {
        [] => "none is defined".to_owned(),
        [only] => format!("use {only}"),
        _ => format!("use one of {}{more}", listed.join(", ")),
    }
}

fn excerpt(text: &str) -> String {
    const SHOWN: usize = 80;
    match text.char_indices().nth(SHOWN) {
        Some((end, _)) => format!("{}...", text[..end].escape_debug()),
        None => text.escape_debug().to_string(),
    }
}

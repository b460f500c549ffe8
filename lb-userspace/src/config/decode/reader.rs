//! Typed access to a TOML document, in which every value knows its place.

use std::{fmt::Display, ops::RangeInclusive, str::FromStr, sync::LazyLock, time::Duration};

use humantime::format_duration;
use toml::de::{DeTable, DeValue};

use crate::config::{
    Keyword, Place, Problem, parse_duration, parse_ports,
    problem::{at_most, choose, quote},
};

pub type Result<T> = std::result::Result<T, Problem>;

#[derive(Clone)]
pub struct Value<'a> {
    value: &'a DeValue<'a>,
    place: Place,
}

pub struct Table<'a> {
    table: &'a DeTable<'a>,
    place: Place,
}

impl<'a> Table<'a> {
    pub fn root(table: &'a DeTable<'a>) -> Self {
        Self { table, place: Place::default() }
    }

    /// Refuses any key but these.
    pub fn only(self, keys: &[&str]) -> Result<Self> {
        let Some(key) = self.keys().find(|key| !keys.contains(key)) else { return Ok(self) };
        let fix = match super::home_of(key)
            .filter(|_| !matches!(self.place.key_at(0), Some("http" | "dns")))
        {
            Some(home) => format!("move it under {home}"),
            None => choose(key, keys.iter().copied()),
        };
        Err(self.refuse_key(key, format!("unknown key {}", quote(key)), fix))
    }

    pub fn keys(&self) -> impl ExactSizeIterator<Item = &'a str> + use<'a> {
        self.table.keys().map(|key| key.get_ref().as_ref())
    }

    pub fn get(&self, key: &str) -> Option<Value<'a>> {
        let value = self.table.get(key)?.get_ref();
        Some(Value { value, place: self.place.clone().key(key) })
    }

    pub fn optional<T>(
        &self,
        key: &str,
        read: impl FnOnce(&Value<'a>) -> Result<T>,
    ) -> Result<Option<T>> {
        self.get(key).as_ref().map(read).transpose()
    }

    pub fn or<T>(
        &self,
        key: &str,
        default: T,
        read: impl FnOnce(&Value<'a>) -> Result<T>,
    ) -> Result<T> {
        Ok(self.optional(key, read)?.unwrap_or(default))
    }

    pub fn required(&self, key: &str, example: &str) -> Result<Value<'a>> {
        self.get(key).ok_or_else(|| {
            let fix = format!("add it, such as {key} = {example}");
            Problem::new(format!("`{key}` is missing"), fix).at(self.place.clone())
        })
    }

    /// Refuses a key that other settings leave without effect.
    pub fn forbid(&self, key: &str, needs: &str) -> Result<()> {
        if !self.table.contains_key(key) {
            return Ok(());
        }
        let cause = format!("`{key}` has no effect without {needs}");
        Err(self.refuse_key(key, cause, format!("set {needs}, or remove `{key}`")))
    }

    pub fn refuse_key(
        &self,
        key: &str,
        cause: impl Into<String>,
        fix: impl Into<String>,
    ) -> Problem {
        Problem::new(cause, fix).at(self.place.clone().key_itself(key))
    }
}

impl<'a> Value<'a> {
    pub fn is_table(&self) -> bool {
        self.value.is_table()
    }

    pub fn refuse(&self, cause: impl Into<String>, fix: impl Into<String>) -> Problem {
        self.here(Problem::new(cause, fix))
    }

    pub fn here(&self, problem: Problem) -> Problem {
        problem.at(self.place.clone())
    }

    /// A table with no keys but these.
    pub fn table(&self, keys: &[&str]) -> Result<Table<'a>> {
        self.any_table()?.only(keys)
    }

    pub fn any_table(&self) -> Result<Table<'a>> {
        let fix = "write it under a [header] in single brackets, or as { key = value }";
        let table = self.value.as_table().ok_or_else(|| self.mismatch("a table", fix))?;
        Ok(Table { table, place: self.place.clone() })
    }

    /// The table that a shorthand for it leaves at its defaults.
    pub fn empty_table(&self) -> Table<'a> {
        static EMPTY: LazyLock<DeTable> = LazyLock::new(DeTable::new);
        Table { table: &EMPTY, place: self.place.clone() }
    }

    /// A list of at most `limit` of `what`. A lone value stands for a list of one.
    pub fn list<T>(
        &self,
        limit: usize,
        what: &str,
        mut read: impl FnMut(&Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        let Some(array) = self.value.as_array() else { return Ok(vec![read(self)?]) };
        at_most(array.len(), limit, what).map_err(|problem| self.here(problem))?;
        let item = |(index, value): (usize, &'a toml::Spanned<DeValue<'a>>)| {
            read(&Self { value: value.get_ref(), place: self.place.clone().index(index) })
        };
        array.iter().enumerate().map(item).collect()
    }

    /// Text exactly as written.
    pub fn verbatim(&self) -> Result<&'a str> {
        self.value.as_str().ok_or_else(|| self.mismatch("text", "write one value in \"quotes\""))
    }

    /// Text without outer spaces.
    pub fn text(&self) -> Result<&'a str> {
        self.verbatim().map(str::trim)
    }

    pub fn with<T>(&self, parse: impl FnOnce(&str) -> Result<T>) -> Result<T> {
        parse(self.text()?).map_err(|problem| self.here(problem))
    }

    pub fn parse<T: FromStr<Err = Problem>>(&self) -> Result<T> {
        self.with(str::parse)
    }

    pub fn keyword<T: Keyword>(&self) -> Result<T> {
        self.with(T::from_name)
    }

    pub fn boolean(&self) -> Result<bool> {
        let fix = "write true or false, without quotes";
        self.value.as_bool().ok_or_else(|| self.mismatch("true or false", fix))
    }

    pub fn number<T>(&self, range: RangeInclusive<T>) -> Result<T>
    where
        T: TryFrom<i64> + PartialOrd + Display,
    {
        let fix = || format!("write a whole number from {} to {}", range.start(), range.end());
        let Some(integer) = self.value.as_integer() else {
            let quotes = if self.value.is_str() { ", without quotes" } else { "" };
            return Err(self.mismatch("a whole number", &(fix() + quotes)));
        };
        i64::from_str_radix(integer.as_str(), integer.radix())
            .ok()
            .and_then(|number| T::try_from(number).ok())
            .filter(|number| range.contains(number))
            .ok_or_else(|| {
                self.refuse(format!("{} is out of range", quote(&integer.to_string())), fix())
            })
    }

    pub fn duration(&self, range: RangeInclusive<Duration>) -> Result<Duration> {
        let duration = match self.value.as_integer() {
            Some(integer) => parse_duration(integer.as_str()).map_err(|problem| self.here(problem)),
            None => self.with(parse_duration),
        }?;
        if range.contains(&duration) {
            return Ok(duration);
        }
        let [given, least, most] = [duration, *range.start(), *range.end()].map(format_duration);
        Err(self.refuse(
            format!("{given} is out of range"),
            format!("write a time from {least} to {most}"),
        ))
    }

    pub fn port(&self) -> Result<u16> {
        self.number(1..=u16::MAX)
    }

    /// A number, or a range in quotes.
    pub fn ports(&self) -> Result<RangeInclusive<u16>> {
        if self.value.is_str() {
            self.with(parse_ports)
        } else {
            self.port().map(|port| port..=port)
        }
    }

    fn mismatch(&self, expected: &str, fix: &str) -> Problem {
        let found = match self.value {
            DeValue::String(_) => "text",
            DeValue::Integer(_) => "a number",
            DeValue::Float(_) => "a fraction",
            DeValue::Boolean(_) => "true or false",
            DeValue::Datetime(_) => "a date or time",
            DeValue::Array(_) => "a list",
            DeValue::Table(_) => "a table",
        };
        self.refuse(format!("expected {expected}, found {found}"), fix)
    }
}

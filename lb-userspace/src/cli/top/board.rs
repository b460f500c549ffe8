//! What `top` knows: the rows, their recent rates, the order and the cursor.

use std::{
    cmp::Ordering,
    collections::{HashMap, VecDeque},
    mem,
    net::IpAddr,
    ops::ControlFlow,
};

use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

use crate::{
    config::Endpoint,
    observe::overview::{Overview, Row},
};

/// Readings, a second apart.
const HISTORY: usize = 120;

#[derive(Default)]
pub struct Board {
    /// The latest, with its rows moved into `lists`.
    pub overview: Overview,
    /// Services, backends and drops.
    pub lists: [List; 3],
    pub focus: usize,
    pub order: Order,
    pub reversed: bool,
    /// Why the figures are old.
    pub lost: Option<String>,
}

#[derive(Default)]
pub struct List {
    pub lines: Vec<Line>,
    /// Of all lines together.
    pub rates: Rates,
    pub cursor: usize,
    /// The first line on the screen, and how many fit.
    pub top: usize,
    pub height: usize,
}

pub struct Line {
    pub row: Row,
    pub rates: Rates,
    pub bits_per_second: Option<f64>,
    /// So that 10.0.0.9 comes before 10.0.0.10.
    address: Option<IpAddr>,
}

/// For each second, the oldest first.
#[derive(Default)]
pub struct Rates(pub VecDeque<f32>);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Order {
    #[default]
    State,
    Name,
    Rate,
    Flows,
}

impl Board {
    pub fn update(&mut self, mut overview: Overview) {
        let elapsed = overview.unix_ms.saturating_sub(self.overview.unix_ms);
        let seconds = (self.overview.unix_ms > 0 && elapsed > 0).then(|| elapsed as f64 / 1000.0);
        let rows = [&mut overview.services, &mut overview.backends, &mut overview.drops];
        for (list, rows) in self.lists.iter_mut().zip(rows) {
            // At the top, the cursor stays with whatever is most urgent or busy.
            let chosen =
                list.chosen().filter(|_| list.cursor > 0).map(|line| key(line.row.clone()));
            list.update(mem::take(rows), seconds);
            list.sort(self.order, self.reversed);
            let is_chosen = |line: &Line| {
                chosen.as_ref().is_some_and(|it| it.0 == line.row.group && it.1 == line.row.name)
            };
            list.go_to(list.lines.iter().position(is_chosen).unwrap_or(list.cursor));
        }
        (self.overview, self.lost) = (overview, None);
    }

    pub fn press(&mut self, key: KeyEvent) -> ControlFlow<()> {
        let lists = self.lists.len();
        let list = &mut self.lists[self.focus];
        match key.code {
            KeyCode::Char('q') | KeyCode::Esc => return ControlFlow::Break(()),
            KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => {
                return ControlFlow::Break(());
            }
            KeyCode::Down | KeyCode::Char('j') => list.go_to(list.cursor + 1),
            KeyCode::Up | KeyCode::Char('k') => list.go_to(list.cursor.saturating_sub(1)),
            KeyCode::PageDown => list.go_to(list.cursor + list.height),
            KeyCode::PageUp => list.go_to(list.cursor.saturating_sub(list.height)),
            KeyCode::Home | KeyCode::Char('g') => list.go_to(0),
            KeyCode::End | KeyCode::Char('G') => list.go_to(usize::MAX),
            KeyCode::Tab | KeyCode::Right => self.focus = (self.focus + 1) % lists,
            KeyCode::BackTab | KeyCode::Left => self.focus = (self.focus + lists - 1) % lists,
            KeyCode::Char('s') => self.sort(self.order.next(), false),
            KeyCode::Char('r') => self.sort(self.order, !self.reversed),
            _ => {}
        }
        ControlFlow::Continue(())
    }

    fn sort(&mut self, order: Order, reversed: bool) {
        (self.order, self.reversed) = (order, reversed);
        for list in &mut self.lists {
            list.sort(order, reversed);
            list.go_to(0);
        }
    }
}

impl List {
    pub fn chosen(&self) -> Option<&Line> {
        self.lines.get(self.cursor)
    }

    /// `seconds` have passed since the last reading, if there was one.
    fn update(&mut self, rows: Vec<Row>, seconds: Option<f64>) {
        let mut before: HashMap<_, _> = (self.lines.drain(..))
            .map(|Line { row, rates, .. }| {
                let totals = (row.count, row.bytes);
                (key(row), (totals, rates))
            })
            .collect();
        for row in rows {
            let known = before.remove(&(row.group.clone(), row.name.clone()));
            let ((count, bytes), mut rates) = known.unwrap_or_default();
            // A total that fell has started again from zero.
            let rate =
                |old: u64, new: u64| Some(new.checked_sub(old).unwrap_or(new) as f64 / seconds?);
            rates.add(rate(count, row.count));
            let bytes_per_second = row.bytes.and_then(|new| rate(bytes.unwrap_or(0), new));
            let address = row.name.parse::<Endpoint>().ok().map(|endpoint| endpoint.ip);
            let bits_per_second = bytes_per_second.map(|bytes| bytes * 8.0);
            self.lines.push(Line { row, rates, bits_per_second, address });
        }
        let sum = self.lines.iter().filter_map(|line| line.rates.now()).fold(0.0, |a, b| a + b);
        self.rates.add(seconds.map(|_| sum));
    }

    fn sort(&mut self, order: Order, reversed: bool) {
        self.lines.sort_by(|a, b| if reversed { order.compare(b, a) } else { order.compare(a, b) });
    }

    fn go_to(&mut self, line: usize) {
        self.cursor = line.min(self.lines.len().saturating_sub(1));
    }
}

impl Rates {
    pub fn now(&self) -> Option<f64> {
        self.0.back().map(|&rate| rate.into())
    }

    fn add(&mut self, rate: Option<f64>) {
        self.0.extend(rate.map(|rate| rate as f32));
        if self.0.len() > HISTORY {
            self.0.pop_front();
        }
    }
}

impl Order {
    pub fn name(self) -> &'static str {
        match self {
            Self::State => "state",
            Self::Name => "name",
            Self::Rate => "rate",
            Self::Flows => "flows",
        }
    }

    fn next(self) -> Self {
        match self {
            Self::State => Self::Name,
            Self::Name => Self::Rate,
            Self::Rate => Self::Flows,
            Self::Flows => Self::State,
        }
    }

    fn compare(self, a: &Line, b: &Line) -> Ordering {
        let rate = |line: &Line| line.rates.now().unwrap_or(0.0);
        let first = match self {
            Self::State => a.row.mood.cmp(&b.row.mood),
            Self::Name => Ordering::Equal,
            Self::Rate => rate(b).total_cmp(&rate(a)),
            Self::Flows => b.row.flows.cmp(&a.row.flows),
        };
        first.then_with(|| a.place().cmp(&b.place()))
    }
}

impl Line {
    /// Backends go by pool, and all else by name.
    fn place(&self) -> (Option<(&str, IpAddr)>, &str, &str) {
        let Row { group, name, .. } = &self.row;
        (self.address.map(|address| (&**group, address)), name, group)
    }
}

fn key(row: Row) -> (String, String) {
    (row.group, row.name)
}

//! How `top` looks. Only the lines that fit are built, so a frame's cost does not grow with a pool.

use std::collections::BTreeMap;

use ratatui::{
    Frame,
    layout::{
        Constraint::{Fill, Length},
        Layout, Rect,
    },
    style::{Color, Style, Stylize},
    text::{self, Span},
    widgets::{Block, Borders, Paragraph, RenderDirection, Row, Sparkline, Table},
};

use super::board::{Board, Line, List, Rates};
use crate::{
    cli::{
        output::{count, harmless},
        status::{abbreviate, percent},
    },
    observe::overview::Mood,
};

const WARNINGS_SHOWN: usize = 3;
const TREND: usize = 12;
/// The highest leaves a gap to the line above.
const BARS: [char; 8] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇'];
/// A list's border and headings.
const FRAME: usize = 2;

/// In the order of [`Board::lists`]: the title, and the headings of the first two columns.
const LISTS: [(&str, &str, &str); 3] = [
    ("Services", "SERVICE", "POOL"),
    ("Backends", "BACKEND", "POOL"),
    ("Drops", "REASON", "WHERE"),
];

struct Column {
    heading: String,
    /// Left out on a screen that is narrower.
    needs: u16,
    is_number: bool,
    text: fn(&Line) -> Option<String>,
}

pub fn draw(frame: &mut Frame, board: &mut Board) {
    let heading = heading(board);
    let height = frame.area().height;
    let fit = |list: &List| {
        Length((list.lines.len() + FRAME).min(usize::from(height / 5).max(FRAME + 1)) as u16)
    };
    let [top, graphs, services, backends, drops, note, keys] = Layout::vertical([
        Length(heading.len() as u16),
        Length(if height < 20 { 0 } else { (height / 5).min(9) }),
        fit(&board.lists[0]),
        Fill(1),
        if board.lists[2].lines.is_empty() { Length(1) } else { fit(&board.lists[2]) },
        Length(1),
        Length(1),
    ])
    .areas(frame.area());

    frame.render_widget(Paragraph::new(heading), top);
    let [all, one] = Layout::horizontal([Fill(1), Fill(1)]).areas(graphs);
    let unit = board.overview.unit;
    graph(frame, all, "All services", unit, &board.lists[0].rates);
    if let Some(Line { row, rates, .. }) = board.lists[board.focus].chosen() {
        graph(frame, one, &row.name, unit, rates);
        frame.render_widget(plain(&format!("{}: {}", row.name, row.note)), note);
    }
    for (index, area) in [services, backends, drops].into_iter().enumerate() {
        list(frame, area, board, index);
    }
    let (order, turned) = (board.order.name(), if board.reversed { "d" } else { "" });
    let help = format!("↑↓ move  Tab next list  s sort: {order}  r reverse{turned}  q quit");
    frame.render_widget(help.dim(), keys);
}

fn heading(board: &Board) -> Vec<text::Line<'static>> {
    let overview = &board.overview;
    let title = format!("{}, {}", overview.title, count(overview.flows, "flow"));
    let mut lines = vec![plain(&title).bold()];
    let lost = board.lost.iter().map(|why| format!("figures are old; trying again: {why}"));
    lines.extend(lost.map(|text| plain(&text).red().reversed()));
    lines.extend(overview.warnings.iter().take(WARNINGS_SHOWN).map(|it| plain(it).yellow()));
    if let more @ 1.. = overview.warnings.len().saturating_sub(WARNINGS_SHOWN) {
        lines.push(format!("and {more} more; see `lodestone status`").yellow().into());
    }
    lines
}

fn graph(frame: &mut Frame, area: Rect, name: &str, unit: &str, rates: &Rates) {
    let shown = || rates.0.iter().rev().take(area.width.saturating_sub(2).into());
    let peak = shown().copied().fold(0.0, f32::max);
    let now = rates.now().map_or("-".into(), abbreviate);
    let block = Block::bordered()
        .title(plain(&format!(" {name}: {now} {unit}/s ")))
        .title_bottom(format!(" peak {} in {} s ", abbreviate(peak.into()), shown().len()));
    let bars = Sparkline::default()
        .data(shown().map(|rate| (rate / peak * 1000.0) as u64))
        .direction(RenderDirection::RightToLeft)
        .style(Color::Cyan);
    frame.render_widget(bars, block.inner(area));
    frame.render_widget(block, area);
}

fn list(frame: &mut Frame, area: Rect, board: &mut Board, index: usize) {
    let (title, name, group) = LISTS[index];
    let has_focus = board.focus == index;
    let list = &mut board.lists[index];
    list.height = usize::from(area.height).saturating_sub(FRAME).max(1);
    let last_top = list.lines.len().saturating_sub(list.height);
    list.top =
        list.top.min(last_top).clamp((list.cursor + 1).saturating_sub(list.height), list.cursor);
    let shown = &list.lines[list.top..list.lines.len().min(list.top + list.height)];

    let mut columns = columns(name, group, board.overview.unit);
    columns
        .retain(|it| it.needs <= area.width && shown.iter().any(|line| (it.text)(line).is_some()));
    let cell = |column: &Column, text: &str| match column.is_number {
        true => plain(text).right_aligned(),
        false => plain(text),
    };
    let rows = shown.iter().zip(list.top..).map(|(line, number)| {
        let cells = columns.iter().map(|it| cell(it, &(it.text)(line).unwrap_or_default()));
        let style = match line.row.mood {
            Mood::Bad => Style::new().red(),
            Mood::Notice => Style::new().yellow(),
            Mood::Good => Style::new(),
        };
        let is_chosen = has_focus && number == list.cursor;
        Row::new(cells).style(if is_chosen { style.reversed() } else { style })
    });
    let widths = columns.iter().map(|column| {
        let texts = shown.iter().filter_map(column.text).map(|text| text.chars().count());
        let widest = texts.fold(column.heading.len(), usize::max).min(47) as u16;
        if column.heading == "NOTE" { Fill(1) } else { Length(widest) }
    });
    let headings = Row::new(columns.iter().map(|it| cell(it, &it.heading))).bold();
    let title = Span::from(format!(" {title}: {} ", summary(list)));
    let title = if has_focus { title.bold().reversed() } else { title.bold() };
    let table = Table::new(rows, widths).header(headings).column_spacing(2);
    frame.render_widget(table.block(Block::new().borders(Borders::TOP).title(title)), area);
}

fn columns(name: &str, group: &str, unit: &str) -> Vec<Column> {
    let words = |heading: &str, needs, text| Column {
        heading: heading.into(),
        needs,
        is_number: false,
        text,
    };
    let number =
        |heading: &str, needs, text| Column { is_number: true, ..words(heading, needs, text) };
    vec![
        words(name, 0, |line| Some(line.row.name.clone())),
        words(group, 60, |line| Some(line.row.group.chars().take(20).collect())),
        words("STATE", 0, |line| Some(line.row.state.clone()).filter(|state| !state.is_empty())),
        number("SHARE", 90, |line| line.row.share.map(percent)),
        number("FLOWS", 0, |line| line.row.flows.map(|flows| flows.to_string())),
        number("TOTAL", 0, |line| line.row.state.is_empty().then(|| line.row.count.to_string())),
        number(&format!("{}/S", unit.to_uppercase()), 0, |line| {
            Some(line.rates.now().map_or("-".into(), abbreviate))
        }),
        number("BITS/S", 70, |line| line.bits_per_second.map(abbreviate)),
        words("TREND", 70, |line| Some(trend(&line.rates))),
        words("NOTE", 100, |line| Some(line.row.note.clone())),
    ]
}

/// "3 up, 1 down", or the rate of a list without states.
fn summary(list: &List) -> String {
    let mut states = BTreeMap::<_, usize>::new();
    for Line { row, .. } in &list.lines {
        *states.entry((row.mood, &*row.state)).or_default() += 1;
    }
    let parts = states.iter().rev().map(|((_, state), lines)| match *state {
        "" => format!("{}/s", abbreviate(list.rates.now().unwrap_or(0.0))),
        _ => format!("{lines} {state}"),
    });
    if states.is_empty() { "none".into() } else { parts.collect::<Vec<_>>().join(", ") }
}

fn trend(rates: &Rates) -> String {
    let recent = || rates.0.iter().skip(rates.0.len().saturating_sub(TREND));
    let peak = recent().copied().fold(0.0, f32::max);
    let bars: String = recent().map(|rate| BARS[(rate / peak * 7.0).ceil() as usize]).collect();
    format!("{bars:>TREND$}")
}

/// Reasons may quote a backend.
fn plain(text: &str) -> text::Line<'static> {
    harmless(&text.replace('\n', " ")).into()
}

use std::time::{Duration, UNIX_EPOCH};

use ratatui::{Terminal, backend::TestBackend, crossterm::event::KeyCode};

use super::{board::Board, draw::draw};
use crate::{
    api::proto::{BackendStatus, PoolStatus, ReasonCount, ServiceStatus, Status, Traffic},
    observe::overview::Overview,
};

/// Backend N takes 10 N packets a second. The second is down, and the third drains.
fn reading(backends: u64, second: u64, uptime: u64) -> Overview {
    let traffic = |rate: u64| {
        Some(Traffic { packets: rate * uptime, bytes: rate * uptime * 100, ..Traffic::default() })
    };
    let backend = |number: u64| BackendStatus {
        address: format!("10.0.{}.{}", number / 256, number % 256),
        state: ["up", "up", "down", "draining"].get(number as usize).unwrap_or(&"up").to_string(),
        reason: if number == 2 { "said \x1b[2J\nno".into() } else { "fine".into() },
        flows: number,
        traffic: traffic(number * 10),
        ..BackendStatus::default()
    };
    let [reason, verdict] = ["no_road", "dropped"].map(String::from);
    let status = Status {
        services: vec![ServiceStatus {
            name: "web".into(),
            ready: true,
            traffic: traffic(2500),
            ..ServiceStatus::default()
        }],
        pools: vec![PoolStatus {
            name: "shop".into(),
            serving: "backups".into(),
            backends: (1..=backends).map(backend).collect(),
            ..PoolStatus::default()
        }],
        packets: vec![ReasonCount { reason, verdict, packets: 7 * uptime, ..Default::default() }],
        ..Status::default()
    };
    Overview::new(&status, UNIX_EPOCH + Duration::from_secs(second))
}

fn board(backends: u64) -> Board {
    let mut board = Board::default();
    (1..=3).for_each(|second| board.update(reading(backends, second, second)));
    board
}

/// Its lines, with single spaces between words.
fn screen(board: &mut Board, width: u16, height: u16) -> String {
    let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
    terminal.draw(|frame| draw(frame, board)).unwrap();
    let lines = terminal.backend().buffer().content.chunks(width.max(1).into()).map(|cells| {
        let line: String = cells.iter().map(|cell| cell.symbol()).collect();
        line.split_whitespace().collect::<Vec<_>>().join(" ") + "\n"
    });
    lines.collect()
}

fn press(board: &mut Board, keys: impl IntoIterator<Item = KeyCode>) {
    keys.into_iter().for_each(|key| assert!(board.press(key.into()).is_continue()));
}

fn first_backends(board: &Board) -> Vec<&str> {
    board.lists[1].lines.iter().take(3).map(|line| &*line.row.name).collect()
}

#[test]
fn it_shows_rates_health_drains_and_drops() {
    let screen = screen(&mut board(4), 120, 30);
    for line in [
        "pool shop: the backups serve",
        "All services: 2.5k packets/s",
        "██│",
        "web ready 2.5k 2.0M ▇▇",
        "Backends: 2 up, 1 draining, 1 down",
        "10.0.0.2 shop down 0.0% 2 20 16.0k ▇▇ said \u{fffd}[2J no",
        "10.0.0.3 shop draining 0.0% 3 30 24.0k",
        "no_road XDP 21 7 ▇▇",
    ] {
        assert!(screen.contains(line), "no {line:?} in\n{screen}");
    }
}

#[test]
fn keys_sort_move_and_quit() {
    let mut board = board(1000);
    assert_eq!(first_backends(&board), ["10.0.0.2", "10.0.0.3", "10.0.0.1"]);
    press(&mut board, [KeyCode::Char('s')]);
    assert_eq!(first_backends(&board), ["10.0.0.1", "10.0.0.2", "10.0.0.3"]);
    press(&mut board, [KeyCode::Char('s')]);
    assert_eq!(first_backends(&board), ["10.0.3.232", "10.0.3.231", "10.0.3.230"]);

    press(&mut board, [KeyCode::Char('r'), KeyCode::Tab, KeyCode::End, KeyCode::Down, KeyCode::Up]);
    let screen = screen(&mut board, 80, 24);
    assert!(screen.contains("10.0.3.231: 10.0k packets/s"), "{screen}");
    assert!(screen.contains("10.0.3.231 shop up"), "{screen}");
    assert!(board.press(KeyCode::Char('q').into()).is_break());
}

#[test]
fn the_cursor_stays_with_its_backend() {
    let mut board = board(5);
    press(&mut board, [KeyCode::Char('s'), KeyCode::Char('r'), KeyCode::Tab, KeyCode::Down]);
    board.update(reading(9, 4, 4));
    assert_eq!(board.lists[1].chosen().unwrap().row.name, "10.0.0.4");
    board.update(reading(0, 5, 5));
    assert!(screen(&mut board, 80, 24).contains("Backends: none"));
}

#[test]
fn totals_that_start_again_make_no_spike() {
    let mut board = board(1);
    board.lost = Some("no daemon".into());
    assert!(screen(&mut board, 80, 24).contains("figures are old; trying again: no daemon"));
    board.update(reading(1, 5, 1));
    assert_eq!(board.lists[0].rates.0, [2500.0, 2500.0, 1250.0]);
    assert!(!screen(&mut board, 80, 24).contains("figures are old"));
}

#[test]
fn any_window_will_do() {
    let mut board = board(50);
    press(&mut board, [KeyCode::Tab, KeyCode::End]);
    for (width, height) in [(0, 0), (1, 1), (3, 40), (200, 2), (20, 20), (300, 100)] {
        let screen = screen(&mut board, width, height);
        assert!(width < 9 || height < 9 || screen.starts_with("lodestone"), "{screen}");
    }
}

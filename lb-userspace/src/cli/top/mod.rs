//! `lodestone top`: the terminal, the keys and the polling.

mod board;
mod draw;
#[cfg(test)]
mod tests;

use std::{
    io::{self, IsTerminal},
    ops::ControlFlow,
    pin::pin,
    thread,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, ensure};
use futures_util::{Stream, StreamExt, stream};
use ratatui::{
    DefaultTerminal,
    crossterm::event::{self, Event},
};
use tokio::{
    sync::mpsc,
    time::{sleep, timeout},
};

use self::board::Board;
use super::{Options, remote, servers, usage_error};
use crate::{
    api::{Client, proto::GetStatusRequest},
    daemon::Signals,
    observe::overview::Overview,
};

const INTERVAL: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Arguments {
    /// Show this pool and its services alone
    pool: Option<String>,
}

pub async fn run(arguments: Arguments, options: &Options) -> Result<()> {
    if options.json {
        return Err(usage_error(&["top"], "`top` has no JSON; use `lodestone status --json`"));
    }
    if servers::are_several() {
        return Err(usage_error(&["top"], "`top` shows one daemon; give one --server"));
    }
    ensure!(
        io::stdin().is_terminal() && io::stdout().is_terminal(),
        "`top` needs a terminal. In a script use `lodestone status`, and over ssh add -t"
    );
    let request = GetStatusRequest { pool: arguments.pool.unwrap_or_default() };
    let mut daemon = remote::connect(options).await?;
    let mut board = Board::default();
    board.update(read(&mut daemon, &request).await?);
    let readings = stream::unfold((daemon, request), |(mut daemon, request)| async {
        sleep(INTERVAL).await;
        Some((read(&mut daemon, &request).await, (daemon, request)))
    });

    let mut signals = Signals::catch()?;
    let outcome = match ratatui::try_init() {
        Ok(mut terminal) => tokio::select! {
            outcome = show(&mut terminal, board, readings) => outcome,
            _ = signals.next() => Ok(()),
        },
        Err(error) => Err(error),
    };
    outcome.and(ratatui::try_restore()).context("cannot use the terminal")
}

async fn show(
    terminal: &mut DefaultTerminal,
    mut board: Board,
    readings: impl Stream<Item = Result<Overview>>,
) -> io::Result<()> {
    let (mut readings, mut input) = (pin!(readings), input());
    loop {
        terminal.draw(|frame| draw::draw(frame, &mut board))?;
        tokio::select! {
            Some(reading) = readings.next() => match reading {
                Ok(overview) => board.update(overview),
                Err(error) => board.lost = Some(error.to_string()),
            },
            Some(event) = input.recv() => {
                if let Event::Key(key) = event? && board.press(key) == ControlFlow::Break(()) {
                    return Ok(());
                }
            }
        }
    }
}

/// The client connects again by itself, so a restart of the daemon only fails a few of these.
async fn read(daemon: &mut Client, request: &GetStatusRequest) -> Result<Overview> {
    let reply = timeout(PATIENCE, daemon.get_status(request.clone())).await;
    let status = remote::reply(reply.ok().context("the daemon does not answer")?)?;
    Ok(Overview::new(&status, SystemTime::now()))
}

/// Keys, and changes of the window's size.
fn input() -> mpsc::Receiver<io::Result<Event>> {
    let (sender, receiver) = mpsc::channel(1);
    thread::spawn(move || while sender.blocking_send(event::read()).is_ok() {});
    receiver
}

//! `lodestone events`.

use std::{
    future::ready,
    pin::pin,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use anyhow::Result;
use futures_util::{StreamExt, TryStreamExt};
use tonic::{Code, Streaming};

use super::{
    Options, output,
    remote::{self, NoDaemon},
    servers, usage_error,
};
use crate::{
    api::{
        Client,
        proto::{Event, EventsRequest},
    },
    config::parse_duration,
    observe::{events::Journal, unix_ms},
    store,
};

/// How many past events `--follow` starts with.
const CONTEXT: u32 = 10;
const RECONNECT: Duration = Duration::from_millis(200);
/// Waiting does not help with these.
const REFUSALS: [Code; 2] = [Code::Unimplemented, Code::PermissionDenied];

#[derive(clap::Args)]
pub struct Arguments {
    /// Only events since then: an age such as 15m, or a UTC time such as 2027-01-31T09:00:00Z
    #[arg(long, value_name = "WHEN", value_parser = since)]
    since: Option<SystemTime>,
    /// Only the newest N events [default: all, or 10 for --follow without --since]
    #[arg(long, short = 'n', value_name = "N")]
    last: Option<u32>,
    /// Go on with new events, also over a restart of the daemon
    #[arg(long, short)]
    follow: bool,
}

pub async fn run(Arguments { since, last, follow }: Arguments, options: &Options) -> Result<()> {
    // Each server then gives one value to the report.
    let is_gathered = options.json && servers::are_several();
    if is_gathered && follow {
        return Err(usage_error(&["events"], "--follow with --json takes one --server"));
    }
    let last = last.or((follow && since.is_none()).then_some(CONTEXT));
    let since_unix_ms = since.map_or(0, unix_ms);
    let mut request = EventsRequest { since_unix_ms, after_id: 0, last, follow };
    let mut daemon = match remote::connect(options).await {
        Err(error) if error.is::<NoDaemon>() => {
            return stored(&request, options).await.and(Err(error));
        }
        daemon => daemon?,
    };
    let asked = unix_ms(SystemTime::now());
    let mut events = remote::reply(daemon.events(request).await)?;
    if is_gathered {
        let events: Vec<_> = events.try_collect().await.map_err(remote::refusal)?;
        return output::print(&serde_json::to_string(&events)?);
    }
    loop {
        match events.message().await {
            Ok(Some(event)) => {
                request.after_id = event.id;
                print(&event, options)?;
            }
            Ok(None) if !follow => return Ok(()),
            Err(status) if !follow => return Err(remote::refusal(status)),
            Ok(None) | Err(_) => {
                output::note("lost the daemon; waiting for it to return");
                request.last = None;
                if request.after_id == 0 {
                    request.since_unix_ms = since_unix_ms.max(asked);
                }
                events = resume(&mut daemon, request).await?;
            }
        }
    }
}

async fn resume(daemon: &mut Client, request: EventsRequest) -> Result<Streaming<Event>> {
    loop {
        tokio::time::sleep(RECONNECT).await;
        match daemon.events(request).await {
            Err(status) if !REFUSALS.contains(&status.code()) => {}
            reply => return remote::reply(reply),
        }
    }
}

/// What a daemon that is gone wrote down, which may say why it went.
async fn stored(request: &EventsRequest, options: &Options) -> Result<()> {
    let journal = Journal::default();
    journal.restore(store::peek_events(&options.state_dir).unwrap_or_default());
    let mut events = pin!(journal.stream(request, ready(())));
    while let Some(event) = events.next().await {
        print(&event, options)?;
    }
    Ok(())
}

fn print(event: &Event, options: &Options) -> Result<()> {
    output::print(&if options.json { serde_json::to_string(event)? } else { describe(event) })
}

/// Further lines are indented, so that no text can pass for another event.
fn describe(Event { unix_ms, level, kind, message, reason, by, .. }: &Event) -> String {
    const YEAR_10000: u64 = 253_402_300_800_000;
    let time = UNIX_EPOCH + Duration::from_millis((*unix_ms).min(YEAR_10000 - 1));
    let time = humantime::format_rfc3339_millis(time);
    let mut line = format!("{time}  {level:7}  {kind:8}  {message}");
    if !reason.is_empty() {
        line += &format!(": {reason}");
    }
    if !by.is_empty() {
        line += &format!(" (by {by})");
    }
    line.trim_end().replace('\n', "\n    ")
}

fn since(text: &str) -> Result<SystemTime, &'static str> {
    let text = text.trim();
    let age = parse_duration(text.strip_suffix(" ago").unwrap_or(text));
    age.map(|age| SystemTime::now().checked_sub(age).unwrap_or(UNIX_EPOCH))
        .or_else(|_| humantime::parse_rfc3339_weak(text))
        .or_else(|_| humantime::parse_rfc3339_weak(&format!("{text} 00:00:00")))
        .map_err(|_| "write an age such as 15m or 2h, or a UTC time such as 2027-01-31T09:00:00Z")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn since_takes_an_age_a_time_or_a_date() {
        let day = UNIX_EPOCH + Duration::from_secs(86_400);
        for text in ["1970-01-02T00:00:00Z", "1970-01-02 00:00:00", " 1970-01-02 "] {
            assert_eq!(since(text), Ok(day));
        }
        assert!(since("2h ago").unwrap() < since("1h").unwrap());
        assert_eq!(since("5000years").map(unix_ms), Ok(0));
        assert!(since("15").is_err() && since("").is_err() && since("soon").is_err());
    }

    #[test]
    fn a_line_says_what_when_why_and_by_whom() {
        let [level, kind, message, reason, by] =
            ["info", "change", "drained", "a\nb", "user ann"].map(String::from);
        let event = Event { unix_ms: 1500, level, kind, message, reason, by, ..Event::default() };
        let line = "1970-01-01T00:00:01.500Z  info     change    drained: a\n    b (by user ann)";
        assert_eq!(describe(&event), line);
    }
}

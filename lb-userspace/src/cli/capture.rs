//! `lodestone capture`.

use std::{
    fs::File,
    io::{self, IsTerminal, Write},
    os::unix::fs::OpenOptionsExt,
    path::PathBuf,
    time::{Duration, UNIX_EPOCH},
};

use anyhow::{Context, Result, bail, ensure};
use futures_util::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use serde_json::json;
use tokio::sync::oneshot;
use tokio_stream::wrappers::ReceiverStream;

use super::{
    Options,
    output::{self, count},
    remote::{self, NoDaemon},
    usage_error,
};
use crate::{
    agent,
    api::proto::{CaptureEnd, CaptureEvent, CaptureRequest, CapturedPacket},
    capture::{self, Order, Reasons, Source, pcapng},
    config,
};

#[derive(clap::Args)]
pub struct Arguments {
    /// Only this client: an address, an address and port, or a prefix
    #[arg(long, value_name = "ADDRESS")]
    client: Option<String>,
    /// Only packets to this VIP, written the same way
    #[arg(long, value_name = "ADDRESS")]
    to: Option<String>,
    /// Only this service's packets
    #[arg(long, value_name = "NAME")]
    service: Option<String>,
    /// Only packets for this backend
    #[arg(long, value_name = "ADDRESS")]
    backend: Option<String>,
    /// Only these reasons or verdicts, such as no_backend or dropped; `any` adds the host's traffic
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    reason: Vec<String>,
    /// Stop after this many packets [default: 1000]
    #[arg(short, long, value_name = "N")]
    count: Option<u32>,
    /// Stop after this long [default: 1m]
    #[arg(long, value_name = "TIME", value_parser = config::parse_duration)]
    duration: Option<Duration>,
    /// Take at most this many packets a second [default: 1000]
    #[arg(long, value_name = "N")]
    rate: Option<u32>,
    /// Keep this many bytes of each [default: 10240 with --write, else 256]
    #[arg(long, value_name = "BYTES")]
    snap_length: Option<u32>,
    /// Write pcapng, with each verdict as a packet comment; `-` is standard output
    #[arg(short, long, value_name = "FILE")]
    write: Option<PathBuf>,
    /// Watch this host's agent, although a balancer runs here too
    #[arg(long)]
    agent: bool,
}

/// Enough for a tunnel, an ICMP error and the packet that it quotes.
const HEADERS: u32 = 256;

type Events = BoxStream<'static, Result<CaptureEvent>>;

pub async fn run(arguments: Arguments, options: &Options) -> Result<()> {
    let to_stdout = arguments.write.as_ref().is_some_and(|path| path.as_os_str() == "-");
    if to_stdout && io::stdout().is_terminal() {
        return Err(wrong_usage("pcapng is not text; pipe it to `tshark -r -`, or name a file"));
    }
    let (stop, stopped) = oneshot::channel::<()>();
    let mut events = open(&arguments, options, stopped).await?;
    let mut file: Option<Box<dyn Write + Send>> = match &arguments.write {
        None => None,
        Some(_) if to_stdout => Some(Box::new(io::stdout())),
        Some(path) => {
            // It will hold clients' data.
            let file =
                File::options().write(true).create(true).truncate(true).mode(0o600).open(path);
            Some(Box::new(file.with_context(|| format!("cannot write {}", path.display()))?))
        }
    };
    let is_pcapng = file.is_some();
    let mut write = |block: Vec<u8>| match &mut file {
        Some(file) => file.write_all(&block).and_then(|()| file.flush()).map_err(output::Unwritten),
        None => Ok(()),
    };
    write(pcapng::head())?;

    let mut interrupts = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::interrupt())?;
    let (mut stop, mut latest) = (Some(stop), 0);
    let end = loop {
        let event = tokio::select! {
            event = events.try_next() => event?.context("the daemon stopped")?,
            _ = interrupts.recv() => {
                // The first asks for the last packets and the counts, and a second gives up.
                ensure!(stop.take().is_some(), "interrupted");
                continue;
            }
        };
        match (event.packet, event.end) {
            (Some(packet), _) if is_pcapng => {
                latest = packet.unix_ns;
                write(pcapng::packet(&packet, &fate(&packet)))?;
            }
            (Some(packet), _) => output::print(&line(&packet, options))?,
            (None, Some(end)) => break end,
            (None, None) => output::note("capturing; Ctrl-C ends it"),
        }
    };
    write(pcapng::tail(latest, end.over_rate + end.unread))?;
    if options.json && !to_stdout {
        return output::print(&json!({ "end": end }).to_string());
    }
    output::note(&describe(&end));
    Ok(())
}

async fn open(
    arguments: &Arguments,
    options: &Options,
    stopped: oneshot::Receiver<()>,
) -> Result<Events> {
    let request = arguments.request();
    let stopped = async { drop(stopped.await) };
    let settings = super::agent::settings(options);
    if !arguments.agent {
        match remote::connect(options).await {
            Ok(mut daemon) => {
                Order::new(&request, &Reasons::of_balancer()).map_err(wrong_order)?;
                let again = stream::once(stopped).map(|()| CaptureRequest::default());
                let events = daemon.capture(stream::iter([request]).chain(again)).await;
                return Ok(remote::reply(events)?.map_err(remote::refusal).boxed());
            }
            Err(error) if !error.is::<NoDaemon>() || !agent::is_set_up(&settings) => {
                return Err(error);
            }
            Err(_) => {}
        }
    }
    options.require_this_machine("--agent")?;
    let reasons = Reasons::of_agent();
    let order = Order::new(&request, &reasons).map_err(wrong_order)?;
    if order.service.is_some() || order.backend.is_some() {
        return Err(wrong_usage(
            "an agent knows no names of services or backends; use --to VIP:PORT",
        ));
    }
    if !agent::is_set_up(&settings) {
        bail!("no agent is set up here; start one with `lodestone agent`");
    }
    let source = Source { tap: agent::tap(&settings, &order.filter)?, reasons, names: None };
    Ok(ReceiverStream::new(capture::start(source, order, stopped)).map(Ok).boxed())
}

impl Arguments {
    fn request(&self) -> CaptureRequest {
        CaptureRequest {
            client: self.client.clone().unwrap_or_default(),
            destination: self.to.clone().unwrap_or_default(),
            service: self.service.clone().unwrap_or_default(),
            backend: self.backend.clone().unwrap_or_default(),
            reasons: self.reason.clone(),
            count: self.count,
            duration_ms: self.duration.map(|it| it.as_millis().try_into().unwrap_or(u32::MAX)),
            rate: self.rate,
            snap_length: self.snap_length.or(self.write.is_none().then_some(HEADERS)),
        }
    }
}

fn wrong_order(error: anyhow::Error) -> anyhow::Error {
    wrong_usage(&format!("{error:#}"))
}

fn wrong_usage(message: &str) -> anyhow::Error {
    usage_error(&["capture"], message)
}

fn line(packet: &CapturedPacket, options: &Options) -> String {
    let CapturedPacket { unix_ns, interface, length, verdict, reason, service, backend, frame } =
        packet;
    let summary = capture::summarise(frame);
    if options.json {
        let packet = json!({
            "unix_ns": unix_ns, "interface": interface, "length": length, "summary": summary,
            "verdict": verdict, "reason": reason, "service": service, "backend": backend,
        });
        return json!({ "packet": packet }).to_string();
    }
    let time = humantime::format_rfc3339_micros(UNIX_EPOCH + Duration::from_nanos(*unix_ns));
    let time = time.to_string();
    let time = time.split_once('T').map_or(&*time, |(_, time)| time);
    format!("{time} {summary}, {length} bytes: {}", fate(packet))
}

fn fate(packet: &CapturedPacket) -> String {
    let mut fate = output::verdict(&packet.verdict, &packet.reason);
    fate.extend(packet.service.iter().map(|service| format!(", service {service}")));
    fate.extend(packet.backend.iter().map(|backend| format!(", backend {backend}")));
    fate
}

fn describe(end: &CaptureEnd) -> String {
    let mut parts = vec![format!("captured {}; {}", count(end.packets, "packet"), end.cause)];
    if end.over_rate > 0 {
        parts.push(format!("Missed {} over the rate; raise --rate, or filter more", end.over_rate));
    }
    if end.unread > 0 {
        parts.push(format!("Missed {} that were not read in time; try --write", end.unread));
    }
    if end.was_paused {
        parts.push("Missed an unknown number while the process was held up".into());
    }
    if parts.len() == 1 {
        parts.push("None was missed".into());
    }
    parts.join(". ")
}

//! `--server`: a command for other daemons, one or several at once.

use std::{cell::RefCell, path::PathBuf};

use anyhow::{Result, ensure};
use clap::{ArgMatches, parser::ValueSource};
use futures_util::future::join_all;
use serde_json::{Value, json};

use super::{Command, Options, output, usage_error};
use crate::config::{
    Server,
    http::{ClientTls, KeyPair},
};

#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Other machines")]
pub struct Arguments {
    /// Send the command to this daemon's node.api, in place of the socket; repeatable
    #[arg(
        long,
        global = true,
        value_name = "HOST:PORT",
        env = "LODESTONE_SERVER",
        value_delimiter = ','
    )]
    server: Vec<Server>,
    /// The client certificate for --server, in PEM
    #[arg(long, global = true, value_name = "FILE", env = "LODESTONE_CERT")]
    cert: Option<PathBuf>,
    /// Its private key
    #[arg(long, global = true, value_name = "FILE", env = "LODESTONE_KEY")]
    key: Option<PathBuf>,
    /// Who signs the servers' certificates [default: the system's roots]
    #[arg(long, global = true, value_name = "FILE", env = "LODESTONE_CA")]
    ca: Option<PathBuf>,
}

#[derive(Clone)]
pub struct Target {
    pub server: Server,
    pub tls: ClientTls,
}

/// Where the output of one of several runs goes.
pub enum Outlet {
    Lines { prefix: String },
    Json(RefCell<Value>),
}

tokio::task_local! {
    pub static OUTLET: Outlet;
}

impl Arguments {
    /// None means this machine. A flag outranks a variable.
    pub fn targets(self, matches: &ArgMatches, command: &Command) -> Result<Vec<Target>> {
        let is_flag = |name| matches.value_source(name) == Some(ValueSource::CommandLine);
        let wrong = |message| Err(usage_error(&[], message));
        match (is_flag("server"), is_flag("socket"), command.is_local()) {
            (true, true, _) => return wrong("give --server or --socket, not both"),
            (true, _, true) => {
                return wrong("this command works on this machine alone; leave --server out");
            }
            (false, false, false) | (true, ..) if !self.server.is_empty() => {}
            _ => return Ok(Vec::new()),
        }
        let (Some(cert), Some(key)) = (self.cert, self.key) else {
            return wrong("--server needs a client certificate: give --cert and --key");
        };
        let tls =
            ClientTls { ca: self.ca, identity: Some(KeyPair { cert, key }), server_name: None };
        let mut targets: Vec<Target> = Vec::new();
        for server in self.server {
            if targets.iter().all(|target| target.server != server) {
                targets.push(Target { server, tls: tls.clone() });
            }
        }
        if targets.len() > 1 && matches!(command, Command::Capture(_) | Command::Top(_)) {
            return wrong("this command takes one --server");
        }
        Ok(targets)
    }
}

/// Runs on all at once, so that a drain has begun everywhere while `--wait` waits.
pub async fn run(
    command: impl Fn() -> Command,
    options: &Options,
    targets: &[Target],
) -> Result<()> {
    let aimed = |target: Option<&Target>| Options { target: target.cloned(), ..options.clone() };
    if targets.len() < 2 {
        return command().run(&aimed(targets.first())).await;
    }
    let runs = targets.iter().map(|target| {
        let outlet = match options.json {
            true => Outlet::Json(RefCell::default()),
            false => Outlet::Lines { prefix: format!("{}: ", target.server) },
        };
        OUTLET.scope(outlet, run_one(command(), aimed(Some(target)), &target.server))
    });
    let results = join_all(runs).await.into_iter().collect::<Result<Vec<_>>>()?;
    if options.json {
        output::print(&serde_json::to_string_pretty(&results)?)?;
    }
    let failed = results.iter().filter(|result| result["ok"] == false);
    let failed: Vec<_> = failed.filter_map(|result| result["server"].as_str()).collect();
    ensure!(
        failed.is_empty(),
        "failed on {} of {}: {}",
        failed.len(),
        targets.len(),
        failed.join(", ")
    );
    Ok(())
}

/// Whether the running command is sent to more than one server.
pub fn are_several() -> bool {
    OUTLET.try_with(|_| ()).is_ok()
}

/// Fails only for what is no one server's fault.
async fn run_one(command: Command, options: Options, server: &Server) -> Result<Value> {
    let error = match command.run(&options).await {
        Err(error) if error.is::<clap::Error>() => return Err(error),
        outcome => outcome.err(),
    };
    let untold = error.as_ref().filter(|error| !error.is::<output::Reported>());
    untold.filter(|_| !options.json).into_iter().for_each(output::error);
    let result = OUTLET.with(|outlet| match outlet {
        Outlet::Json(result) => result.take(),
        Outlet::Lines { .. } => Value::Null,
    });
    let (ok, error) = (error.is_none(), untold.map(|error| format!("{error:#}")));
    Ok(json!({ "server": server.to_string(), "ok": ok, "result": result, "error": error }))
}

impl Options {
    /// An agent has no API over TCP.
    pub(super) fn require_this_machine(&self, flag: &str) -> Result<()> {
        let message = format!("{flag} works on this machine alone; leave --server out");
        self.target.as_ref().map_or(Ok(()), |_| Err(usage_error(&[], message)))
    }
}

impl Outlet {
    /// What to write for `text`, if anything.
    pub fn pass(&self, text: &str) -> Option<String> {
        match self {
            Self::Lines { prefix } => Some(
                text.lines().map(|line| format!("{prefix}{line}")).collect::<Vec<_>>().join("\n"),
            ),
            Self::Json(result) => {
                result.replace(serde_json::from_str(text).unwrap_or_else(|_| text.into()));
                None
            }
        }
    }
}

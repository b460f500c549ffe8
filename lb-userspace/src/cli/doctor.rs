//! `lodestone doctor`.

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::Result;
use serde_json::json;

use super::{
    Options,
    output::{self, count},
    remote::{self, NoDaemon},
    usage_error,
};
use crate::{
    agent::{self, Duties},
    api::{
        Client,
        proto::{ExamineRequest, Finding, GetStatusRequest},
    },
    config::{Config, Desired, Flags, Source},
    doctor::{self, Findings, Outcome, backend::Backend, balancer},
    net::Netlink,
    store,
};

/// Where the packaged units look.
const USUAL_CONFIG: &str = "/etc/lodestone/lodestone.toml";
/// Of one check's findings that need no action, the text shows this many; `--json` has all.
const SHOWN: usize = 6;

#[derive(clap::Args)]
pub struct Arguments {
    /// What this host should do, if no daemon or agent can say [default: /etc/lodestone/lodestone.toml]
    #[arg(long, value_name = "FILE", conflicts_with_all = ["interface", "listen", "forward"])]
    config: Option<PathBuf>,
    /// In place of a file, as for `run` or `agent`; repeatable
    #[arg(long, value_name = "NAME", requires = "listen")]
    interface: Vec<String>,
    /// Likewise, such as 192.0.2.10:80/tcp; repeatable
    #[arg(long, value_name = "VIP:PORT/PROTOCOL", requires = "interface")]
    listen: Vec<String>,
    /// Likewise [default: gue]
    #[arg(long, value_name = "MODE", requires = "listen")]
    forward: Option<String>,
    /// Examine this host in one role only [default: by what runs here, or else by the config]
    #[arg(long)]
    role: Option<Role>,
    /// Examine only this pool's backends
    #[arg(long, value_name = "NAME")]
    pool: Option<String>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Role {
    Balancer,
    Backend,
}

pub async fn run(arguments: Arguments, options: &Options) -> Result<()> {
    let mut findings = Findings::default();
    if options.target.is_some() {
        let pool = arguments.pool.unwrap_or_default();
        ask_daemon(remote::connect(options).await?, pool, &mut findings).await?;
        let about = findings.about("firewall", "that host");
        about.not_checked("it cannot be read from here", "run `lodestone doctor` there");
        return report(&findings, &["balancer"], options);
    }
    doctor::examine_host(&mut findings);
    let daemon = remote::connect(options).await;
    let has_balancer = match &daemon {
        Ok(_) => true,
        Err(error) => error.downcast_ref().is_none_or(|it: &NoDaemon| it.forwarding),
    };
    let settings = super::agent::settings(options);
    let stored = agent::inspect::duties(&settings).unwrap_or_else(|error| {
        findings.about("agent", "this host").not_checked(error, "use sudo");
        None
    });
    let has_agent = stored.is_some();
    let config = arguments.config(daemon.is_err() && !has_agent, options, &mut findings)?;
    let addresses = Netlink::open()?.addresses()?;
    let is_own = |ip| addresses.iter().any(|address| address.ip == ip);
    let duties = config.as_ref().map(|config| Duties::new(config, is_own)).or(stored);

    let holds_vip =
        |vip| addresses.iter().any(|it| it.ip == vip && it.link == crate::net::LOOPBACK);
    let seems_backend = duties.as_ref().is_some_and(|duties| {
        !duties.members.is_empty() || duties.vips.iter().copied().any(holds_vip)
    });
    let is_backend = has_agent || seems_backend && !has_balancer;
    let is_backend = arguments.role.map_or(is_backend, |role| role == Role::Backend);
    let is_balancer = arguments.role.map_or(has_balancer || !is_backend, |it| it == Role::Balancer);

    if is_balancer {
        let pool = arguments.pool.unwrap_or_default();
        match daemon {
            Ok(daemon) => ask_daemon(daemon, pool, &mut findings).await?,
            Err(error) => without_daemon(&error, config.as_ref(), &pool, &mut findings),
        }
        balancer::examine_probe_road(&mut findings);
    }
    match duties.as_ref().filter(|_| is_backend) {
        Some(duties) => {
            let agent = has_agent.then_some(&settings);
            let backend = Backend { duties, agent, is_balancer_too: has_balancer };
            doctor::backend::examine(&backend, &mut findings);
        }
        None if is_backend => lacks_config(&mut findings),
        None => {}
    }

    let roles = [(is_balancer, "balancer"), (is_backend, "backend")];
    let roles: Vec<_> = roles.into_iter().filter(|it| it.0).map(|it| it.1).collect();
    report(&findings, &roles, options)
}

fn report(findings: &Findings, roles: &[&str], options: &Options) -> Result<()> {
    let faults = findings.with(Outcome::Fault).count();
    let report = json!({ "roles": roles, "faults": faults, "findings": findings.0 });
    output::report(options, &report, |_| describe(findings, roles))?;
    if faults > 0 { Err(output::Reported.into()) } else { Ok(()) }
}

impl Arguments {
    /// With the overrides that a daemon would start with. A bad file is one more finding.
    fn config(
        &self,
        is_needed: bool,
        options: &Options,
        findings: &mut Findings,
    ) -> Result<Option<Config>> {
        if !self.listen.is_empty() {
            let (interfaces, listen) = (self.interface.clone(), self.listen.clone());
            let flags =
                Flags { interfaces, listen, forward: self.forward.clone(), ..Flags::default() };
            let source = flags.source().map_err(|error| usage_error(&["doctor"], error))?;
            return Ok(Some(source.parse()?));
        }
        let usual = Some(PathBuf::from(USUAL_CONFIG)).filter(|path| is_needed && path.exists());
        let Some(path) = self.config.clone().or(usual) else { return Ok(None) };
        let stored = store::peek(&options.state_dir).unwrap_or_else(|error| {
            findings.about("config", "stored overrides").not_checked(error, "");
            None
        });
        let about = findings.about("config", path.display());
        match Source::read(&path).and_then(|source| Desired::start(source, stored)) {
            Ok(rebased) => {
                about.ok("valid");
                Ok(Some(rebased.desired.config().clone()))
            }
            Err(error) => {
                let problem = &error.problem;
                about.fault(format!("{}: {}", problem.place, problem.cause), &problem.fix);
                Ok(None)
            }
        }
    }
}

async fn ask_daemon(mut daemon: Client, pool: String, findings: &mut Findings) -> Result<()> {
    match daemon.get_status(GetStatusRequest { pool: pool.clone() }).await {
        Ok(status) => doctor::status::examine(status.get_ref(), findings),
        Err(status) if status.code() == tonic::Code::NotFound => {
            return Err(remote::refusal(status));
        }
        Err(status) => {
            let about = findings.about("daemon", "its API");
            about.fault(remote::refusal(status), "start the daemon again");
            return Ok(());
        }
    }
    match remote::reply(daemon.examine(ExamineRequest { pool }).await) {
        Ok(examination) => findings.0.extend(examination.findings),
        Err(error) => findings.about("handshake", "every backend").not_checked(error, ""),
    }
    Ok(())
}

fn without_daemon(
    error: &anyhow::Error,
    config: Option<&Config>,
    pool: &str,
    findings: &mut Findings,
) {
    let start = "run `lodestone run`, as by `systemctl start lodestone`";
    let forwards = error.downcast_ref().map(|it: &NoDaemon| it.forwarding);
    let about = findings.about("daemon", "this host");
    match forwards {
        Some(true) => about.fault("stopped; forwarding goes on, with no health checks", start),
        Some(false) => about.fault("not running, and nothing forwards", start),
        None => about.not_checked(error, ""),
    }
    match config {
        Some(config) => {
            let mut members = balancer::listed_members(config);
            members.retain(|name, _| pool.is_empty() || name == pool);
            balancer::examine(config, &members, forwards.unwrap_or(true), findings);
        }
        None => lacks_config(findings),
    }
    for check in ["handshake", "full size"] {
        findings.about(check, "every backend").not_checked("only a daemon can send it", "");
    }
}

fn lacks_config(findings: &mut Findings) {
    let about = findings.about("config", "interfaces, routes and services");
    about.not_checked("nothing says what this host should do", "give --config FILE");
}

/// The worst comes last, next to the prompt.
fn describe(findings: &Findings, roles: &[&str]) -> String {
    let mut lines = Vec::new();
    for outcome in Outcome::ALL {
        let label = ["ok", "not checked", "warning", "FAULT"][outcome as usize];
        let (needs_action, mut seen_of) = (outcome == Outcome::Fault, BTreeMap::new());
        for Finding { check, subject, seen, fix, .. } in findings.with(outcome) {
            let number: &mut usize = seen_of.entry(check).or_default();
            *number += 1;
            if needs_action || *number <= SHOWN {
                lines.push(format!("{label:<11}  {check:<9}  {subject}: {seen}"));
                lines.extend((!fix.is_empty()).then(|| format!("{:24}-> {fix}", "")));
            }
        }
        for (check, number) in seen_of.into_iter().filter(|it| !needs_action && it.1 > SHOWN) {
            lines.push(format!("{label:<11}  {check:<9}  and {} more", number - SHOWN));
        }
    }
    let [_, unchecked, warnings, faults] = Outcome::ALL.map(|it| findings.with(it).count() as u64);
    let (faults, warnings) = (count(faults, "fault"), count(warnings, "warning"));
    let roles = roles.join(" and a ");
    format!("{}\n\nas a {roles}: {faults}, {warnings}, {unchecked} not checked", lines.join("\n"))
}

//! Makes the host match a [`Setup`], in an order that is safe to stop at any point.

use std::{collections::BTreeSet, net::IpAddr};

use anyhow::{Context, Result, ensure};
use tracing::{info, warn};

use super::{
    Duties, Settings,
    filters::{Direction, Filters},
    program::{self, Programs},
    record::Record,
    setup::{Host, Setup, Tables},
    sysctl::{self, Wanted},
};
use crate::{
    config::Config,
    net::{Holder, LOOPBACK, Netlink},
};

pub struct Backend {
    settings: Settings,
    netlink: Netlink,
    record: Record,
    setup: Setup,
    loaded: Option<(Tables, Programs)>,
}

impl Backend {
    /// Adopts what an earlier agent left. If there was none, a failure leaves nothing behind.
    pub fn start(settings: &Settings, config: &Config) -> Result<Self> {
        let mut backend = Self::open(settings)?;
        if backend.record.is_adopted {
            info!("taking over from an earlier agent");
        } else {
            backend.record.save()?;
        }
        let Err(error) = backend.apply(config) else { return Ok(backend) };
        if !backend.record.is_adopted
            && let Err(error) = backend.undo()
        {
            warn!("could not undo the failed start: {error:#}");
        }
        Err(error)
    }

    /// Reads the record, and has the kernel verify the programs.
    pub fn preflight(settings: &Settings, config: &Config) -> Result<()> {
        let setup = Setup::new(config, &Host::read(&Self::open(settings)?.netlink)?);
        Programs::load_with(&setup.tables, None).map(drop)
    }

    pub fn detach(settings: &Settings) -> Result<()> {
        let backend = Self::open(settings)?;
        ensure!(
            !backend.record.was_foreign,
            "the agent of {} ran in another network namespace; run `lodestone detach` there, \
             or remove agent.json if that namespace has gone",
            settings.state_dir.display()
        );
        if backend.record.is_adopted { backend.undo() } else { backend.record.remove() }
    }

    pub fn setup(&self) -> &Setup {
        &self.setup
    }

    /// Changes only what differs. A VIP is held only while the host is ready for it.
    pub fn apply(&mut self, config: &Config) -> Result<()> {
        let host = Host::read(&self.netlink)?;
        let setup = Setup::new(config, &host);
        let sysctls = sysctl::wanted(&setup, &self.record)?;
        self.attach(&setup)?;
        sysctl::set(&sysctls, &mut self.record)?;
        self.hold(&setup.vips, &host)?;
        self.remove_rest(&setup, &sysctls, &host)?;
        let own: BTreeSet<_> = host.addresses.iter().map(|address| address.ip).collect();
        let duties = Duties::new(config, |ip| own.contains(&ip));
        self.record.update(|changes| changes.duties = duties)?;
        setup.tell_changes(&self.setup);
        self.setup = setup;
        Ok(())
    }

    pub fn undo(mut self) -> Result<()> {
        let host = Host::read(&self.netlink)?;
        self.remove_rest(&Setup::default(), &Wanted::new(), &host)?;
        program::unpin(&self.settings)?;
        self.record.remove()
    }

    fn open(settings: &Settings) -> Result<Self> {
        Ok(Self {
            settings: settings.clone(),
            netlink: Netlink::open().context("cannot open a netlink socket")?,
            record: Record::open(&settings.state_dir)?,
            setup: Setup::default(),
            loaded: None,
        })
    }

    fn attach(&mut self, setup: &Setup) -> Result<()> {
        let (_, programs) = match &mut self.loaded {
            Some(loaded) if loaded.0 == setup.tables => loaded,
            stale => {
                stale.insert((setup.tables.clone(), Programs::load(&setup.tables, &self.settings)?))
            }
        };
        for (&link, name) in &setup.exits {
            let filters = Filters { netlink: &self.netlink, link };
            let lacks_qdisc = !filters.has_qdisc(name)?;
            self.record.update(|changes| {
                changes.links.insert(link);
                changes.qdiscs.extend(lacks_qdisc.then_some(link));
            })?;
            if lacks_qdisc {
                filters.add_qdisc(name)?;
            }
            // Egress first, so that no connection opens unseen.
            filters.attach(name, Direction::Egress, programs.get(Direction::Egress)?)?;
            if setup.interfaces.contains_key(&link) {
                filters.attach(name, Direction::Ingress, programs.get(Direction::Ingress)?)?;
            }
        }
        Ok(())
    }

    fn hold(&self, vips: &BTreeSet<IpAddr>, host: &Host) -> Result<()> {
        let on_loopback = host.addresses.iter().filter(|address| address.link == LOOPBACK);
        for &vip in vips.difference(&on_loopback.map(|address| address.ip).collect()) {
            self.netlink.hold_address(LOOPBACK, vip, Holder::Agent).with_context(|| match vip {
                IpAddr::V4(_) => format!("cannot add {vip} to lo"),
                IpAddr::V6(_) => {
                    format!("cannot add {vip} to lo, which needs net.ipv6.conf.lo.disable_ipv6=0")
                }
            })?;
        }
        Ok(())
    }

    /// Undoes every change that `setup` does not call for.
    fn remove_rest(&mut self, setup: &Setup, sysctls: &Wanted, host: &Host) -> Result<()> {
        for address in &host.addresses {
            if address.holder == Some(Holder::Agent) && !setup.vips.contains(&address.ip) {
                self.netlink
                    .release_address(address.link, address.ip)
                    .with_context(|| format!("cannot remove {} from lo", address.ip))?;
            }
        }
        sysctl::restore(sysctls, &mut self.record)?;
        let changes = self.record.changes();
        for link in host.links.iter().filter(|link| changes.links.contains(&link.index)) {
            let filters = Filters { netlink: &self.netlink, link: link.index };
            let failure = || format!("cannot remove the agent's filters from {}", link.name);
            if !setup.interfaces.contains_key(&link.index) {
                filters.detach(Direction::Ingress).with_context(failure)?;
            }
            if !setup.exits.contains_key(&link.index) {
                filters.detach(Direction::Egress).with_context(failure)?;
                if changes.qdiscs.contains(&link.index) {
                    filters.remove_unused_qdisc().with_context(failure)?;
                }
            }
        }
        self.record.update(|changes| {
            changes.links.retain(|link| setup.exits.contains_key(link));
            changes.qdiscs.retain(|link| setup.exits.contains_key(link));
        })
    }
}

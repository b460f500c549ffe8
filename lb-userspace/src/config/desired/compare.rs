//! Which pools a new config has a bearing on, so that the others cost nothing.

use std::collections::{BTreeMap, BTreeSet};

use super::Desired;
use crate::config::{Config, Service};

impl Desired {
    /// The pools, of either, whose settings, members or way in from clients may differ.
    pub fn pools_that_differ(&self, other: &Self) -> BTreeSet<String> {
        let (ours, theirs) = (&self.config, &other.config);
        let Config { node, fleet, services, pools, proxy, sites, dns } = ours;
        let names = pools.keys().chain(theirs.pools.keys());
        if (node, fleet, proxy, sites, dns)
            != (&theirs.node, &theirs.fleet, &theirs.proxy, &theirs.sites, &theirs.dns)
        {
            return names.cloned().collect();
        }
        let differs = |name: &&String| {
            pools.get(*name) != theirs.pools.get(*name) || self.members(name) != other.members(name)
        };

        // A service may take ports from the range of another on its VIP.
        let changed = unlike(services, &theirs.services).chain(unlike(&theirs.services, services));
        let vips: BTreeSet<_> = changed.flat_map(|it| &it.listen).map(|it| it.address).collect();
        let on_those_vips = (services.values().chain(theirs.services.values()))
            .filter(|service| service.listen.iter().any(|listen| vips.contains(&listen.address)));
        let used = on_those_vips.flat_map(|service| service.pools.keys());
        names.filter(differs).chain(used).cloned().collect()
    }
}

type Services = BTreeMap<String, Service>;

fn unlike<'a>(services: &'a Services, others: &'a Services) -> impl Iterator<Item = &'a Service> {
    services.iter().filter(|(name, it)| others.get(*name) != Some(it)).map(|(_, it)| it)
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;
    use crate::config::{Change, Source};

    const CONFIG: &str = "
        node.interfaces = ['eth0']
        service.wide = { listen = ['192.0.2.1:1-99/tcp'], pool = 'a' }
        service.narrow = { listen = ['192.0.2.1:80/tcp'], pool = 'b' }
        service.apart = { listen = ['192.0.2.2:80/tcp'], pool = 'c' }
        pool.a.backends = ['10.0.0.1']
        pool.b.backends = ['10.0.0.2']
        pool.c.backends = ['10.0.0.3']
        pool.d.backends = ['10.0.0.4']";

    fn desired(text: &str) -> Desired {
        Desired::start(Source { name: "test".into(), text: text.into() }, None).unwrap().desired
    }

    fn differing(one: &Desired, other: &Desired) -> String {
        assert_eq!(one.pools_that_differ(other), other.pools_that_differ(one));
        one.pools_that_differ(other).into_iter().collect()
    }

    #[test]
    fn only_the_pools_that_a_change_bears_on_differ() {
        let before = desired(CONFIG);
        for (old, new, expected) in [
            ("", "", ""),
            ("10.0.0.2", "10.0.0.9", "b"),
            ("pool.d.", "pool.e.", "de"),
            ("pool = 'c'", "pool = 'd'", "cd"),
            ("192.0.2.1:80", "192.0.2.1:81", "ab"),
            ("eth0", "eth1", "abcd"),
        ] {
            assert_eq!(differing(&before, &desired(&CONFIG.replace(old, new))), expected, "{new}");
        }

        let mut drained = before.clone();
        let (address, deadline) = ("10.0.0.3".parse().unwrap(), SystemTime::now());
        drained.change("c", Change::Drain { address, deadline }).unwrap();
        assert_eq!(differing(&before, &drained), "c");
    }
}

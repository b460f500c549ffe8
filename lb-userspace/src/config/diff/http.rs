//! Differences in the HTTP tier. Any header's value may be a secret, so none is shown.

use std::collections::BTreeMap;

use humantime::format_duration;

use super::{Diff, Difference, DifferenceKind, Settings, join};
use crate::config::{
    Keyword,
    http::{Match, Policy, Proxy, Route, Site, Upstream},
};

impl Diff {
    pub(super) fn proxy(&mut self, old: &Proxy, new: &Proxy) {
        self.settings("proxy", old, new, |proxy| {
            let Proxy { workers, max_connections, stop_timeout, secret_file } = proxy;
            vec![
                ("workers", workers.map_or("one a core".into(), |it| it.to_string())),
                ("max_connections", max_connections.to_string()),
                ("stop_timeout", format_duration(*stop_timeout).to_string()),
                ("secret_file", secret_file.as_ref().map_or("none".into(), |it| format!("{it:?}"))),
            ]
        });
    }

    pub(super) fn site(&mut self, path: &str, old: &Site, new: &Site) {
        self.set(&format!("{path}.listen"), &old.listen, &new.listen, ToString::to_string);
        self.settings(path, old, new, |site| {
            let Site { trusted_proxies, encoded_slashes, health_path, .. } = site;
            vec![
                ("trusted_proxies", format!("{trusted_proxies:?}")),
                ("encoded_slashes", encoded_slashes.to_string()),
                ("health_path", health_path.clone().unwrap_or("none".into())),
            ]
        });
        self.unshown(path, old, new, |site| {
            let Site { tls, passthrough, limits, .. } = site;
            vec![
                ("tls", format!("{tls:?}")),
                ("passthrough", format!("{passthrough:?}")),
                ("limits", format!("{limits:?}")),
            ]
        });
        self.routes(&format!("{path}.routes"), &old.routes, &new.routes);
    }

    pub(super) fn upstream(&mut self, path: &str, old: &Upstream, new: &Upstream) {
        self.settings(path, old, new, |upstream| {
            let text = |value: Option<String>| value.unwrap_or("none".into());
            vec![
                ("protocol", upstream.protocol.name().into()),
                ("port", text(upstream.port.map(|port| port.to_string()))),
                ("connect_timeout", format_duration(upstream.connect_timeout).to_string()),
                ("eject_after", upstream.eject_after.to_string()),
                ("retry_budget_percent", upstream.retry_budget_percent.to_string()),
                ("max_requests", text(upstream.max_requests.map(|most| most.to_string()))),
            ]
        });
        self.unshown(path, old, new, |Upstream { tls, url_path, breaker, .. }| {
            vec![
                ("tls", format!("{tls:?}")),
                ("url", format!("{url_path:?}")),
                ("breaker", format!("{breaker:?}")),
            ]
        });
    }

    /// Says which settings changed, and not to what.
    pub(super) fn unshown<T>(&mut self, path: &str, old: &T, new: &T, show: fn(&T) -> Settings) {
        let pairs = show(old).into_iter().zip(show(new));
        self.changes.extend(pairs.filter(|(old, new)| old != new).map(|((key, _), _)| {
            let path = format!("{path}.{key}");
            Difference { kind: DifferenceKind::Changed, path, old: None, new: None }
        }));
    }

    fn routes(&mut self, path: &str, old: &[Route], new: &[Route]) {
        let [old_named, new_named] = [old, new]
            .map(|routes| routes.iter().map(|it| (&it.name, it)).collect::<BTreeMap<_, _>>());
        let gone = old.iter().filter(|route| !new_named.contains_key(&route.name));
        for route in gone.chain(new) {
            let path = format!("{path}[{}]", route.name);
            match (old_named.get(&route.name).copied(), new_named.get(&route.name).copied()) {
                (Some(old), Some(new)) if old == new => {}
                (Some(old), Some(new)) => self.route(&path, old, new),
                (old, new) => self.push(&path, old.map(describe), new.map(describe)),
            }
        }
        let [old, new] = [(old, &new_named), (new, &old_named)].map(|(routes, others)| {
            join(routes.iter().map(|it| it.name.clone()).filter(|name| others.contains_key(name)))
        });
        if old != new {
            self.push(&format!("{path} in order"), Some(old), Some(new));
        }
    }

    fn route(&mut self, path: &str, old: &Route, new: &Route) {
        if describe(old) != describe(new) {
            self.push(path, Some(describe(old)), Some(describe(new)));
        }
        self.settings(path, old, new, |Route { rewrite, policy, .. }| {
            vec![
                ("rewrite", rewrite.as_ref().map_or("none".into(), |path| format!("{path}/"))),
                (
                    "timeout",
                    policy.timeout.map_or("default".into(), |it| format_duration(it).to_string()),
                ),
                ("retries", policy.retries.to_string()),
            ]
        });
        self.unshown(path, old, new, |route| {
            let Match { headers, query, .. } = &route.when;
            let Policy {
                request_headers,
                response_headers,
                hash,
                sticky,
                timeout: _,
                retries: _,
                rate_limits,
                jwt,
                api_keys,
                hook,
            } = &route.policy;
            vec![
                ("headers", format!("{headers:?}")),
                ("query", format!("{query:?}")),
                ("request_headers", format!("{request_headers:?}")),
                ("response_headers", format!("{response_headers:?}")),
                ("hash", format!("{hash:?}")),
                ("sticky", format!("{sticky:?}")),
                ("rate_limit", format!("{rate_limits:?}")),
                ("jwt", format!("{jwt:?}")),
                ("api_keys", format!("{api_keys:?}")),
                ("hook", format!("{hook:?}")),
            ]
        });
    }
}

fn describe(route: &Route) -> String {
    format!("{} to {}", route.when, super::describe_split(&route.pools))
}

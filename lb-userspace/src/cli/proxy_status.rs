//! What `lodestone status` shows of a proxy's sites and requests.

use std::collections::BTreeMap;

use super::{
    output::{count, table},
    status::describe_split,
};
use crate::api::proto::{Requests, SiteStatus};

pub const CLASSES: [&str; 4] = [">2XX", ">3XX", ">4XX", ">5XX"];

pub fn describe_site(site: &SiteStatus) -> String {
    let tls = if site.tls { " with TLS" } else { "" };
    let (listen, accepted) = (site.listen.join(", "), count(site.accepted, "connection"));
    let mut lines = vec![format!("site {} on {listen}{tls}: {accepted} so far", site.name)];
    if site.passed_through > 0 {
        lines[0] += &format!(", {} passed through", site.passed_through);
    }
    if !site.routes.is_empty() {
        let rows = site.routes.iter().map(|route| {
            let cells = [route.name.clone(), route.matches.clone(), describe_split(&route.pools)];
            cells.into_iter().chain(by_class(&route.responses)).collect()
        });
        lines.push(table(&[&["ROUTE", "MATCHES", "POOL"][..], &CLASSES].concat(), rows));
    }
    let rejections = site.rejections.iter().filter(|it| it.count > 0);
    let rows: Vec<_> = rejections
        .map(|it| vec![it.reason.clone(), it.count.to_string(), it.meaning.clone()])
        .collect();
    if !rows.is_empty() {
        lines.push(table(&["REJECTED", ">COUNT", "MEANING"], rows));
    }
    lines.join("\n")
}

pub fn by_class(responses: &BTreeMap<String, u64>) -> [String; 4] {
    ["2xx", "3xx", "4xx", "5xx"].map(|class| responses.get(class).unwrap_or(&0).to_string())
}

pub fn pool_notes(requests: &Requests) -> impl Iterator<Item = String> {
    let Requests { retries, retries_denied, breaker_open, .. } = *requests;
    let breaker = breaker_open.then(|| "warning: its circuit breaker is open".into());
    let retries = (retries + retries_denied > 0)
        .then(|| format!("retries: {retries}, and {retries_denied} beyond the budget"));
    breaker.into_iter().chain(retries)
}

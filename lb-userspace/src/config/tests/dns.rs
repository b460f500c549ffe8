use super::*;

const WWW: &str = "names = [{ name = \"www.example.com\", pool = \"web\" }]";

/// A config of one DNS server with these lines, and of the pool `web` with those.
fn server(lines: &str, pool: &str) -> String {
    let names = if lines.contains("names") { "" } else { WWW };
    format!("[dns.public]\nlisten = [\"0.0.0.0:53\"]\n{names}\n{lines}\n[pool.web]\n{pool}\n")
}

fn name(keys: &str) -> String {
    WWW.replace(" }", &format!(", {keys} }}"))
}

#[test]
fn without_zones_the_highest_names_are_their_own() {
    let names = ["WWW.Example.com.", "a.b.www.example.com", "*.apps.example.com"]
        .map(|name| format!("{{ name = \"{name}\", pool = \"web\" }}"));
    let config = accept(&server(&format!("names = [{}]", names.join(", ")), ""));
    assert_eq!(
        Vec::from_iter(&config.dns["public"].zones),
        ["apps.example.com", "www.example.com"]
    );
}

#[test]
fn each_tier_sees_only_its_own_pools() {
    let config = accept(&(web("", "") + &server("", "").replace("web", "sites")));
    for (role, pool) in [(Role::Balancer, "web"), (Role::Dns, "sites")] {
        let part = config.clone().part_for(role).unwrap();
        assert_eq!(Vec::from_iter(part.pools.keys()), [pool]);
        assert_eq!(part.dns.is_empty(), role == Role::Balancer);
    }
}

#[test]
fn what_cannot_work_is_refused() {
    let twice = "regions = { a.prefixes = \"10.0.0.0/8\", b.prefixes = \"10.1.2.3/8\" }";
    let second = format!("[dns.other]\nlisten = \"10.0.0.1:53\"\n{WWW}");
    for (lines, pool, cause) in [
        ("names = []", "", "has no name"),
        (&WWW.replace("web", "wbe"), "", "unknown pool"),
        ("zones = \"example.org\"", "", "in none of the zones"),
        (&name("ttl = \"1500ms\""), "", "no fractions"),
        (&name("answers = 0"), "", "out of range"),
        (&name("regions = { eu = \"web\" }"), "", "unknown region"),
        (&name("policy = \"latency\""), "check = \"none\"", "has no check"),
        (&name("policy = \"client\""), "scheduler = \"random\"", "does not hash"),
        ("name_servers = \"ns.www.example.com\"", "", "nobody else can give its address"),
        ("hostmaster = \"example.com\"", "", "not a mail address"),
        ("regions.eu.continents = \"EU\"", "", "`geo_database` is missing"),
        ("regions.eu.continents = \"Europe\"", "", "not a continent's code"),
        ("geo_database = \"a.mmdb\"", "", "has no effect"),
        (twice, "", "10.0.0.0/8 is in both"),
        ("", &second, "overlaps"),
    ] {
        let error = refuse(&server(lines, pool));
        assert!(error.problem.cause.contains(cause), "{error}");
    }
}

#[test]
fn a_difference_names_the_record() {
    let [old, new] = ["", &name("ttl = \"5s\"")].map(|lines| accept(&server(lines, "")));
    let difference = super::super::diff(&old, &new).to_string();
    assert_eq!(difference, "~ dns.public.names.www.example.com.ttl: 30s -> 5s\n");
}

//! What is refused, where the error points, and what it says.

use super::*;

/// `»` in `text` marks where the error must point.
#[track_caller]
fn assert_refused(text: &str, says: &str) {
    let before = text.split('»').next().unwrap();
    let error = refuse(&text.replace('»', ""));
    let (line, column) =
        (before.split('\n').count(), before.rsplit('\n').next().unwrap().chars().count() + 1);
    assert!(error.to_string().contains(&format!("lb.toml:{line}:{column}")), "{text}\n{error}");
    assert_eq!((error.line, error.column), (Some(line), Some(column)));
    assert!(error.problem.to_string().contains(says), "{error}");
}

#[test]
fn a_report_shows_the_line_and_the_fix() {
    let text = web("", "sheduler = \"ring\"");
    let report = "\
unknown key `sheduler`
 --> lb.toml:8:1
  |
8 | sheduler = \"ring\"
  | ^^^^^^^^ pool.web.sheduler
  |
  = help: did you mean `scheduler`?";
    assert_eq!(refuse(&text).to_string(), report);
    assert_eq!(refuse(&format!("\u{feff}{}", text.replace('\n', "\r\n"))).to_string(), report);
}

#[test]
fn an_empty_file_is_refused() {
    for text in ["", "\u{feff}", " \r\n", "# nothing yet\n"] {
        assert!(refuse(text).to_string().starts_with("lb.toml: the config is empty"));
    }
    assert!(refuse("[pool.web]").to_string().contains("[node] is missing"));
}

#[test]
fn characters_that_are_hard_to_see_are_named() {
    for (from, to, says) in
        [("\n", "\r", "line endings"), (" =", "\u{a0}=", "no-break"), ("\"", "”", "quotes or")]
    {
        let error = refuse(&NODE.replace(from, to));
        assert!(error.problem.fix.contains(says), "{error}");
    }
}

#[test]
fn unreadable_files_are_refused() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("lb.toml");
    assert!(load(&path).unwrap_err().to_string().contains("lb.toml: cannot read"));
    assert!(load(dir.path()).unwrap_err().to_string().contains("directory"));
    std::fs::write(&path, b"[node]\n# caf\xe9\n").unwrap();
    let error = load(&path).unwrap_err();
    assert_eq!((error.line, error.column), (Some(2), Some(6)));
    assert_eq!(error.problem.fix, "save it as UTF-8");
}

#[test]
fn wrong_node_and_fleet_settings() {
    for (lines, says) in [
        ("xdp_mode = »'natve'", "did you mean `native`?"),
        ("»XDP_mode = 'native'", "did you mean `xdp_mode`?"),
        ("max_flows = »0", "from 1 to"),
        ("max_flows = »'4000'", "without quotes"),
        ("max_flows = »99999999999999999999", "out of range"),
        ("tcp_timeout = »'4h'", "from 1s to 3h"),
        ("udp_timeout = »30", "a number and a unit"),
        ("nat_ports = »'9000-2000'", "write 2000-9000"),
        ("»interfaces = []", "keep one"),
        ("»balancers = []", "move it under [fleet]"),
        ("[»services.web]", "did you mean `service`?"),
        ("[service]\nlisten = »'192.0.2.10:80/tcp'", "[service.web]"),
        ("[pool.»'a b']", "not a valid name"),
        ("[service.»web]\npool = 'web'", "`listen` is missing"),
        ("[fleet]\nbalancers = [»'::/0']", "anyone"),
        ("[fleet]\nbalancers = [»'10.0.1.5/24']", "10.0.1.5 for that host, or 10.0.1.0/24"),
    ] {
        assert_refused(&format!("{NODE}{lines}"), says);
    }
    assert_refused("[node]\ninterfaces = ['a', »'a']", "twice");
    assert_refused("[node]\ninterfaces = [»'eth0, eth1']", "not an interface name");
}

#[test]
fn wrong_services() {
    for (service, says) in [
        ("listen = [»'192.0.2.10:/tcp']", "has no port"),
        ("listen = [»'192.0.2.10:0/tcp']", "from 1 to 65535"),
        ("listen = [»'192.0.2.10:65536/tcp']", "from 1 to 65535"),
        ("listen = [»'2001:db8::10:80/tcp']", "[2001:db8::10]:53"),
        ("listen = [»'192.0.2.10:80/sctp']", "`tcp`, `udp`"),
        ("listen = [»'0.0.0.0:80/tcp']", "unspecified"),
        ("listen = [»'[ff02::1]:80/udp']", "multicast"),
        ("listen = »[]", "listens on nothing"),
        ("listen = ['192.0.2.10:80/tcp', »'192.0.2.10:80/TCP']", "already listens"),
        ("listen = ['192.0.2.10:80-90/tcp', »'192.0.2.10:90-99/tcp']", "overlaps"),
        ("listen = »'192.0.2.10:80-81/tcp'\nexcept_ports = [80, 81]", "leaves nothing"),
        ("except_ports = [»80]", "in no port range"),
        ("forward = »'dsr'", "`gue`, `ipip`"),
        ("forward = 'nat'\nflow_table = »false", "forward = \"nat\" must remember"),
        ("affinity = 'source'\nflow_table = »false", "affinity = \"source\" must remember"),
        ("affinity = 'source'\naffinity_timeout = »'1d'", "3h"),
        ("»affinity_timeout = '1m'", "no effect"),
        ("affinity = »'quic'", "UDP"),
        ("flow_table = »'no'", "true or false"),
        ("»scheduler = 'ring'", "move it under [pool.NAME]"),
    ] {
        assert_refused(&web(service, ""), says);
    }
    for (pool, says) in [
        ("»'wbe'", "did you mean `web`?"),
        ("{ web = 9, »canary = 1 }", "unknown pool `canary`"),
        ("{ web = »-1 }", "from 0 to"),
    ] {
        assert_refused(&web("", "").replace("\"web\"", pool), says);
    }
    for (pool, says) in
        [("{ web = 0 }", "no pool any"), ("{a=1,b=1,c=1,d=1,e=1,f=1,g=1}", "limit of 6")]
    {
        assert_refused(&web("", "").replace("pool = \"web\"", &format!("»pool = {pool}")), says);
    }
}

#[test]
fn wrong_pools() {
    for (pool, says) in [
        ("backends = [»'10.0.2.300']", "not an IP address"),
        ("backends = [»'010.0.2.1']", "not an IP address"),
        ("backends = [»'10.0.2.1, 10.0.2.2']", "not an IP address"),
        ("backends = [»'10.0.2.0/24']", "neither"),
        ("backends = [»'10.0.2.1:']", "the port is empty"),
        ("backends = [»'_a._tcp.example.com:80']", "SRV"),
        ("backends = ['10.0.2.1', »{ address = '10.0.2.1' }]", "twice"),
        ("backends = [»'192.0.2.10']", "is a VIP of service `web`"),
        ("backends = [»'10.0.2.1:8080']", "forward by `nat`"),
        ("backends = [»'127.0.0.1']", "loopback"),
        ("backends = [»'255.255.255.255']", "broadcast"),
        ("backends = [»'fe80::1']", "link-local"),
        ("backends = [{ address = '10.0.2.1', »wieght = 2 }]", "did you mean `weight`?"),
        ("backends = [{ address = '10.0.2.1', weight = »0.5 }]", "whole number"),
        ("backends = [{ address = '10.0.2.1', quic_id = »'abc' }]", "pairs of hex digits"),
        ("scheduler = »'least-conn'", "did you mean `least-connections`?"),
        ("scheduler = »'least-latency'\ncheck = 'none'", "has none"),
        ("»virtual_nodes = 10", "no effect"),
        ("table_size = »65536", "next prime, 65537"),
        ("table_size = 3\nbackends = »['10.0.2.1', '10.0.2.2']", "too small"),
        ("check = { interval = '1s', timeout = »'2s' }", "longer than the interval"),
        ("check = { interval = »'0s' }", "from 10ms"),
        ("check = { »path = '/health' }", "type = \"http\" or \"https\""),
        ("check = { type = 'ping', »port = 1 }", "no effect"),
        (
            "check = { type = 'http', path = »\"/a\\r\\nX: y\" }",
            "`/a\\r\\nX: y` is not an HTTP path",
        ),
        ("check = { type = 'http', host = »\"a\\nb\" }", "not a host"),
        ("check = { type = 'http', status = »99 }", "from 100 to 599"),
        ("check = { type = 'http', method = 'HEAD', »expect = 'ok' }", "no effect"),
        ("check = { type = 'https', ca = »'ca.pem' }", "absolute"),
        ("»check = { type = 'dns' }", "`query` is missing"),
        ("check = »['none', 'tcp']", "beside"),
    ] {
        assert_refused(&web("", pool), says);
    }
}

#[test]
fn services_and_pools_that_cannot_work_together() {
    let nat_both = "forward = 'nat'\nlisten = ['192.0.2.10:80/tcp', '[2001:db8::10]:80/tcp']";
    for (service, pool, says) in [
        ("flow_table = »false", "scheduler = 'round-robin'", "must remember"),
        ("flow_table = »false", "scheduler = 'random'", "must remember"),
        ("flow_table = »false", "scheduler = 'least-connections'", "must remember"),
        ("forward = 'nat'", "backends = [»'2001:db8::1']", "IPv4 clients"),
        (nat_both, "backends = [»'10.0.2.1']", "IPv6 clients"),
        ("listen = '192.0.2.10:*/tcp'", "check = »'http'", "give the check a `port`"),
    ] {
        assert_refused(&web(service, pool), says);
    }
}

#[test]
fn quic_ids_must_tell_a_services_backends_apart() {
    let text = |second: &str| {
        format!(
            "{NODE}[service.h3]\nlisten = '192.0.2.10:443/udp'\naffinity = 'quic'\npool = {{ a = 1, b = 1 }}\n\
             [pool.a]\nbackends = [{{ address = '10.0.2.1', quic_id = '01' }}]\n[pool.b]\nbackends = [{second}]"
        )
    };
    accept(&text(
        "{ address = '10.0.2.1', quic_id = '01' }, { address = '10.0.2.2', quic_id = '02' }",
    ));
    assert_refused(&text("»'10.0.2.2'"), "has no `quic_id`");
    assert_refused(&text("»'h3.example.com'"), "by address");
    assert_refused(&text("{ address = '10.0.2.2', quic_id = »'01' }"), "share the `quic_id` 01");
    assert_refused(&text("{ address = '10.0.2.2', quic_id = »'0002' }"), "one length");
}

#[test]
fn etcd_and_the_tcp_api_refuse_what_cannot_work() {
    for (keys, says) in [
        ("endpoints = »[]", "no endpoint"),
        ("endpoints = »\"https://etcd\"", "has no port"),
        ("endpoints = »\"unix://etcd:1\"", "not a client URL"),
        ("endpoints = [\"a:1\", »\"HTTP://b:1\"]", "some endpoints use TLS"),
        ("endpoints = \"http://a:1/\"\n»ca = \"ca.pem\"", "no effect without https://"),
        ("endpoints = \"[::1]:1\"\nprefix = »\"/\"", "not a prefix"),
    ] {
        assert_refused(&format!("{NODE}[fleet.etcd]\n{keys}"), says);
    }
    let open = format!("{NODE}api = {{ listen = \"[::]:9443\", cert = \"c\", key = \"k\" }}");
    assert!(refuse(&open).to_string().contains("`client_ca` is missing"));
}

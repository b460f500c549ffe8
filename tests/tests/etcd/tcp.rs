//! `node.api` and `--server`.

use std::{io::Read, path::Path};

use lb_tests::{DEADLINE, Family::V4, Process, Signal, Site, wait_until};
use lodestone::{
    client::Client,
    config::http::{ClientTls, KeyPair},
};
use serde_json::Value;

use crate::{certificates::Authority, rig::*};

const FIRST: &str = "10.0.1.11:9443";
const SECOND: &str = "10.0.1.12:9443";

struct Rig {
    daemons: Vec<Process>,
    authority: Authority,
    site: Site,
}

impl Rig {
    fn start(balancers: u8) -> Self {
        let site = Site::builder().balancers(balancers).backends(2).build();
        let authority = Authority::new(&site.client, "ca");
        let server = authority.sign("server", None, &["10.0.1.11", "10.0.1.12"]);
        authority.sign("deploy", Some("lodestone-admin"), &[]);
        // Only the unit counts.
        authority.sign("lodestone-admin", Some("lodestone-admins"), &[]);
        let api = format!(
            "api = {{ listen = \"0.0.0.0:9443\", cert = {server:?}, key = {server:?}, client_ca = {:?} }}",
            authority.file
        );
        let file = site
            .config(&site.backend_ips(V4), "", UNCHECKED)
            .replace("[node]", &format!("[node]\n{api}"));
        let daemons = site.balancers.iter().map(|lb| lb.start_balancer(&file)).collect();
        site.balancers.iter().for_each(|lb| lb.wait_until_all_up());
        Self { daemons, authority, site }
    }
}

fn as_client(name: &str) -> String {
    format!("--cert {name}.pem --key {name}.pem --ca ca.pem")
}

fn tls(ca: &Path, name: &str) -> ClientTls {
    let file = ca.with_file_name(format!("{name}.pem"));
    let identity = Some(KeyPair { cert: file.clone(), key: file });
    ClientTls { ca: Some(ca.into()), identity, server_name: None }
}

#[test]
fn only_an_admin_changes_anything_and_a_reload_takes_new_certificates() {
    let Rig { mut daemons, authority, site } = Rig::start(1);
    let (client, daemon) = (&site.client, &mut daemons[0]);
    let grpcurl = |name: &str, data: &str, verb: &str| {
        let identity = format!("-cert {name}.pem -key {name}.pem");
        client.try_sh(&format!(
            "grpcurl -connect-timeout 60 -cacert ca.pem {identity} {data} {FIRST} {verb}"
        ))
    };

    let calls = grpcurl("lodestone-admin", "", "list lodestone.v1.Balancer").stdout;
    let changing = ["Backend", "Weight", "Apply", "Withdraw", "Announce", "Upgrade", "Detach"];
    let calls: Vec<_> =
        calls.lines().filter(|call| changing.iter().any(|it| call.contains(it))).collect();
    assert!(calls.len() >= 12, "{calls:?}");
    for call in calls {
        let output = grpcurl("lodestone-admin", "", call);
        assert!(output.stderr.contains("PermissionDenied"), "{call}: {output:?}");
    }
    assert!(grpcurl("lodestone-admin", "", "lodestone.v1.Balancer/GetStatus").stdout.contains(B2));
    let data = format!(r#"-d '{{"pool": "web", "address": "{B2}"}}'"#);
    assert!(grpcurl("deploy", &data, "lodestone.v1.Balancer/DrainBackend").succeeded());
    assert!(daemon.wait_for_log(&format!("draining {B2}")).contains("certificate deploy"));

    let anonymous = ClientTls { ca: Some(authority.file.clone()), ..ClientTls::default() };
    let refusal = client.block_on(async || {
        Client::follow_server(&FIRST.parse().unwrap(), &anonymous, "web").await.unwrap_err()
    });
    assert!(format!("{refusal:#}").contains("refused our certificate"), "{refusal:#}");
    let successor = Authority::new(client, "successor");
    successor.sign("newcomer", Some("lodestone-admin"), &[]);
    let status = |name| format!("status --server {FIRST} {}", as_client(name));
    assert_refused(client, &status("newcomer"), "refused our certificate");

    // Connections that never shake hands make room for one that does.
    let mut silent: Vec<_> =
        (0..200).map(|_| client.connect(FIRST.parse().unwrap()).unwrap()).collect();
    client.lodestone(&status("deploy"));
    silent[0].set_read_timeout(Some(DEADLINE)).unwrap();
    assert_eq!(silent[0].read(&mut [0]).unwrap(), 0);
    drop(silent);

    let reader = tls(&authority.file, "lodestone-admin");
    client.block_on(async || {
        let mut web = Client::follow_server(&FIRST.parse().unwrap(), &reader, "web").await.unwrap();
        site.balancer().lodestone(&format!("backend enable web {B2}"));
        while web.backends().len() < 2 {
            tokio::time::timeout(DEADLINE, web.changed()).await.unwrap().unwrap();
        }
    });

    // Files that cannot be used change nothing.
    client.write("server.pem", "junk");
    daemon.signal(Signal::SIGHUP);
    assert!(daemon.wait_for_log("reload refused").contains("server.pem"));
    client.lodestone(&status("deploy"));

    let watch = r#"-d '{"pool": "web"}'"#;
    let mut watcher = client.spawn_sh(
        "watcher",
        &format!("grpcurl -connect-timeout 60 -cacert ca.pem -cert deploy.pem -key deploy.pem {watch} {FIRST} lodestone.v1.Balancer/Watch"),
    );
    watcher.wait_for_log(B1);
    successor.sign("server", None, &["10.0.1.11"]);
    std::fs::copy(&successor.file, &authority.file).unwrap();
    daemon.signal(Signal::SIGHUP);
    assert!(!watcher.wait().success());
    client.lodestone(&status("newcomer"));
    assert_refused(client, &status("deploy"), "refused our certificate");
}

#[test]
fn a_command_goes_to_several_servers_with_a_result_for_each() {
    let Rig { mut daemons, site, .. } = Rig::start(2);
    let client = &site.client;
    let both = format!("--server {FIRST} --server {SECOND} {}", as_client("deploy"));

    let printed = client.lodestone(&format!("backend drain web {B1} --wait {both}"));
    for (server, lb) in [FIRST, SECOND].into_iter().zip(&site.balancers) {
        assert!(printed.contains(&format!("{server}: pool web: draining {B1}")), "{printed}");
        assert!(printed.contains(&format!("{server}: {B1} is idle")), "{printed}");
        assert_eq!(lb.status().state("web", B1), Some("drained"));
    }
    let reader = format!("--server {FIRST} {}", as_client("lodestone-admin"));
    assert_refused(
        client,
        &format!("withdraw {reader}"),
        "use one whose subject has OU=lodestone-admin",
    );
    for wrong in
        [format!("status --server {FIRST}"), format!("check x.toml {both}"), "--server lb1".into()]
    {
        assert_eq!(client.try_lodestone(&wrong).code, Some(2), "{wrong}");
    }

    // It stops the daemon there, and leaves the one on the machine where it is typed.
    let files = client.dir().display();
    site.balancer().sh(&format!(
        "LODESTONE_SERVER={SECOND} LODESTONE_CERT={files}/deploy.pem LODESTONE_KEY={files}/deploy.pem \
         LODESTONE_CA={files}/ca.pem lodestone detach"
    ));
    wait_until("the second has ended", || !daemons[1].is_running());
    assert_eq!(site.balancer().status().0["attached"], true);

    let output = client.try_lodestone(&format!("backend enable web {B1} {both}"));
    assert_eq!(output.code, Some(1));
    assert_eq!(output.stdout, format!("{FIRST}: pool web: enabled {B1}\n"));
    assert!(output.stderr.starts_with(&format!("{SECOND}: error: cannot reach")), "{output:?}");
    assert!(output.stderr.ends_with(&format!("error: failed on 1 of 2: {SECOND}\n")), "{output:?}");

    let output = client.try_lodestone(&format!("status --json {both}"));
    let results: Value = serde_json::from_str(&output.stdout).unwrap();
    assert_eq!(results[0]["result"]["pools"][0]["name"], "web");
    assert_eq!((&results[1]["server"], &results[1]["ok"]), (&SECOND.into(), &false.into()));
    assert_eq!(output.code, Some(1));
}

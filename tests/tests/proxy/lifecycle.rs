//! Reload, drain, upgrade and stop, none of which may fail a request.

use std::{fs, io::Write, os::unix::net::UnixStream};

use lb_tests::{Process, Signal, lodestone_binary, wait_until};

use crate::{app::App, rig::*};

const REQUEST: &str = "GET / HTTP/1.1\r\nhost: a\r\n\r\n";

/// wrk posting on kept connections, and on a new one each time. A POST is never sent twice.
struct Load([Process; 2]);

impl Load {
    fn start(rig: &Rig) -> Self {
        rig.host.write("post.lua", "wrk.method = 'POST'; wrk.body = 'hello'");
        let wrk = |options| format!("wrk -t 1 -d 120s --timeout 60s -s post.lua {options} {URL}/");
        let load = Self(
            ["-c 6", "-c 2 -H 'Connection: close'"].map(|it| rig.host.spawn_sh("wrk", &wrk(it))),
        );
        Self::goes_on(rig);
        load
    }

    fn goes_on(rig: &Rig) {
        let before: u64 = rig.requests().iter().sum();
        wait_until("requests flow", || rig.requests().iter().sum::<u64>() > before + 100);
    }

    fn assert_none_failed(self) {
        for mut wrk in self.0 {
            wrk.stop(Signal::SIGINT);
            let report = wrk.log();
            assert!(report.contains("Requests/sec"), "{report}");
            assert!(!report.contains("Socket errors") && !report.contains("Non-2xx"), "{report}");
        }
    }
}

#[test]
fn no_request_fails_while_everything_changes() {
    let mut rig = Rig::start(3, &config(TO_WEB, &pool("web", &[9001, 9002], "")));
    let load = Load::start(&rig);

    rig.host.lodestone("backend drain web 127.0.0.1:9001 --wait");
    rig.apps[0] = App::start(&rig.host, 9009);
    Load::goes_on(&rig);

    let renamed = config("routes = [{ pool = \"next\" }]", &pool("next", &[9003], ""));
    rig.host.write("lodestone.toml", &renamed);
    rig.proxy.signal(Signal::SIGHUP);
    wait_until("the new pool serves", || rig.requests()[2] > 100);

    for workers in [1, 3] {
        rig.host.write(
            "lodestone.toml",
            renamed.replace("workers = 2", &format!("workers = {workers}")),
        );
        rig.host.lodestone("upgrade");
        assert_eq!(rig.host.status().0["proxy"]["workers"], workers);
        Load::goes_on(&rig);
    }
    load.assert_none_failed();
}

#[test]
fn open_connections_survive_upgrades_and_the_first_process_stays_in_charge() {
    let mut rig = Rig::web(1, "", "");
    let (mut socket, mut held, mut idle) = (rig.websocket(), rig.hold(), rig.send(REQUEST));
    assert_eq!(Reply::read(&mut idle).header("connection"), None);
    let mut stream =
        rig.host.spawn_sh("grpc", "grpcurl -plaintext 127.0.0.1:8080 grpc.health.v1.Health/Watch");
    stream.wait_for_log("SERVING");

    rig.host.lodestone("upgrade");
    let mut second_socket = rig.websocket();
    rig.host.lodestone("upgrade");
    assert_echoes(&mut socket);
    assert_echoes(&mut second_socket);
    stream.assert_running();
    rig.apps[0].released.set(1);
    assert_eq!(Reply::read(&mut held).status, 200);
    idle.write_all(REQUEST.as_bytes()).unwrap();
    let last = Reply::read(&mut idle);
    assert_eq!((last.status, last.header("connection")), (200, Some("close")));

    rig.host
        .write("lodestone.toml", config(TO_WEB, &pool("web", &[9001], "")).replace("8080", "8081"));
    rig.proxy.signal(Signal::SIGHUP);
    wait_until("the reload reaches the newest process", || {
        rig.host.try_sh("curl -sf http://127.0.0.1:8081/").succeeded()
    });
    wait_until("the old port closes", || rig.host.try_sh(&format!("curl {URL}/")).code == Some(7));
    drop((socket, second_socket, stream));
    assert!(rig.proxy.stop(Signal::SIGTERM).success());
    assert_eq!(rig.host.sh("ss -Hltn sport = 8081"), "");
}

#[test]
fn the_keeper_and_its_successor_end_together() {
    let mut rig = Rig::web(1, "", "");
    rig.host.lodestone("upgrade");
    rig.host.sh(&format!("kill -KILL {}", rig.host.status().0["pid"]));
    assert_eq!(rig.proxy.wait().code(), Some(1));

    let mut rig = Rig::web(1, "", "");
    rig.host.lodestone("upgrade");
    rig.proxy.stop(Signal::SIGKILL);
    wait_until("the port closes", || rig.host.sh("ss -Hltn sport = 8080").is_empty());
}

#[test]
fn a_failed_upgrade_leaves_the_proxy_serving() {
    let rig = Rig::web(1, "", "");
    let (load, good) =
        (Load::start(&rig), fs::read_to_string(rig.host.dir().join("lodestone.toml")).unwrap());
    let unreadable = good.replace("[http.site]", "[http.site]\napi_keys = { file = \"absent\" }");
    // The first is found beforehand; the second only once the new process runs.
    let taken = good.replace("\"127.0.0.1:8080\"", "\"127.0.0.1:8080\", \"127.0.0.1:9001\"");
    for (config, cause) in
        [(unreadable, "cannot read absent"), (taken, "cannot listen on 127.0.0.1:9001")]
    {
        rig.host.write("lodestone.toml", config);
        let refusal = rig.host.try_lodestone("upgrade");
        assert!(
            refusal.stderr.contains("not upgraded") && refusal.stderr.contains(cause),
            "{refusal:?}"
        );
        Load::goes_on(&rig);
    }
    rig.host.write("lodestone.toml", good);
    rig.host.lodestone("upgrade");
    load.assert_none_failed();
}

#[test]
fn a_drain_waits_for_requests_and_only_force_cuts_them() {
    let rig = Rig::web(1, "", "");
    let (mut held, mut socket) = (rig.hold(), rig.websocket());
    let mut drain = rig.host.spawn_lodestone("backend drain web 127.0.0.1:9001 --wait");
    rig.host.wait_for_status("both are counted", |it| it.0.to_string().contains("flows left: 2"));
    rig.apps[0].released.set(1);
    assert_eq!(Reply::read(&mut held).status, 200);
    assert_echoes(&mut socket);
    drain.assert_running();
    drop(socket);
    assert!(drain.wait().success());

    rig.host.lodestone("backend enable web 127.0.0.1:9001");
    let mut socket = rig.websocket();
    rig.host.lodestone("backend remove web 127.0.0.1:9001 --force");
    assert_eq!(read_to_close(&mut socket), "");
}

#[test]
fn a_stop_finishes_requests_and_closes_idle_connections() {
    let mut rig = Rig::web(1, "", "");
    let (mut held, mut idle) = (rig.hold(), rig.send(REQUEST));
    Reply::read(&mut idle);
    rig.proxy.signal(Signal::SIGTERM);
    assert_eq!(read_to_close(&mut idle), "");
    assert_eq!(rig.host.try_sh(&format!("curl {URL}/")).code, Some(7));
    rig.apps[0].released.set(1);
    assert_eq!(Reply::read(&mut held).status, 200);
    assert!(rig.proxy.wait().success());
}

#[test]
fn a_withdrawn_proxy_fails_its_health_path_and_sheds_connections() {
    let rig = Rig::web(1, "health_path = \"/healthz\"", "");
    assert_eq!(rig.get("/healthz").body, "ok\n");
    rig.host.lodestone("ready");
    rig.host.lodestone("withdraw");
    assert_eq!((rig.get("/healthz").status, rig.host.try_lodestone("ready").code), (503, Some(1)));
    assert_eq!(rig.raw(REQUEST).header("connection"), Some("close"));
    rig.host.lodestone("announce");
    assert_eq!(rig.get("/healthz").status, 200);
}

#[test]
fn it_needs_no_privilege_and_no_flag() {
    let host = host();
    let _app = App::start(&host, 9001);
    host.write("lodestone.toml", config(TO_WEB, &pool("web", &[9001], "")));
    // The host's mounts are its own, so these folders hide the machine's only in the lab.
    host.sh(&format!(
        "mount -t tmpfs run /run; mkdir -m 777 /run/home
         cp lodestone.toml /run/home; touch /run/home/lodestone
         mount --bind {} /run/home/lodestone",
        lodestone_binary().display()
    ));
    let as_nobody = "env -i -C /run/home HOME=/run/home /usr/bin/setpriv --reuid 65534 --regid 65534 \
        --clear-groups /run/home/lodestone";
    let mut proxy = host.spawn_sh("proxy", &format!("{as_nobody} proxy --config lodestone.toml"));
    proxy.wait_for_log("listens on");
    assert!(UnixStream::connect(host.socket()).is_err());
    host.sh(&format!(
        "curl -sf {URL}/; {as_nobody} upgrade; {as_nobody} backend drain web 127.0.0.1:9001"
    ));
    assert!(host.sh(&format!("{as_nobody} --tier proxy")).contains("[override: drain]"));
}

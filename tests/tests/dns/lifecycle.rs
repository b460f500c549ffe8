//! Start, reload, upgrade and stop.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use lb_tests::{Signal, lodestone_binary, wait_until};

use crate::rig::*;

/// Queries that are never sent twice, each of which must get an address.
struct Load {
    answered: Arc<AtomicUsize>,
    stops: Arc<AtomicBool>,
    thread: JoinHandle<()>,
}

impl Load {
    fn start(rig: &Rig) -> Self {
        let (answered, stops) = (Arc::<AtomicUsize>::default(), Arc::<AtomicBool>::default());
        let (client, count, stopped) = (rig.client(), answered.clone(), stops.clone());
        let thread = thread::spawn(move || {
            for id in (0..u16::MAX).take_while(|_| !stopped.load(Relaxed)) {
                client.send(&query(id).to_vec().unwrap()).unwrap();
                let response = receive(&client);
                assert!(response.id == id && !response.answers.is_empty(), "{response}");
                count.fetch_add(1, Relaxed);
                thread::sleep(Duration::from_millis(2));
            }
        });
        Self { answered, stops, thread }
    }

    fn goes_on(&self) {
        let before = self.answered.load(Relaxed);
        wait_until("queries are answered", || {
            assert!(!self.thread.is_finished(), "a query failed");
            self.answered.load(Relaxed) > before + 10
        });
    }

    fn assert_none_failed(self) {
        self.stops.store(true, Relaxed);
        self.thread.join().unwrap();
    }
}

#[test]
fn reloads_and_upgrades_lose_no_query() {
    let host = host();
    let _backends = ["127.0.0.2", "127.0.0.3"].map(|it| backend(&host, it));
    let mut rig = Rig::on(host, &config(&www(""), &[pool("web", &["127.0.0.2"], "")]));
    let load = Load::start(&rig);
    load.goes_on();

    // Its pool is new, and has yet to be checked.
    let next = config(&www("").replace("web", "next"), &[pool("next", &["127.0.0.3"], "")]);
    let next = next.replace("[::]:53", "[::1]:53");
    rig.host.write("lodestone.toml", &next);
    rig.dns.signal(Signal::SIGHUP);
    rig.wait_for_answer(WWW, &["127.0.0.3"]);
    assert_eq!(rig.short("@::1 www.example.com"), ["127.0.0.3"]);

    let _taken = rig.host.udp("127.0.0.1:5353".parse().unwrap());
    rig.host.write("lodestone.toml", next.replace("[::1]:53", "127.0.0.1:5353"));
    for command in ["apply lodestone.toml", "upgrade"] {
        let refusal = rig.host.try_lodestone(command);
        assert!(refusal.stderr.contains("cannot listen on 127.0.0.1:5353"), "{refusal:?}");
        load.goes_on();
    }

    rig.host.write("lodestone.toml", &next);
    for _ in 0..2 {
        let before = rig.host.status().0["pid"].take();
        rig.host.lodestone("upgrade");
        assert_ne!(rig.host.status().0["pid"], before);
        assert_eq!(rig.short("+tcp www.example.com"), ["127.0.0.3"]);
        load.goes_on();
    }
    load.assert_none_failed();
    assert!(rig.dns.stop(Signal::SIGTERM).success());
    assert_eq!(rig.host.sh("ss -Hltun sport = 53"), "");
}

#[test]
fn it_needs_no_privilege_and_its_port_to_itself() {
    let host = host();
    let _backend = backend(&host, "127.0.0.2");
    let low = config(&www(""), &[pool("web", &["127.0.0.2"], "")]);
    host.write("low.toml", &low);
    host.write("high.toml", low.replace(":53", ":5353"));
    // The host's mounts are its own, so these folders hide the machine's only in the lab.
    host.sh(&format!(
        "mount -t tmpfs run /run; mkdir -m 777 /run/home; cp low.toml high.toml /run/home
         touch /run/home/lodestone; mount --bind {} /run/home/lodestone",
        lodestone_binary().display()
    ));
    let as_nobody = "env -i -C /run/home HOME=/run/home /usr/bin/setpriv --reuid 65534 \
        --regid 65534 --clear-groups /run/home/lodestone";
    let refusal = host.try_sh(&format!("{as_nobody} dns --config low.toml"));
    assert!(refusal.stderr.contains("needs CAP_NET_BIND_SERVICE"), "{refusal:?}");

    let mut dns = host.spawn_sh("dns", &format!("{as_nobody} dns --config high.toml"));
    dns.wait_for_log("127.0.0.2 is up");
    let rig = Rig { dns, host };
    rig.wait_for_answer("-p 5353 www.example.com", &["127.0.0.2"]);
    assert!(rig.host.sh(as_nobody).contains("dns server public"));

    let second = format!("{as_nobody} dns --config high.toml --socket b.sock --state-dir b");
    let refusal = rig.host.try_sh(&second);
    assert!(refusal.stderr.contains("cannot listen on 0.0.0.0:5353"), "{refusal:?}");
}

//! Backends by DNS name, in a running daemon.

use lb_tests::{Signal, Site, Status};

use crate::name_server::NameServer;

#[test]
fn members_follow_dns_and_a_restart_needs_no_answer() {
    let site = Site::builder().backends(3).build();
    let lb = site.balancer();
    let runtime = lb.run(|| tokio::runtime::Runtime::new().unwrap());
    let names = lb.run(|| runtime.block_on(NameServer::start()));
    let config = site
        .config(&[], "", "check = { type = \"none\" }")
        .replace("backends = []", "backends = [\"web.test\"]")
        .replace("[node]", &format!("[node]\nresolvers = [\"{}\"]", names.address));
    let is_warned = |status: &Status| status.0["pools"][0]["warnings"][0].is_string();
    let mut daemon = lb.start_balancer(&config);
    assert!(is_warned(&lb.status()));

    names.serve(&["web.test A 10.0.1.101", "web.test A 10.0.1.102"]);
    lb.lodestone("backend enable web web.test --wait");
    assert_eq!(lb.status().backend("web", "10.0.1.101").unwrap()["name"], "web.test");
    lb.lodestone("backend drain web 10.0.1.102 --wait");

    names.serve(&["web.test A 10.0.1.102", "web.test A 10.0.1.103"]);
    lb.wait_for_status("the member that left is gone", |status| {
        status.backend("web", "10.0.1.101").is_none()
    });
    names.serve(&[]);
    lb.wait_for_status("the failing name is reported", is_warned);

    daemon.stop(Signal::SIGTERM);
    let _daemon = lb.start_balancer(&config);
    lb.wait_for_state("web", "10.0.1.103", "up");
    lb.wait_for_state("web", "10.0.1.102", "drained");
    lb.lodestone("backend remove web web.test --wait");
    assert_eq!(lb.status().0["pools"][0]["backends"].as_array().unwrap().len(), 0);
}

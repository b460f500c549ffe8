//! Restart, upgrade and more than one balancer, with real traffic and real routing daemons.

mod failover;
mod formats;
mod pins;
mod print;
mod restart;
mod upgrade;

use lb_tests::assert_fails;

const B1: &str = "10.0.1.101";
const B2: &str = "10.0.1.102";
const B3: &str = "10.0.1.103";

fn with_max_flows(config: &str, max_flows: u32) -> String {
    assert!(config.contains("max_flows = 100000"));
    config.replace("max_flows = 100000", &format!("max_flows = {max_flows}"))
}

//! keepalived on a balancer, with the config that Lodestone prints.

use std::{fs, path::PathBuf};

use super::make_private_folders;
use crate::{Host, Process, lodestone_binary};

pub struct Keepalived {
    pub process: Process,
    answers: PathBuf,
}

impl Keepalived {
    /// Holds the VIPs of the balancer's `lodestone.toml`. `flags` go to `lodestone print`.
    pub fn start(balancer: &Host, flags: &str) -> Self {
        make_private_folders(balancer);
        // keepalived runs only what root alone can change, which the build folder need not be.
        let answers = balancer.write("answers", "");
        let script = format!(
            "#!/bin/sh\n'{}' \"$@\" >/dev/null\nanswer=$?\necho $answer >>'{}'\nexit $answer\n",
            lodestone_binary().display(),
            answers.display()
        );
        balancer.write("script", script);
        balancer.sh("install script /run/lodestone");
        let print = "print keepalived --config lodestone.toml --vrid 76 --program /run/lodestone";
        let config =
            balancer.write("keepalived.conf", balancer.lodestone(&format!("{print} {flags}")));
        let command = format!("keepalived --vrrp --no-syslog -l -n -f {}", config.display());
        balancer.sh(&format!("{command} --config-test"));
        Self { process: balancer.spawn_sh("keepalived", &command), answers }
    }

    /// Whether the balancer was ready, for each time that keepalived has asked.
    pub fn answers(&self) -> Vec<bool> {
        let answers = fs::read_to_string(&self.answers).expect("the host's folder is readable");
        answers.lines().map(|code| code == "0").collect()
    }
}

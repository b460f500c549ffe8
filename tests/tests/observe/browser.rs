//! Headless Chromium, driven by its DevTools protocol over a pair of pipes.

use std::{
    fs::File,
    io::{BufRead, BufReader, Write},
    sync::mpsc,
    thread,
};

use lb_tests::{DEADLINE, Host, Process, wait_for};
use serde_json::{Value, json};

const FLAGS: &str = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync \
    --disable-background-networking --disable-component-update --disable-extensions \
    --disable-dev-shm-usage --no-proxy-server --remote-debugging-pipe \
    --host-resolver-rules='MAP * ~NOTFOUND, EXCLUDE 127.0.0.1'";

pub struct Browser {
    /// Uncaught exceptions, and what the console shows, such as breaches of the page's policy.
    pub complaints: Vec<Value>,
    commands: File,
    messages: mpsc::Receiver<Value>,
    session: Value,
    calls: u64,
    _process: Process,
}

impl Browser {
    pub fn open(host: &Host, url: &str) -> Self {
        let dir = host.dir().display();
        host.sh(&format!("mkfifo {dir}/commands {dir}/messages"));
        // Chromium does not start as root with its sandbox.
        let sandbox = if nix::unistd::geteuid().is_root() { "--no-sandbox" } else { "" };
        let process = host.spawn_sh(
            "chromium",
            &format!(
                "env HOME={dir} TMPDIR={dir} chromium {FLAGS} {sandbox} \
                 --user-data-dir={dir}/profile 3<{dir}/commands 4>{dir}/messages"
            ),
        );
        let commands = File::options().read(true).write(true).open(host.dir().join("commands"));
        let (pipe, (sender, messages)) = (host.dir().join("messages"), mpsc::channel());
        thread::spawn(move || {
            let messages = BufReader::new(File::open(pipe).unwrap()).split(0).map_while(Result::ok);
            messages
                .map_while(|it| serde_json::from_slice(&it).ok())
                .try_for_each(|it| sender.send(it))
        });
        let mut browser = Self {
            complaints: Vec::new(),
            commands: commands.unwrap(),
            messages,
            session: Value::Null,
            calls: 0,
            _process: process,
        };
        let tab = browser.call("Target.createTarget", json!({ "url": "about:blank" }));
        let attach = json!({ "targetId": tab["targetId"], "flatten": true });
        browser.session = browser.call("Target.attachToTarget", attach)["sessionId"].take();
        browser.call("Runtime.enable", json!({}));
        browser.call("Log.enable", json!({}));
        browser.call("Page.navigate", json!({ "url": url }));
        browser
    }

    pub fn evaluate(&mut self, script: &str) -> Value {
        let parameters = json!({ "expression": script, "returnByValue": true });
        self.call("Runtime.evaluate", parameters)["result"]["value"].take()
    }

    /// The text of each visible element that matches.
    pub fn texts(&mut self, selector: &str) -> Vec<String> {
        let all = format!("[...document.querySelectorAll({selector:?})]");
        let texts = self
            .evaluate(&format!("{all}.filter(it => it.checkVisibility()).map(it => it.innerText)"));
        serde_json::from_value(texts).unwrap_or_default()
    }

    #[track_caller]
    pub fn wait_for_text(&mut self, selector: &str, text: &str) -> String {
        let what = format!("{selector} shows {text:?}");
        wait_for(&what, || self.texts(selector).into_iter().find(|it| it.contains(text)))
    }

    pub fn call(&mut self, method: &str, parameters: Value) -> Value {
        self.calls += 1;
        let mut command = json!({ "id": self.calls, "method": method, "params": parameters });
        if !self.session.is_null() {
            command["sessionId"] = self.session.clone();
        }
        self.commands.write_all(format!("{command}\0").as_bytes()).unwrap();
        loop {
            let mut message: Value =
                self.messages.recv_timeout(2 * DEADLINE).expect("chromium answers");
            if message["id"] == self.calls {
                return message["result"].take();
            }
            if message["method"] == "Runtime.exceptionThrown"
                || message["method"] == "Log.entryAdded"
            {
                self.complaints.push(message);
            }
        }
    }
}

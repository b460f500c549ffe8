//! The agent's Unix socket, by which `lodestone upgrade` reaches it.
//!
//! The agent greets each caller with a line of JSON. A caller that then sends `upgrade` gets a
//! second line, with the outcome. The caller is usually of a later release, so this must last.

use std::{
    io,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{UnixListener, UnixStream},
    time::{sleep, timeout},
};
use tracing::error;

use crate::daemon::Installed;

const UPGRADE: &[u8; 8] = b"upgrade\n";
/// Callers are served in turn, so a silent one must not hold up the next.
const REQUEST_TIME: Duration = Duration::from_secs(10);
/// Longer than an upgrade's checks may take.
const ANSWER_TIME: Duration = Duration::from_secs(60);
const ACCEPT_PAUSE: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Greeting {
    pub version: String,
    pub started: SystemTime,
    /// Why the last upgrade led back to this binary.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failed_upgrade: Option<String>,
}

/// A connection to a running agent.
pub struct Caller {
    pub greeting: Greeting,
    stream: BufReader<UnixStream>,
}

/// The binary that takes over, or why none does.
type Outcome = Result<String, String>;

/// It lies beside the daemon's, since one host may run both.
pub fn socket_beside(daemons: &Path) -> PathBuf {
    daemons.with_file_name(format!("agent-{}", daemons.file_name().unwrap_or_default().display()))
}

impl Caller {
    /// `None` if no agent listens.
    pub async fn connect(socket: &Path) -> Result<Option<Self>> {
        use io::ErrorKind::{ConnectionRefused, NotFound};
        let mut stream = match UnixStream::connect(socket).await {
            Err(error) if matches!(error.kind(), NotFound | ConnectionRefused) => return Ok(None),
            other => BufReader::new(other.with_context(|| {
                format!("cannot reach the agent at {}, which needs root", socket.display())
            })?),
        };
        Ok(Some(Self { greeting: receive(&mut stream).await?, stream }))
    }

    /// Returns the path of the new binary, once that has passed its checks.
    pub async fn upgrade(mut self) -> Result<String> {
        self.stream.write_all(UPGRADE).await.context("lost the agent")?;
        receive::<Outcome>(&mut self.stream).await?.map_err(|refusal| anyhow!(refusal))
    }
}

/// Returns when a caller has asked for an upgrade, and the installed binary can take over.
pub(super) async fn await_upgrade(listener: UnixListener, installed: &Installed) {
    let greeting = Greeting {
        version: env!("CARGO_PKG_VERSION").into(),
        started: SystemTime::now(),
        failed_upgrade: Installed::failed_upgrade(),
    };
    loop {
        let Ok((mut stream, _)) = listener.accept().await else {
            sleep(ACCEPT_PAUSE).await;
            continue;
        };
        if !matches!(timeout(REQUEST_TIME, greet(&mut stream, &greeting)).await, Ok(Ok(()))) {
            continue;
        }
        let outcome: Outcome = (installed.preflight().await)
            .map(|()| installed.path().display().to_string())
            .map_err(|error| format!("not upgraded, and the agent runs on: {error:#}"));
        // A caller that has left still wanted it.
        let _ = send(&mut stream, &outcome).await;
        match outcome {
            Ok(_) => return,
            Err(refusal) => error!("{refusal}"),
        }
    }
}

/// Succeeds if the caller asks for an upgrade.
async fn greet(stream: &mut UnixStream, greeting: &Greeting) -> Result<()> {
    send(stream, greeting).await?;
    let mut request = [0; UPGRADE.len()];
    stream.read_exact(&mut request).await?;
    ensure!(request == *UPGRADE, "an unknown request");
    Ok(())
}

async fn send(stream: &mut UnixStream, message: &impl Serialize) -> Result<()> {
    Ok(stream.write_all((serde_json::to_string(message)? + "\n").as_bytes()).await?)
}

async fn receive<T: DeserializeOwned>(stream: &mut BufReader<UnixStream>) -> Result<T> {
    let mut line = String::new();
    let read = timeout(ANSWER_TIME, stream.read_line(&mut line)).await;
    let length = read.context("the agent did not answer; its log may say why")?;
    ensure!(length.is_ok_and(|length| length > 0), "lost the agent before it answered");
    serde_json::from_str(&line).context("cannot read the agent's answer")
}

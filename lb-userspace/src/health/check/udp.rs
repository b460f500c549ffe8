//! The `udp` check. Most applications ignore an empty datagram, so an echo request follows
//! it, to tell a quiet application from a silent host.

use std::{io::ErrorKind, time::Duration};

use tokio::time::{Instant, sleep_until};

use super::{Attempt, Failure, Pass, ping};

/// How far a "port unreachable" may lag behind the echo reply.
const LAG: Duration = Duration::from_millis(50);
/// Linux sends a peer one "port unreachable" a second, so for a while after one,
/// silence does not mean that the port has opened.
const REFUSAL_HOLDS: Duration = Duration::from_millis(2500);

pub async fn check(attempt: &Attempt<'_>, refused: &mut Option<Instant>) -> Result<Pass, Failure> {
    let closed = || Err(Failure::Wrong("port closed".into()));
    let socket = attempt.udp()?;
    socket.send(&[]).await?;
    let quiet = async {
        let pass = ping::check(attempt).await?;
        sleep_until(attempt.deadline().min(Instant::now() + LAG)).await;
        Ok::<_, Failure>(pass)
    };
    let mut reply = [0; 1];
    tokio::select! {
        biased;
        reply = socket.recv(&mut reply) => match reply {
            Ok(_) => Ok(attempt.pass()),
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => {
                *refused = Some(Instant::now());
                closed()
            }
            Err(error) => Err(error.into()),
        },
        pass = quiet => match (pass?, refused) {
            (_, Some(refused)) if refused.elapsed() < REFUSAL_HOLDS => closed(),
            (pass, _) => Ok(pass),
        },
    }
}

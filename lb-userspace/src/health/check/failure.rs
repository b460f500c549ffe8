//! Says whose fault an error is, and puts it in a few words.

use std::{
    error::Error,
    io::{self, ErrorKind},
    iter::successors,
};

use crate::tls;

#[derive(Debug)]
pub enum Failure {
    /// The backend answered, but not as it should.
    Wrong(String),
    /// The network says that the backend cannot be reached.
    Unreachable(String),
    /// This host could not send the probe.
    Own(String),
}

pub const REFUSED: &str = "connection refused";

impl Failure {
    /// For an error that came before anything was sent.
    pub fn own(error: io::Error) -> Self {
        Self::Own(describe(&error))
    }

    pub fn of_route(error: io::Error) -> Self {
        match error.kind() {
            ErrorKind::HostUnreachable | ErrorKind::NetworkUnreachable => error.into(),
            _ => Self::own(error),
        }
    }

    /// For an error of a protocol library, on a connection that stands.
    pub fn of_protocol(protocol: &str, error: &(dyn Error + 'static)) -> Self {
        let cause = successors(Some(error), |&error| error.source()).last().unwrap_or(error);
        Self::Wrong(match cause.downcast_ref::<io::Error>() {
            Some(error) => describe(error),
            None => format!("{protocol}: {cause}"),
        })
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        use libc::{EADDRINUSE, EADDRNOTAVAIL, EAGAIN, EMFILE, ENFILE, ENOBUFS, ENOMEM, ENOSPC};

        let reason = describe(&error);
        match (error.raw_os_error(), error.kind()) {
            (Some(EMFILE | ENFILE | ENOMEM | ENOBUFS | ENOSPC), _) => Self::Own(reason),
            // No free port, or no source address.
            (Some(EADDRINUSE | EADDRNOTAVAIL | EAGAIN), _) => Self::Own(reason),
            (_, ErrorKind::ConnectionRefused | ErrorKind::ConnectionReset) => Self::Wrong(reason),
            _ => Self::Unreachable(reason),
        }
    }
}

fn describe(error: &io::Error) -> String {
    if let Some(error) = error.get_ref().and_then(|inner| inner.downcast_ref::<rustls::Error>()) {
        return tls::describe(error, "host");
    }
    match (error.raw_os_error(), error.kind()) {
        (_, ErrorKind::ConnectionRefused) => REFUSED.into(),
        (_, ErrorKind::ConnectionReset | ErrorKind::BrokenPipe) => "connection reset".into(),
        (_, ErrorKind::UnexpectedEof) => "connection closed early".into(),
        (Some(code), _) => nix::errno::Errno::from_raw(code).desc().to_lowercase(),
        (None, _) => error.to_string(),
    }
}

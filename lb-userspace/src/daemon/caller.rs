//! Who asked for a change.

use std::fmt;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Caller {
    /// The user at the other end of the Unix socket: a name, or else a number.
    User(String),
    /// The name in a TCP client's certificate.
    Certificate(String),
    /// A signal, whose sender is not known.
    Signal,
    /// Another member of the fleet, and its own caller, as it put them.
    Fleet(String),
}

impl fmt::Display for Caller {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::User(name) => write!(f, "user {name}"),
            Self::Certificate(name) => write!(f, "certificate {name}"),
            Self::Signal => f.write_str("signal"),
            Self::Fleet(caller) => f.write_str(caller),
        }
    }
}

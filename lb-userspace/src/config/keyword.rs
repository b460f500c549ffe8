//! Settings that are one word out of a fixed list.

use std::{fmt, mem::discriminant, str::FromStr};

use super::{
    model::*,
    problem::{Problem, choose, quote},
};

pub trait Keyword: Copy + 'static {
    /// What the setting is called in an error.
    const WHAT: &str;
    const WORDS: &[(&str, Self)];

    fn name(self) -> &'static str {
        let word = Self::WORDS.iter().find(|(_, value)| discriminant(value) == discriminant(&self));
        word.expect("every variant has a word").0
    }

    /// Ignores letter case and outer spaces, and takes `_` for `-`.
    fn from_name(text: &str) -> Result<Self, Problem> {
        let word = text.trim().to_ascii_lowercase().replace(['_', ' '], "-");
        match Self::WORDS.iter().find(|(name, _)| *name == word) {
            Some((_, value)) => Ok(*value),
            None => Err(Problem::new(
                format!("unknown {} {}", Self::WHAT, quote(text)),
                choose(&word, Self::WORDS.iter().map(|(name, _)| *name)),
            )),
        }
    }
}

impl Keyword for Forward {
    const WHAT: &str = "forwarding mode";
    const WORDS: &[(&str, Self)] = &[
        ("gue", Self::Gue),
        ("ipip", Self::Ipip),
        ("fou", Self::Fou),
        ("gre", Self::Gre),
        ("l2", Self::L2),
        ("nat", Self::Nat),
    ];
}

/// Implements `Keyword`, and `Display` and `FromStr` through it.
macro_rules! keyword {
    ($type:ty, $what:literal, $($word:literal => $value:expr),+ $(,)?) => {
        impl Keyword for $type {
            const WHAT: &str = $what;
            const WORDS: &[(&str, Self)] = &[$(($word, $value)),+];
        }

        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.pad(self.name())
            }
        }

        impl FromStr for $type {
            type Err = Problem;

            fn from_str(text: &str) -> Result<Self, Problem> {
                Self::from_name(text)
            }
        }
    };
}

keyword!(XdpMode, "XDP mode", "native" => Self::Native, "generic" => Self::Generic);
keyword!(Protocol, "protocol", "tcp" => Self::Tcp, "udp" => Self::Udp);
keyword!(AllDown, "action", "fail-open" => Self::FailOpen, "drop" => Self::Drop);
keyword!(Announce, "announcement",
    "none" => Self::None,
    "address" => Self::Address,
    "route" => Self::Route,
);
keyword!(Affinity, "affinity",
    "flow" => Self::Flow,
    "source" => Self::Source { timeout: Self::DEFAULT_TIMEOUT },
    "quic" => Self::Quic,
);
keyword!(Scheduler, "scheduler",
    "maglev" => Self::Maglev,
    "ring" => Self::Ring { virtual_nodes: Self::DEFAULT_VIRTUAL_NODES },
    "round-robin" => Self::RoundRobin,
    "random" => Self::Random,
    "least-connections" => Self::LeastConnections,
    "least-latency" => Self::LeastLatency,
);

//! What a daemon last observed, which its successor believes until it knows better.

use std::{collections::BTreeMap, time::SystemTime};

use serde::{Deserialize, Serialize};

use crate::{
    config::{Answers, Endpoint},
    pool::KnownHealth,
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Memory {
    /// Members, and removed backends that are still finishing. Memory lags behind the
    /// state, so any endpoint here that is no longer a member counts as the latter.
    pub pools: BTreeMap<String, BTreeMap<Endpoint, Remembered>>,
    pub answers: Answers,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Remembered {
    /// `None` until a check has decided.
    pub health: Option<KnownHealth>,
    /// When the wait for a removed backend's flows ends.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub removal_deadline: Option<SystemTime>,
}

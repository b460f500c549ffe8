//! Turns the fields of requests into the library's types, and refusals into status codes.

use tonic::Status;

use super::proto;
use crate::{
    config::{self, Backend, BackendAddress, Problem, limits},
    daemon::{Refusal, Selection},
};

pub fn selection(pool: String, address: &str, all_pools: bool) -> Result<Selection, Status> {
    let pool = match (all_pools, pool.is_empty()) {
        (true, true) => None,
        (true, false) => return Err(Status::invalid_argument("give pool or all_pools, not both")),
        (false, _) => Some(self::pool(pool)?),
    };
    Ok(Selection { pool, address: address.parse().map_err(invalid("address"))? })
}

pub fn pool(name: String) -> Result<String, Status> {
    match name.len() {
        0 => Err(Status::invalid_argument("pool: missing; name one that the config has")),
        1..=limits::NAME_LENGTH => Ok(name),
        _ => Err(Status::invalid_argument("pool: too long to be a pool's name")),
    }
}

pub fn quic_id(hex: Option<&str>) -> Result<Option<Vec<u8>>, Status> {
    hex.map(config::parse_quic_id).transpose().map_err(invalid("quic_id"))
}

pub fn backends(request: &proto::SetBackendsRequest) -> Result<Vec<Backend>, Status> {
    if request.backends.is_empty() && !request.allow_empty {
        let message = "backends: none given; to empty the pool, set allow_empty";
        return Err(Status::invalid_argument(message));
    }
    let convert = |(index, given): (usize, &proto::Backend)| {
        let address: BackendAddress =
            given.address.parse().map_err(invalid(&format!("backends[{index}].address")))?;
        let default = Backend::new(address);
        Ok(Backend {
            weight: given.weight.unwrap_or(default.weight),
            backup: given.backup,
            quic_id: quic_id(given.quic_id.as_deref())?,
            ..default
        })
    };
    request.backends.iter().enumerate().map(convert).collect()
}

/// proto3 leaves a string out by leaving it empty.
pub fn optional(text: &str) -> Option<&str> {
    Some(text).filter(|text| !text.is_empty())
}

impl From<Refusal> for Status {
    fn from(refusal: Refusal) -> Self {
        // The message travels in a header, and clients drop a reply whose headers are large.
        const LONGEST: usize = 2000;
        let mut message = refusal.to_string();
        message.truncate(message.floor_char_boundary(LONGEST));
        match refusal {
            Refusal::Invalid(_) => Self::invalid_argument(message),
            Refusal::NotFound(_) => Self::not_found(message),
            Refusal::NotNow(_) => Self::failed_precondition(message),
            Refusal::Unavailable(_) => Self::unavailable(message),
            Refusal::Failed(_) => Self::internal(message),
        }
    }
}

fn invalid(field: &str) -> impl FnOnce(Problem) -> Status {
    move |problem| Status::invalid_argument(format!("{field}: {problem}"))
}

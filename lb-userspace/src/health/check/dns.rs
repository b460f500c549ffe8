//! The `dns` check: one query for an A record, over UDP.

use hickory_proto::{
    ProtoError,
    op::{Edns, Message, MessageType, Query, ResponseCode},
    rr::{Name, RData, RecordType},
};

use super::{Attempt, Failure, Pass};

const MAX_REPLY: u16 = 1232;

pub async fn check(
    attempt: &Attempt<'_>,
    name: &str,
    expect: Option<&str>,
) -> Result<Pass, Failure> {
    let (id, query) =
        query(name).map_err(|error| Failure::Own(format!("query {name:?}: {error}")))?;
    let socket = attempt.udp()?;
    socket.send(&query).await?;

    let mut datagram = vec![0; MAX_REPLY.into()];
    let length = loop {
        let length = socket.recv(&mut datagram).await?;
        if datagram[..length].starts_with(&id.to_be_bytes()) {
            break length;
        }
    };
    let reply = Message::from_vec(&datagram[..length])
        .ok()
        .filter(|reply| reply.message_type == MessageType::Response)
        .ok_or_else(|| Failure::Wrong("the reply is not DNS".into()))?;
    if reply.response_code != ResponseCode::NoError {
        let code = reply.response_code.to_str().to_lowercase();
        return Err(Failure::Wrong(format!("DNS: {code}")));
    }
    match expect {
        Some(expect) if !reply.answers.iter().any(|record| holds(&record.data, expect)) => {
            Err(Failure::Wrong(format!("the answer lacks {expect:?}")))
        }
        _ => Ok(attempt.pass()),
    }
}

fn query(name: &str) -> Result<(u16, Vec<u8>), ProtoError> {
    let mut name = Name::from_utf8(name)?;
    name.set_fqdn(true);
    let mut edns = Edns::new();
    edns.set_max_payload(MAX_REPLY);
    let mut message = Message::query();
    message.metadata.recursion_desired = true;
    message.add_query(Query::query(name, RecordType::A)).set_edns(edns);
    Ok((message.id, message.to_vec()?))
}

/// A whole address must match whole: 10.0.0.1 is not found in 10.0.0.12.
fn holds(data: &RData, expect: &str) -> bool {
    match expect.parse() {
        Ok(address) => data.ip_addr() == Some(address),
        Err(_) => data.to_string().to_lowercase().contains(&expect.to_lowercase()),
    }
}

//! A DNS server whose records and failures a test sets.

use std::{
    net::SocketAddr,
    sync::{Arc, Mutex},
};

use hickory_proto::{
    op::{Message, ResponseCode},
    rr::{
        Name, RData, Record, RecordType,
        rdata::{A, AAAA, SRV},
    },
};
use tokio::net::UdpSocket;

pub struct NameServer {
    pub address: SocketAddr,
    zone: Arc<Mutex<Zone>>,
}

struct Zone {
    records: Vec<Record>,
    failure: fn(RecordType) -> Option<ResponseCode>,
}

impl NameServer {
    /// It runs until its runtime ends.
    pub async fn start() -> Self {
        Self::start_at(([127, 0, 0, 1], 0).into()).await
    }

    pub async fn start_at(address: SocketAddr) -> Self {
        let socket = UdpSocket::bind(address).await.unwrap();
        let zone = Arc::new(Mutex::new(Zone { records: Vec::new(), failure: |_| None }));
        let server = Self { address: socket.local_addr().unwrap(), zone: zone.clone() };
        tokio::spawn(async move {
            let mut query = [0; 1500];
            while let Ok((length, client)) = socket.recv_from(&mut query).await {
                let reply =
                    zone.lock().unwrap().answer(Message::from_vec(&query[..length]).unwrap());
                socket.send_to(&reply.to_vec().unwrap(), client).await.unwrap();
            }
        });
        server
    }

    /// Replaces the records, each written as in a zone file, with no class and a TTL of 1 s.
    pub fn serve(&self, records: &[&str]) {
        self.zone.lock().unwrap().records = records.iter().map(|line| record(line)).collect();
    }

    pub fn fail(&self, failure: fn(RecordType) -> Option<ResponseCode>) {
        self.zone.lock().unwrap().failure = failure;
    }
}

impl Zone {
    fn answer(&self, request: Message) -> Message {
        let query = request.queries[0].clone();
        let mut reply = Message::response(request.id, request.op_code);
        let named: Vec<_> =
            self.records.iter().filter(|record| record.name == query.name).collect();
        match (self.failure)(query.query_type) {
            Some(code) => reply.metadata.response_code = code,
            None if named.is_empty() => reply.metadata.response_code = ResponseCode::NXDomain,
            None => {
                let typed = named.into_iter().filter(|it| it.record_type() == query.query_type);
                reply.add_answers(typed.cloned());
            }
        }
        reply.add_query(query);
        reply
    }
}

fn record(line: &str) -> Record {
    let name = |text: &str| Name::from_ascii(format!("{}.", text.trim_end_matches('.'))).unwrap();
    let words: Vec<_> = line.split(' ').collect();
    let data = match words[1..] {
        ["A", ip] => RData::A(A(ip.parse().unwrap())),
        ["AAAA", ip] => RData::AAAA(AAAA(ip.parse().unwrap())),
        ["SRV", priority, weight, port, target] => {
            let [priority, weight, port] = [priority, weight, port].map(|it| it.parse().unwrap());
            RData::SRV(SRV::new(priority, weight, port, name(target)))
        }
        _ => panic!("not a record: {line}"),
    };
    Record::from_rdata(name(words[0]), 1, data)
}

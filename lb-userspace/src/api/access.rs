//! Who is calling, and what they may do.

use nix::unistd::User;
use rustls::pki_types::CertificateDer;
use tokio::task::spawn_blocking;
use tonic::{Request, Status, codegen::http, transport::server::UdsConnectInfo};
use yasna::{ASN1Result, BERReader};

use super::proto::balancer_server::SERVICE_NAME;
use crate::daemon::Caller;

/// A certificate with this organizational unit in its subject may change things.
const ADMIN_UNIT: &str = "lodestone-admin";

/// Any call that is not listed needs an admin.
const READ_ONLY: &[&str] =
    &["GetStatus", "GetReadiness", "Events", "WaitIdle", "Explain", "Examine", "Watch", "Pick"];
const READ_ONLY_SERVICES: &[&str] = &[
    "grpc.health.v1.Health",
    "grpc.reflection.v1.ServerReflection",
    "grpc.reflection.v1alpha.ServerReflection",
];

const COMMON_NAME: [u64; 4] = [2, 5, 4, 3];
const ORGANIZATIONAL_UNIT: [u64; 4] = [2, 5, 4, 11];

/// A TCP client, as its verified certificate describes it.
#[derive(Clone, Debug)]
pub struct Peer {
    pub name: String,
    is_admin: bool,
}

impl Peer {
    pub fn new(certificate: &CertificateDer) -> Result<Self, webpki::Error> {
        let certificate = webpki::EndEntityCert::try_from(certificate)?;
        let subject = attributes(certificate.subject()).map_err(|_| webpki::Error::BadDer)?;
        let values =
            |kind: [u64; 4]| subject.iter().filter(move |it| it.0 == kind).map(|it| it.1.as_str());
        let mut names = values(COMMON_NAME)
            .chain(certificate.valid_dns_names())
            .chain(certificate.valid_uri_names());
        Ok(Self {
            name: names.next().unwrap_or("without a name").into(),
            is_admin: values(ORGANIZATIONAL_UNIT).any(|unit| unit == ADMIN_UNIT),
        })
    }
}

/// Judges a call over TCP, before its message is read.
pub fn admit<B>(request: &http::Request<B>) -> Result<(), Status> {
    let peer = request.extensions().get::<Peer>().ok_or_else(unknown)?;
    let path = request.uri().path().strip_prefix('/').and_then(|path| path.split_once('/'));
    let is_read_only = path.is_some_and(|(service, call)| {
        READ_ONLY_SERVICES.contains(&service)
            || service == SERVICE_NAME && READ_ONLY.contains(&call)
    });
    if is_read_only || peer.is_admin {
        return Ok(());
    }
    Err(Status::permission_denied(format!(
        "the certificate {:?} is read-only; use one whose subject has OU={ADMIN_UNIT}",
        peer.name
    )))
}

/// Parts a request into its sender and its message.
pub async fn signed<M>(request: Request<M>) -> Result<(Caller, M), Status> {
    if let Some(peer) = request.extensions().get::<Peer>() {
        return Ok((Caller::Certificate(peer.name.clone()), request.into_inner()));
    }
    let credentials = request.extensions().get::<UdsConnectInfo>().and_then(|it| it.peer_cred);
    let uid = credentials.ok_or_else(unknown)?.uid();
    // The look-up may ask a directory server.
    let user = spawn_blocking(move || User::from_uid(uid.into()).ok()?).await.ok().flatten();
    let name = user.map_or_else(|| uid.to_string(), |user| user.name);
    Ok((Caller::User(name), request.into_inner()))
}

fn unknown() -> Status {
    Status::unauthenticated("the caller is unknown")
}

/// The kinds and values of a subject's attributes that are text (RFC 5280, 4.1.2.4).
fn attributes(subject: &[u8]) -> ASN1Result<Vec<(Vec<u64>, String)>> {
    let attribute = |reader: BERReader| {
        reader.read_sequence(|reader| {
            let (kind, value) = (reader.next().read_oid()?, reader.next().read_tagged_der()?);
            Ok(value.as_str().map(|text| (kind.components().clone(), text.to_owned())))
        })
    };
    let sequence = yasna::construct_der(|it| it.write_sequence(|it| it.next().write_der(subject)));
    let sets = yasna::parse_ber(&sequence, |it| {
        it.collect_sequence_of(|it| it.collect_set_of(attribute))
    })?;
    Ok(sets.into_iter().flatten().flatten().collect())
}

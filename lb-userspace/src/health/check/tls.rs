//! The roots that `https` and `grpc` checks trust, and words for TLS errors.

use std::{
    collections::HashMap,
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use rustls::{
    CertificateError, ClientConfig, Error, RootCertStore,
    client::Resumption,
    pki_types::{CertificateDer, pem::PemObject},
};
use tokio::{sync::Mutex, task::spawn_blocking};

use crate::config::Tls;

/// Roots are read again after this long, so a replaced file needs no reload.
const KEEP: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Roots(Mutex<HashMap<Tls, (Instant, ClientConfig)>>);

impl Roots {
    pub async fn client_config(&self, tls: &Tls) -> Result<ClientConfig, String> {
        let mut cache = self.0.lock().await;
        if let Some((_, config)) = cache.get(tls).filter(|(read, _)| read.elapsed() < KEEP) {
            return Ok(config.clone());
        }
        cache.retain(|_, (read, _)| read.elapsed() < KEEP);
        let ca = tls.ca.clone();
        let reading = spawn_blocking(move || client_config(ca.as_deref()));
        let config = reading.await.map_err(|error| error.to_string())??;
        cache.insert(tls.clone(), (Instant::now(), config.clone()));
        Ok(config)
    }
}

pub fn describe(error: &Error) -> String {
    use CertificateError::*;

    match error {
        Error::InvalidCertificate(error) => match error {
            UnknownIssuer | BadSignature => "certificate from an unknown issuer; set `ca`".into(),
            Expired | ExpiredContext { .. } => "certificate expired".into(),
            NotValidYet | NotValidYetContext { .. } => "certificate not valid yet".into(),
            NotValidForNameContext { expected, .. } => {
                format!("certificate is not for {}; set `host`", expected.to_str())
            }
            error => format!("bad certificate: {error}"),
        },
        Error::InvalidMessage(_) => "the reply is not TLS".into(),
        error => format!("TLS: {error}"),
    }
}

fn client_config(ca: Option<&Path>) -> Result<ClientConfig, String> {
    let certificates = match ca {
        Some(path) => CertificateDer::pem_file_iter(path)
            .and_then(Iterator::collect)
            .map_err(|error| format!("cannot read {}: {error}", path.display()))?,
        None => rustls_native_certs::load_native_certs().certs,
    };
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates);
    if roots.is_empty() {
        return Err(match ca {
            Some(path) => format!("{} holds no PEM certificate", path.display()),
            None => "the system has no root certificates; install them, or set `ca`".into(),
        });
    }
    #[expect(
        deprecated,
        reason = "ring lacks post-quantum key exchange, but checks hold no secret"
    )]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let mut config = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .map_err(|error| error.to_string())?
        .with_root_certificates(roots)
        .with_no_client_auth();
    // A resumed session would hide a certificate that has expired since.
    config.resumption = Resumption::disabled();
    Ok(config)
}

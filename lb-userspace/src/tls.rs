//! What every use of TLS shares: the provider, files in PEM, and words for errors.

use std::{path::Path, sync::Arc};

use anyhow::{Result, anyhow, ensure};
use rustls::{
    CertificateError, ClientConfig, Error, RootCertStore,
    crypto::CryptoProvider,
    pki_types::{
        CertificateDer, PrivateKeyDer, ServerName,
        pem::{self, PemObject},
    },
    server::{WebPkiClientVerifier, danger::ClientCertVerifier},
    sign::{CertifiedKey, SingleCertAndKey},
};
use tokio::net::TcpStream;
use tokio_rustls::{TlsConnector, client::TlsStream};

use crate::config::{Server, http::ClientTls};

#[expect(deprecated, reason = "ring lacks post-quantum key exchange, but builds in seconds")]
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// Those in the file `ca`, or else the system's.
pub fn roots(ca: Option<&Path>) -> Result<RootCertStore> {
    let system = || Ok(rustls_native_certs::load_native_certs().certs);
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(ca.map_or_else(system, certificates)?);
    match ca {
        _ if !roots.is_empty() => Ok(roots),
        Some(path) => Err(anyhow!("{} holds no PEM certificate", path.display())),
        None => Err(anyhow!("the system has no root certificates; install them, or set `ca`")),
    }
}

/// A chain, with its own certificate first, and that one's key.
pub fn identity(cert: &Path, key: &Path) -> Result<CertifiedKey> {
    let chain = certificates(cert)?;
    // Other errors may quote the file.
    let private = PrivateKeyDer::from_pem_file(key).map_err(|error| match error {
        pem::Error::Io(error) => anyhow!("cannot read {}: {error}", key.display()),
        _ => anyhow!("{} holds no unencrypted PEM private key", key.display()),
    })?;
    CertifiedKey::from_der(chain, private, &provider()).map_err(|error| {
        let (cert, key) = (cert.display(), key.display());
        match error {
            Error::InconsistentKeys(_) => {
                anyhow!("{key} is not the key of the first certificate in {cert}")
            }
            error => anyhow!("cannot use {cert} with {key}: {error}"),
        }
    })
}

/// Always verifies the server.
pub fn client(settings: &ClientTls) -> Result<ClientConfig> {
    let builder = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots(settings.ca.as_deref())?);
    Ok(match &settings.identity {
        Some(pair) => {
            let identity = SingleCertAndKey::from(identity(&pair.cert, &pair.key)?);
            builder.with_client_cert_resolver(Arc::new(identity))
        }
        None => builder.with_no_client_auth(),
    })
}

/// Lets in only clients whose certificates come from `ca`.
pub fn client_verifier(ca: &Path) -> Result<Arc<dyn ClientCertVerifier>> {
    Ok(WebPkiClientVerifier::builder_with_provider(roots(Some(ca))?.into(), provider()).build()?)
}

pub async fn dial(server: &Server) -> std::io::Result<TcpStream> {
    let tcp = TcpStream::connect((server.host.as_str(), server.port)).await?;
    tcp.set_nodelay(true)?;
    Ok(tcp)
}

/// Starts TLS for gRPC. Reads the certificates anew, so that they can be replaced.
pub async fn secure(
    tcp: TcpStream,
    server: &Server,
    settings: &ClientTls,
    name_key: &str,
) -> Result<TlsStream<TcpStream>> {
    let name = ServerName::try_from(settings.server_name.as_ref().unwrap_or(&server.host).clone())?;
    let connector = TlsConnector::from(Arc::new(client(settings)?));
    connector.with_alpn(vec![b"h2".into()]).connect(name, tcp).await.map_err(|error| {
        match error.get_ref().and_then(|cause| cause.downcast_ref()) {
            Some(cause) => anyhow!(describe(cause, name_key)),
            None => anyhow!("the TLS handshake failed: {error}"),
        }
    })
}

/// `name_key` is the setting that gives the name to expect.
pub fn describe(error: &Error, name_key: &str) -> String {
    use CertificateError::*;

    match error {
        Error::InvalidCertificate(error) => match error {
            UnknownIssuer | BadSignature => "certificate from an unknown issuer; set `ca`".into(),
            Expired | ExpiredContext { .. } => "certificate expired".into(),
            NotValidYet | NotValidYetContext { .. } => "certificate not valid yet".into(),
            NotValidForNameContext { expected, .. } => {
                format!("certificate is not for {}; set `{name_key}`", expected.to_str())
            }
            error => format!("bad certificate: {error}"),
        },
        Error::InvalidMessage(_) => "the reply is not TLS".into(),
        error => format!("TLS: {error}"),
    }
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let certificates: Vec<_> = CertificateDer::pem_file_iter(path)
        .and_then(Iterator::collect)
        .map_err(|error| anyhow!("cannot read {}: {error}", path.display()))?;
    ensure!(!certificates.is_empty(), "{} holds no PEM certificate", path.display());
    Ok(certificates)
}

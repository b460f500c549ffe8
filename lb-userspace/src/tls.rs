//! What every use of TLS shares: the provider, files in PEM, and words for errors.

use std::{path::Path, sync::Arc};

use anyhow::{Result, anyhow, ensure};
use rustls::{
    CertificateError, Error, RootCertStore,
    crypto::CryptoProvider,
    pki_types::{
        CertificateDer, PrivateKeyDer,
        pem::{self, PemObject},
    },
    sign::CertifiedKey,
};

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
#[cfg_attr(not(feature = "proxy"), expect(dead_code))]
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

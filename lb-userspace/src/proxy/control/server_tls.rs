//! TLS towards clients.

use std::{
    collections::HashMap,
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
};

use anyhow::{Context, Result};
use rustls::{
    ServerConfig,
    server::{ClientHello, ProducesTickets, ResolvesServerCert},
    sign::CertifiedKey,
    version::{TLS12, TLS13},
};

use crate::{
    config::http::{ServerTls, TlsVersion},
    tls,
};

#[derive(Debug)]
struct Certificates {
    /// A name may have one for each kind of key.
    by_name: HashMap<String, Vec<Arc<CertifiedKey>>>,
    first: Arc<CertifiedKey>,
}

pub fn config(settings: &ServerTls, tickets: Arc<dyn ProducesTickets>) -> Result<ServerConfig> {
    let versions = match settings.min_version {
        TlsVersion::V1_2 => vec![&TLS13, &TLS12],
        TlsVersion::V1_3 => vec![&TLS13],
    };
    let builder =
        ServerConfig::builder_with_provider(tls::provider()).with_protocol_versions(&versions)?;
    let builder = match &settings.client_ca {
        Some(ca) => builder.with_client_cert_verifier(tls::client_verifier(ca)?),
        None => builder.with_no_client_auth(),
    };
    let mut config = builder.with_cert_resolver(Arc::new(Certificates::load(settings)?));
    config.alpn_protocols = ["h2", "http/1.1", "http/1.0"].map(Vec::from).into();
    config.ticketer = tickets;
    Ok(config)
}

/// Its keys are random, and change every few hours.
pub fn tickets() -> Result<Arc<dyn ProducesTickets>> {
    Ok(rustls::crypto::ring::Ticketer::new()?)
}

/// Stands for the terms on which a client is let in.
pub fn admission(settings: &ServerTls, client_ca: Option<&[u8]>) -> u64 {
    let mut hasher = DefaultHasher::new();
    (settings.min_version as u8, client_ca).hash(&mut hasher);
    hasher.finish()
}

impl Certificates {
    fn load(settings: &ServerTls) -> Result<Self> {
        let (mut by_name, mut first) = (HashMap::<_, Vec<_>>::new(), None);
        for pair in &settings.certificates {
            let identity = Arc::new(tls::identity(&pair.cert, &pair.key)?);
            let parsed = webpki::EndEntityCert::try_from(identity.end_entity_cert()?)
                .with_context(|| format!("cannot use {}", pair.cert.display()))?;
            for name in parsed.valid_dns_names() {
                by_name.entry(name.to_ascii_lowercase()).or_default().push(identity.clone());
            }
            first.get_or_insert_with(|| identity.clone());
        }
        Ok(Self { by_name, first: first.context("there is no certificate")? })
    }
}

impl ResolvesServerCert for Certificates {
    fn resolve(&self, hello: ClientHello) -> Option<Arc<CertifiedKey>> {
        let named = hello.server_name().and_then(|name| {
            let wildcard = || self.by_name.get(&format!("*.{}", name.split_once('.')?.1));
            let mut candidates = self.by_name.get(name).or_else(wildcard)?.iter();
            candidates.find(|it| it.key.choose_scheme(hello.signature_schemes()).is_some())
        });
        Some(named.unwrap_or(&self.first).clone())
    }
}

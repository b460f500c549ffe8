//! The roots that `https` and `grpc` checks trust.

use std::{
    collections::HashMap,
    path::Path,
    time::{Duration, Instant},
};

use rustls::{ClientConfig, client::Resumption};
use tokio::{sync::Mutex, task::spawn_blocking};

use crate::{config::Tls, tls};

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

fn client_config(ca: Option<&Path>) -> Result<ClientConfig, String> {
    let mut config = ClientConfig::builder_with_provider(tls::provider())
        .with_safe_default_protocol_versions()
        .map_err(|error| error.to_string())?
        .with_root_certificates(tls::roots(ca).map_err(|error| error.to_string())?)
        .with_no_client_auth();
    // A resumed session would hide a certificate that has expired since.
    config.resumption = Resumption::disabled();
    Ok(config)
}

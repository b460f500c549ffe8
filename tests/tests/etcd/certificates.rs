//! Certificate authorities, and what they sign.

use std::path::PathBuf;

use lb_tests::Host;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DistinguishedName, DnType, IsCa, KeyPair,
};

pub struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    host: Host,
    pub file: PathBuf,
}

impl Authority {
    /// Keeps its files on `host`, where every host can read them.
    pub fn new(host: &Host, name: &str) -> Self {
        let mut settings = settings(name, None, &[]);
        settings.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let issuer = CertifiedIssuer::self_signed(settings, KeyPair::generate().unwrap()).unwrap();
        Self { file: host.write(&format!("{name}.pem"), issuer.pem()), issuer, host: host.clone() }
    }

    /// Writes `NAME.pem`, with the certificate and its key. `unit` is the subject's OU.
    pub fn sign(&self, name: &str, unit: Option<&str>, hosts: &[&str]) -> PathBuf {
        let key = KeyPair::generate().unwrap();
        let certificate = settings(name, unit, hosts).signed_by(&key, &self.issuer).unwrap();
        self.host.write(&format!("{name}.pem"), certificate.pem() + &key.serialize_pem())
    }
}

fn settings(name: &str, unit: Option<&str>, hosts: &[&str]) -> CertificateParams {
    let hosts: Vec<_> = hosts.iter().map(ToString::to_string).collect();
    let mut settings = CertificateParams::new(hosts).unwrap();
    settings.distinguished_name = DistinguishedName::new();
    settings.distinguished_name.push(DnType::CommonName, name);
    if let Some(unit) = unit {
        settings.distinguished_name.push(DnType::OrganizationalUnitName, unit);
    }
    settings
}

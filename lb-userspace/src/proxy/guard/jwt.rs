//! Checks JSON web tokens.

use anyhow::{Context, Result, ensure};
use hyper::header::HeaderValue;
use jsonwebtoken::{
    Algorithm, AlgorithmFamily, DecodingKey, Validation,
    jwk::{Jwk, PublicKeyUse},
};
use serde::Deserialize;

use super::signatures;
use crate::config::http::{Jwt, JwtKeys};

/// As long as the hash of HS256 (RFC 7518, 3.2).
const SHORTEST_SECRET: usize = 32;

pub struct JwtCheck(Vec<Signer>);

struct Signer {
    id: Option<String>,
    key: DecodingKey,
    /// Takes only the key's own algorithms, so a token cannot pass a public key off as a secret.
    validation: Validation,
}

#[derive(Deserialize)]
struct KeySet {
    keys: Vec<serde_json::Value>,
}

#[derive(Deserialize)]
struct Claims {
    #[serde(default)]
    sub: String,
}

impl JwtCheck {
    pub fn new(settings: &Jwt, file: &[u8]) -> Result<Self> {
        signatures::install();
        let file = file.strip_prefix("\u{feff}".as_bytes()).unwrap_or(file).trim_ascii();
        let signers = match settings.keys {
            JwtKeys::Secret(_) => {
                let length = file.len();
                ensure!(
                    length >= SHORTEST_SECRET,
                    "a secret of {length} bytes could be guessed; use at least {SHORTEST_SECRET}"
                );
                vec![Signer::new(settings, DecodingKey::from_secret(file)?)]
            }
            JwtKeys::Public(_) if file.starts_with(b"{") => {
                let set: KeySet = serde_json::from_slice(file).ok().context("it is no JWK set")?;
                // A set may hold keys of kinds that are not for us (RFC 7517, 5).
                let keys = set.keys.into_iter().filter_map(|key| serde_json::from_value(key).ok());
                keys.filter_map(|key| Signer::from_jwk(settings, key)).collect()
            }
            JwtKeys::Public(_) => {
                let readers =
                    [DecodingKey::from_rsa_pem, DecodingKey::from_ec_pem, DecodingKey::from_ed_pem];
                let is_public = file.windows(10).any(|words| words == b"PUBLIC KEY");
                let key = readers.iter().find_map(|read| read(file).ok()).filter(|_| is_public);
                Vec::from_iter(key.map(|key| Signer::new(settings, key)))
            }
        };
        ensure!(!signers.is_empty(), "it holds no public key; give a JWK set, or one key in PEM");
        Ok(Self(signers))
    }

    /// The subject of a valid token; empty if it has none.
    pub fn user(&self, token: &[u8]) -> Option<HeaderValue> {
        let header = jsonwebtoken::decode_header(token).ok().filter(|it| it.crit.is_none())?;
        let is_named = |signer: &&Signer| match (&signer.id, &header.kid) {
            (Some(id), Some(wanted)) => id == wanted,
            _ => true,
        };
        let token = self.0.iter().filter(is_named).find_map(|signer| {
            jsonwebtoken::decode::<Claims>(token, &signer.key, &signer.validation).ok()
        })?;
        token.claims.sub.try_into().ok()
    }
}

impl Signer {
    fn new(Jwt { issuer, audience, .. }: &Jwt, key: DecodingKey) -> Self {
        let mut validation = Validation::new_for_family(key.family());
        validation.validate_nbf = true;
        if let Some(issuer) = issuer {
            validation.set_issuer(&[issuer]);
            validation.required_spec_claims.insert("iss".into());
        }
        if let Some(audience) = audience {
            validation.set_audience(&[audience]);
            validation.required_spec_claims.insert("aud".into());
        }
        Self { id: None, key, validation }
    }

    fn from_jwk(settings: &Jwt, jwk: Jwk) -> Option<Self> {
        let key = DecodingKey::from_jwk(&jwk).ok()?;
        let signs = jwk.common.public_key_use.is_none_or(|it| it == PublicKeyUse::Signature);
        if !signs || key.family() == AlgorithmFamily::Hmac {
            return None;
        }
        let mut signer = Self { id: jwk.common.key_id, ..Self::new(settings, key) };
        if let Some(named) = jwk.common.key_algorithm {
            let named: Algorithm = named.to_string().parse().ok()?;
            signer.validation.algorithms.retain(|algorithm| *algorithm == named);
        }
        Some(signer)
    }
}

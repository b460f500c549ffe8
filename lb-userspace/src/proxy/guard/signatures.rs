//! Has jsonwebtoken verify with ring, which TLS uses already.

use jsonwebtoken::{
    Algorithm, DecodingKeyKind,
    crypto::{CryptoProvider, JwtVerifier, KeyUtils},
    errors::ErrorKind,
    signature::{Error, Verifier},
};
use ring::hmac;

static RING: CryptoProvider = CryptoProvider {
    signer_factory: |_, _| Err(ErrorKind::InvalidAlgorithm.into()),
    verifier_factory: |algorithm, key| Ok(Box::new(Ring(*algorithm, key.kind().clone()))),
    key_utils: KeyUtils::new_unimplemented(),
};

pub fn install() {
    // It fails only when there is one already.
    let _ = RING.install_default();
}

struct Ring(Algorithm, DecodingKeyKind);

impl JwtVerifier for Ring {
    fn algorithm(&self) -> Algorithm {
        self.0
    }
}

impl Verifier<Vec<u8>> for Ring {
    fn verify(&self, message: &[u8], signature: &Vec<u8>) -> Result<(), Error> {
        use ring::signature::*;

        let bytes = match &self.1 {
            DecodingKeyKind::SecretOrDer(bytes) => Some(bytes),
            DecodingKeyKind::RsaModulusExponent { .. } => None,
        };
        let mac = |hash| hmac::verify(&hmac::Key::new(hash, bytes?), message, signature).ok();
        let public = |scheme: &'static dyn VerificationAlgorithm| {
            UnparsedPublicKey::new(scheme, bytes?).verify(message, signature).ok()
        };
        let rsa = |scheme: &'static RsaParameters| match &self.1 {
            DecodingKeyKind::RsaModulusExponent { n, e } => {
                RsaPublicKeyComponents { n, e }.verify(scheme, message, signature).ok()
            }
            DecodingKeyKind::SecretOrDer(_) => public(scheme),
        };
        let verified = match self.0 {
            Algorithm::HS256 => mac(hmac::HMAC_SHA256),
            Algorithm::HS384 => mac(hmac::HMAC_SHA384),
            Algorithm::HS512 => mac(hmac::HMAC_SHA512),
            Algorithm::RS256 => rsa(&RSA_PKCS1_2048_8192_SHA256),
            Algorithm::RS384 => rsa(&RSA_PKCS1_2048_8192_SHA384),
            Algorithm::RS512 => rsa(&RSA_PKCS1_2048_8192_SHA512),
            Algorithm::PS256 => rsa(&RSA_PSS_2048_8192_SHA256),
            Algorithm::PS384 => rsa(&RSA_PSS_2048_8192_SHA384),
            Algorithm::PS512 => rsa(&RSA_PSS_2048_8192_SHA512),
            Algorithm::ES256 => public(&ECDSA_P256_SHA256_FIXED),
            Algorithm::ES384 => public(&ECDSA_P384_SHA384_FIXED),
            Algorithm::EdDSA => public(&ED25519),
            _ => None,
        };
        verified.ok_or_else(Error::new)
    }
}

use aes_gcm::aead::{Aead, Payload};
use aes_gcm::{Aes256Gcm, KeyInit};
use hkdf::Hkdf;
use hmac::{Hmac, Mac};
use sha2::Sha256;
use zeroize::Zeroizing;

use crate::{Error, Result};

const NONCE_BYTES: usize = 12;

/// 256 secret bits, zeroed on drop. It has no `Debug` or `Clone`, so it cannot stray into a log.
pub struct Key(Zeroizing<[u8; 32]>);

impl Key {
    pub fn random() -> Result<Self> {
        let mut key = Self(Zeroizing::default());
        fill_random(key.0.as_mut())?;
        Ok(key)
    }

    /// `None` unless there are exactly 32 bytes.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        Some(Self(Zeroizing::new(bytes.try_into().ok()?)))
    }

    pub fn from_hex(text: &str) -> Option<Self> {
        let mut key = Self(Zeroizing::default());
        hex::decode_to_slice(text, key.0.as_mut()).ok().map(|()| key)
    }

    pub fn expose_secret(&self) -> &[u8; 32] {
        &self.0
    }

    /// An independent key for one purpose: HKDF-SHA256, no salt, info `cloakroom/1/<purpose>`.
    pub fn derive(&self, purpose: &str) -> Self {
        let mut key = Self(Zeroizing::default());
        #[expect(clippy::expect_used, reason = "HKDF refuses only outputs over 8,160 bytes")]
        Hkdf::<Sha256>::new(None, self.expose_secret())
            .expand_multi_info(&[b"cloakroom/1/", purpose.as_bytes()], key.0.as_mut())
            .expect("32 bytes");
        key
    }

    /// AES-256-GCM under a random nonce: nonce, ciphertext, tag. `context` is authenticated, not stored.
    pub fn seal(&self, context: &[u8], secret: &[u8]) -> Result<Vec<u8>> {
        let mut nonce = [0; NONCE_BYTES];
        fill_random(&mut nonce)?;
        let sealed =
            self.cipher().encrypt(&nonce.into(), Payload { msg: secret, aad: context }).map_err(|_| Error::TooLarge)?;
        Ok([&nonce[..], &sealed].concat())
    }

    pub fn open(&self, context: &[u8], sealed: &[u8]) -> Result<Zeroizing<Vec<u8>>> {
        let (nonce, msg) = sealed.split_first_chunk::<NONCE_BYTES>().ok_or(Error::NotAuthentic)?;
        let opened = self.cipher().decrypt(nonce.into(), Payload { msg, aad: context });
        opened.map(Zeroizing::new).map_err(|_| Error::NotAuthentic)
    }

    pub fn cipher(&self) -> Aes256Gcm {
        Aes256Gcm::new(self.expose_secret().into())
    }

    /// HMAC-SHA256, keyed and ready for a message. Clone it to sign many.
    pub fn hmac(&self) -> Hmac<Sha256> {
        #[expect(clippy::expect_used, reason = "HMAC takes a key of any length")]
        Hmac::new_from_slice(self.expose_secret()).expect("any length")
    }

    pub fn sign(&self, message: &[u8]) -> [u8; 32] {
        self.hmac().chain_update(message).finalize().into_bytes().into()
    }

    /// Compares in constant time.
    pub fn verify(&self, message: &[u8], signature: &[u8]) -> Result<()> {
        self.hmac().chain_update(message).verify_slice(signature).map_err(|_| Error::NotAuthentic)
    }
}

pub fn fill_random(bytes: &mut [u8]) -> Result<()> {
    getrandom::fill(bytes).map_err(Error::Random)
}

/// 128 random bits in hexadecimal.
pub fn random_id() -> Result<String> {
    let mut id = [0; 16];
    fill_random(&mut id)?;
    Ok(hex::encode(id))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sealed_secret_opens_only_unchanged_and_in_its_context() {
        let key = Key::random().unwrap();
        let sealed = key.seal(b"here", b"secret").unwrap();
        assert_eq!(*key.open(b"here", &sealed).unwrap(), b"secret");
        assert!(key.open(b"there", &sealed).is_err());
        assert!(key.derive("other").open(b"here", &sealed).is_err());
        for at in 0..sealed.len() {
            let mut changed = sealed.clone();
            changed[at] ^= 1;
            assert!(key.open(b"here", &changed).is_err());
            assert!(key.open(b"here", &sealed[..at]).is_err());
        }
    }

    /// The expected value comes from the HKDF of Python's `cryptography`.
    #[test]
    fn derivation_is_standard_hkdf() {
        let derived = Key::from_bytes(&[7; 32]).unwrap().derive("ff1");
        assert_eq!(
            hex::encode(derived.expose_secret()),
            "617b0af7ad5219d792e9480e70b4e2167f829192fb4fb87601483a6bc9ed30b1"
        );
    }
}

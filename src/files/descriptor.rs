//! A protected file's descriptor says how it was tokenized. It stops a second tokenization, and detokenizing
//! with the wrong key, which FF1 cannot notice.
//!
//! As text it is `cloakroom/1/<keyring id>/<key version>/<seal>/<body>`. The body is encrypted, since a schema
//! can hold values, such as an enum's. For an unencrypted file, the seal authenticates every byte of the file.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD as BASE64;
use cloakroom_formats::{DataKey, PendingFile, Source, own_keyring};
use cloakroom_keys::{Key, Keyring, random_id};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::Partition;
use crate::catalog::Layout;
use crate::error::refuse;
use crate::{Error, Result};

const START: &str = "cloakroom/1";
const WINDOW: u64 = 1 << 20;

#[derive(Clone, Serialize, Deserialize)]
pub struct Descriptor {
    pub file_id: String,
    pub encrypted: bool,
    pub layout: Layout,
    /// The values of the partition folders that it was written into.
    pub partition: Partition,
    /// For a file of a folder that was written at once, the folder's id and its number of files.
    pub folder: Option<(String, usize)>,
}

/// A descriptor as text. Its seal is random until the file is written.
pub struct SealedDescriptor {
    pub text: String,
    seal: String,
    body: String,
    key: Key,
}

impl Descriptor {
    pub fn seal(&self, keyring: &Keyring) -> Result<SealedDescriptor> {
        let version = keyring.newest_version(DataKey::WRAPPING_KEY)?;
        let key = keyring.get(DataKey::WRAPPING_KEY, version)?.key.derive("descriptors");
        let json = serde_json::to_vec(self).map_err(std::io::Error::from)?;
        let (seal, body) =
            (random_id()? + &random_id()?, BASE64.encode(key.derive("body").seal(START.as_bytes(), &json)?));
        Ok(SealedDescriptor { text: format!("{START}/{}/{version}/{seal}/{body}", keyring.id()), seal, body, key })
    }

    /// Opens the descriptor of `file`, and checks that it is that file's. `encrypted` tells whether the file's
    /// own encryption was this keyring's.
    pub fn open(text: &str, keyring: Option<&Keyring>, file: &dyn Source, encrypted: bool) -> Result<Self> {
        let tampered = || Error::Tampered("the file, or its descriptor,".into());
        let Some(rest) = text.strip_prefix(START).and_then(|rest| rest.strip_prefix('/')) else {
            refuse!("its descriptor is damaged, or of a version that this release does not know");
        };
        let [keyring_id, version, seal, body] = rest.splitn(4, '/').collect::<Vec<_>>()[..] else {
            return Err(tampered());
        };
        let keyring = own_keyring(keyring, keyring_id)?;
        let key =
            keyring.get(DataKey::WRAPPING_KEY, version.parse().map_err(|_| tampered())?)?.key.derive("descriptors");
        let json = BASE64.decode(body).ok().and_then(|body| key.derive("body").open(START.as_bytes(), &body).ok());
        let descriptor: Self = serde_json::from_slice(&json.ok_or_else(tampered)?).map_err(|_| tampered())?;
        let sealed = || {
            let signature = hex::decode(seal)
                .ok()
                .filter(|signature| hex::encode(signature) == seal && seal.len() == 64)
                .ok_or_else(tampered)?;
            key.derive("seal")
                .verify(&sealed_message(file, find(file, seal)?, body)?, &signature)
                .map_err(|_| tampered())
        };
        match (descriptor.encrypted, encrypted) {
            (true, true) => Ok(descriptor),
            (false, false) => sealed().map(|()| descriptor),
            _ => Err(tampered()),
        }
    }
}

impl SealedDescriptor {
    /// Computes the seal of an unencrypted file, and puts it in the descriptor, and in the file if that holds one.
    pub fn finish(&mut self, file: &mut PendingFile, is_inside: bool) -> Result<()> {
        let place = if is_inside { find(file, &self.seal)? } else { None };
        if is_inside && place.is_none() {
            refuse!("the format did not store the descriptor as it was given");
        }
        let seal = hex::encode(self.key.derive("seal").sign(&sealed_message(file, place, &self.body)?));
        place.map_or(Ok(()), |place| file.patch(place, seal.as_bytes()))?;
        self.text = self.text.replacen(&self.seal, &seal, 1);
        Ok(())
    }
}

/// The SHA-256 of the file without the seal's own 64 bytes, their place, and the body.
fn sealed_message(file: &dyn Source, seal_at: Option<u64>, body: &str) -> Result<Vec<u8>> {
    let (before, after) = seal_at.map_or((file.size(), file.size()), |at| (at, at + 64));
    let mut digest = Sha256::new();
    for part in [0..before, after..file.size()] {
        for start in part.clone().step_by(WINDOW as usize) {
            digest.update(file.read(start..part.end.min(start + WINDOW))?);
        }
    }
    Ok([&digest.finalize()[..], &before.to_be_bytes(), body.as_bytes()].concat())
}

/// Looks at the start first and then from the end, where headers and footers are.
fn find(file: &dyn Source, seal: &str) -> Result<Option<u64>> {
    for start in [0].into_iter().chain((1..file.size().div_ceil(WINDOW)).rev()).map(|window| window * WINDOW) {
        if let Some(at) = memchr::memmem::find(&file.read_some(start, WINDOW + 64)?, seal.as_bytes()) {
            return Ok(Some(start + at as u64));
        }
    }
    Ok(None)
}

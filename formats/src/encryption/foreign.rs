use std::collections::HashMap;

use aes_gcm::aead::{Aead, Payload};
use aes_gcm::{Aes128Gcm, Aes256Gcm, KeyInit};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use zeroize::Zeroizing;

use super::data_key::Material;
use crate::{Error, Result, Source};

type Secret = Zeroizing<Vec<u8>>;

/// Keys for Parquet files that another program encrypted.
#[derive(Default)]
pub struct ForeignKeys {
    keys: HashMap<String, Secret>,
    pub(crate) aad_prefix: Option<Vec<u8>>,
}

impl ForeignKeys {
    /// Reads lines of `id = hex`. An id is a key's metadata in the file, or a PKMT1 master key's id. The id
    /// `aad_prefix` gives the prefix of a file that does not store it.
    pub fn parse(text: &str) -> Result<Self> {
        let mut keys = HashMap::new();
        for (entry, line) in text.lines().zip(1..).filter(|(entry, _)| !entry.trim().is_empty()) {
            let parsed = entry
                .rsplit_once('=')
                .and_then(|(id, key)| Some((id.trim().to_owned(), hex::decode(key.trim()).ok()?)));
            let (id, key) =
                parsed.ok_or_else(|| Error::AtLine { line, cause: "expected `id = key in hexadecimal`".into() })?;
            keys.insert(id, Zeroizing::new(key));
        }
        Ok(Self { aad_prefix: keys.remove("aad_prefix").map(|prefix| prefix.to_vec()), keys })
    }

    pub(crate) fn find(&self, metadata: &[u8], file: &dyn Source) -> Result<Secret> {
        let parse = |json: &[u8]| {
            serde_json::from_slice::<Material>(json).ok().filter(|material| material.key_material_type == "PKMT1")
        };
        let Some(mut material) = parse(metadata) else { return self.by_id(&String::from_utf8_lossy(metadata)) };
        if let Some(reference) = &material.key_reference {
            let beside = file.read_beside("_KEY_MATERIAL_FOR_", ".json")?.unwrap_or_default();
            let records: HashMap<String, String> = serde_json::from_slice(&beside).unwrap_or_default();
            let record = records.get(reference).and_then(|record| parse(record.as_bytes()));
            material =
                record.ok_or_else(|| Error::Invalid("its _KEY_MATERIAL_FOR_ file is missing or damaged".into()))?;
        }
        let (master, id) = (self.by_id(&material.master_key_id)?, material.master_key_id.as_bytes());
        let key = match material.double_wrapping {
            true => unwrap(&master, id, &material.wrapped_kek)
                .and_then(|kek| unwrap(&kek, &STANDARD.decode(&material.kek_id).ok()?, &material.wrapped_dek)),
            false => unwrap(&master, id, &material.wrapped_dek),
        };
        key.ok_or_else(|| Error::Invalid(format!("the key given for {:?} does not open it", material.master_key_id)))
    }

    fn by_id(&self, id: &str) -> Result<Secret> {
        let shown: String = id.chars().take(80).collect();
        let missing = || Error::Invalid(format!("it is encrypted under the key {shown:?}; give that in --input-keys"));
        self.keys.get(id).cloned().ok_or_else(missing)
    }
}

fn unwrap(key: &[u8], aad: &[u8], wrapped: &str) -> Option<Secret> {
    let wrapped = STANDARD.decode(wrapped).ok()?;
    let (nonce, msg) = wrapped.split_first_chunk::<12>()?;
    let opened = match key.len() {
        16 => Aes128Gcm::new_from_slice(key).ok()?.decrypt(nonce.into(), Payload { msg, aad }),
        _ => Aes256Gcm::new_from_slice(key).ok()?.decrypt(nonce.into(), Payload { msg, aad }),
    };
    opened.ok().map(Zeroizing::new)
}

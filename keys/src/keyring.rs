use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::{Error, Key, Result, RootKey, random_id};

const FORMAT: u32 = 1;
const CONTEXT: &[u8] = b"cloakroom keyring";

/// Named keys, each with versions numbered from 1. Keys are only ever added, because exported files
/// depend on them. A clone shares the keys rather than copying them.
#[derive(Clone)]
pub struct Keyring {
    id: String,
    keys: BTreeMap<String, Vec<Arc<KeyVersion>>>,
}

pub struct KeyVersion {
    pub key: Key,
    /// An AES key from another product, which FF1 uses as it is so that tokens carry over.
    imported: Option<Zeroizing<Vec<u8>>>,
}

impl KeyVersion {
    pub fn new(key: Key, imported_hex: Option<&str>) -> Result<Self> {
        let imported = imported_hex.map(|text| match hex::decode(text).map(Zeroizing::new) {
            Ok(bytes) if matches!(bytes.len(), 16 | 24 | 32) => Ok(bytes),
            _ => Err(Error::ImportedKey),
        });
        Ok(Self { key, imported: imported.transpose()? })
    }

    pub fn expose_imported(&self) -> Option<&[u8]> {
        self.imported.as_deref().map(Vec::as_slice)
    }
}

impl Keyring {
    pub fn new() -> Result<Self> {
        Ok(Self { id: random_id()?, keys: BTreeMap::new() })
    }

    pub fn id(&self) -> &str {
        &self.id
    }

    /// Adds a fresh version of `name`, and returns its number.
    pub fn add(&mut self, name: &str, imported_hex: Option<&str>) -> Result<u32> {
        let version = KeyVersion::new(Key::random()?, imported_hex)?;
        let versions = self.keys.entry(name.to_owned()).or_default();
        versions.push(Arc::new(version));
        Ok(versions.len() as u32)
    }

    /// Takes over a version that was added to a copy of this keyring. False if the number is taken by now.
    pub fn adopt(&mut self, copy: &Self, name: &str, version: u32) -> bool {
        let versions = self.keys.entry(name.to_owned()).or_default();
        let next = copy.keys.get(name).and_then(|theirs| theirs.get(versions.len()));
        let adopted = next.filter(|_| versions.len() + 1 == version as usize).cloned();
        adopted.map(|key| versions.push(key)).is_some()
    }

    pub fn get(&self, name: &str, version: u32) -> Result<&KeyVersion> {
        let found = || self.keys.get(name)?.get(version.checked_sub(1)? as usize);
        found().map(Arc::as_ref).ok_or_else(|| Error::MissingKey(format!("{name}, version {version}")))
    }

    pub fn newest_version(&self, name: &str) -> Result<u32> {
        let versions = self.keys.get(name).ok_or_else(|| Error::MissingKey(name.to_owned()))?;
        Ok(versions.len() as u32)
    }

    pub fn wrap(&self, root: &dyn RootKey) -> Result<Vec<u8>> {
        let store = |version: &Arc<KeyVersion>| StoredKey {
            key: hex::encode(version.key.expose_secret()).into(),
            imported: version.expose_imported().map(|key| hex::encode(key).into()),
        };
        let keys = self.keys.iter().map(|(name, all)| (name.clone(), all.iter().map(store).collect()));
        let stored = Stored { format: FORMAT, id: self.id.clone(), keys: keys.collect() };
        // Sized once: a growing buffer would leave copies of the keys behind in freed memory.
        let room: usize = self.keys.iter().map(|(name, all)| 6 * name.len() + 200 * all.len()).sum();
        let mut json = Zeroizing::new(Vec::with_capacity(room + 200));
        serde_json::to_writer(&mut *json, &stored).map_err(|_| Error::KeyringFormat)?;
        root.wrap(CONTEXT, &json)
    }

    pub fn unwrap(root: &dyn RootKey, wrapped: &[u8]) -> Result<Self> {
        let json = root.unwrap(CONTEXT, wrapped)?;
        let stored = serde_json::from_slice::<Stored>(&json).ok().filter(|stored| stored.format == FORMAT);
        let stored = stored.ok_or(Error::KeyringFormat)?;
        let load = |stored: &StoredKey| {
            let key = Key::from_hex(&stored.key).ok_or(Error::KeyringFormat)?;
            KeyVersion::new(key, stored.imported.as_deref().map(String::as_str)).map(Arc::new)
        };
        let mut keys = BTreeMap::new();
        for (name, versions) in stored.keys {
            keys.insert(name, versions.iter().map(load).collect::<Result<_>>()?);
        }
        Ok(Self { id: stored.id, keys })
    }
}

#[derive(Serialize, Deserialize)]
struct Stored {
    format: u32,
    id: String,
    keys: BTreeMap<String, Vec<StoredKey>>,
}

#[derive(Serialize, Deserialize)]
struct StoredKey {
    key: Zeroizing<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    imported: Option<Zeroizing<String>>,
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::FileRootKey;

    #[test]
    fn every_version_survives_wrapping_and_only_its_root_key_opens_it() {
        let folder = tempfile::tempdir().unwrap();
        let root = FileRootKey::create(&folder.path().join("a")).unwrap();
        let mut ring = Keyring::new().unwrap();
        assert_eq!(ring.add("ssn", None).unwrap(), 1);
        assert_eq!(ring.add("ssn", Some(&"ab".repeat(16))).unwrap(), 2);
        assert!(ring.add("ssn", Some("abcd")).is_err());

        let wrapped = ring.wrap(&root).unwrap();
        let back = Keyring::unwrap(&root, &wrapped).unwrap();
        let secret = |ring: &Keyring, version| *ring.get("ssn", version).unwrap().key.expose_secret();
        assert_eq!(secret(&back, 1), secret(&ring, 1));
        assert_ne!(secret(&back, 1), secret(&back, 2));
        assert_eq!(back.get("ssn", 2).unwrap().expose_imported(), Some(&[0xab; 16][..]));
        assert!(back.get("ssn", 0).is_err() && back.get("ssn", 3).is_err());

        let other = FileRootKey::create(&folder.path().join("b")).unwrap();
        assert!(matches!(Keyring::unwrap(&other, &wrapped), Err(Error::WrongRootKey(_))));
    }
}

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::SystemTime;

use zeroize::Zeroizing;

use crate::{Error, Key, Result, random_id};

/// Named keys, each with versions numbered from 1. A version that is destroyed keeps its number. A clone shares
/// the keys rather than copying them.
#[derive(Clone)]
pub struct Keyring {
    pub(crate) id: String,
    /// Random, and new whenever the keys change.
    pub(crate) revision: String,
    pub(crate) keys: BTreeMap<String, Vec<Slot>>,
}

#[derive(Clone)]
pub struct Slot {
    /// In seconds since 1970.
    pub created: i64,
    pub(crate) key: Option<Arc<KeyVersion>>,
}

pub struct KeyVersion {
    pub key: Key,
    pub number: u32,
    /// An AES key from another product, which FF1 uses as it is so that tokens carry over.
    imported: Option<Zeroizing<Vec<u8>>>,
}

impl KeyVersion {
    /// A first version.
    pub fn new(key: Key, imported_hex: Option<&str>) -> Result<Self> {
        let imported = imported_hex.map(|text| match hex::decode(text).map(Zeroizing::new) {
            Ok(bytes) if matches!(bytes.len(), 16 | 24 | 32) => Ok(bytes),
            _ => Err(Error::ImportedKey),
        });
        Ok(Self { key, number: 1, imported: imported.transpose()? })
    }

    pub fn expose_imported(&self) -> Option<&[u8]> {
        self.imported.as_deref().map(Vec::as_slice)
    }

    pub(crate) fn numbered(self, number: u32) -> Arc<Self> {
        Arc::new(Self { number, ..self })
    }
}

impl Slot {
    pub fn is_destroyed(&self) -> bool {
        self.key.is_none()
    }
}

impl Keyring {
    pub fn new() -> Result<Self> {
        Ok(Self { id: random_id()?, revision: random_id()?, keys: BTreeMap::new() })
    }

    pub fn id(&self) -> &str {
        &self.id
    }

    /// Adds a fresh version of `name`, and returns its number.
    pub fn add(&mut self, name: &str, imported_hex: Option<&str>) -> Result<u32> {
        let number = self.newest_version(name).unwrap_or(0) + 1;
        let key = Some(KeyVersion::new(Key::random()?, imported_hex)?.numbered(number));
        let created = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs() as i64);
        self.slots_to_change(name)?.push(Slot { created, key });
        Ok(number)
    }

    /// Takes over a version that was added to a copy of this keyring. False if the number is taken by now.
    pub fn adopt(&mut self, copy: &Self, name: &str, version: u32) -> Result<bool> {
        let slots = self.slots_to_change(name)?;
        let next = copy.keys.get(name).and_then(|theirs| theirs.get(slots.len()));
        let adopted = next.filter(|_| slots.len() + 1 == version as usize).cloned();
        Ok(adopted.map(|slot| slots.push(slot)).is_some())
    }

    pub fn destroy(&mut self, name: &str, version: u32) -> Result<()> {
        self.get(name, version)?;
        self.slots_to_change(name)?[version as usize - 1].key = None;
        Ok(())
    }

    pub fn get(&self, name: &str, version: u32) -> Result<&KeyVersion> {
        let (found, which) =
            (|| self.keys.get(name)?.get(version.checked_sub(1)? as usize), || format!("{name}, version {version}"));
        found().ok_or_else(|| Error::MissingKey(which()))?.key.as_deref().ok_or_else(|| Error::DestroyedKey(which()))
    }

    pub fn newest_version(&self, name: &str) -> Result<u32> {
        let versions = self.keys.get(name).ok_or_else(|| Error::MissingKey(name.to_owned()))?;
        Ok(versions.len() as u32)
    }

    /// Each version of each key, after its name and number.
    pub fn slots(&self) -> impl Iterator<Item = (&str, u32, &Slot)> {
        self.keys
            .iter()
            .flat_map(|(name, slots)| slots.iter().zip(1..).map(|(slot, number)| (name.as_str(), number, slot)))
    }

    fn slots_to_change(&mut self, name: &str) -> Result<&mut Vec<Slot>> {
        self.revision = random_id()?;
        Ok(self.keys.entry(name.to_owned()).or_default())
    }
}

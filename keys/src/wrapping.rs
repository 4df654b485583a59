//! The keyring as it is stored. Each layer's keys are sealed under a fresh key, and only that goes to a root key's provider.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::keyring::Slot;
use crate::{Error, Key, KeyVersion, Keyring, Result, RootKey, Roots};

const FORMAT: u32 = 1;
/// Every other key makes or reverses tokens.
const OUTER_KEYS: [&str; 2] = ["catalog", "files"];

#[derive(Serialize, Deserialize)]
struct Wrapped {
    format: u32,
    id: String,
    revision: String,
    has_token_key: bool,
    outer: Layer,
    inner: Layer,
}

/// Both in hexadecimal.
#[derive(Serialize, Deserialize)]
struct Layer {
    wrapped_key: String,
    sealed: String,
}

#[derive(Serialize, Deserialize)]
struct StoredKey {
    created: i64,
    /// `None` once it is destroyed.
    key: Option<Zeroizing<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    imported: Option<Zeroizing<String>>,
}

type StoredKeys = BTreeMap<String, Vec<StoredKey>>;

impl Keyring {
    pub fn wrap(&self, roots: &Roots) -> Result<Vec<u8>> {
        let store = |Slot { created, key }: &Slot| StoredKey {
            created: *created,
            key: key.as_ref().map(|version| hex::encode(version.key.expose_secret()).into()),
            imported: key.as_ref().and_then(|version| version.expose_imported()).map(|key| hex::encode(key).into()),
        };
        let layer = |root: &dyn RootKey, name: &str| {
            let own = self.keys.iter().filter(|(key, _)| OUTER_KEYS.contains(&key.as_str()) == (name == "outer"));
            let keys: StoredKeys = own.map(|(name, slots)| (name.clone(), slots.iter().map(store).collect())).collect();
            // Sized once: a growing buffer would leave copies of the keys behind in freed memory.
            let room: usize = keys.iter().map(|(name, all)| 6 * name.len() + 250 * all.len()).sum();
            let (mut json, key) = (Zeroizing::new(Vec::with_capacity(room + 10)), Key::random()?);
            serde_json::to_writer(&mut *json, &keys).map_err(|_| Error::KeyringFormat)?;
            let context = context(&self.id, &self.revision, name);
            let wrapped_key = hex::encode(root.wrap(&context, key.expose_secret())?);
            Ok::<_, Error>(Layer { wrapped_key, sealed: hex::encode(key.seal(&context, &json)?) })
        };
        let wrapped = Wrapped {
            format: FORMAT,
            id: self.id.clone(),
            revision: self.revision.clone(),
            has_token_key: roots.tokens.is_some(),
            outer: layer(&*roots.root, "outer")?,
            inner: layer(&**roots.tokens.as_ref().unwrap_or(&roots.root), "inner")?,
        };
        serde_json::to_vec(&wrapped).map_err(|_| Error::KeyringFormat)
    }

    pub fn unwrap(roots: &Roots, wrapped: &[u8]) -> Result<Self> {
        let Wrapped { id, revision, has_token_key, outer, inner, .. } = parse(wrapped)?;
        if has_token_key != roots.tokens.is_some() {
            return Err(if has_token_key { Error::NoTokenKey } else { Error::UnusedTokenKey });
        }
        let load = |(StoredKey { created, key, imported }, number): (StoredKey, u32)| {
            let version = |key: Zeroizing<String>| {
                let key = Key::from_hex(&key).ok_or(Error::KeyringFormat)?;
                KeyVersion::new(key, imported.as_deref().map(String::as_str)).map(|version| version.numbered(number))
            };
            Ok(Slot { created, key: key.map(version).transpose()? })
        };
        let mut keys = BTreeMap::new();
        for (root, layer, name) in
            [(&roots.root, outer, "outer"), (roots.tokens.as_ref().unwrap_or(&roots.root), inner, "inner")]
        {
            let (context, bytes) =
                (context(&id, &revision, name), |text| hex::decode(text).map_err(|_| Error::KeyringFormat));
            let key =
                Key::from_bytes(&root.unwrap(&context, &bytes(&layer.wrapped_key)?)?).ok_or(Error::KeyringFormat)?;
            let json = key.open(&context, &bytes(&layer.sealed)?).map_err(|_| Error::KeyringFormat)?;
            for (name, versions) in serde_json::from_slice::<StoredKeys>(&json).map_err(|_| Error::KeyringFormat)? {
                keys.insert(name, versions.into_iter().zip(1..).map(load).collect::<Result<_>>()?);
            }
        }
        Ok(Self { id, revision, keys })
    }

    /// Whether `wrapped` says that it holds these very keys. The caller must authenticate it.
    pub fn is_in(&self, wrapped: &[u8]) -> bool {
        parse(wrapped).is_ok_and(|wrapped| wrapped.revision == self.revision)
    }
}

fn parse(wrapped: &[u8]) -> Result<Wrapped> {
    serde_json::from_slice::<Wrapped>(wrapped)
        .ok()
        .filter(|wrapped| wrapped.format == FORMAT)
        .ok_or(Error::KeyringFormat)
}

fn context(id: &str, revision: &str, layer: &str) -> Vec<u8> {
    format!("cloakroom keyring/{id}/{revision}/{layer}").into()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Credentials, Place};

    #[test]
    fn every_version_survives_wrapping_and_only_its_root_keys_open_it() {
        let folder = tempfile::tempdir().unwrap();
        let [a, b] = ["a", "b"]
            .map(|name| Place::File(folder.path().join(name)).open_or_create(&Credentials::default()).unwrap());
        let (mut ring, roots) = (Keyring::new().unwrap(), Roots { root: a.clone(), tokens: Some(b.clone()) });
        assert_eq!(ring.add("ssn", None).unwrap(), 1);
        assert_eq!(ring.add("ssn", Some(&"ab".repeat(16))).unwrap(), 2);
        assert!(ring.add("ssn", Some("abcd")).is_err());
        assert_eq!(ring.add("ssn", None).unwrap(), 3);
        ring.destroy("ssn", 3).unwrap();

        let wrapped = ring.wrap(&roots).unwrap();
        let back = Keyring::unwrap(&roots, &wrapped).unwrap();
        let secret = |ring: &Keyring, version| *ring.get("ssn", version).unwrap().key.expose_secret();
        assert_eq!(secret(&back, 1), secret(&ring, 1));
        assert_ne!(secret(&back, 1), secret(&back, 2));
        assert_eq!(back.get("ssn", 2).unwrap().expose_imported(), Some(&[0xab; 16][..]));
        assert!([0, 3, 4].iter().all(|&version| back.get("ssn", version).is_err()));

        for (root, tokens) in [(b.clone(), Some(b)), (a.clone(), Some(a.clone())), (a, None)] {
            assert!(Keyring::unwrap(&Roots { root, tokens }, &wrapped).is_err());
        }
    }
}

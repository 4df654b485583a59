use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use cloakroom_keys::{Key, Keyring};
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

const MASTER_PREFIX: &str = "cloakroom/";

/// The key of one file, and the same key wrapped by the keyring, for the file to carry.
pub struct DataKey {
    pub key: Key,
    pub(crate) material: String,
}

/// Parquet's standard record of a wrapped key, PKMT1. Envelopes use it too.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Material {
    pub key_material_type: String,
    internal_storage: bool,
    is_footer_key: bool,
    #[serde(rename = "kmsInstanceID")]
    kms_instance_id: String,
    #[serde(rename = "kmsInstanceURL")]
    kms_instance_url: String,
    #[serde(rename = "masterKeyID")]
    pub master_key_id: String,
    #[serde(rename = "wrappedDEK")]
    pub wrapped_dek: String,
    pub double_wrapping: bool,
    #[serde(rename = "keyEncryptionKeyID", skip_serializing)]
    pub kek_id: String,
    #[serde(rename = "wrappedKEK", skip_serializing)]
    pub wrapped_kek: String,
    #[serde(skip_serializing)]
    pub key_reference: Option<String>,
}

impl DataKey {
    /// The keyring's name for the key that wraps data keys.
    pub const WRAPPING_KEY: &str = "files";

    pub fn generate(keyring: &Keyring) -> Result<Self> {
        let key = Key::random()?;
        let version = keyring.newest_version(Self::WRAPPING_KEY)?;
        let master = format!("{MASTER_PREFIX}{}/{version}", keyring.id());
        let wrapped = wrapping_key(keyring, version)?.seal(master.as_bytes(), key.expose_secret())?;
        Ok(Self { key, material: spell(master, &wrapped)? })
    }

    /// `None` if the material is not Cloakroom's.
    pub(crate) fn recover(material: &[u8], keyring: Option<&Keyring>) -> Result<Option<Self>> {
        let Ok(Material { master_key_id: master, wrapped_dek, .. }) = serde_json::from_slice(material) else {
            return Ok(None);
        };
        let Some((keyring_id, version)) = master.strip_prefix(MASTER_PREFIX).and_then(|rest| rest.split_once('/'))
        else {
            return Ok(None);
        };
        let keyring = own_keyring(keyring, keyring_id)?;
        let wrapped = STANDARD.decode(wrapped_dek).map_err(|_| Error::Tampered)?;
        let key =
            wrapping_key(keyring, version.parse().map_err(|_| Error::Tampered)?)?.open(master.as_bytes(), &wrapped);
        let key = key.ok().and_then(|key| Key::from_bytes(&key)).ok_or(Error::Tampered)?;
        // Nothing else authenticates the record's other fields.
        let expected = spell(master, &wrapped)?;
        if expected.as_bytes() == material { Ok(Some(Self { key, material: expected })) } else { Err(Error::Tampered) }
    }
}

/// The keyring, if it is the one that a protected file names.
pub fn own_keyring<'a>(keyring: Option<&'a Keyring>, id: &str) -> Result<&'a Keyring> {
    match keyring {
        Some(keyring) if keyring.id() == id => Ok(keyring),
        Some(_) => Err(Error::Invalid("it was protected in another home, whose keyring and root key it needs".into())),
        None => Err(Error::Invalid("it is already protected".into())),
    }
}

fn wrapping_key(keyring: &Keyring, version: u32) -> Result<Key> {
    Ok(keyring.get(DataKey::WRAPPING_KEY, version)?.key.derive("data keys"))
}

fn spell(master_key_id: String, wrapped: &[u8]) -> Result<String> {
    let material = Material {
        key_material_type: "PKMT1".into(),
        internal_storage: true,
        is_footer_key: true,
        kms_instance_id: "DEFAULT".into(),
        kms_instance_url: "DEFAULT".into(),
        master_key_id,
        wrapped_dek: STANDARD.encode(wrapped),
        ..Material::default()
    };
    serde_json::to_string(&material).map_err(Error::unwritable)
}

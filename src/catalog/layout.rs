use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use cloakroom_keys::Keyring;
use cloakroom_tokens::{Element, Scheme};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::Result;

/// The clear schema of a table or a file, and how its leaves are tokenized.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Layout {
    #[serde(with = "arrow_ipc")]
    pub schema: SchemaRef,
    pub protections: Vec<Protection>,
}

/// It repeats the element's scheme, so that a file needs only the keyring to open.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Protection {
    pub path: Vec<String>,
    pub element: String,
    pub key_version: u32,
    pub scheme: Scheme,
}

impl Layout {
    pub fn has(&self, element: &str) -> bool {
        self.protections.iter().any(|leaf| leaf.element == element)
    }

    /// The same, with the key versions that `version_of` gives for some elements.
    pub fn with_versions(&self, version_of: impl Fn(&str) -> Option<u32>) -> Self {
        let versioned = |leaf: &Protection| Protection {
            key_version: version_of(&leaf.element).unwrap_or(leaf.key_version),
            ..leaf.clone()
        };
        Self { schema: Arc::clone(&self.schema), protections: self.protections.iter().map(versioned).collect() }
    }

    /// Of the columns' names, types and protections.
    pub fn digest(&self) -> Result<String> {
        let columns: Vec<_> =
            self.schema.fields().iter().map(|field| (field.name(), field.data_type().to_string())).collect();
        Ok(hex::encode(Sha256::digest(serde_json::to_vec(&(columns, &self.protections))?)))
    }
}

pub fn key_name(element: &str) -> String {
    format!("element/{element}")
}

pub fn build_element(keyring: &Keyring, name: &str, key_version: u32, scheme: &Scheme) -> Result<Arc<Element>> {
    Ok(Arc::new(Element::new(name, scheme.clone(), keyring.get(&key_name(name), key_version)?)?))
}

/// A schema as Arrow's IPC message in base64, which is stable from one Arrow release to the next.
mod arrow_ipc {
    use arrow::datatypes::SchemaRef;
    use arrow::ipc::convert::try_schema_from_flatbuffer_bytes;
    use arrow::ipc::writer::{DictionaryTracker, IpcDataGenerator, IpcWriteOptions};
    use base64::Engine;
    use base64::engine::general_purpose::STANDARD;
    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(schema: &SchemaRef, serializer: S) -> Result<S::Ok, S::Error> {
        let (mut dictionaries, options) = (DictionaryTracker::new(false), IpcWriteOptions::default());
        let message =
            IpcDataGenerator::default().schema_to_bytes_with_dictionary_tracker(schema, &mut dictionaries, &options);
        serializer.serialize_str(&STANDARD.encode(message.ipc_message))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<SchemaRef, D::Error> {
        let message = STANDARD.decode(String::deserialize(deserializer)?).map_err(D::Error::custom)?;
        Ok(try_schema_from_flatbuffer_bytes(&message).map_err(D::Error::custom)?.into())
    }
}

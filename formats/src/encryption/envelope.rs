//! An encrypted container for a file of any format: the magic bytes, the header's length, the header, and
//! then the content as a stream. The stream's key is derived from the header, so a changed header fails too.

use std::sync::Arc;

use cloakroom_keys::{Key, Keyring};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::stream::{StreamSource, StreamWriter};
use crate::{DataKey, Error, Result, Sink, Source};

/// The first byte is not UTF-8, so no tool takes the file for text. The last is the format's version.
const MAGIC: &[u8; 8] = b"\x89CLOAKR\x01";
const LONGEST_HEADER: u64 = 64 << 20;

#[derive(Serialize, Deserialize)]
struct Header {
    format: String,
    key: String,
    descriptor: Option<String>,
}

pub struct Envelope {
    pub format: String,
    pub descriptor: Option<String>,
    pub key: DataKey,
    pub content: Arc<dyn Source>,
}

impl Envelope {
    pub fn recognizes(start: &[u8]) -> bool {
        start.starts_with(&MAGIC[..7])
    }

    pub fn open(source: Arc<dyn Source>, keyring: Option<&Keyring>) -> Result<Self> {
        let start = source.read_some(0, 12)?;
        let (magic, len) = start.split_last_chunk::<4>().filter(|_| start.len() == 12).ok_or(Error::Tampered)?;
        if magic != MAGIC {
            return Err(Error::Invalid("its envelope is of a version that this release does not know".into()));
        }
        let end = 12 + u64::from(u32::from_le_bytes(*len));
        if end > source.size().min(LONGEST_HEADER) {
            return Err(Error::Tampered);
        }
        let json = source.read(12..end)?;
        let Header { format, key, descriptor } = serde_json::from_slice(&json).map_err(|_| Error::Tampered)?;
        let key = DataKey::recover(key.as_bytes(), keyring)?.ok_or(Error::Tampered)?;
        let content =
            StreamSource::open(source.name(), Arc::clone(&source), end..source.size(), &stream_key(&key, &json))?;
        Ok(Self { format, descriptor, key, content: Arc::new(content) })
    }

    /// Writes the header, and returns the writer for the content.
    pub fn start<'a>(
        sink: Sink<'a>,
        key: &DataKey,
        format: &str,
        descriptor: Option<&str>,
    ) -> Result<StreamWriter<Sink<'a>>> {
        let header =
            Header { format: format.into(), key: key.material.clone(), descriptor: descriptor.map(Into::into) };
        let json = serde_json::to_vec(&header).map_err(Error::unwritable)?;
        if 12 + json.len() as u64 > LONGEST_HEADER {
            return Err(Error::Invalid("the schema is over 64 MiB".into()));
        }
        sink.write_all(&[&MAGIC[..], &(json.len() as u32).to_le_bytes(), &json].concat())?;
        Ok(StreamWriter::new(sink, &stream_key(key, &json)))
    }
}

fn stream_key(key: &DataKey, header: &[u8]) -> Key {
    key.key.derive(&format!("envelope {}", hex::encode(Sha256::digest(header))))
}

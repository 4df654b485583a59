use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use parquet::encryption::decrypt::{FileDecryptionProperties, KeyRetriever};
use parquet::errors::ParquetError;

use super::ENCRYPTED_MAGIC;
use crate::{DataKey, Error, ReadOptions, Result, Source};

/// Finds a file's keys when the library asks for them.
pub struct Keys {
    source: Arc<dyn Source>,
    options: ReadOptions,
    pub own: OnceLock<DataKey>,
    /// The library keeps only the text of an error.
    failure: Mutex<Option<Error>>,
}

impl Keys {
    pub fn new(source: &Arc<dyn Source>, options: &ReadOptions) -> Arc<Self> {
        Arc::new(Self {
            source: Arc::clone(source),
            options: options.clone(),
            own: OnceLock::new(),
            failure: Mutex::default(),
        })
    }

    pub fn properties(self: &Arc<Self>) -> Result<Arc<FileDecryptionProperties>> {
        let mut builder = FileDecryptionProperties::with_key_retriever(Arc::clone(self) as _);
        if let Some(prefix) = &self.options.foreign_keys.aad_prefix {
            builder = builder.with_aad_prefix(prefix.clone());
        }
        builder.build().map_err(Error::unreadable)
    }

    /// The real cause of a failure to read the file.
    pub fn explain(&self, error: impl std::fmt::Display) -> Error {
        let failure = self.failure.lock().unwrap_or_else(PoisonError::into_inner).take();
        failure.unwrap_or_else(|| if self.own.get().is_some() { Error::Tampered } else { Error::unreadable(error) })
    }

    /// In one of our files, checks the bytes around the footer that the encryption does not cover.
    pub fn check_framing(&self) -> Result<()> {
        let (Some(own), size) = (self.own.get(), self.source.size()) else { return Ok(()) };
        let end = self.source.read(size.saturating_sub(8)..size)?;
        let footer_len = end.first_chunk().map_or(0, |len| u64::from(u32::from_le_bytes(*len)));
        let start = self.source.read_some(size.saturating_sub(8 + footer_len), 1024)?;
        // In Thrift: the algorithm with its 8-byte file id, then the key material. The sealed footer follows.
        let mut material = b"\x00\x00\x18".to_vec();
        prost::encoding::encode_varint(own.material.len() as u64, &mut material);
        material.extend(own.material.bytes().chain([0]));
        let before_footer = 12 + material.len() as u64;
        material.extend((footer_len.saturating_sub(before_footer + 4) as u32).to_le_bytes());
        let intact = start.starts_with(b"\x1c\x1c\x28\x08")
            && start.get(12..).is_some_and(|rest| rest.starts_with(&material))
            && end.ends_with(ENCRYPTED_MAGIC)
            && self.source.read(0..4)? == ENCRYPTED_MAGIC;
        if intact { Ok(()) } else { Err(Error::Tampered) }
    }

    fn find(&self, metadata: &[u8]) -> Result<Vec<u8>> {
        match DataKey::recover(metadata, self.options.keyring.as_deref())? {
            Some(own) => Ok(self.own.get_or_init(|| own).key.expose_secret().to_vec()),
            None => Ok(self.options.foreign_keys.find(metadata, &*self.source)?.to_vec()),
        }
    }
}

impl KeyRetriever for Keys {
    fn retrieve_key(&self, metadata: &[u8]) -> parquet::errors::Result<Vec<u8>> {
        self.find(metadata).map_err(|error| {
            *self.failure.lock().unwrap_or_else(PoisonError::into_inner) = Some(error);
            ParquetError::General("no key".into())
        })
    }
}

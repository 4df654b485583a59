//! Hands the library a file's pages, and checks what it does not.

use std::collections::BTreeMap;
use std::io::BufRead;
use std::sync::{Arc, Mutex, PoisonError};

use bytes::Bytes;
use parquet::errors::{ParquetError, Result};
use parquet::file::reader::{ChunkReader, Length};
use prost::encoding::decode_varint;

use crate::Source;
use crate::source::SourceReader;

/// How much is read for a page's header, whose length is not known.
pub const HEADER_BYTES: u64 = 4096;

pub struct Pages {
    source: Arc<dyn Source>,
    /// Whether every page is encrypted. Each then starts with its length, which the library ignores.
    sealed: bool,
    /// The length and CRC of the page after each header, by the header's offset. The library's own check fails
    /// on every encrypted page that has one, since it runs after decrypting.
    checksums: Mutex<BTreeMap<u64, Option<(usize, u32)>>>,
}

impl Pages {
    pub fn new(source: &Arc<dyn Source>, sealed: bool) -> Self {
        Self { source: Arc::clone(source), sealed, checksums: Mutex::default() }
    }
}

impl Length for Pages {
    fn len(&self) -> u64 {
        self.source.size()
    }
}

impl ChunkReader for Pages {
    type T = SourceReader;

    fn get_read(&self, start: u64) -> Result<SourceReader> {
        let mut reader = SourceReader::new(&self.source, start..self.source.size(), HEADER_BYTES);
        self.checksums.lock().unwrap_or_else(PoisonError::into_inner).insert(start, checksum(reader.fill_buf()?));
        Ok(reader)
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes> {
        let bytes = self.source.read(start..start.saturating_add(length as u64)).map_err(std::io::Error::from)?;
        if self.sealed && bytes.first_chunk().is_none_or(|len| u32::from_le_bytes(*len) as usize + 4 != length) {
            return Err(ParquetError::General("a page's length is wrong".into()));
        }
        let header = self
            .checksums
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .range(..start)
            .next_back()
            .and_then(|(_, header)| *header);
        if let Some((_, expected)) = header.filter(|&(promised, _)| promised == length) {
            let mut found = flate2::Crc::new();
            found.update(&bytes);
            if found.sum() != expected {
                return Err(ParquetError::General("a page's checksum is wrong".into()));
            }
        }
        Ok(bytes)
    }
}

/// In Thrift, a clear header starts with four 32-bit fields: the kind, two lengths, and the CRC if it has one.
fn checksum(mut header: &[u8]) -> Option<(usize, u32)> {
    let mut field = || {
        header = header.strip_prefix(&[0x15])?;
        let zigzag = decode_varint(&mut header).ok()? as u32;
        Some((zigzag >> 1) ^ (zigzag & 1).wrapping_neg())
    };
    let (_kind, _uncompressed, length, crc) = (field()?, field()?, field()?, field()?);
    Some((length as usize, crc))
}

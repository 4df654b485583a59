//! The STREAM construction over AES-256-GCM. Each chunk's nonce holds its position and whether it is the
//! last, so chunks can be read in any order but not moved, dropped or added.

use std::io::{self, Write};
use std::ops::Range;
use std::sync::Arc;

use aead_stream::{NewStream, StreamBE32, StreamPrimitive};
use aes_gcm::Aes256Gcm;
use bytes::Bytes;
use cloakroom_keys::Key;

use crate::source::checked_len;
use crate::{Error, Result, Source};

const CHUNK: usize = 64 << 10;
const TAG: usize = 16;
const SEALED_CHUNK: u64 = (CHUNK + TAG) as u64;

/// Each key seals one stream, so the nonces need no random part.
fn cipher(key: &Key) -> StreamBE32<Aes256Gcm> {
    StreamBE32::from_aead(key.cipher(), &Default::default())
}

pub struct StreamWriter<W> {
    sink: W,
    cipher: StreamBE32<Aes256Gcm>,
    chunk: Vec<u8>,
    position: u32,
}

impl<W: Write> StreamWriter<W> {
    pub fn new(sink: W, key: &Key) -> Self {
        Self { sink, cipher: cipher(key), chunk: Vec::with_capacity(CHUNK + TAG), position: 0 }
    }

    pub fn finish(mut self) -> Result<()> {
        self.seal(true)
    }

    fn seal(&mut self, last: bool) -> Result<()> {
        let too_large = || Error::Invalid("an encrypted file holds at most 256 TiB".into());
        self.cipher.encrypt_in_place(self.position, last, &[], &mut self.chunk).map_err(|_| too_large())?;
        self.position = self.position.checked_add(1).ok_or_else(too_large)?;
        self.sink.write_all(&self.chunk)?;
        self.chunk.clear();
        Ok(())
    }
}

impl<W: Write> Write for StreamWriter<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.chunk.len() == CHUNK && !bytes.is_empty() {
            self.seal(false)?;
        }
        let amount = bytes.len().min(CHUNK - self.chunk.len());
        self.chunk.extend_from_slice(&bytes[..amount]);
        Ok(amount)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The clear content of a stream that lies at `place` in another source.
pub struct StreamSource {
    name: String,
    sealed: Arc<dyn Source>,
    place: Range<u64>,
    cipher: StreamBE32<Aes256Gcm>,
    chunks: u64,
    size: u64,
}

impl StreamSource {
    /// Checks the last chunk, so that a cut file fails before any row is read.
    pub fn open(name: &str, sealed: Arc<dyn Source>, place: Range<u64>, key: &Key) -> Result<Self> {
        let len = place.end.saturating_sub(place.start);
        let chunks = len.div_ceil(SEALED_CHUNK).max(1);
        let size = len.checked_sub(chunks * TAG as u64).ok_or(Error::Tampered)?;
        let stream = Self { name: name.to_owned(), sealed, place, cipher: cipher(key), chunks, size };
        stream.decrypt(chunks - 1..chunks)?;
        Ok(stream)
    }

    fn decrypt(&self, chunks: Range<u64>) -> Result<Vec<u8>> {
        let at = |chunk: u64| self.place.end.min(self.place.start + chunk * SEALED_CHUNK);
        let sealed = self.sealed.read(at(chunks.start)..at(chunks.end))?;
        let (mut clear, mut chunk) = (Vec::with_capacity(sealed.len()), Vec::new());
        for (bytes, position) in sealed.chunks(SEALED_CHUNK as usize).zip(chunks) {
            bytes.clone_into(&mut chunk);
            let counter = u32::try_from(position).map_err(|_| Error::Tampered)?;
            self.cipher
                .decrypt_in_place(counter, position + 1 == self.chunks, &[], &mut chunk)
                .map_err(|_| Error::Tampered)?;
            clear.extend_from_slice(&chunk);
        }
        Ok(clear)
    }
}

impl Source for StreamSource {
    fn name(&self) -> &str {
        &self.name
    }

    fn size(&self) -> u64 {
        self.size
    }

    fn read(&self, range: Range<u64>) -> Result<Bytes> {
        let len = checked_len(&range, self.size)?;
        let clear = Bytes::from(self.decrypt(range.start / CHUNK as u64..range.end.div_ceil(CHUNK as u64))?);
        let skipped = range.start as usize % CHUNK;
        Ok(clear.slice(skipped..skipped + len))
    }
}

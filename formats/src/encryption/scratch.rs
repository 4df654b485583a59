use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use bytes::Bytes;
use cloakroom_keys::Key;

use crate::source::checked_len;
use crate::{Error, Result, Source};

const CHUNK: usize = 64 << 10;
/// With its nonce and tag.
const SEALED_CHUNK: usize = CHUNK + 28;

/// A nameless temporary file under a key that only memory holds. It can be read and patched while it grows.
pub struct ScratchFile {
    file: File,
    key: Key,
    chunks: u64,
    /// What does not fill a chunk yet.
    tail: Vec<u8>,
}

impl ScratchFile {
    pub fn create() -> Result<Self> {
        Ok(Self { file: tempfile::tempfile()?, key: Key::random()?, chunks: 0, tail: Vec::new() })
    }

    /// Replaces bytes that are already written.
    pub fn patch(&mut self, at: u64, bytes: &[u8]) -> Result<()> {
        checked_len(&(at..at + bytes.len() as u64), self.size())?;
        let (number, offset) = (at / CHUNK as u64, at as usize % CHUNK);
        let (here, later) = bytes.split_at(bytes.len().min(CHUNK - offset));
        let mut chunk = self.chunk(number)?;
        chunk[offset..offset + here.len()].copy_from_slice(here);
        if number == self.chunks {
            self.tail = chunk
        } else {
            self.store(number, &chunk)?
        }
        if later.is_empty() { Ok(()) } else { self.patch(at + here.len() as u64, later) }
    }

    fn chunk(&self, number: u64) -> Result<Vec<u8>> {
        if number == self.chunks {
            return Ok(self.tail.clone());
        }
        let mut sealed = vec![0; SEALED_CHUNK];
        self.file.read_exact_at(&mut sealed, number * SEALED_CHUNK as u64)?;
        Ok(std::mem::take(&mut *self.key.open(&number.to_be_bytes(), &sealed).map_err(|_| Error::Tampered)?))
    }

    fn store(&self, number: u64, chunk: &[u8]) -> Result<()> {
        Ok(self.file.write_all_at(&self.key.seal(&number.to_be_bytes(), chunk)?, number * SEALED_CHUNK as u64)?)
    }
}

impl Write for ScratchFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.tail.len() == CHUNK {
            self.store(self.chunks, &self.tail)?;
            self.chunks += 1;
            self.tail.clear();
        }
        let amount = bytes.len().min(CHUNK - self.tail.len());
        self.tail.extend_from_slice(&bytes[..amount]);
        Ok(amount)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Source for ScratchFile {
    fn name(&self) -> &str {
        "a temporary file"
    }

    fn size(&self) -> u64 {
        self.chunks * CHUNK as u64 + self.tail.len() as u64
    }

    fn read(&self, range: Range<u64>) -> Result<Bytes> {
        let (len, skipped) = (checked_len(&range, self.size())?, range.start as usize % CHUNK);
        let mut clear = Vec::with_capacity(len + 2 * CHUNK);
        for number in range.start / CHUNK as u64..range.end.div_ceil(CHUNK as u64) {
            clear.extend_from_slice(&self.chunk(number)?);
        }
        Ok(Bytes::from(clear).slice(skipped..skipped + len))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_reads_back_as_a_plain_buffer_would_and_holds_nothing_clear() {
        let (mut random, mut scratch, mut model) =
            (fastrand::Rng::with_seed(5), ScratchFile::create().unwrap(), Vec::new());
        for round in 0..40 {
            let bytes = b"marker".repeat(if round == 0 { CHUNK / 3 } else { random.usize(1..CHUNK / 4) });
            scratch.write_all(&bytes).unwrap();
            model.extend(bytes);
            let (start, len) = (random.usize(..model.len() - 70_000), random.usize(..70_000));
            let patch = vec![round; len];
            scratch.patch(start as u64, &patch).unwrap();
            model[start..start + len].copy_from_slice(&patch);
            let from = random.usize(..model.len());
            assert_eq!(scratch.read(from as u64..model.len() as u64).unwrap(), model[from..]);
        }
        let mut on_disk = vec![0; scratch.chunks as usize * SEALED_CHUNK];
        scratch.file.read_exact_at(&mut on_disk, 0).unwrap();
        assert!(memchr::memmem::find(&on_disk, b"marker").is_none());
    }
}

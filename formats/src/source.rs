use std::fs::{self, File, Metadata};
use std::io::{self, BufRead, Read};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::{Buf, Bytes};

use crate::{Error, Result};

/// Bytes that can be read at any place, from any thread.
pub trait Source: Send + Sync {
    /// What errors call it.
    fn name(&self) -> &str;

    fn size(&self) -> u64;

    /// Exactly the bytes of `range`. A range past the end is an error.
    fn read(&self, range: Range<u64>) -> Result<Bytes>;

    /// The content of a small file in the same folder, whose name is this one's with a prefix and a suffix.
    fn read_beside(&self, _prefix: &str, _suffix: &str) -> Result<Option<Vec<u8>>> {
        Ok(None)
    }

    /// Where each read is costly, gets these ranges at once, for a reader that would take them in small steps.
    /// Elsewhere it gives nothing.
    fn read_ahead(&self, _ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        Ok(Vec::new())
    }

    /// Differs once the file under this name has other content.
    fn stamp(&self) -> String {
        self.size().to_string()
    }

    /// Up to `most` bytes from `start`.
    fn read_some(&self, start: u64, most: u64) -> Result<Bytes> {
        self.read(start..self.size().min(start.saturating_add(most)))
    }
}

pub(crate) fn checked_len(range: &Range<u64>, size: u64) -> Result<usize> {
    match range.start <= range.end && range.end <= size {
        true => Ok((range.end - range.start) as usize),
        false => Err(Error::Unreadable("it points past its own end".into())),
    }
}

/// A file on disk. It is opened for each read, so that a folder of any size fits the limit on open files.
pub struct LocalFile {
    path: PathBuf,
    name: String,
    stamp: (u64, u64, i64, i64),
}

impl LocalFile {
    pub fn open(path: &Path, name: String) -> Result<Self> {
        let metadata = fs::metadata(path).map_err(|error| Error::from(error).in_file(&name))?;
        Ok(Self { path: path.to_owned(), name, stamp: stamp(&metadata) })
    }
}

fn stamp(metadata: &Metadata) -> (u64, u64, i64, i64) {
    (metadata.len(), metadata.ino(), metadata.mtime(), metadata.mtime_nsec())
}

impl Source for LocalFile {
    fn name(&self) -> &str {
        &self.name
    }

    fn size(&self) -> u64 {
        self.stamp.0
    }

    fn read(&self, range: Range<u64>) -> Result<Bytes> {
        let mut bytes = vec![0; checked_len(&range, self.size())?];
        let file = File::open(&self.path)?;
        let read = file.read_exact_at(&mut bytes, range.start);
        if stamp(&file.metadata()?) != self.stamp {
            return Err(Error::Invalid("the file changed while it was being read".into()));
        }
        read?;
        Ok(bytes.into())
    }

    fn read_beside(&self, prefix: &str, suffix: &str) -> Result<Option<Vec<u8>>> {
        read_beside(&self.path, prefix, suffix)
    }

    fn stamp(&self) -> String {
        format!("{:?}", self.stamp)
    }
}

pub(crate) fn read_beside(path: &Path, prefix: &str, suffix: &str) -> Result<Option<Vec<u8>>> {
    let mut name = std::ffi::OsString::from(prefix);
    name.extend([path.file_name().unwrap_or_default(), suffix.as_ref()]);
    crate::storage::read_small(&path.with_file_name(name))
}

/// A source with some of its ranges read ahead.
pub(crate) struct Prefetched {
    source: Arc<dyn Source>,
    /// Each after its start.
    stretches: Vec<(u64, Bytes)>,
}

impl Prefetched {
    pub fn over(source: &Arc<dyn Source>, ranges: &[Range<u64>]) -> Result<Arc<dyn Source>> {
        let stretches: Vec<_> = ranges.iter().map(|range| range.start).zip(source.read_ahead(ranges)?).collect();
        Ok(if stretches.is_empty() {
            Arc::clone(source)
        } else {
            Arc::new(Self { source: Arc::clone(source), stretches })
        })
    }
}

impl Source for Prefetched {
    fn name(&self) -> &str {
        self.source.name()
    }

    fn size(&self) -> u64 {
        self.source.size()
    }

    fn read(&self, range: Range<u64>) -> Result<Bytes> {
        checked_len(&range, self.size())?;
        let holds = |(start, bytes): &&(u64, Bytes)| *start <= range.start && range.end <= start + bytes.len() as u64;
        match self.stretches.iter().find(holds) {
            Some((start, bytes)) => Ok(bytes.slice((range.start - start) as usize..(range.end - start) as usize)),
            None => self.source.read(range),
        }
    }
}

pub struct MemoryFile {
    pub name: String,
    pub bytes: Bytes,
}

impl Source for MemoryFile {
    fn name(&self) -> &str {
        &self.name
    }

    fn size(&self) -> u64 {
        self.bytes.len() as u64
    }

    fn read(&self, range: Range<u64>) -> Result<Bytes> {
        let len = checked_len(&range, self.size())?;
        Ok(self.bytes.slice(range.start as usize..range.start as usize + len))
    }
}

/// Reads a range of a source from start to end, `step` bytes at a time.
pub struct SourceReader {
    source: Arc<dyn Source>,
    unread: Range<u64>,
    step: u64,
    buffer: Bytes,
}

impl SourceReader {
    pub fn new(source: &Arc<dyn Source>, unread: Range<u64>, step: u64) -> Self {
        Self { source: Arc::clone(source), unread, step, buffer: Bytes::new() }
    }

    pub fn whole(source: &Arc<dyn Source>) -> Self {
        Self::new(source, 0..source.size(), 1 << 18)
    }
}

impl BufRead for SourceReader {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.buffer.is_empty() && !self.unread.is_empty() {
            let end = self.unread.end.min(self.unread.start + self.step);
            self.buffer = self.source.read(self.unread.start..end)?;
            self.unread.start = end;
        }
        Ok(&self.buffer)
    }

    fn consume(&mut self, amount: usize) {
        self.buffer.advance(amount);
    }
}

impl Read for SourceReader {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let amount = self.fill_buf()?.read(out)?;
        self.consume(amount);
        Ok(amount)
    }
}

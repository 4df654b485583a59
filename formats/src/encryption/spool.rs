use std::fs::File;
use std::io::{Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex, PoisonError};

use bytes::Bytes;
use cloakroom_keys::Key;

use super::stream::{StreamSource, StreamWriter};
use crate::{Result, Source};

/// Makes a stream seekable without putting clear bytes on disk: standard input, or text that was compressed
/// or in another encoding. All streams share one nameless file, each under a key that only memory holds.
#[derive(Default)]
pub struct Spool(Mutex<Option<Arc<SpoolFile>>>);

struct SpoolFile(File);

impl Spool {
    pub fn store(&self, name: &str, fill: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<Arc<dyn Source>> {
        let mut slot = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let spool = match &*slot {
            Some(spool) => Arc::clone(spool),
            None => Arc::clone(slot.insert(Arc::new(SpoolFile(tempfile::tempfile()?)))),
        };
        let (key, mut file) = (Key::random()?, &spool.0);
        let start = file.seek(SeekFrom::End(0))?;
        let mut writer = StreamWriter::new(file, &key);
        fill(&mut writer)?;
        writer.finish()?;
        let place = start..file.stream_position()?;
        Ok(Arc::new(StreamSource::open(name, spool, place, &key)?))
    }
}

impl Source for SpoolFile {
    fn name(&self) -> &str {
        "a temporary file"
    }

    fn size(&self) -> u64 {
        self.0.metadata().map_or(0, |metadata| metadata.len())
    }

    fn read(&self, range: Range<u64>) -> Result<Bytes> {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        self.0.read_exact_at(&mut bytes, range.start)?;
        Ok(bytes.into())
    }
}

//! The engine would spill in the clear. These files are nameless, and encrypted under keys that only memory holds.

use std::io::{self, Write};
use std::pin::Pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use cloakroom_formats::{ScratchFile, Source};
use datafusion::common::Result;
use datafusion::execution::spill_file::{SpillFile, SpillWriter, TempFileFactory};
use futures::Stream;

use crate::error::lock;
use crate::{Error, Fault};

const READ_BYTES: u64 = 128 << 10;

pub struct Spills {
    bytes_left: Arc<AtomicU64>,
}

#[derive(Clone)]
struct Spill(Arc<Shared>);

struct Shared {
    file: Mutex<ScratchFile>,
    bytes_left: Arc<AtomicU64>,
}

impl Spills {
    pub fn new(most_bytes: u64) -> Self {
        Self { bytes_left: Arc::new(most_bytes.into()) }
    }
}

impl TempFileFactory for Spills {
    fn create_temp_file(&self, _description: &str) -> Result<Arc<dyn SpillFile>> {
        let file = ScratchFile::create().map_err(failed)?.into();
        Ok(Arc::new(Spill(Arc::new(Shared { file, bytes_left: Arc::clone(&self.bytes_left) }))))
    }
}

impl SpillFile for Spill {
    fn size(&self) -> Option<u64> {
        Some(lock(&self.0.file).size())
    }

    /// The engine may read a file while it is still being written.
    fn read_stream(&self) -> Result<Pin<Box<dyn Stream<Item = Result<Bytes>> + Send>>> {
        let (spill, mut at) = (self.clone(), 0);
        Ok(Box::pin(futures::stream::iter(std::iter::from_fn(move || {
            let bytes = lock(&spill.0.file).read_some(at, READ_BYTES).map_err(|error| failed(error).into());
            bytes
                .map(|bytes| Some(bytes).filter(|bytes| !bytes.is_empty()).inspect(|bytes| at += bytes.len() as u64))
                .transpose()
        }))))
    }

    fn open_writer(&self) -> Result<Box<dyn SpillWriter>> {
        Ok(Box::new(self.clone()))
    }
}

impl Write for Spill {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = lock(&self.0.file).write(bytes).map_err(|error| io::Error::other(failed(error.into())))? as u64;
        // The file is counted even past the limit, since dropping it gives all of its bytes back.
        match self.0.bytes_left.fetch_sub(written, Ordering::Relaxed) as i64 >= written as i64 {
            true => Ok(written as usize),
            false => {
                Err(io::Error::other(Fault::TooLarge.error("the query needs more temporary space than --spill allows")))
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl SpillWriter for Spill {
    fn finish(&mut self) -> Result<()> {
        Ok(())
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.bytes_left.fetch_add(lock(&self.file).size(), Ordering::Relaxed);
    }
}

fn failed(error: cloakroom_formats::Error) -> Error {
    Fault::Unavailable.error(format!("a temporary file of the query failed: {error}"))
}

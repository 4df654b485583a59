use std::io::{self, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use bytes::Bytes;

use super::local_output::LocalOutput;
use super::{is_remote, s3};
use crate::{Result, ScratchFile, Source};

/// A file that appears under its name whole and durable, or not at all.
pub struct PendingFile(Pending);

enum Pending {
    Local(LocalOutput),
    /// An object waits in an encrypted temporary file, since its start may be patched at the end.
    Remote(ScratchFile, PathBuf),
}

impl PendingFile {
    pub fn create(path: &Path) -> Result<Self> {
        Ok(Self(match is_remote(path) {
            true => Pending::Remote(ScratchFile::create()?, path.to_owned()),
            false => Pending::Local(LocalOutput::create(path)?),
        }))
    }

    /// Replaces bytes that are already written.
    pub fn patch(&mut self, at: u64, bytes: &[u8]) -> Result<()> {
        match &mut self.0 {
            Pending::Local(file) => file.patch(at, bytes),
            Pending::Remote(file, _) => file.patch(at, bytes),
        }
    }

    pub fn publish(self, overwrite: bool) -> Result<()> {
        match self.0 {
            Pending::Local(file) => file.publish(overwrite),
            Pending::Remote(file, path) => {
                s3::upload(&file, &path, overwrite).map_err(|error| error.in_file(&path.display().to_string()))
            }
        }
    }

    fn content(&self) -> &dyn Source {
        match &self.0 {
            Pending::Local(file) => file,
            Pending::Remote(file, _) => file,
        }
    }
}

impl Write for PendingFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match &mut self.0 {
            Pending::Local(file) => file.write(bytes),
            Pending::Remote(file, _) => file.write(bytes),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Source for PendingFile {
    fn name(&self) -> &str {
        self.content().name()
    }

    fn size(&self) -> u64 {
        self.content().size()
    }

    fn read(&self, range: Range<u64>) -> Result<Bytes> {
        self.content().read(range)
    }
}

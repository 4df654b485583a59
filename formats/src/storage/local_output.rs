use std::fs::{self, File};
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use tempfile::TempPath;

use crate::source::checked_len;
use crate::{Error, Result, Source};

/// A local file that only its owner can read.
///
/// On Linux it has no name until it is published, so not even `kill -9` leaves a part behind. Elsewhere it has a
/// hidden one.
pub struct LocalOutput {
    file: File,
    hidden: Option<TempPath>,
    path: PathBuf,
    name: String,
    written: u64,
    flushing_from: u64,
}

/// The disk is told to start on each stretch of this size, so that little is left for the final sync.
const WRITE_BEHIND: u64 = 8 << 20;

impl LocalOutput {
    pub fn create(path: &Path) -> Result<Self> {
        let (name, folder) = (path.display().to_string(), folder_of(path));
        let (file, hidden) = match nameless::create(folder) {
            Some(file) => (file, None),
            None => {
                fs::metadata(folder).map_err(|error| Error::from(error).in_file(&folder.display().to_string()))?;
                let named = hidden_name().tempfile_in(folder).map_err(|error| Error::from(error).in_file(&name))?;
                let (file, hidden) = named.into_parts();
                (file, Some(hidden))
            }
        };
        Ok(Self { file, hidden, path: path.to_owned(), name, written: 0, flushing_from: 0 })
    }

    /// Replaces bytes that are already written.
    pub fn patch(&mut self, at: u64, bytes: &[u8]) -> Result<()> {
        Ok(self.file.write_all_at(bytes, at)?)
    }

    pub fn publish(self, overwrite: bool) -> Result<()> {
        let Self { file, hidden, path, name, .. } = self;
        let publish = || {
            file.sync_all()?;
            match (hidden, overwrite) {
                (None, false) => nameless::link(&file, &path)?,
                (None, true) => {
                    let linked = hidden_name().make_in(folder_of(&path), |hidden| nameless::link(&file, hidden))?;
                    linked.persist(&path).map_err(|failed| failed.error)?;
                }
                (Some(hidden), false) => hidden.persist_noclobber(&path)?,
                (Some(hidden), true) => hidden.persist(&path)?,
            }
            sync_folder(folder_of(&path))
        };
        publish().map_err(|error| Error::from(error).in_file(&name))
    }
}

impl Write for LocalOutput {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let amount = self.file.write(bytes)?;
        self.written += amount as u64;
        if self.written - self.flushing_from >= WRITE_BEHIND {
            nameless::start_flushing(&self.file, self.flushing_from..self.written);
            self.flushing_from = self.written;
        }
        Ok(amount)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Source for LocalOutput {
    fn name(&self) -> &str {
        &self.name
    }

    fn size(&self) -> u64 {
        self.written
    }

    fn read(&self, range: Range<u64>) -> Result<Bytes> {
        let mut bytes = vec![0; checked_len(&range, self.written)?];
        self.file.read_exact_at(&mut bytes, range.start)?;
        Ok(bytes.into())
    }
}

/// Makes the folder's list of names durable.
pub fn sync_folder(folder: &Path) -> io::Result<()> {
    File::open(folder)?.sync_all()
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn hidden_name() -> tempfile::Builder<'static, 'static> {
    let mut builder = tempfile::Builder::new();
    builder.prefix(".cloakroom-partial-");
    builder
}

#[cfg(target_os = "linux")]
mod nameless {
    use std::os::fd::AsRawFd;

    use rustix::fs::{Advice, AtFlags, CWD, Mode, OFlags};

    use super::*;

    /// `None` on a file system without `O_TMPFILE`, or without `/proc` to link it through.
    pub fn create(folder: &Path) -> Option<File> {
        let opened =
            rustix::fs::open(folder, OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC, Mode::RUSR | Mode::WUSR);
        opened.ok().map(File::from).filter(|_| Path::new("/proc/self/fd").exists())
    }

    pub fn link(file: &File, path: &Path) -> io::Result<()> {
        Ok(rustix::fs::linkat(CWD, format!("/proc/self/fd/{}", file.as_raw_fd()), CWD, path, AtFlags::SYMLINK_FOLLOW)?)
    }

    /// On dirty pages this advice starts the write, and waits for nothing.
    pub fn start_flushing(file: &File, range: Range<u64>) {
        let _only_advice =
            rustix::fs::fadvise(file, range.start, (range.end - range.start).try_into().ok(), Advice::DontNeed);
    }
}

#[cfg(not(target_os = "linux"))]
mod nameless {
    use super::*;

    pub fn create(_: &Path) -> Option<File> {
        None
    }

    pub fn link(_: &File, _: &Path) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn start_flushing(_: &File, _: Range<u64>) {}
}

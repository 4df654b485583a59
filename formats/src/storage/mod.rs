//! Where files are: on a local file system, or in S3 for a path that starts with `s3://`.

mod local_output;
mod pending;
mod s3;

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

pub use local_output::sync_folder;
pub use pending::PendingFile;

use crate::{Error, LocalFile, Result, Source};

/// A file in a listing.
#[derive(Clone)]
pub struct Listed {
    pub path: PathBuf,
    pub modified: SystemTime,
}

pub fn is_remote(path: &Path) -> bool {
    path.as_os_str().as_encoded_bytes().starts_with(s3::SCHEME.as_bytes())
}

pub fn absolute(path: &Path) -> Result<PathBuf> {
    match path.to_string_lossy().split_once("://") {
        _ if is_remote(path) => Ok(path.to_owned()),
        Some((scheme, _)) if !scheme.contains('/') => {
            Err(Error::Invalid(format!("{scheme}:// is not supported; give a local path, or s3://bucket/key")))
        }
        _ => Ok(std::path::absolute(path)?),
    }
}

/// `name` is what errors call it.
pub fn open(path: &Path, name: String) -> Result<Arc<dyn Source>> {
    match is_remote(path) {
        true => Ok(Arc::new(s3::Object::open(path, name.clone()).map_err(|error| error.in_file(&name))?)),
        false => Ok(Arc::new(LocalFile::open(path, name)?)),
    }
}

pub fn exists(path: &Path) -> Result<bool> {
    if is_remote(path) {
        Ok(unless_missing(s3::Object::open(path, String::new()))?.is_some())
    } else {
        Ok(path.symlink_metadata().is_ok())
    }
}

/// `None` if there is no such file.
pub fn read_small(path: &Path) -> Result<Option<Vec<u8>>> {
    unless_missing(if is_remote(path) { s3::read_whole(path) } else { fs::read(path).map_err(Error::from) })
}

/// The entries of a local folder, or every object below a prefix. A folder that is missing has none.
pub fn list(folder: &Path) -> Result<Vec<Listed>> {
    if is_remote(folder) {
        return s3::list(folder);
    }
    let listed = |entry: io::Result<fs::DirEntry>| {
        let entry = entry?;
        let modified = unless_missing(entry.metadata().and_then(|metadata| metadata.modified()).map_err(Error::from))?;
        Ok(modified.map(|modified| Listed { path: entry.path(), modified }))
    };
    let entries = unless_missing(fs::read_dir(folder).map_err(Error::from))?;
    entries.into_iter().flatten().filter_map(|entry| listed(entry).transpose()).collect()
}

/// A file that is missing is no error.
pub fn remove(path: &Path) -> Result<()> {
    unless_missing(if is_remote(path) { s3::remove(path) } else { fs::remove_file(path).map_err(Error::from) })
        .map(drop)
}

/// Makes a folder that only its owner can enter, durably. S3 has no folders.
pub fn make_folder(folder: &Path) -> Result<()> {
    if !is_remote(folder) {
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        folder.ancestors().take(2).try_for_each(sync_folder)?;
    }
    Ok(())
}

fn unless_missing<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(Error::Io(error)) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::InvalidFilename) => {
            Ok(None)
        }
        other => other.map(Some),
    }
}

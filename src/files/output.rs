//! Output files: written in full first, and given their names only when the caller publishes them.

use std::fs;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cloakroom_formats::{
    Codec, DataKey, Formats, OutputFormat, PendingFile, Sink, Source, WriteSpec, storage, sync_folder,
};
use cloakroom_keys::{Keyring, random_id};
use cloakroom_tokens::ColumnPlan;
use tempfile::TempDir;

use super::{Descriptor, Partition, SealedDescriptor, partition_folder};
use crate::catalog::Layout;
use crate::error::refuse;
use crate::{Error, Result};

#[derive(Clone)]
pub struct Output {
    pub destination: Destination,
    /// By default, the one that the file's name ends in.
    pub format: Option<String>,
    pub codec: Option<Codec>,
    pub overwrite: bool,
}

#[derive(Clone)]
pub enum Destination {
    File(PathBuf),
    /// A new folder, with the input's partition folders for the columns that are not protected.
    Folder(PathBuf),
    Stdout,
}

/// How a file is protected.
pub struct Sealing<'a> {
    pub keyring: &'a Keyring,
    pub layout: Layout,
    pub plan: ColumnPlan,
    pub encrypt: bool,
    pub partition: Partition,
    pub folder: Option<(String, usize)>,
}

/// Writes the rows, given where and how, and returns their number.
pub type Fill<'a> = &'a dyn Fn(&WriteSpec, Sink) -> Result<u64>;

/// A complete file that has no name yet.
pub struct Written {
    pub rows: u64,
    pub file_id: String,
    path: PathBuf,
    file: PendingFile,
    sidecar: Option<String>,
}

impl Output {
    pub fn file(path: impl Into<PathBuf>) -> Self {
        Self { destination: Destination::File(path.into()), format: None, codec: None, overwrite: false }
    }

    /// For a record that is read in another folder, on another day.
    pub(crate) fn place(&self) -> String {
        match &self.destination {
            Destination::File(path) | Destination::Folder(path) => {
                storage::absolute(path).unwrap_or_else(|_| path.clone()).display().to_string()
            }
            Destination::Stdout => "on standard output".into(),
        }
    }

    /// Checks all that can be checked before any work is done.
    pub(crate) fn prepare(&self, formats: &Formats) -> Result<(Arc<dyn OutputFormat>, Option<Codec>)> {
        let name = match &self.destination {
            Destination::File(path) | Destination::Folder(path) if let Err(error) = storage::absolute(path) => {
                return Err(error.into());
            }
            Destination::File(path) if path.is_dir() => {
                refuse!("{} is a folder; end it with / to write into it", path.display())
            }
            Destination::File(path) if !self.overwrite && storage::exists(path)? => {
                refuse!("{} exists; give --overwrite to replace it", path.display())
            }
            Destination::File(path) if path.exists() && !path.is_file() => {
                refuse!("{} is not an ordinary file; use --out - for standard output", path.display())
            }
            Destination::File(path) => path.display().to_string(),
            Destination::Folder(path) if !storage::list(path)?.is_empty() => {
                refuse!("{} exists and is not empty; a folder is never replaced", path.display())
            }
            Destination::Folder(_) => "parquet".into(),
            Destination::Stdout => "csv".into(),
        };
        let (format, codec) = formats.output_for(self.format.as_ref().unwrap_or(&name))?;
        Ok((format, self.codec.or(codec)))
    }
}

/// Runs `fill` with what the file needs in order to be protected, and returns its rows and descriptor.
fn fill_sealed(
    spec: WriteSpec,
    sealing: &Sealing,
    fill: Fill,
    sink: Sink,
) -> Result<(u64, Descriptor, SealedDescriptor)> {
    let Sealing { keyring, layout, plan, encrypt, partition, folder } = sealing;
    let descriptor = Descriptor {
        file_id: random_id()?,
        encrypted: *encrypt,
        layout: layout.clone(),
        partition: partition.clone(),
        folder: folder.clone(),
    };
    let (sealed, key) = (descriptor.seal(keyring)?, encrypt.then(|| DataKey::generate(keyring)).transpose()?);
    let random_columns =
        plan.steps().iter().filter(|step| step.leaf.path.len() == 1).map(|step| step.leaf.name()).collect();
    let rows = fill(&WriteSpec { descriptor: Some(&sealed.text), key: key.as_ref(), random_columns, ..spec }, sink)?;
    Ok((rows, descriptor, sealed))
}

pub fn write_to_stdout(spec: WriteSpec, sealing: Option<&Sealing>, fill: Fill) -> Result<u64> {
    let mut out = BufWriter::with_capacity(1 << 18, io::stdout());
    // The seal of an unencrypted file comes last and goes elsewhere, so a stream has no descriptor.
    let rows = match sealing.filter(|sealing| sealing.encrypt) {
        Some(sealing) => fill_sealed(spec, sealing, fill, &mut out)?.0,
        None => fill(&spec, &mut out)?,
    };
    out.flush()?;
    Ok(rows)
}

impl Written {
    pub fn create(
        path: &Path,
        format: &dyn OutputFormat,
        spec: WriteSpec,
        sealing: Option<&Sealing>,
        fill: Fill,
    ) -> Result<Self> {
        let mut file = PendingFile::create(path)?;
        let mut out = BufWriter::with_capacity(1 << 18, &mut file);
        let filled = match sealing {
            Some(sealing) => fill_sealed(spec, sealing, fill, &mut out)
                .map(|(rows, descriptor, sealed)| (rows, Some((descriptor, sealed)))),
            None => fill(&spec, &mut out).map(|rows| (rows, None)),
        };
        let flushed = filled.and_then(|filled| Ok(out.flush().map(|()| filled)?));
        drop(out);
        let (rows, sealed) = flushed.map_err(|error| match error {
            Error::Io(_) | Error::Formats(cloakroom_formats::Error::Io(_)) => error.at(path.display().to_string()),
            other => other,
        })?;
        let (mut file_id, mut sidecar) = (String::new(), None);
        if let Some((descriptor, mut sealed)) = sealed {
            if !descriptor.encrypted {
                sealed.finish(&mut file, format.holds_descriptor())?;
                sidecar = (!format.holds_descriptor()).then_some(sealed.text);
            }
            file_id = descriptor.file_id;
        }
        Ok(Self { rows, file_id, path: path.to_owned(), file, sidecar })
    }

    pub fn bytes(&self) -> u64 {
        self.file.size()
    }

    /// The descriptor goes first: alone it is harmless, while tokens without it could be tokenized again.
    pub fn publish(self, overwrite: bool) -> Result<()> {
        let mut sidecar_path = self.path.into_os_string();
        sidecar_path.push(Formats::SIDECAR);
        let sidecar_path = Path::new(&sidecar_path);
        if let Some(text) = &self.sidecar {
            let mut sidecar = PendingFile::create(sidecar_path)?;
            writeln!(sidecar, "{text}")?;
            sidecar.publish(true)?;
        }
        self.file.publish(overwrite)?;
        if self.sidecar.is_none() && storage::exists(sidecar_path)? {
            storage::remove(sidecar_path).map_err(|error| error.in_file(&sidecar_path.display().to_string()))?;
        }
        Ok(())
    }
}

/// A local folder is filled under a hidden name, and then renamed. S3 cannot rename, so there the files wait until
/// all are written.
pub struct PendingFolder {
    hidden: Option<TempDir>,
    waiting: Vec<Written>,
    path: PathBuf,
}

impl PendingFolder {
    pub fn create(path: &Path) -> Result<Self> {
        if storage::is_remote(path) {
            return Ok(Self { hidden: None, waiting: Vec::new(), path: path.to_owned() });
        }
        let path = std::path::absolute(path)?.components().collect::<PathBuf>();
        let parent = path.parent().unwrap_or(Path::new("/"));
        let hidden = tempfile::Builder::new()
            .prefix(".cloakroom-partial-")
            .tempdir_in(parent)
            .map_err(Error::at_path(parent))?;
        Ok(Self { hidden: Some(hidden), waiting: Vec::new(), path })
    }

    /// Where a local one is until then.
    pub fn unpublished(&self) -> &Path {
        self.hidden.as_ref().map_or(&self.path, |hidden| hidden.path())
    }

    /// Makes a partition's folder, and returns the path of its file.
    pub fn place(&self, partition: &Partition, file_name: &str) -> Result<PathBuf> {
        let Some(hidden) = &self.hidden else { return Ok(self.path.join(partition_folder(partition).join(file_name))) };
        let folder = hidden.path().join(partition_folder(partition));
        fs::create_dir_all(&folder)?;
        folder.ancestors().take(partition.len() + 1).try_for_each(sync_folder)?;
        Ok(folder.join(file_name))
    }

    pub fn add(&mut self, file: Written) -> Result<()> {
        if self.hidden.is_some() {
            return file.publish(false);
        }
        self.waiting.push(file);
        Ok(())
    }

    pub fn publish(self) -> Result<()> {
        let Some(mut hidden) = self.hidden else {
            return self.waiting.into_iter().try_for_each(|file| file.publish(false));
        };
        fs::rename(hidden.path(), &self.path).map_err(Error::at_path(&self.path))?;
        hidden.disable_cleanup(true);
        Ok(sync_folder(self.path.parent().unwrap_or(Path::new("/")))?)
    }
}

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field};
use cloakroom_formats::{InputFile, Pace, in_order, storage};

use sha2::{Digest, Sha256};

use super::{Overrides, Tables};
use crate::audit::AuditRows;
use crate::catalog::{Attachment, Layout, State, Storage, StoredFile, Table};
use crate::error::{lock, refuse};
use crate::files::{Dataset, Input, Located, Opener, check_blank, shown};
use crate::{Error, Result};

const MOST_CACHED: usize = 1024;

#[derive(Clone)]
pub struct Opened {
    pub dataset: Arc<Dataset>,
    /// For each file of a stored table.
    pub overrides: Vec<Arc<Overrides>>,
    /// It differs whenever the files do.
    pub stamp: [u8; 32],
}

#[derive(Default)]
pub struct Cached {
    /// What was opened last, and under which layout.
    whole: Option<(Opened, Layout)>,
    /// By path, each with the stamp that it had.
    files: HashMap<String, (String, Arc<dyn InputFile>)>,
    overrides: HashMap<String, (String, Arc<Overrides>)>,
}

impl Tables {
    /// A table's files, checked against what the catalog knows of them. It blocks.
    pub fn open(&self, table: &Table, state: &State) -> Result<Opened> {
        let finish = |dataset: Dataset, stamp| {
            Ok(Opened {
                dataset: Arc::new(dataset.under(&table.layout, &table.dropped, Some(state))?),
                overrides: Vec::new(),
                stamp,
            })
        };
        match &table.storage {
            Storage::View => refuse!("the view {} has no files", table.name),
            Storage::Audit => finish(Dataset::of_rows(&table.name, AuditRows::open(&self.catalog, table)?)?, [0; 32]),
            Storage::Stored(files) => self.open_stored(table, files, state),
            Storage::Attached(attachment @ Attachment { locations, format, text, .. }) => {
                let input = Input {
                    locations: locations.clone(),
                    format: format.clone(),
                    text: text.clone(),
                    ..Input::default()
                };
                let ignored = table.dropped.iter().map(|name| Arc::new(Field::new(name, DataType::Utf8, true)));
                let opener = Opener::new(&self.formats, Some(state), &input)?
                    .expecting(table.layout.schema.fields().iter().cloned().chain(ignored));
                let stamp = opener.stamp();
                let cached = self.with_cache(table, state, |cached| cached.whole.clone());
                if let Some((opened, _)) =
                    cached.filter(|(opened, layout)| opened.stamp == stamp && *layout == table.layout)
                {
                    return Ok(opened);
                }
                let dataset = opener.open(false)?;
                check_attached(&dataset, attachment, table)?;
                finish(dataset, stamp).inspect(|opened| {
                    self.with_cache(table, state, |cached| cached.whole = Some((opened.clone(), table.layout.clone())))
                })
            }
        }
    }

    /// Some files under a table's layout. They need not be committed.
    pub fn open_stored(&self, table: &Table, files: &[StoredFile], state: &State) -> Result<Opened> {
        let stamp = |path: &str| match self.home.tables().join(path) {
            // Asking S3 about each object would cost more than most queries, and each read checks its tag.
            path if storage::is_remote(&path) => Ok(String::new()),
            path => storage::open(&path, shown(&path)).map(|source| source.stamp()),
        };
        let stamps = files
            .iter()
            .flat_map(StoredFile::paths)
            .map(|path| Ok((path, stamp(path)?)))
            .collect::<Result<HashMap<_, _>>>()?;
        let mut digest = Sha256::new();
        files
            .iter()
            .flat_map(StoredFile::paths)
            .for_each(|path| digest.update([path.as_str(), &stamps[path]].concat()));
        let stamp = digest.finalize().into();
        let last = self.with_cache(table, state, |cached| cached.whole.clone());
        if let Some((opened, _)) = last.filter(|(opened, layout)| opened.stamp == stamp && *layout == table.layout) {
            return Ok(opened);
        }
        let known = |cached: &Cached, file: &StoredFile| {
            let overrides = match &file.overrides {
                Some(entry) => {
                    Arc::clone(&cached.overrides.get(&entry.path).filter(|(stamp, _)| *stamp == stamps[&entry.path])?.1)
                }
                None => Arc::new(Overrides::none(file)),
            };
            Some((
                Arc::clone(&cached.files.get(&file.path).filter(|(stamp, _)| *stamp == stamps[&file.path])?.1),
                overrides,
            ))
        };
        let mut opened: Vec<_> =
            self.with_cache(table, state, |cached| files.iter().map(|file| known(cached, file)).collect());
        let missing: Vec<usize> = (0..files.len()).filter(|&at| opened[at].is_none()).collect();
        let threads =
            missing.len().min(if storage::is_remote(&self.home.tables()) { 16 } else { Pace::default().threads });
        let open = |&at: &usize| Ok([Ok((at, self.open_file(&files[at], state)?))]);
        for (at, fresh) in std::thread::scope(|scope| {
            in_order(scope, missing.iter(), Pace { threads, ahead: 1 }, open)
                .collect::<std::result::Result<Vec<_>, _>>()
        })? {
            opened[at] = Some(fresh);
        }
        let (inputs, overrides): (Vec<_>, Vec<_>) = opened.into_iter().flatten().unzip();
        if !missing.is_empty() {
            self.with_cache(table, state, |cached| {
                let kept: std::collections::HashSet<&String> = table.all_paths().collect();
                cached.files.retain(|path, _| kept.contains(path));
                cached.overrides.retain(|path, _| kept.contains(path));
                for (file, at) in missing.iter().map(|&at| (&files[at], at)) {
                    cached.files.insert(file.path.clone(), (stamps[&file.path].clone(), Arc::clone(&inputs[at])));
                    cached.overrides.extend(
                        file.overrides.iter().map(|entry| {
                            (entry.path.clone(), (stamps[&entry.path].clone(), Arc::clone(&overrides[at])))
                        }),
                    );
                }
            });
        }
        let names = files.iter().map(|file| shown(&self.home.tables().join(&file.path)));
        let dataset = Arc::new(Dataset::of_table(names.zip(inputs).collect(), &table.layout, state)?);
        let opened = Opened { dataset, overrides, stamp };
        self.with_cache(table, state, |cached| cached.whole = Some((opened.clone(), table.layout.clone())));
        Ok(opened)
    }

    /// After a failed read, so that files that were restored are opened anew.
    pub fn forget(&self, table: &Table) {
        lock(&self.opened).remove(&table.id);
    }

    fn open_file(&self, file: &StoredFile, state: &State) -> Result<(Arc<dyn InputFile>, Arc<Overrides>)> {
        let located = Located { path: self.home.tables().join(&file.path), partition: Vec::new() };
        let found = Opener::of_files(&self.formats, Some(state), &Input::default(), vec![located])?
            .open_files(false)?
            .remove(0);
        if !found.descriptor.is_some_and(|descriptor| descriptor.encrypted && descriptor.file_id == file.id) {
            return Err(Error::Tampered(found.name));
        }
        Ok((found.file, Arc::new(self.open_overrides(file, state)?)))
    }

    pub fn open_overrides(&self, file: &StoredFile, state: &State) -> Result<Overrides> {
        let Some(entry) = &file.overrides else { return Ok(Overrides::none(file)) };
        Overrides::open(
            file,
            &entry.path,
            storage::read_small(&self.home.tables().join(&entry.path))?.as_deref(),
            state,
        )
    }

    fn with_cache<T>(&self, table: &Table, state: &State, work: impl FnOnce(&mut Cached) -> T) -> T {
        let mut cache = lock(&self.opened);
        if !cache.contains_key(&table.id) {
            let live: std::collections::HashSet<&String> = state.tables.values().map(|table| &table.id).collect();
            let is_full = cache.len() >= MOST_CACHED;
            cache.retain(|id, _| !is_full && live.contains(id));
        }
        work(cache.entry(table.id.clone()).or_default())
    }
}

/// New files are welcome. Protected files that were there when the table was attached must still be.
fn check_attached(dataset: &Dataset, attachment: &Attachment, table: &Table) -> Result<()> {
    match (&attachment.file_ids, dataset.file_ids()) {
        (None, None) => check_blank(dataset, &table.blank),
        (Some(expected), Some(found)) => match expected.iter().find(|(path, id)| found.get(*path) != Some(id)) {
            Some((path, _)) => refuse!(
                "{} is missing, or was replaced; if that is intended, run `cloakroom attach --overwrite`",
                shown(path.as_ref())
            ),
            None => Ok(()),
        },
        (Some(_), None) => refuse!("its files were protected when it was attached, and are clear now"),
        (None, Some(_)) => refuse!("its files were clear when it was attached, and are protected now"),
    }
}

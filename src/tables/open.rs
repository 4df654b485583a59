use std::sync::Arc;

use arrow::datatypes::{DataType, Field};
use cloakroom_formats::storage;

use super::Tables;
use crate::audit::AuditRows;
use crate::catalog::{Attachment, Layout, State, Storage, Table};
use crate::error::{lock, refuse};
use crate::files::{Dataset, Input, Located, Opener, check_blank, shown};
use crate::{Error, Result};

const MOST_CACHED: usize = 1024;

#[derive(Clone)]
pub struct Opened {
    pub dataset: Arc<Dataset>,
    /// Differs whenever the files do.
    pub stamp: [u8; 32],
}

pub struct Cached {
    opened: Opened,
    version: u64,
    layout: Layout,
}

impl Tables {
    /// A table's files, checked against what the catalog knows of them. It blocks.
    pub fn open(&self, table: &Table, state: &State) -> Result<Opened> {
        let finish = |dataset: Dataset| dataset.under(&table.layout, &table.dropped, Some(state)).map(Arc::new);
        let opener = match &table.storage {
            Storage::Audit => {
                let (rows, stamp) = AuditRows::open(&self.catalog, table)?;
                return Ok(Opened { dataset: finish(Dataset::of_rows(&table.name, rows)?)?, stamp });
            }
            Storage::Stored(files) if files.is_empty() => {
                return Ok(Opened { dataset: Arc::new(Dataset::empty(&table.layout, state)?), stamp: [0; 32] });
            }
            Storage::Stored(files) => {
                // Asking S3 about each object would cost more than most queries, and each read checks its tag.
                if let Some(opened) = self.cached(table).filter(|_| storage::is_remote(&self.home.tables())) {
                    return Ok(opened);
                }
                let located = files
                    .iter()
                    .map(|file| Located { path: self.home.tables().join(&file.path), partition: Vec::new() });
                Opener::of_files(&self.formats, Some(state), &Input::default(), located.collect())?
            }
            Storage::Attached(Attachment { locations, format, text, .. }) => {
                let input = Input {
                    locations: locations.clone(),
                    format: format.clone(),
                    text: text.clone(),
                    ..Input::default()
                };
                let ignored = table.dropped.iter().map(|name| Arc::new(Field::new(name, DataType::Utf8, true)));
                Opener::new(&self.formats, Some(state), &input)?
                    .expecting(table.layout.schema.fields().iter().cloned().chain(ignored))
            }
        };
        let stamp = opener.stamp();
        if let Some(opened) = self.cached(table).filter(|opened| opened.stamp == stamp) {
            return Ok(opened);
        }
        let dataset = opener.open(false)?;
        match &table.storage {
            Storage::Attached(attachment) => check_attached(&dataset, attachment, table)?,
            _ => check_stored(&dataset, table)?,
        }
        let (opened, mut cache) = (Opened { dataset: finish(dataset)?, stamp }, lock(&self.opened));
        cache.retain(|id, _| state.tables.values().any(|table| table.id == *id));
        if cache.len() >= MOST_CACHED {
            cache.clear();
        }
        cache.insert(
            table.id.clone(),
            Cached { opened: opened.clone(), version: table.version, layout: table.layout.clone() },
        );
        Ok(opened)
    }

    /// After a failed read, so that files that were restored are opened anew.
    pub fn forget(&self, table: &Table) {
        lock(&self.opened).remove(&table.id);
    }

    fn cached(&self, table: &Table) -> Option<Opened> {
        let cache = lock(&self.opened);
        let cached =
            cache.get(&table.id).filter(|cached| cached.version == table.version && cached.layout == table.layout);
        cached.map(|cached| cached.opened.clone())
    }
}

fn check_stored(dataset: &Dataset, table: &Table) -> Result<()> {
    for (found, expected) in dataset.files.iter().zip(table.files()) {
        if !found
            .descriptor
            .as_ref()
            .is_some_and(|descriptor| descriptor.encrypted && descriptor.file_id == expected.id)
        {
            return Err(Error::Tampered(found.name.clone()));
        }
    }
    Ok(())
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

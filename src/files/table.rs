use std::sync::Arc;

use arrow::datatypes::{DataType, Field};
use cloakroom_formats::Formats;

use super::{Dataset, Input, Located, Opener, check_blank};
use crate::catalog::{Attachment, Home, State, Storage, StoredFile, Table};
use crate::error::refuse;
use crate::{Error, Result};

/// A table's files as they are now, checked against what the catalog knows of them.
pub fn open_table(table: &Table, state: &State, home: &Home, formats: &Formats) -> Result<Dataset> {
    let dataset = match &table.storage {
        Storage::Stored(files) => open_stored(files, state, home, formats)?,
        Storage::Attached(attachment) => open_attached(attachment, table, state, formats)?,
    };
    dataset.under(&table.layout, &table.dropped, Some(state))
}

fn open_stored(files: &[StoredFile], state: &State, home: &Home, formats: &Formats) -> Result<Dataset> {
    let located = files.iter().map(|file| Located { path: home.tables().join(&file.path), partition: Vec::new() });
    let dataset = Opener::of_files(formats, Some(state), &Input::default(), located.collect())?.open(false)?;
    for (found, expected) in dataset.files.iter().zip(files) {
        if !found
            .descriptor
            .as_ref()
            .is_some_and(|descriptor| descriptor.encrypted && descriptor.file_id == expected.id)
        {
            return Err(Error::Tampered(found.name.clone()));
        }
    }
    Ok(dataset)
}

/// New files are welcome. Protected files that were there when the table was attached must still be.
fn open_attached(attachment: &Attachment, table: &Table, state: &State, formats: &Formats) -> Result<Dataset> {
    let Attachment { locations, format, text, file_ids } = attachment.clone();
    let input = Input { locations, format, text, ..Input::default() };
    let ignored = table.dropped.iter().map(|name| Arc::new(Field::new(name, DataType::Utf8, true)));
    let dataset = Opener::new(formats, Some(state), &input)?
        .expecting(table.layout.schema.fields().iter().cloned().chain(ignored))
        .open(false)?;
    match (file_ids, dataset.file_ids()) {
        (None, None) => check_blank(&dataset, &table.blank)?,
        (Some(expected), Some(found)) => {
            if let Some((path, _)) = expected.into_iter().find(|(path, id)| found.get(path) != Some(id)) {
                let shown = Located { path: path.into(), partition: Vec::new() }.shown();
                refuse!("{shown} is missing, or was replaced; if that is intended, run `cloakroom attach --overwrite`");
            }
        }
        (Some(_), None) => refuse!("its files were protected when it was attached, and are clear now"),
        (None, Some(_)) => refuse!("its files were clear when it was attached, and are protected now"),
    }
    Ok(dataset)
}

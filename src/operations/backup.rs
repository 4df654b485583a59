//! A backup is a local home that nobody writes to: the catalog at one moment, and the files that it names.

use std::collections::HashSet;
use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use cloakroom_formats::{Pace, PendingFile, SourceReader, in_order, storage};
use tokio::task::block_in_place;

use crate::caller::Request;
use crate::catalog::{Catalog, Change, Home, Record, RecordId, State, StoredFile, Table};
use crate::error::refuse;
use crate::files::{PendingFolder, shown};
use crate::tables::{Hold, Tables, retrying};
use crate::{Error, Result};

const MARKER: &str = "cloakroom-backup";
const FORMAT: &str = "cloakroom backup 1\n";

pub async fn back_up(request: &Request, folder: &Path) -> Result<()> {
    let (tables, folder) = (&request.services.tables, &storage::absolute(folder)?);
    if storage::is_remote(folder)
        || !block_in_place(|| storage::list(folder)).map_err(|error| error.in_file(&shown(folder)))?.is_empty()
    {
        refuse!("a backup goes into a local folder that is new or empty, which {} is not", folder.display());
    }
    folder.parent().into_iter().try_for_each(storage::make_folder)?;
    // Noted first: what a killed backup leaves is a copy too, and a restored home should know where it came from.
    let note = |state: &Arc<State>| {
        let name = format!("the backup {}", folder.display());
        Ok((vec![state.note_copy(name, state.elements.keys().cloned().collect(), [].into())], ()))
    };
    request.activity.branch().commit(note).await?;
    let snapshot = || async {
        // Held before the moment is chosen, since busy tables lose their old files at once.
        let earlier = hold_all(tables, &*tables.catalog.state().await?, &HashSet::new()).await?;
        let pending = PendingFolder::create(folder)?;
        let copy = tables.home.elsewhere(pending.unpublished());
        let catalog = copy.copy_of(&tables.catalog, || Ok(())).await?;
        let later = hold_all(tables, &catalog.last_seen(), &earlier.iter().map(|(id, _)| id).collect()).await?;
        Ok((pending, copy, catalog, [earlier, later]))
    };
    let (pending, copy, catalog, _holds) = retrying(snapshot).await?;
    catalog.commit(|state| Ok((forget_other_files(state), ()))).await?;
    block_in_place(|| copy_files(&catalog.last_seen(), &tables.home, &copy))?;
    catalog.close_whole().await?;
    let mut marker = PendingFile::create(&copy.folder.join(MARKER))?;
    marker.write_all(FORMAT.as_bytes())?;
    marker.publish(false)?;
    pending.publish()
}

/// `home`'s keys, on a backup's folder.
pub fn backup_in(home: &Home, folder: &Path) -> Result<Home> {
    match storage::read_small(&folder.join(MARKER))? {
        Some(format) if format == FORMAT.as_bytes() => Ok(home.elsewhere(&std::path::absolute(folder)?)),
        Some(_) => refuse!("the backup in {} is of a version that this release does not know", folder.display()),
        None => refuse!("{} is not a whole backup: it has no file {MARKER}", folder.display()),
    }
}

pub async fn restore(backup: &Tables, home: &Home) -> Result<()> {
    let state = backup.catalog.last_seen();
    let is_foreign = |file: &storage::Listed| {
        let name = file.path.file_name().unwrap_or_default().to_string_lossy();
        StoredFile::is_name(&name)
            && !state.tables.values().flat_map(|table| table.all_paths()).any(|path| *path == name)
    };
    // Its vacuum would take another home's files for orphans.
    let add_files = || match storage::list(&home.tables())?.iter().any(is_foreign) {
        true => refuse!("{} has the files of other tables; name a new home", home.tables().display()),
        false => copy_files(&state, &backup.home, home),
    };
    Catalog::close(&home.copy_of(&backup.catalog, add_files).await?).await
}

/// By table id.
async fn hold_all(tables: &Tables, state: &State, except: &HashSet<&String>) -> Result<Vec<(String, Hold)>> {
    let mut holds = Vec::new();
    for table in state.tables.values().filter(|table| !except.contains(&table.id)) {
        holds.push((table.id.clone(), tables.hold(table).await?));
    }
    Ok(holds)
}

/// Old files have no readers in a backup, and a rotation stages its files again.
fn forget_other_files(state: &State) -> Vec<Change> {
    let pared = state.tables.values().filter(|table| table.all_files().count() > table.files().len()).map(|table| {
        let table =
            Table { retired: Vec::new(), staged: Vec::new(), oldest_version: table.version, ..Table::clone(table) };
        Change::Put(Record::Table(Arc::new(table)))
    });
    pared.chain(state.dropped.keys().map(|id| Change::Remove(RecordId::Dropped(id.clone())))).collect()
}

fn copy_files(state: &State, from: &Home, to: &Home) -> Result<()> {
    let copy = |name: &String| {
        let (source, path) = (from.tables().join(name), to.tables().join(name));
        let (source, mut copy) = (storage::open(&source, shown(&source))?, PendingFile::create(&path)?);
        std::io::copy(&mut SourceReader::whole(&source), &mut copy).map_err(Error::at_path(&path))?;
        Ok([copy.publish(true)])
    };
    let names = state.tables.values().flat_map(|table| table.all_paths());
    Ok(std::thread::scope(|scope| {
        in_order(scope, names, Pace::default(), copy).collect::<std::result::Result<(), _>>()
    })?)
}

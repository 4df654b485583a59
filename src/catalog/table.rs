use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema, TimeUnit};
use cloakroom_formats::TextOptions;
use cloakroom_policies::{Protected, TableFacts};
use serde::{Deserialize, Serialize};

use super::Layout;
use crate::Result;

pub const AUDIT_TABLE: &str = "audit_log";

#[derive(Clone, Serialize, Deserialize)]
pub struct Table {
    pub name: String,
    /// Random, so that a table made anew under an old name is another table.
    pub id: String,
    pub layout: Layout,
    /// Columns that its input has, and that are left out.
    pub dropped: Vec<String>,
    /// Leaves that were empty when it was scanned, so that appends are scanned for them.
    pub blank: Vec<Vec<String>>,
    pub storage: Storage,
    /// The user who made it, and may grant on its rows. `None` for the operator.
    pub owner: Option<String>,
    /// Rises with each change to its files.
    pub version: u64,
    /// Files of earlier versions, which a reader may still need.
    pub retired: Vec<Retired>,
    /// The earliest version whose files are all still there.
    pub oldest_version: u64,
    /// Recent loads, so that one that is sent again adds nothing.
    pub loads: Vec<Load>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Retired {
    pub file: StoredFile,
    /// The first version without it.
    pub version: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Load {
    pub id: String,
    pub rows: u64,
    /// In seconds since 1970.
    pub at: i64,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Storage {
    /// Immutable files in the table's folder, in the order that they were written.
    Stored(Vec<StoredFile>),
    Attached(Attachment),
    /// The audit log, which is built in.
    Audit,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct StoredFile {
    /// Below the folder of tables.
    pub path: String,
    /// The id in its descriptor.
    pub id: String,
    pub rows: u64,
    /// The version that added it, and its place among that version's files.
    pub added: (u64, usize),
}

/// Files that stay where they are.
#[derive(Clone, Serialize, Deserialize)]
pub struct Attachment {
    /// Absolute paths or globs.
    pub locations: Vec<String>,
    pub format: Option<String>,
    pub text: TextOptions,
    /// For protected files, the id of each one that was there, by path. `None` for clear files.
    pub file_ids: Option<BTreeMap<String, String>>,
}

impl StoredFile {
    pub fn new_name(table: &Table) -> Result<String> {
        Ok(format!("{}-{}.parquet", table.id, cloakroom_keys::random_id()?))
    }

    /// Whether `new_name` could have made it.
    pub fn is_name(name: &str) -> bool {
        let ids = name.strip_suffix(".parquet").and_then(|ids| ids.split_once('-'));
        ids.is_some_and(|ids| [ids.0, ids.1].iter().all(|id| id.len() == 32 && hex::decode(id).is_ok()))
    }
}

impl Table {
    pub fn new(name: &str, layout: Layout, storage: Storage) -> Result<Self> {
        // Any column may be NULL in tomorrow's file.
        let fields = layout.schema.fields().iter().map(|field| field.as_ref().clone().with_nullable(true));
        let layout = Layout { schema: Arc::new(Schema::new(fields.collect::<Vec<_>>())), ..layout };
        Ok(Self { name: name.to_owned(), id: cloakroom_keys::random_id()?, layout, storage, ..Self::of_audit() })
    }

    pub(super) fn of_audit() -> Self {
        let (text, list) = (DataType::Utf8, DataType::new_list(DataType::Utf8, true));
        let groups: [(&[&str], DataType); 5] = [
            (&["sequence"], DataType::Int64),
            (&["time"], DataType::Timestamp(TimeUnit::Microsecond, Some("+00:00".into()))),
            (&["request", "user", "credential", "client", "action", "outcome", "statement"], text),
            (&["tables", "columns", "revealed", "elements"], list),
            (&["rows", "tokenized", "detokenized", "looked_up"], DataType::Int64),
        ];
        let fields =
            groups.iter().flat_map(|(names, kind)| names.iter().map(|name| Field::new(*name, kind.clone(), true)));
        let layout = Layout { schema: Arc::new(Schema::new(fields.collect::<Vec<_>>())), protections: Vec::new() };
        let (dropped, blank, owner, version, retired, oldest_version, loads) = Default::default();
        let (name, id, storage) = (AUDIT_TABLE.to_owned(), AUDIT_TABLE.to_owned(), Storage::Audit);
        Self { name, id, layout, dropped, blank, storage, owner, version, retired, oldest_version, loads }
    }

    /// Its stored files now.
    pub fn files(&self) -> &[StoredFile] {
        if let Storage::Stored(files) = &self.storage { files } else { &[] }
    }

    /// With those of earlier versions.
    pub fn all_files(&self) -> impl Iterator<Item = &StoredFile> {
        self.files().iter().chain(self.retired.iter().map(|retired| &retired.file))
    }

    /// A stored table as it was at an earlier version, if those files are still there.
    pub fn at_version(&self, version: u64) -> Option<Self> {
        let then_live = self.retired.iter().filter(|retired| version < retired.version).map(|retired| &retired.file);
        let mut files: Vec<_> =
            self.files().iter().chain(then_live).filter(|file| file.added.0 <= version).cloned().collect();
        files.sort_by_key(|file| file.added);
        let is_kept = (self.oldest_version..=self.version).contains(&version);
        is_kept.then(|| Self { storage: Storage::Stored(files), version, ..self.clone() })
    }

    pub fn facts(&self) -> TableFacts<'_> {
        let protected = self
            .layout
            .protections
            .iter()
            .map(|protection| Protected { path: &protection.path, element: &protection.element });
        TableFacts { name: &self.name, protected: protected.collect() }
    }
}

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema, TimeUnit};
use cloakroom_formats::TextOptions;
use cloakroom_policies::{Protected, TableFacts};
use serde::{Deserialize, Serialize};

use super::Layout;
use crate::Result;
use crate::error::refuse;

pub const AUDIT_TABLE: &str = "audit_log";

/// A table or a view.
#[derive(Clone, Serialize, Deserialize)]
pub struct Table {
    pub name: String,
    /// Random, so that a table made anew under an old name is another table.
    pub id: String,
    /// For a view, only the names count, since the types depend on who reads it.
    pub layout: Layout,
    /// Columns that its input has, and that are left out.
    pub dropped: Vec<String>,
    /// Leaves that no scan has judged and no rule names, so that loads are scanned for them.
    pub blank: Vec<Vec<String>>,
    pub storage: Storage,
    /// For a view, materialized or not.
    pub definition: Option<Definition>,
    /// The user who made it: `None` for the operator, and the empty name once that user is dropped.
    pub owner: Option<String>,
    pub primary_key: Vec<String>,
    /// The column by which each load is sorted, as it is stored.
    pub cluster_by: Option<String>,
    /// Columns that take no NULL.
    pub required: BTreeSet<String>,
    /// How long a row lives by default, in microseconds.
    pub ttl: Option<i64>,
    /// Rises whenever the TTL, or a row's own access or expiry, is set.
    pub row_rules_version: u64,
    /// Rises with each commit.
    pub version: u64,
    /// Files of earlier versions, which a reader may still need.
    pub retired: Vec<Retired>,
    /// Files that a rotation has written, and that are not yet part of the table.
    pub staged: Vec<Staged>,
    /// The earliest version that can still be read.
    pub oldest_version: u64,
    /// The latest loads, so that one that is sent again adds nothing.
    pub loads: Vec<PastLoad>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Storage {
    /// Immutable files among the home's tables, in order.
    Stored(Vec<StoredFile>),
    Attached(Attachment),
    /// The audit log, which is built in.
    Audit,
    View,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Definition {
    pub sql: String,
    /// The tables and views that it names, each with the columns that it had then, which are what `*` stands for.
    pub sources: BTreeMap<String, BTreeSet<String>>,
    /// For a materialized view, the `row_rules_version` of each table below it when it was computed.
    pub computed_under: BTreeMap<String, u64>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct StoredFile {
    /// Below the folder of tables.
    pub path: String,
    /// The id in its descriptor.
    pub id: String,
    pub rows: u64,
    pub bytes: u64,
    /// The version of the key that wraps its data key.
    pub files_key: u32,
    /// It has nobody of the erasures up to this number.
    pub erasures: u64,
    /// When its rows were inserted, unless `overrides` says otherwise, in microseconds since 1970.
    pub inserted: i64,
    pub overrides: Option<OverridesFile>,
    /// The first version with this entry.
    pub since: u64,
    /// Its place in the table, which the file that replaces it takes over. `None` until it is committed.
    pub order: Option<(u64, usize)>,
}

/// What some rows of a data file have of their own.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct OverridesFile {
    pub path: String,
    /// Whether a row has an `_acl` or an `_expires`, and not only a time of its own.
    pub has_rules: bool,
    pub roles: BTreeSet<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Retired {
    pub file: StoredFile,
    /// The first version without it.
    pub version: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Staged {
    pub element: String,
    /// The path of the file that it is to replace, and the digest of the layout that that was read under.
    pub source: String,
    pub layout: String,
    pub file: StoredFile,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct PastLoad {
    pub id: String,
    pub rows: u64,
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

impl PastLoad {
    /// Starts the id of a load in parts. Any other id stands for an appended file.
    pub const PARTS: &str = "parts ";

    pub fn is_in_parts(&self) -> bool {
        self.id.starts_with(Self::PARTS)
    }
}

impl StoredFile {
    pub fn new_name(table: &Table, extension: &str) -> Result<String> {
        Ok(format!("{}-{}.{extension}", table.id, cloakroom_keys::random_id()?))
    }

    /// Whether `new_name` could have made it.
    pub fn is_name(name: &str) -> bool {
        let ids = name
            .split_once('.')
            .filter(|(_, extension)| ["parquet", "rows"].contains(extension))
            .and_then(|(ids, _)| ids.split_once('-'));
        ids.is_some_and(|ids| [ids.0, ids.1].iter().all(|id| id.len() == 32 && hex::decode(id).is_ok()))
    }

    /// This entry, for a copy of its file with the same rows in the same order.
    pub fn for_copy(&self, copy: &Self) -> Self {
        Self {
            path: copy.path.clone(),
            id: copy.id.clone(),
            bytes: copy.bytes,
            files_key: copy.files_key,
            ..self.clone()
        }
    }

    pub fn paths(&self) -> impl Iterator<Item = &String> {
        std::iter::once(&self.path).chain(self.overrides.iter().map(|overrides| &overrides.path))
    }
}

impl Table {
    pub fn new(name: &str, layout: Layout, storage: Storage) -> Result<Self> {
        // Any column may be NULL in tomorrow's file.
        let fields = layout.schema.fields().iter().map(|field| field.as_ref().clone().with_nullable(true));
        let layout = Layout { schema: Arc::new(Schema::new(fields.collect::<Vec<_>>())), ..layout };
        Ok(Self::blank(name, cloakroom_keys::random_id()?, layout, storage))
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
        Self::blank(AUDIT_TABLE, AUDIT_TABLE.into(), layout, Storage::Audit)
    }

    pub fn kind(&self) -> &'static str {
        match (&self.storage, &self.definition) {
            (Storage::Stored(_), None) => "stored",
            (Storage::Stored(_), Some(_)) => "materialized view",
            (Storage::Attached(_), _) => "attached",
            (Storage::Audit, _) => "built in",
            (Storage::View, _) => "view",
        }
    }

    pub fn require_writable(&self) -> Result<()> {
        match (&self.storage, &self.definition) {
            (Storage::Stored(_), None) => Ok(()),
            (Storage::Attached(_), _) => {
                refuse!("the table {} is attached; change the files in its folder instead", self.name)
            }
            (Storage::Audit, _) => refuse!("nobody can write to {}", self.name),
            _ => refuse!("{} is a {}, and cannot be written to", self.name, self.kind()),
        }
    }

    /// The places of columns that are to tell rows apart.
    pub fn key_columns(&self, names: &[String]) -> Result<Vec<usize>> {
        let place = |name: &String| {
            let at = self.layout.schema.index_of(name)?;
            let is_random =
                self.layout.protections.iter().any(|leaf| leaf.path[0] == *name && !leaf.scheme.is_deterministic());
            if is_random || self.layout.schema.field(at).data_type().is_nested() {
                refuse!("the column {name:?} is nested or has randomized tokens, so it cannot be a key");
            }
            Ok(at)
        };
        names.iter().map(place).collect()
    }

    /// Whether it has a TTL, or a row with its own access or expiry.
    pub fn has_row_rules(&self) -> bool {
        self.ttl.is_some() || self.files().iter().flat_map(|file| &file.overrides).any(|overrides| overrides.has_rules)
    }

    /// Its stored files now.
    pub fn files(&self) -> &[StoredFile] {
        if let Storage::Stored(files) = &self.storage { files } else { &[] }
    }

    /// With those of earlier versions.
    pub fn all_paths(&self) -> impl Iterator<Item = &String> {
        self.all_files().flat_map(StoredFile::paths)
    }

    pub fn all_files(&self) -> impl Iterator<Item = &StoredFile> {
        self.files()
            .iter()
            .chain(self.retired.iter().map(|retired| &retired.file))
            .chain(self.staged.iter().map(|staged| &staged.file))
    }

    /// Gives up the staged files that a change has outdated. No version had them, so they can go at once.
    pub fn retire_outdated(&mut self) -> Result<()> {
        if !self.staged.is_empty() {
            let (layout, live) =
                (self.layout.digest()?, self.files().iter().map(|file| file.path.clone()).collect::<BTreeSet<_>>());
            let outdated =
                self.staged.extract_if(.., |staged| staged.layout != layout || !live.contains(&staged.source));
            self.retired.extend(outdated.map(|staged| Retired { file: staged.file, version: 0 }));
        }
        Ok(())
    }

    /// A stored table as it was at an earlier version, if those files are still there.
    pub fn at_version(&self, version: u64) -> Option<Self> {
        let then_live = self.retired.iter().filter(|retired| version < retired.version).map(|retired| &retired.file);
        let mut files: Vec<_> =
            self.files().iter().chain(then_live).filter(|file| file.since <= version).cloned().collect();
        files.sort_by_key(|file| file.order);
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

    fn blank(name: &str, id: String, layout: Layout, storage: Storage) -> Self {
        let (dropped, blank, definition, owner, primary_key, required, ttl) = Default::default();
        let (name, (row_rules_version, version, retired, oldest_version, loads)) =
            (name.to_owned(), Default::default());
        Self {
            name,
            id,
            layout,
            dropped,
            blank,
            storage,
            definition,
            owner,
            primary_key,
            cluster_by: None,
            required,
            ttl,
            row_rules_version,
            version,
            retired,
            staged: Vec::new(),
            oldest_version,
            loads,
        }
    }
}

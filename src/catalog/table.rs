use std::collections::BTreeMap;

use cloakroom_formats::TextOptions;
use cloakroom_policies::{Protected, TableFacts};
use serde::{Deserialize, Serialize};

use super::Layout;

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
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Storage {
    /// Immutable files in the table's folder, in the order that they were written.
    Stored(Vec<StoredFile>),
    Attached(Attachment),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct StoredFile {
    /// Below the folder of tables.
    pub path: String,
    /// The id in its descriptor.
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

impl Table {
    pub fn facts(&self) -> TableFacts<'_> {
        let protected = self
            .layout
            .protections
            .iter()
            .map(|protection| Protected { path: &protection.path, element: &protection.element });
        TableFacts { name: &self.name, protected: protected.collect() }
    }
}

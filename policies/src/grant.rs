use serde::{Deserialize, Serialize};

/// A GRANT or a DENY. They add up: none replaces another.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Grant<M> {
    pub key: GrantKey,
    /// For REVEAL; `None` is the clear value.
    pub mask: Option<M>,
    /// When it ends, in seconds since 1970.
    pub until: Option<i64>,
}

/// Who gets what.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct GrantKey {
    pub grantee: String,
    pub effect: Effect,
    pub privilege: Privilege,
    pub scope: Scope,
    /// For SELECT; `None` is every row.
    pub row_filter: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Effect {
    Grant,
    Deny,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Privilege {
    Select,
    Reveal,
    Tokenize,
    Lookup,
    Admin,
    Insert,
    Update,
    Delete,
    Create,
    Alter,
    Drop,
    Use,
    Check,
    Submit,
    Administer,
}

impl Privilege {
    /// Whether it is about a table and no element, and so is for the table's owner to grant.
    pub fn is_on_table(self) -> bool {
        matches!(self, Self::Select | Self::Insert | Self::Update | Self::Delete | Self::Alter | Self::Drop)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Scope {
    Everything,
    Element(String),
    Resource(String),
    Queue(String),
    /// Everything in the table at or below `path`. An empty path is the whole table.
    Table {
        name: String,
        path: Vec<String>,
    },
}

impl Scope {
    /// Whether this is `other`, or holds it.
    pub fn contains(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Table { name, path }, Self::Table { name: other, path: inner }) => {
                name == other && inner.starts_with(path)
            }
            _ => self == other,
        }
    }

    pub fn is_in_table(&self, table: &str) -> bool {
        matches!(self, Self::Table { name, .. } if name == table)
    }
}

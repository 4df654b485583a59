//! The rows of the three tables, which SQL and Kafka both bring.

use std::collections::HashMap;
use std::sync::Arc;

use cloakroom_policies::PrincipalKind::{Role, User};

use super::Update;
use super::settings::Shared;
use crate::catalog::{Fact, NodeKey};

/// By column name in small letters. A NULL is absent.
pub type Row = HashMap<String, String>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Table {
    Roles,
    Parties,
    Links,
}

impl Table {
    pub const ALL: [Self; 3] = [Self::Roles, Self::Parties, Self::Links];

    /// Of a row that `is_deleted`, only the ids count. The error says what the row lacks.
    pub fn update(
        self,
        source: &Arc<str>,
        settings: &Shared,
        row: &Row,
        is_deleted: bool,
        version: Option<i64>,
    ) -> Result<Update, &'static str> {
        // A NULL is not true, so a doubtful row gives no access.
        let is_valid = row
            .get("valid")
            .is_some_and(|flag| ["true", "t", "yes", "y", "1", "\u{1}"].contains(&flag.trim().to_lowercase().as_str()));
        if self == Self::Links {
            let member = [("party_id", User), ("member_role_id", Role)]
                .into_iter()
                .find_map(|(column, kind)| Some(NodeKey::new(source, kind, row.get(column)?)));
            let (id, ends) = (row.get("id").cloned(), member.zip(row.get("role_id").map(|role| role.as_str().into())));
            if ends.is_none() && (id.is_none() || (is_valid && !is_deleted)) {
                return Err("a link has no party_id or member_role_id, or no role_id");
            }
            return Ok(Update::Link { id, ends, is_valid: (!is_deleted).then_some(is_valid), version });
        }
        let key = NodeKey::new(
            source,
            if self == Self::Parties { User } else { Role },
            row.get("id").ok_or("a row has no id")?,
        );
        let attributes = settings.attributes.iter().filter(|_| self == Self::Parties).map(|name| name.to_lowercase());
        let fact = Fact {
            name: row.get("name").cloned().unwrap_or_default(),
            is_valid,
            attributes: attributes.map(|name| (name.clone(), row.get(&name).cloned())).collect(),
            bind_name: None,
        };
        Ok(Update::Entry { key, fact: (!is_deleted).then_some(fact), version })
    }
}

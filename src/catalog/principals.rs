//! What goes with a user or a role.

use std::collections::BTreeMap;
use std::sync::Arc;

use cloakroom_policies::{Principal, PrincipalKind};

use super::{ApiKey, Change, Record, RecordId, Source, State, Table};
use crate::error::refuse;
use crate::{Error, Result};

impl State {
    /// Its grants, keys, memberships and ownerships go too, so that a later namesake inherits nothing.
    pub fn without_principal(&self, name: &str) -> Result<Vec<Change>> {
        self.require_no_acl(name)?;
        Ok(self
            .without_belongings(name)
            .into_iter()
            .chain([Change::Remove(RecordId::Principal(name.to_owned()))])
            .collect())
    }

    pub fn without_belongings(&self, name: &str) -> Vec<Change> {
        let grants = self.policy.grants_to(name).map(|grant| RecordId::Grant(grant.clone()));
        let keys = self.api_keys.values().filter(|key| key.user == name).map(|key| RecordId::ApiKey(key.id.clone()));
        let mut changes: Vec<Change> = grants.chain(keys).map(Change::Remove).collect();
        let owned = self.tables.values().filter(|table| table.owner.as_deref() == Some(name));
        changes.extend(owned.map(|table| {
            Change::Put(Record::Table(Arc::new(Table { owner: Some(String::new()), ..Table::clone(table) })))
        }));
        let members = self
            .policy
            .principal(name)
            .filter(|role| role.kind == PrincipalKind::Role)
            .into_iter()
            .flat_map(|_| self.policy.principals());
        for mut member in
            members.filter(|member| member.name != name && member.all_roles().any(|role| role == name)).cloned()
        {
            member.roles.remove(name);
            member.origin.iter_mut().for_each(|origin| _ = origin.roles.remove(name));
            changes.push(Change::Put(Record::Principal(member)));
        }
        changes
    }

    /// Gives each new name what the old one had `before`.
    pub fn after_renaming(&self, before: &Self, renames: &BTreeMap<String, String>) -> Vec<Change> {
        let mut records = Vec::new();
        for (old, new) in renames {
            records.extend(before.policy.grants_to(old).cloned().map(|mut grant| {
                grant.key.grantee.clone_from(new);
                Record::Grant(grant)
            }));
            let keys = before.api_keys.values().filter(|key| key.user == *old);
            records.extend(keys.map(|key| Record::ApiKey(ApiKey { user: new.clone(), ..key.clone() })));
            let tables = before.tables.values().filter(|table| table.owner.as_ref() == Some(old));
            records.extend(
                tables.map(|table| Record::Table(Arc::new(Table { owner: Some(new.clone()), ..Table::clone(table) }))),
            );
        }
        if renames.keys().filter_map(|old| before.policy.principal(old)).any(|old| old.kind == PrincipalKind::Role) {
            let renamed = |name: &String| renames.get(name).unwrap_or(name).clone();
            let id = |principal: &Principal| principal.origin.as_ref().map(|origin| origin.id.clone());
            for old in before.policy.principals().filter(|old| old.roles.iter().any(|role| renames.contains_key(role)))
            {
                let member = self.policy.principal(&renamed(&old.name)).filter(|member| id(member) == id(old));
                records.extend(member.map(|member| {
                    let kept =
                        old.roles.iter().filter(|role| renames.contains_key(*role) || member.roles.contains(*role));
                    Record::Principal(Principal { roles: kept.map(renamed).collect(), ..member.clone() })
                }));
            }
        }
        records.into_iter().map(Change::Put).collect()
    }

    /// A later namesake would see those rows.
    pub fn require_no_acl(&self, name: &str) -> Result<()> {
        let names_it = |table: &&Arc<Table>| {
            table.files().iter().flat_map(|file| &file.overrides).any(|overrides| overrides.roles.contains(name))
        };
        self.tables
            .values()
            .find(names_it)
            .map_or(Ok(()), |table| refuse!("an _acl in {} names {name}; change that first", table.name))
    }

    /// Whether anyone could log in.
    pub fn has_logins(&self) -> bool {
        !self.api_keys.is_empty()
            || !self.sources.is_empty()
            || self.policy.principals().any(|user| user.password.is_some())
    }

    pub fn source(&self, name: &str) -> Result<&Arc<Source>> {
        self.sources
            .get(&name.to_lowercase())
            .ok_or_else(|| Error::Invalid(format!("there is no source {name:?}; `cloakroom sync list` lists them")))
    }
}

//! Works a source's updates into the catalog's copy of it, and from there into the policy. It touches only what they
//! concern, so its cost does not grow with the graph.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use cloakroom_policies::{Effect, Origin, Principal, PrincipalKind, Privilege};

use super::Update;
use super::settings::Shared;
use crate::Result;
use crate::catalog::{Change, Fact, Link, Node, NodeKey, Record, RecordId, State};
use crate::error::refuse;
use crate::names::new_principal_name;

#[derive(Clone)]
pub struct Merge<'a> {
    pub problems: Vec<String>,
    source: &'a Arc<str>,
    settings: &'a Shared,
    before: &'a State,
    draft: State,
    /// Nodes that changed, or whose principal may have to.
    touched: BTreeSet<NodeKey>,
    /// Nodes that give up a name, and have not been refused their new one.
    moving: BTreeSet<NodeKey>,
    changes: Vec<Change>,
}

impl<'a> Merge<'a> {
    pub fn new(state: &'a State, source: &'a Arc<str>, settings: &'a Shared) -> Self {
        let (problems, touched, moving, changes) = Default::default();
        Self { problems, source, settings, before: state, draft: state.clone(), touched, moving, changes }
    }

    pub fn add(&mut self, update: &Update) {
        match update {
            Update::Entry { key, fact, version } => {
                let fact = fact.clone().map(|fact| Fact { name: self.name_for(&fact.name), ..fact });
                self.edit(key, |node| {
                    if is_news(*version, node.version, node.fact.is_none()) {
                        (node.fact, node.version) = (fact, version.or(node.version));
                    }
                });
                // It may have been refused its name, which could be free by now.
                if self
                    .draft
                    .directory
                    .get(key)
                    .is_some_and(|node| node.wanted_name().is_some() && self.active(node).is_none())
                {
                    self.touched.insert(key.clone());
                }
            }
            Update::Link { id, ends, is_valid, version } => {
                let Some(name) = link_name(id.as_deref(), ends.as_ref()) else { return };
                let owner = self.draft.directory.owner_of_link(self.source, &name).cloned();
                let Some(member) = owner.clone().or(ends.as_ref().map(|(member, _)| member.clone())) else { return };
                let old = self.draft.directory.get(&member).and_then(|node| node.links.get(&name)).cloned();
                let ends = ends.clone().or_else(|| Some((member.clone(), Arc::clone(&old.as_ref()?.role))));
                let Some((new_member, role)) = ends
                    .filter(|_| old.as_ref().is_none_or(|old| is_news(*version, old.version, old.is_valid.is_none())))
                else {
                    return;
                };
                let link = Link { role, is_valid: *is_valid, version: version.or(old.and_then(|old| old.version)) };
                // Only a version is worth remembering of a link that gives nothing.
                let is_kept = link.is_valid == Some(true) || link.version.is_some();
                if new_member != member || !is_kept {
                    self.edit(&member, |node| _ = node.links.remove(&name));
                }
                if is_kept {
                    self.edit(&new_member, |node| _ = node.links.insert(name, link));
                }
            }
        }
    }

    /// Names are given up first and then taken, so that two can swap.
    pub fn finish(&mut self) -> Result<Vec<Change>> {
        let mut released = BTreeMap::new();
        for key in self.touched.clone() {
            released.extend(self.release(&key)?.map(|old| (key, old)));
        }
        self.moving = released.keys().cloned().collect();
        // Whoever is refused a new name keeps the old one, with its denials. That may refuse another in turn.
        let renames = loop {
            let mut attempt = self.clone();
            let renames = attempt.claim_all(&released);
            if attempt.moving == self.moving {
                *self = attempt;
                break renames;
            }
            self.moving = attempt.moving;
        };
        self.draft.after_renaming(self.before, &renames).into_iter().try_for_each(|change| self.change(change))?;
        let mut members = self.touched.clone();
        for role in self.touched.iter().filter(|key| key.kind == PrincipalKind::Role) {
            let name_in = |state: &State| Some(active(state, state.directory.get(role)?)?.name.clone());
            if name_in(self.before) != name_in(&self.draft) {
                members.extend(self.draft.directory.members(role).cloned());
            }
        }
        members.iter().try_for_each(|member| self.assign_roles(member))?;
        for key in &self.touched {
            let (old, new) = (self.before.directory.get(key), self.draft.directory.get(key));
            self.changes.extend(new.filter(|_| old != new).map(|new| Change::Put(Record::Node(Arc::new(new.clone())))));
        }
        Ok(std::mem::take(&mut self.changes))
    }

    fn name_for(&self, name: &str) -> String {
        if name.trim().is_empty() {
            String::new()
        } else {
            format!("{}{}", self.settings.prefix, name.trim()).to_lowercase()
        }
    }

    fn edit(&mut self, key: &NodeKey, change: impl FnOnce(&mut Node)) {
        let blank = || Node { key: key.clone(), fact: None, version: None, links: BTreeMap::new(), principal: None };
        let old = self.draft.directory.get(key).cloned().unwrap_or_else(blank);
        let mut new = old.clone();
        change(&mut new);
        if new != old {
            self.draft.directory.put(Arc::new(new));
            self.touched.insert(key.clone());
        }
    }

    fn active(&self, node: &Node) -> Option<&Principal> {
        active(&self.draft, node)
    }

    /// Shuts a node's principal out if the node is gone, or wants another name.
    fn release(&mut self, key: &NodeKey) -> Result<Option<Principal>> {
        let Some(node) = self.draft.directory.get(key) else { return Ok(None) };
        let Some(old) = owned(&self.draft, node).filter(|old| node.wanted_name() != Some(&old.name)).cloned() else {
            return Ok(None);
        };
        self.touched.extend(
            self.draft.directory.claimants(&old.name).filter(|claimant| claimant.source == *self.source).cloned(),
        );
        self.put(shut_out(&old))?;
        Ok(Some(old))
    }

    /// Returns the new names by the old.
    fn claim_all(&mut self, released: &BTreeMap<NodeKey, Principal>) -> BTreeMap<String, String> {
        let mut renames = BTreeMap::new();
        for key in self.touched.clone() {
            let old = released.get(&key);
            match self.claim(&key, old) {
                Ok(name) => renames.extend(old.map(|old| old.name.clone()).zip(name)),
                Err(refusal) => {
                    self.moving.remove(&key);
                    self.problems.push(refusal.to_string());
                }
            }
        }
        renames
    }

    /// Returns the name, if the node wants one. `old` is what it was under another.
    fn claim(&mut self, key: &NodeKey, old: Option<&Principal>) -> Result<Option<String>> {
        let Some(fact) = self.draft.directory.get(key).and_then(|node| node.fact.clone()).filter(|fact| fact.is_valid)
        else {
            return Ok(None);
        };
        let name = new_principal_name(key.kind, &fact.name).map_err(|error| error.at(format!("the id {}", key.id)))?;
        let mut principal = self.make_way(key, &name)?.unwrap_or_else(|| Principal::new(&name, key.kind));
        if let Some(old) = old.cloned() {
            // In a swap, the old name may be another's by now.
            if self.draft.directory.get(key).and_then(|node| owned(&self.draft, node)).is_some() {
                let is_free = self.draft.require_no_acl(&old.name).is_ok();
                let removal = is_free.then(|| Change::Remove(RecordId::Principal(old.name.clone())));
                self.draft
                    .without_belongings(&old.name)
                    .into_iter()
                    .chain(removal)
                    .try_for_each(|change| self.change(change))?;
            }
            principal.roles.extend(old.roles);
            (principal.disabled, principal.quotas) = (principal.disabled || old.disabled, old.quotas);
            (principal.password, principal.attributes) = (principal.password.or(old.password), old.attributes);
        }
        for (attribute, value) in fact.attributes {
            match value {
                Some(value) => principal.attributes.insert(attribute, value),
                None => principal.attributes.remove(&attribute),
            };
        }
        let roles = principal.origin.map(|origin| origin.roles).unwrap_or_default();
        principal.origin =
            Some(Origin { source: self.source.to_string(), id: key.id.to_string(), is_active: true, roles });
        self.edit(key, |node| node.principal = Some(name.clone()));
        self.put(principal).map(|()| Some(name))
    }

    /// The principal of this name that the node may go on with, if any.
    fn make_way(&mut self, key: &NodeKey, name: &str) -> Result<Option<Principal>> {
        let Some(holder) = self.draft.policy.principal(name).cloned() else { return Ok(None) };
        let is_same_kind = holder.kind == key.kind;
        match &holder.origin {
            Some(origin) if origin.source == **self.source && *origin.id == *key.id && is_same_kind => Ok(Some(holder)),
            Some(origin) if origin.source == **self.source && !origin.is_active => {
                let holder_key = NodeKey::new(self.source, holder.kind, &origin.id);
                let living = self.draft.directory.get(&holder_key).filter(|node| node.wanted_name().is_some());
                if living.is_some_and(|node| node.principal.as_deref() == Some(name))
                    && !self.moving.contains(&holder_key)
                {
                    refuse!("the name {name} is kept for the id {}, which was refused its new name", origin.id);
                }
                // A group that is made again is the same group, unless the first one lives on under another name.
                if is_same_kind && key.kind == PrincipalKind::Role && living.is_none() {
                    return Ok(Some(holder));
                }
                self.draft
                    .without_principal(name)?
                    .into_iter()
                    .try_for_each(|change| self.change(change))
                    .map(|()| None)
            }
            Some(origin) if self.draft.sources.contains_key(&origin.source) => {
                refuse!("the name {name} is taken by another user or role of {}", origin.source)
            }
            _ if !self.settings.may_adopt || !is_same_kind => {
                refuse!("the name {name} is taken by a local user or role")
            }
            _ if !self.settings.may_administer && self.administers(name) => {
                refuse!("{name} is a local administrator, so adopting it takes may_administer")
            }
            _ => Ok(Some(holder)),
        }
    }

    fn administers(&self, name: &str) -> bool {
        let mut grants = self.draft.policy.held_by(name).into_iter().flat_map(|held| self.draft.policy.grants_to(held));
        grants.any(|grant| (grant.key.effect, grant.key.privilege) == (Effect::Grant, Privilege::Admin))
    }

    fn assign_roles(&mut self, key: &NodeKey) -> Result<()> {
        let Some((node, principal)) = self.draft.directory.get(key).and_then(|node| Some((node, self.active(node)?)))
        else {
            return Ok(());
        };
        let links = node.links.values().filter(|link| link.is_valid == Some(true));
        let roles = links
            .filter_map(|link| Some(self.active(self.draft.directory.get(&key.role(&link.role))?)?.name.clone()))
            .collect();
        let origin = principal.origin.clone().map(|origin| Origin { roles, ..origin });
        self.put(Principal { origin, ..principal.clone() })
    }

    fn put(&mut self, principal: Principal) -> Result<()> {
        if self.draft.policy.principal(&principal.name) == Some(&principal) {
            Ok(())
        } else {
            self.change(Change::Put(Record::Principal(principal)))
        }
    }

    fn change(&mut self, change: Change) -> Result<()> {
        self.changes.push(change.clone());
        self.draft.apply(change)
    }
}

/// The changes that end all that a source has given.
pub fn forget(state: &State, source: &str) -> Vec<Change> {
    let of_node = |node: &Node| {
        let principal = active(state, node).map(|principal| Change::Put(Record::Principal(shut_out(principal))));
        principal.into_iter().chain([Change::Remove(RecordId::Node(node.key.clone()))])
    };
    state
        .directory
        .of_source(source)
        .flat_map(of_node)
        .chain([Change::Remove(RecordId::Source(source.to_owned()))])
        .collect()
}

/// As a node's `links` have it.
pub fn link_name(id: Option<&str>, ends: Option<&(NodeKey, Arc<str>)>) -> Option<String> {
    id.map(|id| format!("#{id}")).or_else(|| Some(format!("={}", ends?.1)))
}

pub fn active<'s>(state: &'s State, node: &Node) -> Option<&'s Principal> {
    owned(state, node).filter(|principal| principal.origin.as_ref().is_some_and(|origin| origin.is_active))
}

fn owned<'s>(state: &'s State, node: &Node) -> Option<&'s Principal> {
    let is_its = |origin: &Origin| *origin.source == *node.key.source && *origin.id == *node.key.id;
    state
        .policy
        .principal(node.principal.as_ref()?)
        .filter(|principal| principal.kind == node.key.kind && principal.origin.as_ref().is_some_and(is_its))
}

fn shut_out(principal: &Principal) -> Principal {
    let origin = principal.origin.clone().map(|origin| Origin { is_active: false, roles: BTreeSet::new(), ..origin });
    Principal { origin, ..principal.clone() }
}

/// A row that comes again does not undo its own deletion.
pub fn is_news(version: Option<i64>, known: Option<i64>, is_deleted: bool) -> bool {
    version.zip(known).is_none_or(|(version, known)| version > known || (version == known && !is_deleted))
}

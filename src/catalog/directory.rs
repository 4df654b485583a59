//! What sources of users have said, kept so that their changes can come in any order.

use std::collections::BTreeMap;
use std::sync::Arc;

use cloakroom_policies::{PrincipalKind, Trust};
use serde::{Deserialize, Serialize};

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Source {
    pub name: String,
    pub kind: String,
    /// TOML, with secrets in it.
    pub settings: String,
    /// Random, and new whenever the source is added.
    pub edition: String,
    pub may_administer: bool,
    /// In seconds. `None` for a source that is not polled.
    pub max_staleness: Option<i64>,
    /// Rises with each change, so that a slower follower cannot undo a faster one's work.
    pub revision: u64,
    /// When it was last known to be current, in seconds since 1970.
    pub synced: Option<i64>,
    /// Why it is not current.
    pub failure: Option<String>,
    /// What was left out.
    pub problem: Option<String>,
    /// By `topic/partition`, the next message to read.
    pub offsets: BTreeMap<String, i64>,
}

/// A user or a role, as one source knows it.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct NodeKey {
    pub source: Arc<str>,
    pub kind: PrincipalKind,
    pub id: Arc<str>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Node {
    pub key: NodeKey,
    /// `None` before it is first heard of, and once it is deleted.
    pub fact: Option<Fact>,
    /// The source's time of the last change, if it gave one.
    pub version: Option<i64>,
    /// Its memberships, by `#` and their own id, or else by `=` and the role's.
    pub links: BTreeMap<String, Link>,
    /// The name that it has, or last had, here.
    pub principal: Option<String>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Fact {
    pub name: String,
    pub is_valid: bool,
    pub attributes: BTreeMap<String, Option<String>>,
    /// What to bind as, in LDAP.
    pub bind_name: Option<String>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Link {
    pub role: Arc<str>,
    /// `None` once it is deleted.
    pub is_valid: Option<bool>,
    pub version: Option<i64>,
}

#[derive(Clone, Default)]
pub struct Directory {
    nodes: imbl::OrdMap<NodeKey, Arc<Node>>,
    /// A role, and a node that has a link to it.
    members: imbl::OrdSet<(NodeKey, NodeKey)>,
    /// A name, and a node that wants it.
    claims: imbl::OrdSet<(String, NodeKey)>,
    /// By source and a link's own id.
    link_owners: imbl::HashMap<(Arc<str>, String), NodeKey>,
}

impl Source {
    /// One that is new has no users yet, or has those of its last settings, which are as stale as they were.
    pub fn trust(&self) -> Trust {
        let until =
            self.max_staleness.map_or(i64::MAX, |limit| self.synced.map_or(0, |synced| synced.saturating_add(limit)));
        Trust { until, may_administer: self.may_administer }
    }
}

impl NodeKey {
    pub fn new(source: &Arc<str>, kind: PrincipalKind, id: &str) -> Self {
        Self { source: Arc::clone(source), kind, id: id.into() }
    }

    pub fn role(&self, id: &Arc<str>) -> Self {
        Self { source: Arc::clone(&self.source), kind: PrincipalKind::Role, id: Arc::clone(id) }
    }

    fn least() -> Self {
        Self::new(&"".into(), PrincipalKind::User, "")
    }
}

impl Node {
    pub fn wanted_name(&self) -> Option<&String> {
        self.fact.as_ref().filter(|fact| fact.is_valid).map(|fact| &fact.name)
    }
}

impl Directory {
    pub fn get(&self, key: &NodeKey) -> Option<&Node> {
        self.nodes.get(key).map(Arc::as_ref)
    }

    pub fn of_source<'a>(&'a self, source: &'a str) -> impl Iterator<Item = &'a Node> {
        let first = NodeKey { source: source.into(), ..NodeKey::least() };
        self.nodes.range(first..).map(|(_, node)| &**node).take_while(move |node| *node.key.source == *source)
    }

    pub fn members<'a>(&'a self, role: &'a NodeKey) -> impl Iterator<Item = &'a NodeKey> {
        self.members
            .range((role.clone(), NodeKey::least())..)
            .map_while(move |(found, member)| (found == role).then_some(member))
    }

    pub fn claimants<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a NodeKey> {
        self.claims
            .range((name.to_owned(), NodeKey::least())..)
            .map_while(move |(found, node)| (found == name).then_some(node))
    }

    pub fn owner_of_link(&self, source: &Arc<str>, link: &str) -> Option<&NodeKey> {
        self.link_owners.get(&(Arc::clone(source), link.to_owned()))
    }

    pub fn put(&mut self, node: Arc<Node>) {
        let key = &node.key;
        self.remove(key);
        self.claims.extend(node.wanted_name().map(|name| (name.clone(), key.clone())));
        self.members.extend(node.links.values().map(|link| (key.role(&link.role), key.clone())));
        let with_ids = node.links.keys().filter(|link| link.starts_with('#'));
        self.link_owners.extend(with_ids.map(|link| ((Arc::clone(&key.source), link.clone()), key.clone())));
        self.nodes.insert(key.clone(), node);
    }

    pub fn remove(&mut self, key: &NodeKey) {
        let Some(old) = self.nodes.remove(key) else { return };
        old.wanted_name().inspect(|&name| _ = self.claims.remove(&(name.clone(), key.clone())));
        for (id, link) in &old.links {
            self.members.remove(&(key.role(&link.role), key.clone()));
            if self.owner_of_link(&key.source, id) == Some(key) {
                self.link_owners.remove(&(Arc::clone(&key.source), id.clone()));
            }
        }
    }
}

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, Mutex};

use cloakroom_keys::{Key, Keyring, Roots};
use cloakroom_policies::xacml::Document;
use cloakroom_policies::{Grant, Policy, Principal};
use cloakroom_tokens::{ColumnPlan, Element, Mask, Scheme};
use serde::{Deserialize, Serialize};

use super::directory::{Directory, Node, NodeKey, Source};
use super::layout::{build_element, key_name};
use super::{Layout, Lines, Protection, Table};
use crate::error::lock;
use crate::{Error, Result};

pub const CATALOG_KEY: &str = "catalog";
pub const SHIFT_KEY: &str = "shift";
pub const DEFAULT_QUEUE: &str = "default";
pub const SUBJECTS_KEY: &str = "subjects";

/// Stands for a value, whatever its element's key version.
pub type Fingerprint = [u8; 16];

/// The catalog at one moment.
#[derive(Clone)]
pub struct State {
    pub keyring: Arc<Keyring>,
    pub elements: BTreeMap<String, ElementDefinition>,
    pub tables: BTreeMap<String, Arc<Table>>,
    /// By id, tables that were dropped, and whose files are not yet deleted.
    pub dropped: BTreeMap<String, Arc<Table>>,
    pub policy: Policy<Mask>,
    /// By id.
    pub api_keys: imbl::OrdMap<String, ApiKey>,
    /// By name.
    pub outside_copies: imbl::OrdMap<String, OutsideCopy>,
    /// By element.
    pub erased: BTreeMap<String, imbl::HashSet<Fingerprint>>,
    pub unfinished: BTreeSet<String>,
    pub resources: imbl::OrdSet<String>,
    pub queues: BTreeMap<String, Queue>,
    pub sources: BTreeMap<String, Arc<Source>>,
    pub directory: Directory,
    catalog_key: Arc<Key>,
    ready: ReadyElements,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ApiKey {
    /// Random. The key starts with it.
    pub id: String,
    pub name: String,
    pub user: String,
    /// The SHA-256 of the whole key, which is too random to need a slow hash.
    pub digest: [u8; 32],
    pub created: i64,
    pub until: Option<i64>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ElementDefinition {
    pub name: String,
    pub scheme: Scheme,
    pub key_version: u32,
    /// Any earlier ones belong to an element of this name that was dropped.
    pub first_version: u32,
    /// During a rotation, the version that it leads to.
    pub next_version: Option<u32>,
    pub audits_values: bool,
    /// The number of its latest erasure, among those of all elements.
    pub last_erasure: u64,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Queue {
    pub name: String,
    pub weight: u32,
    pub concurrency: Option<u32>,
    pub memory_percent: u32,
}

impl Queue {
    pub fn new(name: &str) -> Self {
        Self { name: name.to_owned(), weight: 1, concurrency: None, memory_percent: 100 }
    }
}

/// Data that left the home, where no erasure or rotation reaches it.
#[derive(Clone, Serialize, Deserialize)]
pub struct OutsideCopy {
    /// What it is and where, in words.
    pub name: String,
    /// When it was last written, in seconds since 1970.
    pub time: i64,
    /// Those whose values it may hold.
    pub elements: BTreeSet<String>,
    /// The names and versions of the keys without which it does not open.
    pub keys: BTreeSet<(String, u32)>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Record {
    Element(ElementDefinition),
    Table(Arc<Table>),
    Dropped(Arc<Table>),
    Principal(Principal),
    Grant(Grant<Mask>),
    ApiKey(ApiKey),
    Xacml(Arc<Document>),
    OutsideCopy(OutsideCopy),
    /// An element, and the fingerprint of a value.
    Erased(String, Fingerprint),
    /// A command that has begun and not ended.
    Unfinished(String),
    Resource(String),
    Queue(Queue),
    Source(Arc<Source>),
    Node(Arc<Node>),
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RecordId {
    Element(String),
    Table(String),
    Dropped(String),
    Principal(String),
    Grant(Grant<Mask>),
    ApiKey(String),
    Xacml(String),
    OutsideCopy(String),
    Erased(String, Fingerprint),
    Unfinished(String),
    Resource(String),
    Queue(String),
    Source(String),
    Node(NodeKey),
}

#[derive(Clone)]
pub enum Change {
    /// Audit records that are committed with the other changes.
    Log(Lines),
    Put(Record),
    Remove(RecordId),
    /// Takes a key from the keyring of a draft, which is a copy of the state.
    AddKey {
        draft: Arc<Keyring>,
        name: String,
        version: u32,
    },
    DestroyKey(String, u32),
    /// Wraps the keyring anew, under these.
    Rewrap(Roots),
}

/// Elements with their key schedules and tables, by name and key version. A copy starts empty, since a
/// draft's keys may never be committed.
#[derive(Default)]
struct ReadyElements(Mutex<HashMap<(String, u32), Arc<Element>>>);

impl Clone for ReadyElements {
    fn clone(&self) -> Self {
        Self::default()
    }
}

impl Record {
    pub fn id(&self) -> RecordId {
        match self {
            Self::Element(element) => RecordId::Element(element.name.clone()),
            Self::Table(table) => RecordId::Table(table.name.clone()),
            Self::Dropped(table) => RecordId::Dropped(table.id.clone()),
            Self::Principal(principal) => RecordId::Principal(principal.name.clone()),
            Self::Grant(grant) => RecordId::Grant(grant.clone()),
            Self::Xacml(document) => RecordId::Xacml(document.id.clone()),
            Self::OutsideCopy(copy) => RecordId::OutsideCopy(copy.name.clone()),
            Self::Erased(element, fingerprint) => RecordId::Erased(element.clone(), *fingerprint),
            Self::Unfinished(command) => RecordId::Unfinished(command.clone()),
            Self::Resource(name) => RecordId::Resource(name.clone()),
            Self::Queue(queue) => RecordId::Queue(queue.name.clone()),
            Self::Source(source) => RecordId::Source(source.name.clone()),
            Self::Node(node) => RecordId::Node(node.key.clone()),
            Self::ApiKey(key) => RecordId::ApiKey(key.id.clone()),
        }
    }
}

impl State {
    pub(super) fn new(keyring: Arc<Keyring>) -> Result<Self> {
        let (elements, dropped, policy, api_keys, outside_copies, erased, unfinished, ready) = Default::default();
        let catalog_key = Arc::new(keyring.get(CATALOG_KEY, 1)?.key.derive("catalog"));
        let (resources, sources, directory) = Default::default();
        let queues = [(DEFAULT_QUEUE.to_owned(), Queue::new(DEFAULT_QUEUE))].into();
        let audit = Table::of_audit();
        let tables = [(audit.name.clone(), Arc::new(audit))].into();
        Ok(Self {
            keyring,
            elements,
            tables,
            dropped,
            policy,
            api_keys,
            outside_copies,
            erased,
            unfinished,
            resources,
            queues,
            sources,
            directory,
            catalog_key,
            ready,
        })
    }

    /// A key for one purpose of the catalog's own, which every gateway derives alike.
    pub fn subkey(&self, purpose: &str) -> Key {
        self.catalog_key.derive(purpose)
    }

    pub fn definition(&self, name: &str) -> Result<&ElementDefinition> {
        let missing = || Error::Invalid(format!("there is no element {name:?}; SHOW ELEMENTS lists them"));
        self.elements.get(&name.to_lowercase()).ok_or_else(missing)
    }

    pub fn element(&self, name: &str) -> Result<Arc<Element>> {
        let ElementDefinition { name, key_version, scheme, .. } = self.definition(name)?;
        self.ready(name, *key_version, scheme)
    }

    /// The views that name a table.
    pub fn dependents<'a>(&'a self, table: &'a str) -> impl Iterator<Item = &'a Arc<Table>> {
        self.tables.values().filter(move |view| {
            view.definition.as_ref().is_some_and(|definition| definition.sources.contains_key(table))
        })
    }

    /// One key for every `shift` mask, so that a person has one offset in all tables.
    pub fn shift_key(&self) -> Result<&Key> {
        Ok(&self.keyring.get(SHIFT_KEY, 1)?.key)
    }

    pub fn plan(&self, layout: &Layout) -> Result<ColumnPlan> {
        let step = |Protection { path, element, key_version, scheme }: &Protection| {
            Ok((path.clone(), self.ready(element, *key_version, scheme)?))
        };
        let steps = layout.protections.iter().map(step).collect::<Result<Vec<_>>>()?;
        Ok(ColumnPlan::new(Arc::clone(&layout.schema), steps)?)
    }

    /// Adds an element to this state, which should be a draft, and returns the changes that commit it.
    pub fn define(&mut self, name: &str, scheme: Scheme, imported_hex: Option<&str>) -> Result<[Change; 2]> {
        let (version, key) = self.add_key(&key_name(name), imported_hex)?;
        let definition = ElementDefinition {
            name: name.to_owned(),
            scheme,
            key_version: version,
            first_version: version,
            next_version: None,
            audits_values: false,
            last_erasure: 0,
        };
        self.elements.insert(name.to_owned(), definition.clone());
        Ok([key, Change::Put(Record::Element(definition))])
    }

    /// As `define`, for a key's next version.
    pub fn add_key(&mut self, name: &str, imported_hex: Option<&str>) -> Result<(u32, Change)> {
        let version = Arc::make_mut(&mut self.keyring).add(name, imported_hex)?;
        Ok((version, Change::AddKey { draft: Arc::clone(&self.keyring), name: name.to_owned(), version }))
    }

    /// The change that notes a copy. One that is written to the same place again may have left the old one elsewhere.
    pub fn note_copy(&self, name: String, mut elements: BTreeSet<String>, mut keys: BTreeSet<(String, u32)>) -> Change {
        if let Some(earlier) = self.outside_copies.get(&name).cloned() {
            elements.extend(earlier.elements);
            keys.extend(earlier.keys);
        }
        Change::Put(Record::OutsideCopy(OutsideCopy { name, time: chrono::Utc::now().timestamp(), elements, keys }))
    }

    /// Rises with each erasure.
    pub fn erasures(&self) -> u64 {
        self.elements.values().map(|element| element.last_erasure).max().unwrap_or(0)
    }

    /// Changes this copy only.
    pub fn apply(&mut self, change: Change) -> Result<()> {
        match change {
            Change::Put(Record::Element(element)) => drop(self.elements.insert(element.name.clone(), element)),
            Change::Put(Record::Table(table)) => drop(self.tables.insert(table.name.clone(), table)),
            Change::Put(Record::Dropped(table)) => drop(self.dropped.insert(table.id.clone(), table)),
            Change::Remove(RecordId::Dropped(id)) => drop(self.dropped.remove(&id)),
            Change::Put(Record::Principal(principal)) => self.policy.put_principal(principal),
            Change::Put(Record::Grant(grant)) => self.policy.put_grant(grant),
            Change::Remove(RecordId::Element(name)) => drop(self.elements.remove(&name)),
            Change::Remove(RecordId::Table(name)) => drop(self.tables.remove(&name)),
            Change::Remove(RecordId::Principal(name)) => self.policy.remove_principal(&name),
            Change::Remove(RecordId::Grant(grant)) => self.policy.remove_grant(&grant),
            Change::Put(Record::ApiKey(key)) => drop(self.api_keys.insert(key.id.clone(), key)),
            Change::Remove(RecordId::ApiKey(id)) => drop(self.api_keys.remove(&id)),
            Change::Put(Record::Xacml(document)) => drop(self.policy.xacml.insert(document.id.clone(), document)),
            Change::Remove(RecordId::Xacml(id)) => drop(self.policy.xacml.remove(&id)),
            Change::Put(Record::OutsideCopy(copy)) => drop(self.outside_copies.insert(copy.name.clone(), copy)),
            Change::Remove(RecordId::OutsideCopy(name)) => drop(self.outside_copies.remove(&name)),
            Change::Put(Record::Erased(element, value)) => _ = self.erased.entry(element).or_default().insert(value),
            Change::Remove(RecordId::Erased(element, value)) => {
                _ = self.erased.entry(element).or_default().remove(&value)
            }
            Change::Put(Record::Unfinished(command)) => _ = self.unfinished.insert(command),
            Change::Remove(RecordId::Unfinished(command)) => _ = self.unfinished.remove(&command),
            Change::Put(Record::Resource(name)) => _ = self.resources.insert(name),
            Change::Remove(RecordId::Resource(name)) => _ = self.resources.remove(&name),
            Change::Put(Record::Queue(queue)) => _ = self.queues.insert(queue.name.clone(), queue),
            Change::Remove(RecordId::Queue(name)) => _ = self.queues.remove(&name),
            Change::Put(Record::Source(source)) => {
                self.policy.sources.insert(source.name.clone(), source.trust());
                self.sources.insert(source.name.clone(), source);
            }
            Change::Remove(RecordId::Source(name)) => {
                _ = (self.sources.remove(&name), self.policy.sources.remove(&name))
            }
            Change::Put(Record::Node(node)) => self.directory.put(node),
            Change::Remove(RecordId::Node(key)) => self.directory.remove(&key),
            Change::Log(_) | Change::Rewrap(_) => {}
            Change::DestroyKey(name, version) => Arc::make_mut(&mut self.keyring).destroy(&name, version)?,
            Change::AddKey { draft, name, version } => {
                if !Arc::make_mut(&mut self.keyring).adopt(&draft, &name, version)? {
                    return Err(Error::Conflict(format!("the key {name}")));
                }
            }
        }
        Ok(())
    }

    pub fn ready(&self, name: &str, key_version: u32, scheme: &Scheme) -> Result<Arc<Element>> {
        let mut ready = lock(&self.ready.0);
        let key = (name.to_owned(), key_version);
        if let Some(element) = ready.get(&key) {
            return Ok(Arc::clone(element));
        }
        Ok(Arc::clone(ready.entry(key).or_insert(build_element(&self.keyring, name, key_version, scheme)?)))
    }
}

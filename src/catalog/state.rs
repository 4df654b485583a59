use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};

use cloakroom_keys::{Key, Keyring};
use cloakroom_policies::xacml::Document;
use cloakroom_policies::{Grant, Policy, Principal};
use cloakroom_tokens::{ColumnPlan, Element, Mask, Scheme};
use serde::{Deserialize, Serialize};

use super::layout::{build_element, key_name};
use super::{Layout, Lines, Protection, Table};
use crate::error::lock;
use crate::{Error, Result};

pub const CATALOG_KEY: &str = "catalog";
pub const SHIFT_KEY: &str = "shift";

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
    pub api_keys: BTreeMap<String, ApiKey>,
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
    /// Whether a file outside the home was protected with it.
    pub exported: bool,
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
}

#[derive(Clone, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum RecordId {
    Element(String),
    Table(String),
    Dropped(String),
    Principal(String),
    Grant(Grant<Mask>),
    ApiKey(String),
    Xacml(String),
}

#[derive(Clone)]
pub enum Change {
    /// Audit records that are committed with the other changes.
    Log(Lines),
    Put(Record),
    Remove(RecordId),
    /// Takes the element's key from the keyring of a draft, which is a copy of the state.
    AddKey {
        draft: Arc<Keyring>,
        element: String,
        version: u32,
    },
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
            Self::ApiKey(key) => RecordId::ApiKey(key.id.clone()),
        }
    }
}

impl State {
    pub(super) fn new(keyring: Keyring) -> Result<Self> {
        let (elements, dropped, policy, api_keys, ready) = Default::default();
        let catalog_key = Arc::new(keyring.get(CATALOG_KEY, 1)?.key.derive("catalog"));
        let audit = Table::of_audit();
        let tables = [(audit.name.clone(), Arc::new(audit))].into();
        Ok(Self { keyring: Arc::new(keyring), elements, tables, dropped, policy, api_keys, catalog_key, ready })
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
        let version = Arc::make_mut(&mut self.keyring).add(&key_name(name), imported_hex)?;
        let definition = ElementDefinition { name: name.to_owned(), scheme, key_version: version, exported: false };
        self.elements.insert(name.to_owned(), definition.clone());
        let key = Change::AddKey { draft: Arc::clone(&self.keyring), element: name.to_owned(), version };
        Ok([key, Change::Put(Record::Element(definition))])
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
            Change::Log(_) => {}
            Change::AddKey { draft, element, version } => {
                if !Arc::make_mut(&mut self.keyring).adopt(&draft, &key_name(&element), version) {
                    return Err(Error::Conflict(format!("the element {element}")));
                }
            }
        }
        Ok(())
    }

    fn ready(&self, name: &str, key_version: u32, scheme: &Scheme) -> Result<Arc<Element>> {
        let mut ready = lock(&self.ready.0);
        let key = (name.to_owned(), key_version);
        if let Some(element) = ready.get(&key) {
            return Ok(Arc::clone(element));
        }
        Ok(Arc::clone(ready.entry(key).or_insert(build_element(&self.keyring, name, key_version, scheme)?)))
    }
}

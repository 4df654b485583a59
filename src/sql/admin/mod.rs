//! Administration: users, roles, elements and grants.

mod check;
mod describe;
mod elements;
mod explain;
mod grants;
mod keys;
mod parse;
mod policy;
mod principals;
mod queues;
mod reach;
mod show;
mod xacml;

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
pub use check::damaged_grants;
use cloakroom_policies::{Effect, PrincipalKind, Privilege, Scope};
use cloakroom_tokens::Mask;
pub(super) use parse::{WORDS, parse, starts_statement};
pub use queues::{choose_queue, control};
pub use show::show;
use zeroize::Zeroizing;

use super::{Outcome, Rows};
use crate::caller::{Caller, Request};
use crate::catalog::{Change, Record, RecordId, State, Storage, Table};
use crate::error::refuse;
use crate::{Error, Result};

pub enum Show {
    Tables,
    Columns(String),
    Elements,
    ApiKeys,
    Keys,
    Sources,
    XacmlIds,
    Resources,
    Queues(Option<String>),
    Jobs(Option<String>),
    AccessFor(String),
    AccessTo(Object),
    Access { table: String, user: Option<String> },
    Policy,
    Xacml { tables_only: bool },
    Problems,
    Principals(PrincipalKind),
    Grants { of: Option<String> },
}

/// It concerns a connection or a gateway's jobs, or is a job that takes many commits.
pub enum Control {
    SetQueue(Option<String>),
    Kill(u64),
    Priority(u64, i8),
    /// An element, or else the files.
    Rotate(Option<String>),
}

pub enum Alteration {
    CreateResource {
        name: String,
        if_absent: bool,
    },
    Queue {
        name: String,
        options: Options,
        is_new: bool,
        if_absent: bool,
    },
    Create {
        kind: PrincipalKind,
        name: String,
        settings: Settings,
        if_absent: bool,
    },
    AlterUser {
        name: String,
        settings: Settings,
    },
    CreateElement {
        name: String,
        scheme: String,
        options: Options,
        if_absent: bool,
        audits_values: bool,
    },
    AuditValues {
        element: String,
        is_on: bool,
    },
    CreateKey {
        name: String,
        user: String,
        until: Option<i64>,
    },
    ApplyPolicy {
        script: Zeroizing<String>,
        is_dry_run: bool,
    },
    ImportXacml(String),
    Drop {
        what: Droppable,
        name: String,
        if_present: bool,
    },
    Roles {
        roles: Vec<String>,
        members: Vec<String>,
        give: bool,
    },
    /// With no effect, it is a REVOKE.
    Privileges {
        effect: Option<Effect>,
        privileges: Vec<Privilege>,
        on: Object,
        grantees: Vec<String>,
        terms: Terms,
    },
}

#[derive(Clone, Copy)]
pub enum Droppable {
    Principal(PrincipalKind),
    Element,
    ApiKey,
    Xacml,
    Resource,
    Queue,
    /// With the kind that the statement names.
    Table(&'static str),
}

/// `name = value` pairs. A value of NULL is `None`.
pub type Options = Vec<(String, Option<Zeroizing<String>>)>;

#[derive(Default)]
pub struct Settings {
    pub password: Option<Zeroizing<String>>,
    pub attributes: Options,
    pub disabled: Option<bool>,
    /// `None` is the default.
    pub quotas: Vec<(Privilege, Option<u64>)>,
}

pub enum Object {
    Everything,
    Element(String),
    Resource(String),
    Queue(String),
    Table { name: String, columns: Vec<Vec<String>> },
}

#[derive(Default)]
pub struct Terms {
    pub row_filter: Option<String>,
    pub mask: Option<Mask>,
    pub until: Option<i64>,
    /// For `REVOKE DENY`.
    pub lifts_denial: bool,
}

impl Show {
    pub fn table(&self) -> Option<&String> {
        if let Self::Columns(table) | Self::Access { table, .. } = self { Some(table) } else { None }
    }
}

impl Alteration {
    pub fn table(&self) -> Option<&String> {
        match self {
            Self::Drop { what: Droppable::Table(_), name, .. }
            | Self::Privileges { on: Object::Table { name, .. }, .. } => Some(name),
            _ => None,
        }
    }

    pub fn is_dry_run(&self) -> bool {
        matches!(self, Self::ApplyPolicy { is_dry_run: true, .. })
    }

    /// The name of what it creates.
    pub fn new_name(&self) -> Option<&String> {
        match self {
            Self::CreateResource { name, .. }
            | Self::Queue { name, is_new: true, .. }
            | Self::Create { name, .. }
            | Self::CreateElement { name, .. }
            | Self::CreateKey { name, .. } => Some(name),
            _ => None,
        }
    }
}

/// The changes to commit, and what to tell the user.
type Decided = (Vec<Change>, String);

pub fn describe(alteration: &Alteration) -> Result<Option<SchemaRef>> {
    Ok(match alteration {
        Alteration::CreateKey { .. } => Some(keys::shown(None)?.schema),
        Alteration::ApplyPolicy { .. } => Some(policy::shown(Vec::new())?.schema),
        _ => None,
    })
}

/// The caller's rights are decided from the same state that the change is committed on.
pub async fn change(alteration: &Alteration, request: &Request) -> Result<Outcome> {
    // Once before the write lock is taken too, so that those who may change nothing cannot hold up those who may.
    let caller = request.caller().await?;
    authorize(alteration, &caller)?;
    let mut result = None;
    let message = if alteration.is_dry_run() {
        decide(alteration, &caller, &mut result)?.1
    } else {
        let decide = |state: &Arc<State>| {
            let caller = request.caller_in(state)?;
            authorize(alteration, &caller)?;

            decide(alteration, &caller, &mut result)
        };
        request.activity.commit(decide).await?
    };
    if matches!(alteration, Alteration::Drop { what: Droppable::Table(_), .. }) {
        // The drop stands whatever happens here, and every process sweeps again.
        let _ = request.services.tables.sweep().await;
    }
    Ok(result.map_or(message.into(), Outcome::Rows))
}

/// `result` gets the rows of a statement that has some.
fn decide(alteration: &Alteration, caller: &Arc<Caller>, result: &mut Option<Rows>) -> Result<Decided> {
    let state = &caller.state;
    match alteration {
        Alteration::Create { kind, name, settings, if_absent } => {
            principals::create(state, *kind, name, settings, *if_absent)
        }
        Alteration::AlterUser { name, settings } => principals::alter(state, name, settings),
        Alteration::Roles { roles, members, give } => principals::assign(state, roles, members, *give),
        Alteration::CreateElement { name, scheme, options, if_absent, audits_values } => {
            elements::create(state, name, scheme, options, *if_absent, *audits_values)
        }
        Alteration::AuditValues { element, is_on } => elements::audit_values(state, element, *is_on),
        Alteration::CreateResource { name, if_absent } => match state.resources.contains(name) {
            true if *if_absent => Ok((Vec::new(), format!("the resource {name} exists already"))),
            true => refuse!("there is a resource {name} already"),
            false => Ok((
                vec![Change::Put(Record::Resource(crate::names::new_name("a resource", name)?))],
                format!("created the resource {name}"),
            )),
        },
        Alteration::Queue { name, options, is_new, if_absent } => {
            queues::define(state, name, options, *is_new, *if_absent)
        }
        Alteration::CreateKey { name, user, until } => keys::create(state, name, user, *until, result),
        Alteration::Privileges { effect, privileges, on, grantees, terms } => {
            grants::change(caller, *effect, privileges, on, grantees, terms)
        }
        Alteration::ApplyPolicy { script, .. } => tokio::task::block_in_place(|| policy::apply(caller, script, result)),
        Alteration::ImportXacml(xml) => xacml::import(state, xml),
        Alteration::Drop { what, name, if_present } => {
            let exists = match what {
                Droppable::Principal(_) => state.policy.principal(name).is_some(),
                Droppable::Element => state.elements.contains_key(name),
                Droppable::ApiKey => state.api_keys.values().any(|key| key.name == *name),
                Droppable::Xacml => state.policy.xacml.contains_key(name),
                Droppable::Resource => state.resources.contains(name),
                Droppable::Queue => state.queues.contains_key(name),
                Droppable::Table(_) => state.tables.contains_key(name),
            };
            match what {
                _ if *if_present && !exists => Ok((Vec::new(), format!("there is no {name} to drop"))),
                Droppable::Principal(kind) => principals::drop(state, *kind, name),
                Droppable::Element => elements::drop(state, name),
                Droppable::ApiKey => keys::drop(state, name),
                Droppable::Xacml => xacml::detach(state, name),
                Droppable::Resource | Droppable::Queue if !exists => {
                    refuse!("there is no resource or queue {name:?} to drop")
                }
                Droppable::Queue if name == crate::catalog::DEFAULT_QUEUE => refuse!("the queue {name} is built in"),
                Droppable::Resource => Ok((
                    with_grants(state, &Scope::Resource(name.clone()), RecordId::Resource(name.clone())),
                    format!("dropped the resource {name}"),
                )),
                Droppable::Queue => Ok((
                    with_grants(state, &Scope::Queue(name.clone()), RecordId::Queue(name.clone())),
                    format!("dropped the queue {name}"),
                )),
                Droppable::Table(kind) => drop_table(caller, kind, name),
            }
        }
    }
}

/// A GRANT's finer checks depend on what it names.
fn authorize(alteration: &Alteration, caller: &Caller) -> Result<()> {
    let administers_something = || caller.access.grants().any(|grant| grant.key.privilege == Privilege::Admin);
    match alteration {
        Alteration::AlterUser { name, settings }
            if *name == caller.name && caller.request.identity.has_password() && settings.is_only_a_password() =>
        {
            Ok(())
        }
        Alteration::Drop { what: Droppable::Table(_), name, .. }
            if !caller.state.tables.contains_key(name) && caller.access.may_create(name) =>
        {
            Ok(())
        }
        Alteration::Drop { what: Droppable::Table(_), name, .. } => caller.table_for(Privilege::Drop, name).map(drop),
        Alteration::Privileges { on: Object::Table { name, .. }, .. } if caller.owns(name) => Ok(()),
        Alteration::Privileges { .. } if administers_something() => Ok(()),
        _ => require_administrator(caller),
    }
}

fn drop_table(caller: &Caller, kind: &str, name: &str) -> Result<Decided> {
    let table = caller.table_for(Privilege::Drop, name)?;
    let found = if table.definition.is_some() { table.kind() } else { "table" };
    if matches!(table.storage, Storage::Audit) {
        refuse!("the table {name} is built in");
    } else if found != kind {
        refuse!("{name} is a {found}; use DROP {}", found.to_uppercase());
    } else if let Some(view) = caller.state.dependents(name).next() {
        refuse!("{} uses {name}; drop that first", caller.name_of_view(view));
    }
    let removals = with_grants(
        &caller.state,
        &Scope::Table { name: name.to_owned(), path: Vec::new() },
        RecordId::Table(name.to_owned()),
    );
    // Statements that are reading it go on, but its tickets are void.
    let remains = Record::Dropped(Arc::new(Table { oldest_version: u64::MAX, ..Table::clone(&table) }));
    Ok(([removals, vec![Change::Put(remains)]].concat(), format!("dropped the {kind} {name}")))
}

/// Removes a record, and the grants on it.
fn with_grants(state: &State, on: &Scope, record: RecordId) -> Vec<Change> {
    let grants = state.policy.grants().filter(|grant| on.contains(&grant.key.scope));
    grants.map(|grant| RecordId::Grant(grant.clone())).chain([record]).map(Change::Remove).collect()
}

fn require_administrator(caller: &Caller) -> Result<()> {
    match caller.access.is_administrator() {
        true => Ok(()),
        false => Err(Error::Denied(format!("{} is not an administrator", caller.name))),
    }
}

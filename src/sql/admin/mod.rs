//! Administration: users, roles, elements and grants.

mod elements;
mod grants;
mod parse;
mod principals;
mod show;

use std::sync::Arc;

use cloakroom_policies::{Effect, PrincipalKind, Privilege};
use cloakroom_tokens::Mask;
pub(super) use parse::{parse, starts_statement};
pub use show::show;
use zeroize::Zeroizing;

use super::{Caller, Storage};
use crate::catalog::{self, Catalog, Change, RecordId, State};
use crate::{Error, Result};

pub enum Show {
    Tables,
    Columns(String),
    Elements,
    Principals(PrincipalKind),
    Grants { of: Option<String> },
}

pub enum Alteration {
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
    },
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
    Table,
}

/// `name = value` pairs. A value of NULL is `None`.
pub type Options = Vec<(String, Option<Zeroizing<String>>)>;

#[derive(Default)]
pub struct Settings {
    pub password: Option<Zeroizing<String>>,
    pub attributes: Options,
}

pub enum Object {
    Everything,
    Element(String),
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

/// The changes to commit, and what to tell the user.
type Decided = (Vec<Change>, String);

/// The caller's rights are decided from the same state that the change is committed on.
pub async fn change(
    alteration: &Alteration,
    user: Option<&str>,
    catalog: &Catalog,
    storage: &Storage,
) -> Result<String> {
    let mut dropped = None;
    let decide = |state: &Arc<State>| {
        let caller = Arc::new(Caller::new(Arc::clone(state), user)?);
        if !matches!(alteration, Alteration::Privileges { .. }) {
            require_administrator(&caller)?;
        }
        match alteration {
            Alteration::Create { kind, name, settings, if_absent } => {
                principals::create(state, *kind, name, settings, *if_absent)
            }
            Alteration::AlterUser { name, settings } => principals::alter(state, name, settings),
            Alteration::Roles { roles, members, give } => principals::assign(state, roles, members, *give),
            Alteration::CreateElement { name, scheme, options, if_absent } => {
                elements::create(state, name, scheme, options, *if_absent)
            }
            Alteration::Privileges { effect, privileges, on, grantees, terms } => {
                grants::change(&caller, *effect, privileges, on, grantees, terms)
            }
            Alteration::Drop { what, name, if_present } => {
                let exists = match what {
                    Droppable::Principal(_) => state.policy.principal(name).is_some(),
                    Droppable::Element => state.elements.contains_key(name),
                    Droppable::Table => state.tables.contains_key(name),
                };
                match what {
                    _ if *if_present && !exists => Ok((Vec::new(), format!("there is no {name} to drop"))),
                    Droppable::Principal(kind) => principals::drop(state, *kind, name),
                    Droppable::Element => elements::drop(state, name),
                    Droppable::Table => {
                        dropped = Some(Arc::clone(state.tables.get(name).ok_or_else(|| caller.no_table(name))?));
                        let grants = state
                            .policy
                            .grants()
                            .filter(|grant| grant.key.scope.is_in_table(name))
                            .map(|grant| RecordId::Grant(grant.clone()));
                        Ok((
                            grants.chain([RecordId::Table(name.clone())]).map(Change::Remove).collect(),
                            format!("dropped the table {name}"),
                        ))
                    }
                }
            }
        }
    };
    let message = catalog.commit(decide).await?;
    if let Some(catalog::Storage::Stored(files)) = dropped.as_ref().map(|table| &table.storage) {
        let paths = files.iter().map(|file| storage.home.tables().join(&file.path));
        paths.filter(|path| path.exists()).try_for_each(std::fs::remove_file)?;
    }
    Ok(message)
}

fn require_administrator(caller: &Caller) -> Result<()> {
    match caller.access.is_administrator() {
        true => Ok(()),
        false => Err(Error::Denied(format!("{} is not an administrator", caller.name))),
    }
}

//! Who is asking, and what they may do at that moment.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64};

use chrono::{DateTime, Utc};
use cloakroom_policies::{Access, Principal, Privilege, TableAccess};
use cloakroom_tokens::Mask;
use tokio_util::sync::CancellationToken;

use crate::audit::Activity;
use crate::catalog::{AUDIT_TABLE, State, Table};
use crate::identity::{Credential, Identity, Quotas};
use crate::jobs::{Jobs, Runner};
use crate::tables::Tables;
use crate::{Error, Result};

/// What every statement works with.
pub struct Services {
    pub tables: Tables,
    pub jobs: Arc<Jobs>,
    pub quotas: Quotas,
}

/// One action of one identity, before anything is decided.
#[derive(Clone)]
pub struct Request {
    pub identity: Identity,
    pub activity: Activity,
    pub services: Arc<Services>,
    pub runner: Arc<Runner>,
    pub cancellation: Option<CancellationToken>,
}

/// Who runs a statement, and what they may do at that moment.
pub struct Caller {
    pub name: String,
    pub state: Arc<State>,
    pub access: Access<Mask>,
    pub now: DateTime<Utc>,
    pub request: Request,
    /// How many tokens the statement has reversed so far, for showing clear or masked.
    pub values_revealed: Arc<AtomicU64>,
    /// Whether that count could tell of rows which a view leaves out.
    pub reveals_unseen_rows: AtomicBool,
}

impl Request {
    /// Decides from the catalog as it is now.
    pub async fn caller(&self) -> Result<Arc<Caller>> {
        self.caller_in(&self.services.tables.catalog.state().await?)
    }

    pub fn require_wanted(&self) -> Result<()> {
        if self.cancellation.as_ref().is_some_and(CancellationToken::is_cancelled) {
            Err(crate::jobs::killed())
        } else {
            Ok(())
        }
    }

    pub fn caller_in(&self, state: &Arc<State>) -> Result<Arc<Caller>> {
        let (now, name) = (Utc::now(), self.identity.name().to_owned());
        self.require_wanted()?;
        self.identity.check(state, now.timestamp())?;
        let access = match self.identity {
            Identity::Operator => Some(Access::operator()),
            Identity::User { .. } => state.policy.access(&name, now.timestamp()),
        };
        let access = access.ok_or_else(|| Error::Denied(format!("there is no user {name:?}")))?;
        Ok(Arc::new(Caller {
            name,
            state: Arc::clone(state),
            access,
            now,
            request: self.clone(),
            values_revealed: Arc::default(),
            reveals_unseen_rows: AtomicBool::new(false),
        }))
    }
}

impl Caller {
    pub fn services(&self) -> &Services {
        &self.request.services
    }

    /// A table that the caller may not read is not told apart from one that does not exist.
    pub fn table(&self, name: &str) -> Result<(Arc<Table>, TableAccess<Mask>)> {
        let table = self.state.tables.get(&name.to_lowercase());
        table
            .and_then(|table| Some((Arc::clone(table), self.access.table(&table.facts())?)))
            .ok_or_else(|| self.no_table(name))
    }

    /// A table on which the caller has a privilege besides SELECT. The refusal is the same if there is no such table.
    pub fn table_for(&self, privilege: Privilege, name: &str) -> Result<Arc<Table>> {
        let is_implied = matches!(privilege, Privilege::Alter | Privilege::Drop)
            && (self.access.is_administrator() || self.owns(name));
        match self.state.tables.get(name).filter(|_| self.access.may(privilege, name, is_implied)) {
            Some(table) => Ok(Arc::clone(table)),
            None if self.access.operate().is_some() => Err(self.no_table(name)),
            None => Err(Error::Denied(format!(
                "there is no table {name:?} on which {} has {}",
                self.name,
                format!("{privilege:?}").to_uppercase()
            ))),
        }
    }

    /// What decides, besides the grants, which of a table's rows the caller sees.
    pub fn row_context(&self, table: &Table) -> impl std::fmt::Debug {
        let held = (!table.primary_key.is_empty()).then(|| self.state.policy.held_by(&self.name));
        (held, self.state.policy.principal(&self.name).map(|user| &user.attributes))
    }

    /// Losing CREATE takes the owner's powers with it.
    pub fn owns(&self, table: &str) -> bool {
        self.state.tables.get(table).is_some_and(|table| table.owner.as_ref() == Some(&self.name))
            && self.access.may_create(table)
    }

    /// The same request and moment, with another user's rights, or the operator's. What it gives must not be shown.
    pub fn acting_for(&self, user: Option<&str>) -> Result<Arc<Self>> {
        let identity = user.map_or(Identity::Operator, |name| Identity::User {
            name: name.to_owned(),
            credential: Credential::Vouched,
        });
        Request { identity, ..self.request.clone() }.caller_in(&self.state)
    }

    /// As `acting_for`, for someone who holds only this role.
    pub fn holding_only(&self, role: &Principal) -> Arc<Self> {
        let access = self.state.policy.access_of_role(role, self.now.timestamp());
        let (state, request) = (Arc::clone(&self.state), self.request.clone());
        Arc::new(Self {
            name: role.name.clone(),
            state,
            access,
            now: self.now,
            request,
            values_revealed: Arc::default(),
            reveals_unseen_rows: AtomicBool::new(false),
        })
    }

    /// For messages, which must not name a view that the caller does not know of.
    pub fn name_of_view(&self, view: &Table) -> String {
        if self.access.is_administrator() || self.lists(view) {
            format!("the view {}", view.name)
        } else {
            "a view".into()
        }
    }

    /// Whether a list of tables shows this one. The audit log is listed only to those who were granted it.
    pub fn lists(&self, table: &Table) -> bool {
        self.access.table(&table.facts()).is_some() && (table.name != AUDIT_TABLE || self.access.operate().is_none())
    }

    pub fn no_table(&self, name: &str) -> Error {
        match self.access.operate() {
            Some(_) => Error::Invalid(format!("there is no table {name:?}; SHOW TABLES lists them")),
            None => Error::Denied(format!("there is no table {name:?} that {} may read", self.name)),
        }
    }

    /// `None` for the operator, who owns nothing.
    pub fn as_owner(&self) -> Option<String> {
        self.access.operate().is_none().then(|| self.name.clone())
    }

    pub fn attribute(&self, name: &str) -> Option<&String> {
        self.state.policy.principal(&self.name)?.attributes.get(&name.to_lowercase())
    }

    /// Counts values against the caller's quota for TOKENIZE or LOOKUP, and in the audit record.
    pub async fn spend(&self, privilege: Privilege, element: &str, values: u64) -> Result<()> {
        self.request.activity.note(|record| _ = record.elements.insert(element.to_owned()));
        if let Some(user) = self.state.policy.principal(&self.name) {
            self.services().quotas.spend(user, privilege, element, values).await?;
        }
        self.request.activity.note(|record| {
            let count = if privilege == Privilege::Lookup { &mut record.looked_up } else { &mut record.tokenized };
            *count.get_or_insert(0) += values;
        });
        Ok(())
    }
}

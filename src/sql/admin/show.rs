//! SHOW. Each lists only what its caller may know of.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use cloakroom_policies::{Grant, Principal, PrincipalKind, Privilege, Scope};
use cloakroom_tokens::Mask;

use super::elements::columns_of;
use super::{Show, check, describe, explain, policy, principals, queues, reach, require_administrator, xacml};
use crate::Result;
use crate::caller::Caller;
use crate::catalog::{ApiKey, Source, Storage};
use crate::operations::{KeyUse, key_use};
use crate::sql::Rows;

pub type Row<const N: usize> = [Option<String>; N];

pub fn show(what: &Show, caller: &Arc<Caller>) -> Result<Rows> {
    let (state, is_administrator) = (&caller.state, caller.access.is_administrator());
    match what {
        Show::Tables => {
            let visible = state
                .tables
                .values()
                .filter(|table| caller.lists(table) || (is_administrator && !matches!(table.storage, Storage::Audit)));
            rows(["table", "kind"], visible.map(|table| [Some(table.name.clone()), Some(table.kind().to_owned())]))
        }
        Show::Columns(table) => {
            rows(["column", "type", "element", "shown_as"], describe::columns(caller, table)?.into_iter())
        }
        Show::Access { table, user } => explain::access(caller, table, user.as_deref()),
        Show::Policy => require_administrator(caller)
            .and_then(|()| rows(["statement"], policy::export(state).into_iter().map(|line| [Some(line)]))),
        Show::Xacml { tables_only } => require_administrator(caller)
            .and_then(|()| rows(["xacml"], [[Some(xacml::export(state, *tables_only)?)]].into_iter())),
        Show::Problems => require_administrator(caller)
            .and_then(|()| rows(["grantee", "grant", "problem"], check::problems(caller)?.into_iter())),
        Show::XacmlIds => require_administrator(caller)
            .and_then(|()| rows(["id"], state.policy.xacml.keys().map(|id| [Some(id.clone())]))),
        Show::Elements => {
            let is_known = |name: &str| {
                is_administrator
                    || caller
                        .access
                        .grants()
                        .any(|grant| matches!(&grant.key.scope, Scope::Element(granted) if granted == name))
            };
            let known = state.elements.values().filter(|element| is_known(&element.name));
            rows(
                ["element", "scheme", "key_version", "columns", "audits_values"],
                known.map(|element| {
                    let columns = is_administrator.then(|| list(columns_of(state, &element.name))).flatten();
                    [
                        Some(element.name.clone()),
                        Some(element.scheme.to_string()),
                        Some(element.key_version.to_string()),
                        columns,
                        Some(element.audits_values.to_string()),
                    ]
                }),
            )
        }
        Show::Principals(kind) => {
            require_administrator(caller)?;
            rows(
                ["name", "roles", "attributes", "settings"],
                state.policy.principals().filter(|principal| principal.kind == *kind).map(|principal| {
                    let attributes = principal.attributes.iter().map(|(name, value)| format!("{name} = {value}"));
                    [
                        Some(principal.name.clone()),
                        list(principal.all_roles().cloned()),
                        list(attributes),
                        list(settings(principal)),
                    ]
                }),
            )
        }
        Show::Sources => require_administrator(caller).and_then(|()| sources(caller)),
        Show::Resources => {
            let is_known = |name: &&String| {
                is_administrator
                    || caller.access.grants().any(|grant| grant.key.scope == Scope::Resource((*name).clone()))
            };
            rows(["resource"], state.resources.iter().filter(is_known).map(|name| [Some(name.clone())]))
        }
        Show::Queues(only) => queues::show_queues(caller, only.as_deref()),
        Show::Jobs(only) => queues::show_jobs(caller, only.as_deref()),
        Show::AccessFor(user) => reach::of_user(caller, user),
        Show::AccessTo(object) => reach::to_object(caller, object),
        Show::Keys => {
            require_administrator(caller)?;
            let row = |(name, version, slot): (&str, u32, &cloakroom_keys::Slot)| {
                let KeyUse { status, tables, copies } = key_use(state, name, version);
                let status = if slot.is_destroyed() { "destroyed" } else { status };
                [
                    Some(name.into()),
                    Some(version.to_string()),
                    moment(slot.created),
                    Some(status.into()),
                    list(tables.into_iter().chain(copies)),
                ]
            };
            rows(["key", "version", "created", "state", "needed_by"], state.keyring.slots().map(row))
        }
        Show::ApiKeys => {
            let mut keys: Vec<_> =
                state.api_keys.values().filter(|key| is_administrator || key.user == caller.name).collect();
            keys.sort_by_key(|key| &key.name);
            let row = |key: &ApiKey| {
                [Some(key.name.clone()), Some(key.user.clone()), moment(key.created), key.until.and_then(moment)]
            };
            rows(["name", "user", "created", "until"], keys.into_iter().map(row))
        }
        Show::Grants { of } => grants(caller, of.as_deref()),
    }
}

/// Others see their own grants. A denial or a filter could tell them of what is hidden.
fn grants(caller: &Caller, of: Option<&str>) -> Result<Rows> {
    let header = ["grantee", "effect", "privilege", "on", "column", "mask", "where", "until"];
    if !caller.access.is_administrator() && of.is_none_or(|name| name == caller.name) {
        return rows(
            header,
            caller.access.grants().filter(|grant| is_visible(caller, grant)).map(|grant| grant_row(grant, false)),
        );
    }
    require_administrator(caller)?;
    let policy = &caller.state.policy;
    let holders =
        of.map(|name| principals::find(&caller.state, name, None).map(|_| policy.held_by(name))).transpose()?;
    let concerns = |grantee: &String| holders.as_ref().is_none_or(|holders| holders.contains(grantee.as_str()));
    let memberships = policy.principals().filter(|member| concerns(&member.name)).flat_map(|member| {
        member.all_roles().map(|role| {
            [
                Some(member.name.clone()),
                Some("GRANT".into()),
                Some("ROLE".into()),
                Some(role.clone()),
                None,
                None,
                None,
                None,
            ]
        })
    });
    rows(
        header,
        policy
            .grants()
            .filter(|grant| concerns(&grant.key.grantee))
            .map(|grant| grant_row(grant, true))
            .chain(memberships),
    )
}

/// Whether a user may know of one of their own grants.
pub fn is_visible(caller: &Caller, grant: &Grant<Mask>) -> bool {
    let Scope::Table { name, path } = &grant.key.scope else { return true };
    caller.table(name).is_ok_and(|(_, access)| path.first().is_none_or(|column| !access.hidden.contains(column)))
}

fn sources(caller: &Caller) -> Result<Rows> {
    let row = |source: &Arc<Source>| {
        let nodes = || {
            caller
                .state
                .directory
                .of_source(&source.name)
                .filter(|node| node.wanted_name().is_some() && node.wanted_name() == node.principal.as_ref())
        };
        let [users, roles] = [PrincipalKind::User, PrincipalKind::Role]
            .map(|kind| Some(nodes().filter(|node| node.key.kind == kind).count().to_string()));
        let state = match () {
            _ if source.synced.is_some() && source.trust().until < caller.now.timestamp() => "stale",
            _ if source.failure.is_some() => "failing",
            _ if source.synced.is_none() && source.max_staleness.is_some() => "new",
            _ => "ok",
        };
        let problem = source.failure.clone().or(source.problem.clone());
        [
            Some(source.name.clone()),
            Some(source.kind.clone()),
            users,
            roles,
            source.synced.and_then(moment),
            Some(state.into()),
            problem,
        ]
    };
    rows(["source", "kind", "users", "roles", "synced", "state", "problem"], caller.state.sources.values().map(row))
}

fn grant_row(Grant { key, mask, until }: &Grant<Mask>, in_full: bool) -> Row<8> {
    let (on, column) = match &key.scope {
        Scope::Everything => (None, None),
        Scope::Element(name) => (Some(format!("ELEMENT {name}")), None),
        Scope::Resource(name) => (Some(format!("RESOURCE {name}")), None),
        Scope::Queue(name) => (Some(format!("QUEUE {name}")), None),
        Scope::Table { name, path } => (Some(name.clone()), (!path.is_empty()).then(|| path.join("."))),
    };
    let word = |word: &dyn std::fmt::Debug| Some(format!("{word:?}").to_uppercase());
    let mask = mask
        .as_ref()
        .map(|mask| if in_full { mask.to_string() } else { mask_name(mask) })
        .filter(|_| key.privilege == Privilege::Reveal);
    let filter = key.row_filter.clone().map(|filter| if in_full { filter } else { "(some rows)".into() });
    [
        Some(key.grantee.clone()),
        word(&key.effect),
        word(&key.privilege),
        on,
        column,
        mask,
        filter,
        until.and_then(moment),
    ]
}

pub fn moment(seconds: i64) -> Option<String> {
    Some(chrono::DateTime::from_timestamp(seconds, 0)?.format("%Y-%m-%dT%H:%M:%SZ").to_string())
}

fn settings(user: &Principal) -> impl Iterator<Item = String> {
    let quota = |(privilege, &values): (&Privilege, &u64)| {
        let values = if values == u64::MAX { "unlimited".into() } else { values.to_string() };
        format!("quota {privilege:?} {values}").to_lowercase()
    };
    let flags = [(user.disabled, "disabled"), (user.password.is_some(), "has a password")];
    flags
        .into_iter()
        .filter(|(is_set, _)| *is_set)
        .map(|(_, flag)| flag.to_owned())
        .chain(user.quotas.iter().map(quota))
        .chain(
            user.origin
                .iter()
                .map(|origin| format!("{} {}", if origin.is_active { "from" } else { "gone from" }, origin.source)),
        )
}

/// Without the column that `shift` goes by, which may be hidden.
pub fn mask_name(mask: &Mask) -> String {
    if let Mask::Shift { days, .. } = mask { format!("shift({days})") } else { mask.to_string() }
}

fn list(items: impl Iterator<Item = String>) -> Option<String> {
    items.reduce(|list, item| list + ", " + &item)
}

pub fn rows<const N: usize>(header: [&str; N], rows: impl Iterator<Item = Row<N>>) -> Result<Rows> {
    let rows: Vec<Row<N>> = rows.collect();
    let column = |at: usize| Arc::new(rows.iter().map(|row| row[at].as_deref()).collect::<StringArray>()) as ArrayRef;
    let batch = RecordBatch::try_from_iter_with_nullable((0..N).map(|at| (header[at], column(at), true)))?;
    Ok(Rows::of(batch))
}

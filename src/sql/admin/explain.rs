//! EXPLAIN ACCESS: what a user or a role sees of a table, and the grants and roles behind it.

use std::sync::Arc;

use cloakroom_policies::{Effect, Grant, PrincipalKind, Privilege, Protected, Scope, covers};
use cloakroom_tokens::Mask;

use super::describe::shown_as;
use super::policy::spell_grant;
use super::show::{Row, rows};
use super::{principals, require_administrator};
use crate::Result;
use crate::caller::Caller;
use crate::catalog::Storage;
use crate::sql::source::shown_schema;
use crate::sql::view::TableView;
use crate::sql::{Rows, SHOWN_AS_KEY};

pub fn access(caller: &Arc<Caller>, table: &str, user: Option<&str>) -> Result<Rows> {
    let in_full = caller.access.is_administrator();
    let subject = match user.filter(|user| *user != caller.name) {
        Some(user) => {
            require_administrator(caller)?;
            match principals::find(&caller.state, user, None)? {
                role if role.kind == PrincipalKind::Role => caller.holding_only(role),
                _ => caller.acting_for(Some(user))?,
            }
        }
        None => Arc::clone(caller),
    };
    let found = if in_full {
        caller.state.tables.get(table).cloned().ok_or_else(|| caller.no_table(table))?
    } else {
        caller.table(table)?.0
    };
    let chain_to = caller.state.policy.chains(&subject.name);
    let row = |column: Option<&str>, shown_as: &str, grant: Option<&Grant<Mask>>| -> Row<4> {
        let via = grant.and_then(|grant| chain_to(&grant.key.grantee)).map(|chain| chain.join(" > "));
        [column.map(str::to_owned), Some(shown_as.to_owned()), grant.map(|grant| spell_grant(grant, in_full)), via]
    };
    let live = |privilege| {
        subject.access.denials().chain(subject.access.grants()).filter(move |grant| grant.key.privilege == privilege)
    };
    let on = |path: &[String]| Scope::Table { name: table.to_owned(), path: path.to_vec() };
    let rows_of = |effect, is_filtered| match (effect, is_filtered) {
        (Effect::Deny, _) => "no rows",
        (_, true) => "some rows",
        _ => "all rows",
    };
    let selects = live(Privilege::Select).filter(|grant| grant.key.scope == on(&[]));
    let mut all: Vec<_> = selects
        .map(|grant| row(None, rows_of(grant.key.effect, grant.key.row_filter.is_some()), Some(grant)))
        .collect();
    for (id, effect) in subject.access.verdicts(Privilege::Select, table) {
        all.push([None, Some(rows_of(effect, false).into()), Some(format!("XACML {id}")), None]);
    }
    let may_select = subject.table(table).is_ok();
    if all.is_empty() {
        all.push(row(None, if may_select { "all rows" } else { "no rows" }, None));
    }
    if may_select && matches!(found.storage, Storage::View) {
        let columns = shown_schema(&subject, table)?.fields;
        all.extend(columns.iter().map(|field| {
            row(Some(field.name()), field.metadata().get(SHOWN_AS_KEY).map_or("clear", String::as_str), None)
        }));
    } else if may_select {
        let view = TableView::new(&subject, table)?;
        for name in found.layout.schema.fields().iter().map(|field| field.name()) {
            let Some(column) = view.columns.iter().find(|column| column.stored.name() == name) else {
                let denials = live(Privilege::Select)
                    .filter(|denial| in_full && denial.key.scope == on(std::slice::from_ref(name)));
                all.extend(denials.map(|denial| row(Some(name), "hidden", Some(denial))));
                continue;
            };
            all.extend(column.leaves.is_empty().then(|| row(Some(name), "clear", None)));
            for leaf in &column.leaves {
                let protected = Protected { path: &leaf.step.leaf.path, element: leaf.step.element.name() };
                let decides = |grant: &&Grant<Mask>| {
                    covers(&grant.key.scope, table, &protected)
                        && leaf
                            .revealed
                            .as_ref()
                            .map_or(grant.key.effect == Effect::Deny, |revealed| grant.mask == revealed.mask)
                };
                let mut grants: Vec<_> = live(Privilege::Reveal).filter(decides).map(Some).collect();
                grants.resize(grants.len().max(1), None);
                all.extend(grants.into_iter().map(|grant| row(Some(&leaf.step.leaf.name()), &shown_as(leaf), grant)));
            }
        }
    }
    rows(["column", "shown_as", "grant", "via"], all.into_iter())
}

//! CHECK POLICY: the grants that match nothing.

use std::collections::BTreeMap;
use std::sync::Arc;

use cloakroom_formats::Selection;
use cloakroom_policies::{Access, Effect, Grant, Privilege, Scope};
use cloakroom_tokens::Mask;

use super::elements::columns_of;
use super::policy::spell_grant;
use super::show::Row;
use super::xacml;
use crate::Result;
use crate::caller::Caller;
use crate::catalog::Table;
use crate::sql::scan::row_filter::RowFilter;

/// Of a filter that depends on its user, this many are tried.
const MOST_USERS_TRIED: usize = 20;

pub fn problems(caller: &Arc<Caller>) -> Result<Vec<Row<3>>> {
    let (state, mut holders, mut found) = (&caller.state, BTreeMap::<&str, Vec<_>>::new(), Vec::new());
    for user in
        state.policy.principals().filter(|user| state.policy.active_user(&user.name, caller.now.timestamp()).is_some())
    {
        let subject = caller.acting_for(Some(&user.name))?;
        state
            .policy
            .held_by(&user.name)
            .into_iter()
            .for_each(|name| holders.entry(name).or_default().push(Arc::clone(&subject)));
    }
    for grant in state.policy.grants() {
        let problem = problem(caller, grant, holders.get(grant.key.grantee.as_str()).map_or(&[], Vec::as_slice))?;
        found.extend(
            problem.map(|problem| [grant.key.grantee.clone(), spell_grant(grant, true), problem.into()].map(Some)),
        );
    }
    for document in state.policy.xacml.values() {
        found.extend(
            xacml::unmatched(document, state)
                .into_iter()
                .map(|(problem, _)| [None, Some(format!("XACML {}", document.id)), Some(problem)]),
        );
    }
    Ok(found)
}

fn problem(caller: &Arc<Caller>, grant: &Grant<Mask>, users: &[Arc<Caller>]) -> Result<Option<&'static str>> {
    let (state, key) = (&caller.state, &grant.key);
    let table = if let Scope::Table { name, .. } = &key.scope { state.tables.get(name) } else { None };
    let nobody = |test: &dyn Fn(&Access<Mask>) -> bool| !users.iter().any(|user| test(&user.access));
    let escapes_denial = |access: &Access<Mask>| match table.filter(|_| key.privilege.is_on_table()) {
        Some(table) => access.may(key.privilege, &table.name, true),
        None => !access.denials().any(|denial| {
            denial.key.privilege == key.privilege
                && (denial.key.scope.contains(&key.scope) || denial.key.scope == Scope::Everything)
        }),
    };
    let reaches = |access: &Access<Mask>, table: &Table| {
        access.table(&table.facts()).is_some()
            || (!key.privilege.is_on_table()
                && state.dependents(&table.name).any(|view| access.table(&view.facts()).is_some()))
    };
    let needs_select =
        matches!(key.privilege, Privilege::Reveal | Privilege::Lookup | Privilege::Update | Privilege::Delete);
    let is_on_columns = matches!(key.privilege, Privilege::Lookup) || grant.mask.is_some();
    Ok(Some(match (table, &key.scope, &key.row_filter) {
        _ if grant.until.is_some_and(|until| until <= caller.now.timestamp()) => "it has expired",
        _ if users.is_empty() => "it reaches no user",
        _ if key.effect == Effect::Deny => return Ok(None),
        _ if nobody(&escapes_denial) => "a denial cancels it for all of its users",
        (Some(table), ..) if needs_select && nobody(&|access| reaches(access, table)) => {
            "none of its users may select the table"
        }
        (_, Scope::Element(element), _) if is_on_columns && columns_of(state, element).next().is_none() => {
            "no column has the element"
        }
        (Some(table), _, Some(filter)) if !tokio::task::block_in_place(|| matches_a_row(table, filter, users))? => {
            "its row filter matches no row"
        }
        _ => return Ok(None),
    }))
}

fn matches_a_row(table: &Table, filter: &str, users: &[Arc<Caller>]) -> Result<bool> {
    let tried = if filter.to_lowercase().contains("user") { MOST_USERS_TRIED } else { 1 };
    let (dataset, plan) =
        (users[0].services().tables.open(table, &users[0].state)?.dataset, users[0].state.plan(&table.layout)?);
    for user in users.iter().take(tried) {
        let filter = RowFilter::compile(&[filter.to_owned()].into(), table, user)?;
        let selection =
            Selection { schema: Arc::new(dataset.schema().project(&filter.columns)?), columns: filter.columns.clone() };
        for (file, split) in dataset.splits() {
            for batch in dataset.read(file, split, &selection)? {
                if filter.passes(&if dataset.is_protected { plan.reveal(&batch?)? } else { batch? })?.true_count() > 0 {
                    return Ok(true);
                }
            }
        }
    }
    // With users left untried, nothing is known.
    Ok(tried > 1 && users.len() > tried)
}

/// The grants and memberships that name what does not exist, or whose row filter is not valid.
pub fn damaged_grants(caller: &Arc<Caller>) -> Vec<String> {
    let state = &caller.state;
    let is_whole = |grant: &Grant<Mask>| match &grant.key.scope {
        _ if state.policy.principal(&grant.key.grantee).is_none() => false,
        Scope::Table { name, path } => state.tables.get(name).is_some_and(|table| {
            let is_valid = |filter: &String| RowFilter::compile(&[filter.clone()].into(), table, caller).is_ok();
            let has_column = path.first().is_none_or(|column| table.layout.schema.column_with_name(column).is_some());
            has_column && grant.key.row_filter.iter().all(is_valid)
        }),
        Scope::Element(name) => state.elements.contains_key(name),
        Scope::Resource(name) => state.resources.contains(name),
        Scope::Queue(name) => state.queues.contains_key(name),
        Scope::Everything => true,
    };
    let grants = state
        .policy
        .grants()
        .filter(|grant| !is_whole(grant))
        .map(|grant| format!("{} does not fit what it names", spell_grant(grant, true)));
    let memberships = state.policy.principals().flat_map(|member| {
        let missing = member.all_roles().filter(|role| state.policy.principal(role).is_none());
        missing.map(|role| format!("{} holds the role {role}, which does not exist", member.name))
    });
    grants.chain(memberships).collect()
}

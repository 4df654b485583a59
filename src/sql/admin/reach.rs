//! SHOW ACCESS: what a person can reach, and who can reach a thing.

use cloakroom_policies::xacml::ACTIONS;
use cloakroom_policies::{Access, Effect, Grant, PrincipalKind, Scope};
use cloakroom_tokens::Mask;

use super::grants::scopes;
use super::policy::spell_grant;
use super::show::{Row, is_visible, rows};
use super::{Object, principals, require_administrator};
use crate::Result;
use crate::caller::Caller;
use crate::sql::Rows;

const HEADER: [&str; 3] = ["user", "access", "via"];

pub fn of_user(caller: &Caller, user: &str) -> Result<Rows> {
    if !caller.access.is_administrator() && user == caller.name {
        return rows(HEADER, reached(caller, user, &|grant| is_visible(caller, grant), &[], false).into_iter());
    }
    require_administrator(caller)?;
    principals::find(&caller.state, user, Some(PrincipalKind::User))?;
    rows(HEADER, reached(caller, user, &|_| true, &Vec::from_iter(caller.state.tables.keys()), true).into_iter())
}

pub fn to_object(caller: &Caller, on: &Object) -> Result<Rows> {
    require_administrator(caller)?;
    let (state, wanted) = (&caller.state, scopes(caller, on)?);
    let table = if let Object::Table { name, .. } = on { state.tables.get(name) } else { None };
    let concerns = |Grant { key, .. }: &Grant<Mask>| {
        let is_in_it =
            matches!(&key.scope, Scope::Element(element) if table.is_some_and(|table| table.layout.has(element)));
        is_in_it || wanted.iter().any(|scope| scope.contains(&key.scope) || key.scope.contains(scope))
    };
    let (users, tables) = (
        state.policy.principals().filter(|user| user.kind == PrincipalKind::User),
        Vec::from_iter(table.map(|table| &table.name)),
    );
    tokio::task::block_in_place(|| {
        rows(HEADER, users.flat_map(|user| reached(caller, &user.name, &concerns, &tables, true)))
    })
}

/// XACML policies are asked about `tables`.
fn reached(
    caller: &Caller,
    user: &str,
    concerns: &dyn Fn(&Grant<Mask>) -> bool,
    tables: &[&String],
    in_full: bool,
) -> Vec<Row<3>> {
    let policy = &caller.state.policy;
    let Some(access) = policy.access(user, caller.now.timestamp()) else { return Vec::new() };
    let chain_to = std::cell::LazyCell::new(|| policy.chains(user));
    let grants =
        access.grants().filter(|grant| !is_cancelled(&access, grant)).chain(access.denials().filter(|_| in_full));
    let row = |grant: &Grant<Mask>| {
        [
            Some(user.to_owned()),
            Some(spell_grant(grant, in_full)),
            chain_to(&grant.key.grantee).map(|chain| chain.join(" > ")),
        ]
    };
    let mut all: Vec<_> = grants.filter(|grant| concerns(grant)).map(row).collect();
    for (table, (privilege, action)) in
        tables.iter().filter(|_| !policy.xacml.is_empty()).flat_map(|table| ACTIONS.map(|action| (table, action)))
    {
        let verdicts = access
            .verdicts(privilege, table)
            .into_iter()
            .filter(|(_, effect)| *effect == Effect::Deny || access.may(privilege, table, false));
        all.extend(verdicts.map(|(id, effect)| {
            [
                user.to_owned(),
                format!("{} ON {table}", format!("{effect:?} {action}").to_uppercase()),
                format!("XACML {id}"),
            ]
            .map(Some)
        }));
    }
    all
}

fn is_cancelled(access: &Access<Mask>, Grant { key, .. }: &Grant<Mask>) -> bool {
    match &key.scope {
        Scope::Table { name, .. } if key.privilege.is_on_table() => !access.may(key.privilege, name, true),
        scope => access.denials().any(|denial| {
            denial.key.privilege == key.privilege
                && (denial.key.scope.contains(scope) || denial.key.scope == Scope::Everything)
        }),
    }
}

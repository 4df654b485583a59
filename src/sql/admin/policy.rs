//! The policy as an SQL script: writing it, and making the catalog match one.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use cloakroom_policies::xacml::ACTIONS;
use cloakroom_policies::{Access, Grant, Principal, PrincipalKind, Privilege, Rows as Matching, Scope, View};
use cloakroom_tokens::Mask;

use super::show::{self, Row, mask_name, moment};
use super::{Alteration, Decided, decide, principals};
use crate::Result;
use crate::caller::{Caller, Request};
use crate::catalog::{Change, Record, RecordId, State};
use crate::error::refuse;
use crate::identity::Identity;
use crate::sql::text::script::{quoted_name, quoted_text};
use crate::sql::text::statement::Kind;
use crate::sql::{Rows, Statement};

pub fn export(state: &State) -> Vec<String> {
    let of_kind =
        |kind| state.policy.principals().filter(move |principal| principal.kind == kind && principal.origin.is_none());
    let user = |user: &Principal| {
        let attributes: Vec<String> = user
            .attributes
            .iter()
            .map(|(name, value)| format!("{} = {}", quoted_name(name), quoted_text(value)))
            .collect();
        let mut line = format!("CREATE USER {}", quoted_name(&user.name));
        line.extend((!attributes.is_empty()).then(|| format!(" WITH ({})", attributes.join(", "))));
        for (privilege, &values) in &user.quotas {
            line += &format!(
                " QUOTA {privilege:?} {}",
                if values == u64::MAX { "UNLIMITED".into() } else { values.to_string() }
            )
            .to_uppercase();
        }
        line + if user.disabled { " DISABLE" } else { "" }
    };
    let memberships = state.policy.principals().flat_map(|member| {
        member.roles.iter().map(|role| format!("GRANT ROLE {} TO {}", quoted_name(role), quoted_name(&member.name)))
    });
    of_kind(PrincipalKind::Role)
        .map(|role| format!("CREATE ROLE {}", quoted_name(&role.name)))
        .chain(of_kind(PrincipalKind::User).map(user))
        .chain(memberships)
        .chain(state.policy.grants().map(|grant| spell_grant(grant, true)))
        .chain(state.policy.xacml.values().map(|document| format!("IMPORT XACML {}", quoted_text(&document.xml))))
        .map(|statement| statement + ";")
        .collect()
}

/// Unless `in_full`, without what could tell of hidden columns.
pub fn spell_grant(grant: &Grant<Mask>, in_full: bool) -> String {
    let Grant { key, mask, until } = grant;
    let mut line = format!(
        "{} {} TO {}",
        format!("{:?}", key.effect).to_uppercase(),
        spell_access(grant),
        quoted_name(&key.grantee)
    );
    line.extend(key.row_filter.iter().map(|filter| format!(" WHERE {}", if in_full { filter } else { "…" })));
    line.extend(mask.iter().map(|mask| match mask {
        Mask::Shift { days, by } if in_full => format!(" MASKED WITH shift({days}, BY {})", quoted_name(by)),
        other => format!(" MASKED WITH {}", mask_name(other)),
    }));
    line.extend(until.and_then(moment).map(|until| format!(" UNTIL '{until}'")));
    line
}

/// The privilege, and what it is on.
fn spell_access(Grant { key, .. }: &Grant<Mask>) -> String {
    let mut line = format!("{:?}", key.privilege).to_uppercase();
    match &key.scope {
        Scope::Everything => {}
        Scope::Element(name) => line += &format!(" ON ELEMENT {}", quoted_name(name)),
        Scope::Resource(name) => line += &format!(" ON RESOURCE {}", quoted_name(name)),
        Scope::Queue(name) => line += &format!(" ON QUEUE {}", quoted_name(name)),
        Scope::Table { name, path } => {
            line += &format!(" ON {}", quoted_name(name));
            line.extend(
                (!path.is_empty())
                    .then(|| format!(" ({})", path.iter().map(|part| quoted_name(part)).collect::<Vec<_>>().join("."))),
            );
        }
    }
    line
}

/// `result` gets who gains and loses what.
pub fn apply(caller: &Arc<Caller>, script: &str, result: &mut Option<Rows>) -> Result<Decided> {
    let (before, after) = (&*caller.state, build(caller, script)?);
    if caller.access.operate().is_none()
        && !after.policy.access(&caller.name, caller.now.timestamp()).is_some_and(|access| access.is_administrator())
    {
        refuse!("the script would take ADMIN from {}, who is applying it", caller.name);
    }
    let mut changes = Vec::new();
    for gone in before.policy.principals().filter(|old| after.policy.principal(&old.name).is_none()) {
        before.require_no_acl(&gone.name)?;
        changes.push(Change::Remove(RecordId::Principal(gone.name.clone())));
    }
    let changed = after.policy.principals().filter(|new| before.policy.principal(&new.name) != Some(new));
    changes.extend(changed.map(|new| Change::Put(Record::Principal(new.clone()))));
    let [old, new] = [before, &after].map(|state| state.policy.grants().collect::<BTreeSet<_>>());
    changes.extend(old.difference(&new).map(|&grant| Change::Remove(RecordId::Grant(grant.clone()))));
    changes.extend(new.difference(&old).map(|&grant| Change::Put(Record::Grant(grant.clone()))));
    changes.extend(
        before
            .policy
            .xacml
            .keys()
            .filter(|id| !after.policy.xacml.contains_key(*id))
            .map(|id| Change::Remove(RecordId::Xacml(id.clone()))),
    );
    changes.extend(after.policy.xacml.values().map(|document| Change::Put(Record::Xacml(Arc::clone(document)))));

    let mut differences = Vec::new();
    for user in after.policy.principals().filter(|principal| principal.kind == PrincipalKind::User) {
        let [had, has] = [before, &after].map(|state| abilities(state, &user.name, caller.now.timestamp()));
        for (change, abilities) in [("loses", had.difference(&has)), ("gains", has.difference(&had))] {
            differences
                .extend(abilities.map(|ability| [&user.name, change, ability].map(|cell| Some(cell.to_owned()))));
        }
    }
    *result = Some(shown(differences)?);
    Ok((changes, String::new()))
}

pub fn shown(differences: Vec<Row<3>>) -> Result<Rows> {
    show::rows(["user", "change", "access"], differences.into_iter())
}

/// The catalog with no policy but the script's.
fn build(caller: &Arc<Caller>, script: &str) -> Result<State> {
    let mut draft = State::clone(&caller.state);
    draft.policy = Default::default();
    draft.policy.sources.clone_from(&caller.state.policy.sources);
    for synced in caller.state.policy.principals().filter(|principal| principal.origin.is_some()) {
        draft.policy.put_principal(Principal { roles: BTreeSet::new(), ..synced.clone() });
    }
    let users: BTreeMap<&String, &Principal> = caller
        .state
        .policy
        .principals()
        .filter(|old| old.kind == PrincipalKind::User)
        .map(|user| (&user.name, user))
        .collect();
    let bare = |user: &Principal| Principal {
        password: user.password.clone(),
        disabled: user.disabled,
        ..Principal::new(&user.name, user.kind)
    };
    let (mut draft, operator) = (Arc::new(draft), Request { identity: Identity::Operator, ..caller.request.clone() });
    for (statement, number) in Statement::parse_all(script).map_err(|error| error.at("the script"))?.iter().zip(1..) {
        let run = |draft: &mut Arc<State>| {
            let Kind::Change(alteration) = &statement.kind else { refuse!("a policy script has no queries or writes") };
            let changes = match &**alteration {
                Alteration::Create { kind: PrincipalKind::User, name, settings, .. }
                    if draft.policy.principal(name).is_none() && users.contains_key(name) =>
                {
                    vec![Change::Put(Record::Principal(principals::with_settings(bare(users[name]), settings)?))]
                }
                Alteration::Create { name, .. }
                    if users.contains_key(name) && draft.policy.principal(name).is_none() =>
                {
                    refuse!("there is a user {name} already")
                }
                Alteration::Create { .. }
                | Alteration::AlterUser { .. }
                | Alteration::Roles { give: true, .. }
                | Alteration::Privileges { effect: Some(_), .. }
                | Alteration::ImportXacml(_) => decide(alteration, &operator.caller_in(draft)?, &mut None)?.0,
                _ => refuse!(
                    "a policy script holds only CREATE ROLE, CREATE USER, ALTER USER, GRANT, DENY and IMPORT XACML"
                ),
            };
            changes.into_iter().try_for_each(|change| Arc::make_mut(draft).apply(change))
        };
        run(&mut draft).map_err(|error| error.at(format!("statement {number} of the script")))?;
    }
    let mut draft = Arc::unwrap_or_clone(draft);
    for user in users.values() {
        if draft.policy.principal(&user.name).is_none() {
            draft.policy.put_principal(bare(user));
        }
    }
    Ok(draft)
}

/// Everything that a user may do, in words.
fn abilities(state: &State, user: &str, now: i64) -> BTreeSet<String> {
    let (Some(access), Some(principal)) = (state.policy.access(user, now), state.policy.principal(user)) else {
        return BTreeSet::new();
    };
    let mut all = BTreeSet::new();
    all.extend(access.is_administrator().then(|| "ADMIN".to_owned()));
    all.extend(access.may_create("").then(|| "CREATE".to_owned()));
    let named: BTreeSet<&String> = access
        .grants()
        .filter_map(|grant| if let Scope::Table { name, .. } = &grant.key.scope { Some(name) } else { None })
        .collect();
    let has_view = named.iter().any(|name| state.tables.get(*name).is_some_and(|table| table.definition.is_some()));
    for table in
        state.tables.values().filter(|table| named.contains(&table.name) || has_view || !state.policy.xacml.is_empty())
    {
        all.extend(table_abilities(
            &access,
            table,
            principal,
            state.dependents(&table.name).any(|view| access.table(&view.facts()).is_some()),
        ));
        let acls = table.files().iter().flat_map(|file| &file.overrides).flat_map(|overrides| &overrides.roles);
        let admits =
            acls.filter(|role| access.holds_any(std::slice::from_ref(role)) && access.table(&table.facts()).is_some());
        all.extend(admits.map(|role| format!("the rows of {} whose _acl names {role}", table.name)));
    }
    for grant in access.grants() {
        let Scope::Element(element) = &grant.key.scope else { continue };
        let holds = match grant.key.privilege {
            Privilege::Tokenize => access.tokenize(element).map(|_| "TOKENIZE"),
            Privilege::Admin => access.administers(element).then_some("ADMIN"),
            Privilege::Reveal => access
                .detokenize(element, &state.tables.values().map(|table| table.facts()).collect::<Vec<_>>())
                .map(|_| "detokenize()"),
            _ => None,
        };
        all.extend(holds.map(|what| format!("{what} ON ELEMENT {element}")));
    }
    let elsewhere = access.grants().filter(|Grant { key, .. }| {
        matches!(key.scope, Scope::Resource(_) | Scope::Queue(_)) && access.holds(key.privilege, &key.scope, false)
    });
    all.extend(elsewhere.map(spell_access));
    // When a grant ends is part of what it gives.
    let timed = access.grants().filter(|grant| grant.until.is_some());
    all.extend(timed.map(|grant| spell_grant(grant, true)));
    all
}

fn table_abilities(
    access: &Access<Mask>,
    table: &crate::catalog::Table,
    user: &Principal,
    has_view_on_it: bool,
) -> Vec<String> {
    let (name, facts) = (&table.name, table.facts());
    let actions = ACTIONS.iter().filter(|(privilege, _)| {
        ![Privilege::Select, Privilege::Create].contains(privilege) && access.may(*privilege, name, false)
    });
    let mut all: Vec<String> = actions.map(|(_, action)| format!("{} ON {name}", action.to_uppercase())).collect();
    let rows = |rows: &Matching| match rows {
        Matching::All => String::new(),
        Matching::Matching(filters) => {
            let filter = filters.iter().cloned().collect::<Vec<_>>().join(" OR ");
            let attributes =
                filter.to_lowercase().contains("user_attr").then(|| format!(", with {:?}", user.attributes));
            format!(" WHERE {filter}{}", attributes.unwrap_or_default())
        }
    };
    let direct = access.table(&facts).inspect(|seen| all.push(format!("SELECT ON {name}{}", rows(&seen.rows))));
    let Some(seen) = direct.or_else(|| access.through_view(&facts).filter(|_| has_view_on_it)) else { return all };
    let visible =
        table.layout.schema.fields().iter().map(|field| field.name()).filter(|column| !seen.hidden.contains(*column));
    all.extend(visible.map(|column| format!("the column {name}.{column}")));
    for (leaf, column) in
        table.layout.protections.iter().zip(&seen.columns).filter(|(leaf, _)| !seen.hidden.contains(&leaf.path[0]))
    {
        let place = format!("{name}.{}", leaf.path.join("."));
        all.extend(column.lookup.then(|| format!("LOOKUP ON {place}")));
        if let View::Revealed { mask, rows: limit, .. } = &column.view {
            all.push(format!(
                "{place} {}{}",
                mask.as_ref().map_or("clear".into(), |mask| format!("masked with {mask}")),
                rows(limit)
            ));
        }
    }
    all
}

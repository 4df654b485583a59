//! GRANT, DENY and REVOKE. One that would match nothing, or could not apply, is an error.

use std::sync::Arc;

use cloakroom_policies::{Effect, Grant, GrantKey, Privilege, Scope};
use cloakroom_tokens::{Mask, Step};

use super::{Decided, Object, Terms, principals, require_administrator};
use crate::caller::Caller;
use crate::catalog::{Change, Record, RecordId, Storage, Table};
use crate::error::refuse;
use crate::names::Paths;
use crate::sql::scan::row_filter::RowFilter;
use crate::sql::view::check_mask;
use crate::{Error, Result};

/// With no `effect`, revokes.
pub fn change(
    caller: &Arc<Caller>,
    effect: Option<Effect>,
    privileges: &[Privilege],
    on: &Object,
    grantees: &[String],
    terms: &Terms,
) -> Result<Decided> {
    let (mut changes, mut notes) = (Vec::new(), Vec::new());
    for &privilege in privileges {
        // Before any name is looked at, so that errors tell a stranger nothing.
        let is_owner = matches!(on, Object::Table { name, .. } if caller.owns(name));
        let is_on_elements = matches!(privilege, Privilege::Reveal | Privilege::Lookup | Privilege::Tokenize);
        if !(is_on_elements || (is_owner && privilege.is_on_table())) {
            require_administrator(caller)?;
        }
        check_form(effect, privilege, on, terms)?;
        let scopes = scopes(caller, on).or_else(|error| match on {
            // The error lists the table's columns.
            Object::Table { .. } if !is_owner => require_administrator(caller).and(Err(error)),
            _ => Err(error),
        });
        for scope in scopes? {
            let reached = leaves_in(caller, &scope)?;
            authorize(caller, privilege, &scope, &reached)?;
            let mask =
                if effect.is_some() { check_terms(caller, effect, privilege, &scope, &reached, terms)? } else { None };
            for grantee in grantees {
                principals::find(&caller.state, grantee, None)?;
                let key = |effect| GrantKey {
                    grantee: grantee.clone(),
                    effect,
                    privilege,
                    scope: scope.clone(),
                    row_filter: terms.row_filter.clone(),
                };
                let Some(effect) = effect else {
                    // SELECT is never granted on a column, so revoking it there can only mean the denial.
                    let on_column = matches!(&scope, Scope::Table { path, .. } if !path.is_empty());
                    let lifts = terms.lifts_denial || (privilege == Privilege::Select && on_column);
                    changes.extend(revoke(caller, &key(if lifts { Effect::Deny } else { Effect::Grant }))?);
                    let overlaps = |held: &Grant<Mask>| {
                        let by_element = reached
                            .iter()
                            .any(|(_, step)| held.key.scope == Scope::Element(step.element.name().into()));
                        let covers = held.key.scope != scope && (held.key.scope.contains(&scope) || by_element);
                        (held.key.effect, held.key.privilege) == (Effect::Grant, privilege) && covers
                    };
                    let keeps = !lifts && caller.state.policy.grants_to(grantee).any(overlaps);
                    notes.extend(
                        keeps.then(|| format!("{grantee} still has it through a grant on the table or the element")),
                    );
                    continue;
                };
                let grant = Grant { key: key(effect), mask: mask.clone(), until: terms.until };
                notes.extend(
                    caller.state.policy.grants_to(grantee).any(|held| is_wider(held, &grant)).then(|| {
                        format!("{grantee} keeps a wider one too, since they add up; REVOKE first to narrow it")
                    }),
                );
                changes.push(Change::Put(Record::Grant(grant)));
            }
        }
    }
    let done = effect.map_or("revoked", |effect| if effect == Effect::Grant { "granted" } else { "denied" });
    let privileges: Vec<String> = privileges.iter().map(|privilege| format!("{privilege:?}").to_uppercase()).collect();
    notes.insert(
        0,
        format!(
            "{done} {} {} {}",
            privileges.join(", "),
            if effect.is_some() { "to" } else { "from" },
            grantees.join(", ")
        ),
    );
    Ok((changes, notes.join("; ")))
}

fn check_form(effect: Option<Effect>, privilege: Privilege, on: &Object, terms: &Terms) -> Result<()> {
    let has_columns = matches!(on, Object::Table { columns, .. } if !columns.is_empty());
    match (privilege, on) {
        (Privilege::Use | Privilege::Check, _) | (_, Object::Resource(_))
            if !matches!((privilege, on), (Privilege::Use | Privilege::Check, Object::Resource(_))) =>
        {
            refuse!("USE and CHECK are on a RESOURCE, and nothing else is")
        }
        (Privilege::Submit | Privilege::Administer, _) | (_, Object::Queue(_))
            if !matches!((privilege, on), (Privilege::Submit | Privilege::Administer, Object::Queue(_))) =>
        {
            refuse!("SUBMIT and ADMINISTER are on a QUEUE, and nothing else is")
        }
        (Privilege::Select, Object::Table { .. }) if has_columns && effect == Some(Effect::Grant) => {
            refuse!("SELECT is granted on a whole table; hide columns with DENY SELECT ON table (column)")
        }
        (_, Object::Everything | Object::Element(_)) if privilege.is_on_table() => {
            refuse!("SELECT is on a table, as are INSERT, UPDATE, DELETE, ALTER and DROP")
        }
        (_, _) if has_columns && privilege.is_on_table() && privilege != Privilege::Select => {
            refuse!("INSERT, UPDATE, DELETE, ALTER and DROP are on a whole table")
        }
        (Privilege::Create, Object::Element(_) | Object::Table { .. }) => {
            refuse!("CREATE is on nothing: GRANT CREATE TO name")
        }
        (Privilege::Reveal | Privilege::Lookup, Object::Everything) => {
            refuse!("REVEAL and LOOKUP are on a table, its columns, or an ELEMENT")
        }
        (Privilege::Tokenize, Object::Everything | Object::Table { .. }) => refuse!("TOKENIZE is on an ELEMENT"),
        (Privilege::Admin, Object::Table { .. }) => refuse!("ADMIN is on everything, or on an ELEMENT"),
        _ if terms.row_filter.is_some() && (privilege != Privilege::Select || effect == Some(Effect::Deny)) => {
            refuse!("WHERE goes only with GRANT SELECT; a REVEAL covers the rows that its grantee can select")
        }
        _ if terms.mask.is_some() && (privilege, effect) != (Privilege::Reveal, Some(Effect::Grant)) => {
            refuse!("MASKED WITH goes only with GRANT REVEAL")
        }
        _ if terms.until.is_some() && effect.is_none() => refuse!("REVOKE takes no UNTIL"),
        _ => Ok(()),
    }
}

pub fn scopes(caller: &Caller, on: &Object) -> Result<Vec<Scope>> {
    Ok(match on {
        Object::Everything => vec![Scope::Everything],
        Object::Element(name) => vec![Scope::Element(caller.state.definition(name)?.name.clone())],
        Object::Resource(name) if caller.state.resources.contains(name) => vec![Scope::Resource(name.clone())],
        Object::Queue(name) if caller.state.queues.contains_key(name) => vec![Scope::Queue(name.clone())],
        Object::Resource(name) => refuse!("there is no resource {name:?}"),
        Object::Queue(name) => refuse!("there is no queue {name:?}"),
        Object::Table { name, columns } => {
            let paths = Paths::of(&table(caller, name)?.layout.schema);
            let resolve = |column: &Vec<String>| {
                paths.resolve_parts(column).map_err(|error| error.at(format!("the table {name}")))
            };
            let paths = if columns.is_empty() {
                vec![Vec::new()]
            } else {
                columns.iter().map(resolve).collect::<Result<_>>()?
            };
            paths.into_iter().map(|path| Scope::Table { name: name.clone(), path }).collect()
        }
    })
}

fn table<'a>(caller: &'a Caller, name: &str) -> Result<&'a Arc<Table>> {
    caller.state.tables.get(name).ok_or_else(|| Error::Invalid(format!("there is no table {name:?}")))
}

/// The protected leaves that a scope reaches.
fn leaves_in<'a>(caller: &'a Caller, scope: &Scope) -> Result<Vec<(&'a Table, Step)>> {
    let reaches = |table: &Table, path: &[String], element: &str| match scope {
        Scope::Element(name) => name == element,
        _ => scope.contains(&Scope::Table { name: table.name.clone(), path: path.to_vec() }),
    };
    let mut reached = Vec::new();
    for table in caller
        .state
        .tables
        .values()
        .filter(|table| table.layout.protections.iter().any(|leaf| reaches(table, &leaf.path, &leaf.element)))
    {
        let plan = caller.state.plan(&table.layout)?;
        reached.extend(
            plan.steps()
                .iter()
                .filter(|step| reaches(table, &step.leaf.path, step.element.name()))
                .map(|step| (&**table, step.clone())),
        );
    }
    Ok(reached)
}

/// What concerns an element's values is for that element's administrator.
fn authorize(caller: &Caller, privilege: Privilege, scope: &Scope, reached: &[(&Table, Step)]) -> Result<()> {
    let named = if let Scope::Element(name) = scope { Some(name.as_str()) } else { None };
    let mut elements = named.into_iter().chain(reached.iter().map(|(_, step)| step.element.name()));
    match privilege {
        Privilege::Reveal | Privilege::Lookup | Privilege::Tokenize => {
            elements.try_for_each(|element| require_element(caller, element))
        }
        _ => Ok(()),
    }
}

fn require_element(caller: &Caller, element: &str) -> Result<()> {
    match caller.access.administers(element) {
        true => Ok(()),
        false => Err(Error::Denied(format!("{} is not an administrator of the element {element}", caller.name))),
    }
}

/// Returns the mask, with the column that it names spelled as the table spells it.
fn check_terms(
    caller: &Arc<Caller>,
    effect: Option<Effect>,
    privilege: Privilege,
    scope: &Scope,
    reached: &[(&Table, Step)],
    terms: &Terms,
) -> Result<Option<Mask>> {
    let granted = effect == Some(Effect::Grant);
    let is_view =
        |name: &String| caller.state.tables.get(name).is_some_and(|table| matches!(table.storage, Storage::View));
    match (scope, privilege) {
        (Scope::Table { name, path }, _)
            if is_view(name) && (!path.is_empty() || terms.row_filter.is_some() || !privilege.is_on_table()) =>
        {
            refuse!("a view is granted whole; put a condition in the view, and grant or deny columns on its base table")
        }
        (Scope::Table { name, path }, Privilege::Reveal | Privilege::Lookup) if reached.is_empty() => {
            let place = [std::slice::from_ref(name), path].concat().join(".");
            refuse!(
                "nothing in {place} is protected, so everyone who may select it sees it clear; hide it with DENY SELECT"
            )
        }
        (Scope::Table { name, .. }, Privilege::Insert | Privilege::Update | Privilege::Delete) if granted => {
            table(caller, name)?.require_writable()?
        }
        (Scope::Table { path, .. }, Privilege::Select) if path.len() > 1 => {
            refuse!("DENY SELECT hides whole columns only")
        }
        (Scope::Table { name, .. }, Privilege::Select) if let Some(filter) = &terms.row_filter => {
            check_filter(caller, table(caller, name)?, filter)?
        }
        _ => {}
    }
    let named = if let Scope::Element(name) = scope { Some(caller.state.element(name)?) } else { None };
    let elements: Vec<_> = named.iter().chain(reached.iter().map(|(_, step)| &step.element)).collect();
    if granted
        && privilege == Privilege::Reveal
        && terms.mask.is_none()
        && elements.iter().all(|element| !element.scheme().is_reversible())
    {
        refuse!("the element {} is one-way, so it cannot be revealed", elements[0].name());
    } else if granted
        && privilege == Privilege::Lookup
        && elements.iter().all(|element| !element.scheme().is_deterministic())
    {
        refuse!("the tokens of {} are randomized, so they cannot be looked up", elements[0].name());
    }
    let mut mask = terms.mask.clone();
    for (table, step) in reached {
        if let Some(Mask::Shift { by, .. }) = &mut mask {
            *by = Paths::of(&table.layout.schema)
                .resolve_parts(std::slice::from_ref(by))
                .map_err(|error| error.at(&table.name))?
                .concat();
        }
        mask.iter().try_for_each(|mask| check_mask(mask, step, table)).map_err(|error| error.at(&table.name))?;
    }
    Ok(mask)
}

/// Who may write a filter on a protected column can learn its values, one guess at a time.
fn check_filter(caller: &Arc<Caller>, table: &Table, filter: &str) -> Result<()> {
    let compiled =
        RowFilter::compile(&[filter.to_owned()].into(), table, caller).map_err(|error| error.at("the row filter"))?;
    let is_read =
        |name: &String| compiled.columns.iter().any(|&column| table.layout.schema.field(column).name() == name);
    if let Some(hidden) = caller
        .access
        .hidden_columns(&table.name)
        .into_iter()
        .find(is_read)
        .filter(|_| !caller.access.is_administrator())
    {
        refuse!("the row filter: there is no column {hidden:?}");
    }
    for protection in table.layout.protections.iter().filter(|protection| is_read(&protection.path[0])) {
        require_element(caller, &protection.element)?;
        if !protection.scheme.is_reversible() {
            refuse!("the row filter reads {:?}, whose tokens are one-way", protection.path[0]);
        }
    }
    Ok(())
}

fn is_wider(held: &Grant<Mask>, new: &Grant<Mask>) -> bool {
    let width = |grant: &Grant<Mask>| {
        (grant.key.row_filter.is_none(), grant.mask.is_none(), grant.mask.clone(), grant.until.unwrap_or(i64::MAX))
    };
    (held.key.effect, held.key.privilege) == (new.key.effect, new.key.privilege)
        && held.key.scope.contains(&new.key.scope)
        && width(held) > width(new)
}

/// Takes away the grants within a scope, or the denials of exactly that scope.
fn revoke(caller: &Caller, wanted: &GrantKey) -> Result<Vec<Change>> {
    let matches = |Grant { key, .. }: &&Grant<Mask>| {
        let in_scope =
            if wanted.effect == Effect::Deny { wanted.scope == key.scope } else { wanted.scope.contains(&key.scope) };
        (key.effect, key.privilege) == (wanted.effect, wanted.privilege)
            && in_scope
            && (wanted.row_filter.is_none() || wanted.row_filter == key.row_filter)
    };
    let held = caller.state.policy.grants_to(&wanted.grantee).filter(matches);
    let changes: Vec<Change> = held.map(|grant| Change::Remove(RecordId::Grant(grant.clone()))).collect();
    if changes.is_empty() {
        refuse!(
            "{} has no such {} of its own, so nothing would be revoked. SHOW GRANTS lists those of its roles too; \
             DENY overrules any grant, and REVOKE DENY lifts a denial",
            wanted.grantee,
            if wanted.effect == Effect::Deny { "denial" } else { "grant" }
        );
    }
    Ok(changes)
}

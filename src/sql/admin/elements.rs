use cloakroom_policies::Scope;
use cloakroom_tokens::{BUILT_IN_ELEMENTS, Scheme};

use super::{Decided, Options};
use crate::Result;
use crate::catalog::{Change, ElementDefinition, Record, RecordId, State, key_name};
use crate::error::refuse;
use crate::names::new_element_name;

/// The option that imports an FF1 key. It goes into the keyring, and is no part of the scheme.
const KEY_OPTION: &str = "key";

pub fn create(
    state: &State,
    name: &str,
    scheme: &str,
    options: &Options,
    if_absent: bool,
    audits_values: bool,
) -> Result<Decided> {
    let mut seen = std::collections::HashSet::new();
    if let Some((twice, _)) = options.iter().find(|(option, value)| !seen.insert(option) || value.is_none()) {
        refuse!("the option {twice} needs exactly one value");
    }
    let given = || options.iter().filter_map(|(option, value)| Some((option, value.as_deref()?)));
    let scheme = Scheme::new(
        scheme,
        given().filter(|(option, _)| *option != KEY_OPTION).map(|(option, value)| (option.clone(), value.clone())),
    )?;
    let key = given().find(|(option, _)| *option == KEY_OPTION).map(|(_, key)| key.as_str());
    match state.elements.get(name) {
        Some(existing) if if_absent && existing.scheme == scheme => {
            return Ok((Vec::new(), format!("the element {name} exists already")));
        }
        Some(existing) => refuse!("there is an element {name} already, as {}", existing.scheme),
        None if key.is_some() && !scheme.takes_imported_key() => {
            refuse!("only digits and shape take a key, since only they are plain FF1")
        }
        None => {}
    }
    let name = new_element_name(name)?;
    let mut draft = state.clone();
    let mut changes = Vec::from(draft.define(&name, scheme, key)?);
    changes.extend(audit_values(&draft, &name, audits_values)?.0);
    Ok((changes, format!("created the element {name}")))
}

pub fn audit_values(state: &State, name: &str, audits_values: bool) -> Result<Decided> {
    let definition = ElementDefinition { audits_values, ..state.definition(name)?.clone() };
    let message = format!("the values of {name} are {}", if audits_values { "audited" } else { "not audited" });
    Ok((vec![Change::Put(Record::Element(definition))], message))
}

/// Its key stays in the keyring.
pub fn drop(state: &State, name: &str) -> Result<Decided> {
    state.definition(name)?;
    if BUILT_IN_ELEMENTS.iter().any(|(built_in, _)| *built_in == name) {
        refuse!("the element {name} is built in");
    } else if let Some(column) = columns_of(state, name).next() {
        refuse!("the element {name} is in use by {column}");
    } else if state.outside_copies.values().any(|copy| copy.keys.iter().any(|(key, _)| *key == key_name(name))) {
        refuse!("the element {name} is in use by files that were protected with it");
    } else if let Some(grant) = state.policy.grants().find(|grant| grant.key.scope == Scope::Element(name.to_owned())) {
        refuse!("the element {name} is in use by a grant to {}; revoke that first", grant.key.grantee);
    }
    Ok((vec![Change::Remove(RecordId::Element(name.to_owned()))], format!("dropped the element {name}")))
}

pub fn columns_of<'a>(state: &'a State, element: &'a str) -> impl Iterator<Item = String> + 'a {
    state.tables.values().flat_map(move |table| {
        let uses = table.layout.protections.iter().filter(move |protection| protection.element == element);
        uses.map(|protection| format!("{}.{}", table.name, protection.path.join(".")))
    })
}

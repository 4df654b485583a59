use std::sync::Arc;

use cloakroom_policies::xacml::{self, ACTION_ID, ACTIONS, Document, RESOURCE_ID, ROLE, SUBJECT_ID};

use super::Decided;
use super::policy::spell_grant;
use crate::catalog::{Change, Record, RecordId, State};
use crate::error::refuse;
use crate::{Error, Result};

const MOST_LISTED: usize = 20;

pub fn import(state: &State, xml: &str) -> Result<Decided> {
    let document = Document::try_from(xml.trim_start_matches('\u{feff}').to_owned()).map_err(Error::Invalid)?;
    let mut notes = vec![format!("imported the XACML policy {}", document.id)];
    for (problem, is_fatal) in unmatched(&document, state) {
        if is_fatal { refuse!("{problem}") } else { notes.push(problem) }
    }
    let obligations = std::collections::BTreeSet::from_iter(document.obligations());
    notes.extend(obligations.into_iter().map(|id| {
        format!("a Permit with the obligation {id} counts as a denial, since Cloakroom cannot carry it out")
    }));
    Ok((vec![Change::Put(Record::Xacml(Arc::new(document)))], notes.join("; ")))
}

pub fn detach(state: &State, id: &str) -> Result<Decided> {
    if !state.policy.xacml.contains_key(id) {
        refuse!(
            "there is no XACML policy with this id; those attached are {:?}",
            Vec::from_iter(state.policy.xacml.keys())
        );
    }
    Ok((vec![Change::Remove(RecordId::Xacml(id.to_owned()))], format!("dropped the XACML policy {id}")))
}

pub fn export(state: &State, tables_only: bool) -> Result<String> {
    if let Some(id) = state.policy.xacml.keys().next() {
        refuse!(
            "the grants are not the whole policy, since the XACML policy {id} is attached; `policy export` gives both"
        );
    }
    xacml::export(&state.policy, tables_only).map_err(|refused| {
        let listed: Vec<String> = refused.iter().take(MOST_LISTED).map(|grant| spell_grant(grant, false)).collect();
        let advice = if tables_only {
            ""
        } else {
            ". --tables-only leaves out the privileges on tokens, resources and queues, and ADMIN"
        };
        Error::Invalid(format!(
            "XACML's actions cannot express {} of the grants: {}{advice}",
            refused.len(),
            listed.join("; ")
        ))
    })
}

/// The names in its targets that match nothing, each with whether that could leave something unprotected. A resource
/// that is a URI may be another system's, in a policy that several share.
pub fn unmatched(document: &Document, state: &State) -> std::collections::BTreeSet<(String, bool)> {
    let may_create = document.names(ACTION_ID).iter().any(|action| action.eq_ignore_ascii_case("create"));
    let tables =
        document.names(RESOURCE_ID).into_iter().filter(|name| !state.tables.contains_key(&name.to_lowercase()));
    let tables = tables.map(|name| {
        (format!("it names the table {name:?}, which does not exist"), !name.contains([':', '/']) && !may_create)
    });
    let actions = document
        .names(ACTION_ID)
        .into_iter()
        .filter(|name| ACTIONS.iter().all(|(_, action)| !name.eq_ignore_ascii_case(action)));
    let known = ACTIONS.map(|(_, action)| action).join(", ");
    let people = [document.names(SUBJECT_ID), document.names(ROLE)].concat().into_iter();
    let people = people.filter(|name| state.policy.principal(&name.to_lowercase()).is_none());
    tables
        .chain(people.map(|name| (format!("it names the user or role {name:?}, who does not exist"), false)))
        .chain(
            actions.map(|name| {
                (format!("it names the action {name:?}, which is none of {known}"), document.has_deny_rule())
            }),
        )
        .collect()
}

use cloakroom_policies::PrincipalKind;

use super::{Decided, principals, show};
use crate::catalog::{Change, Record, RecordId, State};
use crate::error::refuse;
use crate::identity::new_api_key;
use crate::names::new_name;
use crate::{Result, Rows};

/// `result` gets the one row that ever shows the key.
pub fn create(state: &State, name: &str, user: &str, until: Option<i64>, result: &mut Option<Rows>) -> Result<Decided> {
    let name = new_name("an API key", name)?;
    principals::find(state, user, Some(PrincipalKind::User))?;
    if state.api_keys.values().any(|key| key.name == name) {
        refuse!("there is an API key {name} already");
    }
    let (stored, key) = new_api_key(&name, user, until)?;
    *result = Some(shown(Some([&name, user, &key]))?);
    Ok((vec![Change::Put(Record::ApiKey(stored))], String::new()))
}

pub fn shown(row: Option<[&str; 3]>) -> Result<Rows> {
    show::rows(["name", "user", "key"], row.into_iter().map(|row| row.map(|cell| Some(cell.to_owned()))))
}

pub fn drop(state: &State, name: &str) -> Result<Decided> {
    match state.api_keys.values().find(|key| key.name == name) {
        Some(key) => {
            Ok((vec![Change::Remove(RecordId::ApiKey(key.id.clone()))], format!("dropped the API key {name}")))
        }
        None => refuse!("there is no API key {name:?}; SHOW API KEYS lists them"),
    }
}

//! An API key is `cloakroom_<id>_<secret>`, where the prefix lets secret scanners find it.

use cloakroom_keys::random_id;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;
use zeroize::Zeroizing;

use crate::Result;
use crate::catalog::{ApiKey, State};

pub const PREFIX: &str = "cloakroom_";

/// What the catalog keeps, and the key itself.
pub fn new_api_key(name: &str, user: &str, until: Option<i64>) -> Result<(ApiKey, Zeroizing<String>)> {
    let id = random_id()?;
    let key = Zeroizing::new(format!("{PREFIX}{id}_{}{}", random_id()?, random_id()?));
    let (digest, created) = (Sha256::digest(key.as_bytes()).into(), chrono::Utc::now().timestamp());
    Ok((ApiKey { id, name: name.to_owned(), user: user.to_owned(), digest, created, until }, key))
}

pub fn find<'a>(state: &'a State, key: &str) -> Option<&'a ApiKey> {
    let (id, _) = key.strip_prefix(PREFIX)?.split_once('_')?;
    state.api_keys.get(id).filter(|stored| matches(stored, key))
}

pub fn matches(stored: &ApiKey, key: &str) -> bool {
    Sha256::digest(key)[..].ct_eq(&stored.digest).into()
}

//! State that a client carries between gateways: bearer tokens, tickets and loads. It can neither read nor change it.

use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD as BASE64;
use chrono::Utc;
use cloakroom_keys::Key;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::catalog::State;
use crate::{Fault, Result};

pub struct Sealer(Key);

impl Sealer {
    pub fn new(state: &State) -> Self {
        Self(state.subkey("carried state 1"))
    }

    pub fn of_this_process() -> Result<Self> {
        Ok(Self(Key::random()?))
    }

    /// When something that is sealed now ends, in seconds since 1970.
    pub fn expiry(lifetime: Duration) -> i64 {
        (Utc::now() + lifetime).timestamp() + 1
    }

    /// `kind` names it in errors, and keeps one kind from passing for another.
    pub fn seal(&self, kind: &str, content: &impl Serialize, expires: i64) -> Result<String> {
        let json = zeroize::Zeroizing::new(serde_json::to_vec(&(expires, content))?);
        Ok(BASE64.encode(self.0.seal(kind.as_bytes(), &json)?))
    }

    pub fn open<T: DeserializeOwned>(&self, kind: &str, sealed: &str) -> Result<T> {
        let json = BASE64.decode(sealed).ok().and_then(|sealed| self.0.open(kind.as_bytes(), &sealed).ok());
        match json.and_then(|json| serde_json::from_slice::<(i64, T)>(&json).ok()) {
            Some((expires, content)) if Utc::now().timestamp() < expires => Ok(content),
            Some(_) => Err(Fault::Unauthenticated.error(format!("the {kind} has expired"))),
            None => Err(Fault::Unauthenticated.error(format!("the {kind} is not valid"))),
        }
    }
}

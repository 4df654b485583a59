//! Who is asking: credentials and their checks, sealed tokens, the throttle on failed logins, and quotas.

mod api_keys;
mod logins;
mod passwords;
mod quotas;
mod seal;
mod throttle;

pub use api_keys::new_api_key;
pub use logins::{Logins, Peer, TokenScope};
pub use passwords::hash_password;
pub use quotas::Quotas;
pub use seal::Sealer;
use serde::{Deserialize, Serialize};

use crate::catalog::State;
use crate::names::OPERATOR;
use crate::{Error, Fault, Result};

/// Someone who was authenticated, and by what. Whether that still holds is checked at each use.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Identity {
    Operator,
    User { name: String, credential: Credential },
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Credential {
    /// The operator acts as this user.
    Vouched,
    /// By its salt.
    Password([u8; 16]),
    ApiKey {
        id: String,
        name: String,
    },
    /// A directory vouched for the user whom it knows by `id`: for a password, or with a token that `expires`.
    Directory {
        source: String,
        id: String,
        expires: Option<i64>,
    },
}

impl Identity {
    pub fn name(&self) -> &str {
        if let Self::User { name, .. } = self { name } else { OPERATOR }
    }

    pub fn has_password(&self) -> bool {
        matches!(self, Self::User { credential: Credential::Password(_), .. })
    }

    /// For the audit log.
    pub fn credential(&self) -> String {
        match self {
            Self::Operator | Self::User { credential: Credential::Vouched, .. } => "root key".into(),
            Self::User { credential: Credential::Password(_), .. } => "password".into(),
            Self::User { credential: Credential::ApiKey { name, .. }, .. } => format!("api key {name}"),
            Self::User { credential: Credential::Directory { source, .. }, .. } => format!("source {source}"),
        }
    }

    /// Fails if the user or their credential has been revoked.
    pub fn check(&self, state: &State, now: i64) -> Result<()> {
        let Self::User { name, credential } = self else { return Ok(()) };
        let user = state.policy.active_user(name, now);
        let holds = match credential {
            Credential::Vouched => {
                return user.map(drop).ok_or_else(|| {
                    Error::Denied(format!("there is no user {name:?}, or they are disabled or shut out"))
                });
            }
            Credential::Password(salt) => {
                user.and_then(|user| user.password.as_ref()).is_some_and(|password| password.salt == *salt)
            }
            Credential::Directory { source, id, expires } => {
                let is_same_user = user.and_then(|user| user.origin.as_ref()).is_some_and(|origin| origin.id == *id);
                is_same_user && state.sources.contains_key(source) && expires.is_none_or(|expires| now < expires)
            }
            Credential::ApiKey { id, .. } => {
                // A key goes with a renamed user, and the name may be another's by now.
                let key = state.api_keys.get(id).filter(|key| key.user == *name);
                user.is_some() && key.is_some_and(|key| key.until.is_none_or(|until| now < until))
            }
        };
        if holds { Ok(()) } else { Err(Fault::Unauthenticated.error("this login is no longer valid")) }
    }
}

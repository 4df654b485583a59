//! Decisions on named resources. Applications ask at a high rate, so what each role gives is remembered.

use std::collections::HashMap;
use std::sync::{PoisonError, RwLock};

use crate::{Effect, Policy, Privilege, Scope};

const MOST_REMEMBERED: usize = 1 << 18;

/// Until when some grant lasts, and some denial, in seconds since 1970.
#[derive(Clone, Copy)]
struct Terms {
    granted: i64,
    denied: i64,
}

/// By role and resource, for one state of the policy: a clone starts empty, and so does a changed policy.
#[derive(Default)]
pub(crate) struct Remembered(RwLock<HashMap<(String, String), Terms>>);

impl Clone for Remembered {
    fn clone(&self) -> Self {
        Self::default()
    }
}

impl<M: Clone + Ord> Policy<M> {
    /// With none of the work that `access` does for tables.
    pub fn may_use(&self, user: &str, resource: &str, now: i64) -> bool {
        self.active_user(user, now).is_some_and(|principal| {
            let of_roles = principal.all_roles().map(|role| self.terms_through(role, resource));
            let terms = of_roles.fold(self.terms_of([user], resource), Terms::longer);
            now < terms.granted && now >= terms.denied
        })
    }

    fn terms_through(&self, role: &str, resource: &str) -> Terms {
        let key = (role.to_owned(), resource.to_owned());
        let known = self.remembered.0.read().unwrap_or_else(PoisonError::into_inner).get(&key).copied();
        known.unwrap_or_else(|| {
            let terms = self.terms_of(self.held_by(role), resource);
            let mut remembered = self.remembered.0.write().unwrap_or_else(PoisonError::into_inner);
            if remembered.len() >= MOST_REMEMBERED {
                remembered.clear();
            }
            remembered.insert(key, terms);
            terms
        })
    }

    fn terms_of<'a>(&self, grantees: impl IntoIterator<Item = &'a str>, resource: &str) -> Terms {
        let mut terms = Terms { granted: i64::MIN, denied: i64::MIN };
        for grant in grantees.into_iter().flat_map(|name| self.grants_to(name)) {
            if grant.key.privilege == Privilege::Use
                && matches!(&grant.key.scope, Scope::Resource(name) if name == resource)
            {
                let end = if grant.key.effect == Effect::Grant { &mut terms.granted } else { &mut terms.denied };
                *end = grant.until.unwrap_or(i64::MAX).max(*end);
            }
        }
        terms
    }
}

impl Terms {
    fn longer(self, other: Self) -> Self {
        Self { granted: self.granted.max(other.granted), denied: self.denied.max(other.denied) }
    }
}

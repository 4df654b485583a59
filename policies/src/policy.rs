use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::xacml::Document;
use crate::{Access, Grant, Privilege};

/// Users, roles, and what is granted to them.
#[derive(Clone)]
pub struct Policy<M> {
    principals: BTreeMap<String, Principal>,
    /// By grantee, so that a decision looks only at the grants that concern its user.
    grants: BTreeMap<String, BTreeSet<Grant<M>>>,
    /// By id.
    pub xacml: BTreeMap<String, Arc<Document>>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Principal {
    pub name: String,
    pub kind: PrincipalKind,
    /// The roles that it holds directly.
    pub roles: BTreeSet<String>,
    /// What `user_attr` returns.
    pub attributes: BTreeMap<String, String>,
    pub password: Option<Password>,
    pub disabled: bool,
    /// Values for each element and day, where that is not the default.
    pub quotas: BTreeMap<Privilege, u64>,
}

/// Neither form lets its holder log in.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Password {
    /// Argon2, as a PHC string.
    pub hash: String,
    /// For SCRAM-SHA-256. The salt is random, so it also tells this password from every other.
    pub salt: [u8; 16],
    pub iterations: usize,
    pub stored_key: Vec<u8>,
    pub server_key: Vec<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PrincipalKind {
    User,
    Role,
}

impl Principal {
    pub fn new(name: &str, kind: PrincipalKind) -> Self {
        let (roles, attributes, quotas) = Default::default();
        Self { name: name.to_owned(), kind, roles, attributes, password: None, disabled: false, quotas }
    }
}

impl<M> Default for Policy<M> {
    fn default() -> Self {
        Self { principals: BTreeMap::new(), grants: BTreeMap::new(), xacml: BTreeMap::new() }
    }
}

impl<M: Clone + Ord> Policy<M> {
    /// What `user` may do at the time `now`, in seconds since 1970. `None` if there is no such user, or they are disabled.
    pub fn access(&self, user: &str, now: i64) -> Option<Access<M>> {
        let user =
            self.principal(user).filter(|principal| principal.kind == PrincipalKind::User && !principal.disabled)?;
        Some(Access::of_user(self, user, now))
    }

    /// `name` and every role that it holds, at any depth. Cycles do no harm.
    pub fn held_by<'a>(&'a self, name: &'a str) -> BTreeSet<&'a str> {
        let (mut held, mut unvisited) = (BTreeSet::new(), vec![name]);
        while let Some(name) = unvisited.pop() {
            if held.insert(name) {
                unvisited.extend(
                    self.principal(name).into_iter().flat_map(|principal| &principal.roles).map(String::as_str),
                );
            }
        }
        held
    }

    /// The shortest chain of memberships from `name` to `role`, with both ends.
    pub fn chain<'a>(&'a self, name: &'a str, role: &str) -> Option<Vec<&'a str>> {
        let (mut chains, mut seen) = (VecDeque::from([vec![name]]), BTreeSet::from([name]));
        while let Some(chain) = chains.pop_front() {
            let last = *chain.last()?;
            if last == role {
                return Some(chain);
            }
            let next = self
                .principal(last)
                .into_iter()
                .flat_map(|principal| &principal.roles)
                .filter(|next| seen.insert(next));
            chains.extend(next.map(|next| [&chain[..], &[next.as_str()]].concat()));
        }
        None
    }

    pub fn principal(&self, name: &str) -> Option<&Principal> {
        self.principals.get(name)
    }

    pub fn principals(&self) -> impl Iterator<Item = &Principal> {
        self.principals.values()
    }

    pub fn grants(&self) -> impl Iterator<Item = &Grant<M>> {
        self.grants.values().flatten()
    }

    pub fn grants_to(&self, grantee: &str) -> impl Iterator<Item = &Grant<M>> + use<'_, M> {
        self.grants.get(grantee).into_iter().flatten()
    }

    pub fn put_principal(&mut self, principal: Principal) {
        self.principals.insert(principal.name.clone(), principal);
    }

    pub fn remove_principal(&mut self, name: &str) {
        self.principals.remove(name);
    }

    pub fn put_grant(&mut self, grant: Grant<M>) {
        self.grants.entry(grant.key.grantee.clone()).or_default().insert(grant);
    }

    pub fn remove_grant(&mut self, grant: &Grant<M>) {
        self.grants.get_mut(&grant.key.grantee).map(|grants| grants.remove(grant));
    }
}

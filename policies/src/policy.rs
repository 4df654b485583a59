use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::resources::Remembered;
use crate::xacml::Document;
use crate::{Access, Grant, Privilege};

/// Users, roles, and what is granted to them. A clone shares all that it does not change, so a change costs the same in
/// a graph of any size.
#[derive(Clone)]
pub struct Policy<M> {
    principals: imbl::HashMap<String, Arc<Principal>>,
    /// By grantee, so that a decision looks only at the grants that concern its user.
    grants: imbl::HashMap<String, Arc<BTreeSet<Grant<M>>>>,
    /// By id.
    pub xacml: BTreeMap<String, Arc<Document>>,
    /// By name.
    pub sources: BTreeMap<String, Trust>,
    pub(crate) remembered: Remembered,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Principal {
    pub name: String,
    pub kind: PrincipalKind,
    /// The roles that it holds directly, by a GRANT.
    pub roles: BTreeSet<String>,
    /// What `user_attr` returns.
    pub attributes: BTreeMap<String, String>,
    pub password: Option<Password>,
    pub disabled: bool,
    /// Values for each element and day, where that is not the default.
    pub quotas: BTreeMap<Privilege, u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub origin: Option<Origin>,
}

/// The part of a user or a role that a directory owns.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    pub source: String,
    /// What the source knows it by.
    pub id: String,
    pub is_active: bool,
    pub roles: BTreeSet<String>,
}

/// How far a source is believed.
#[derive(Clone, Copy)]
pub struct Trust {
    /// In seconds since 1970. After that it is too stale.
    pub until: i64,
    pub may_administer: bool,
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PrincipalKind {
    User,
    Role,
}

impl Principal {
    pub fn new(name: &str, kind: PrincipalKind) -> Self {
        let (roles, attributes, quotas) = Default::default();
        Self { name: name.to_owned(), kind, roles, attributes, password: None, disabled: false, quotas, origin: None }
    }

    /// With those from its source.
    pub fn all_roles(&self) -> impl Iterator<Item = &String> {
        self.roles.iter().chain(self.origin.iter().flat_map(|origin| &origin.roles))
    }
}

impl<M> Default for Policy<M> {
    fn default() -> Self {
        Self {
            principals: imbl::HashMap::new(),
            grants: imbl::HashMap::new(),
            xacml: BTreeMap::new(),
            sources: BTreeMap::new(),
            remembered: Remembered::default(),
        }
    }
}

impl<M: Clone + Ord> Policy<M> {
    /// What `user` may do at the time `now`, in seconds since 1970. `None` if there is no such user, or they are shut out.
    pub fn access(&self, user: &str, now: i64) -> Option<Access<M>> {
        Some(Access::of_user(self, self.active_user(user, now)?, now))
    }

    /// What a user would have who holds only this role.
    pub fn access_of_role(&self, role: &Principal, now: i64) -> Access<M> {
        Access::of_user(self, role, now)
    }

    pub fn active_user(&self, name: &str, now: i64) -> Option<&Principal> {
        let is_vouched_for = |origin: &Origin| {
            origin.is_active && self.sources.get(&origin.source).is_some_and(|trust| now <= trust.until)
        };
        self.principal(name)
            .filter(|user| user.kind == PrincipalKind::User && !user.disabled && user.origin.iter().all(is_vouched_for))
    }

    /// `name` and every role that it holds, at any depth. Cycles do no harm.
    pub fn held_by<'a>(&'a self, name: &'a str) -> BTreeSet<&'a str> {
        self.walk(name, &|_| true).into_keys().collect()
    }

    /// As `held_by`, without the memberships of sources that may not make administrators.
    pub fn held_in_trust<'a>(&'a self, name: &'a str) -> BTreeSet<&'a str> {
        self.walk(name, &|origin| self.sources.get(&origin.source).is_some_and(|trust| trust.may_administer))
            .into_keys()
            .collect()
    }

    /// For a role, the shortest chain of memberships from `name` to it, with both ends.
    pub fn chains<'a>(&'a self, name: &'a str) -> impl Fn(&str) -> Option<Vec<&'a str>> {
        let reached_from = self.walk(name, &|_| true);
        move |role| {
            let last = *reached_from.get_key_value(role)?.0;
            let mut chain: Vec<_> = std::iter::successors(Some(last), |role| *reached_from.get(role)?).collect();
            chain.reverse();
            Some(chain)
        }
    }

    pub fn principal(&self, name: &str) -> Option<&Principal> {
        self.principals.get(name).map(Arc::as_ref)
    }

    /// By name.
    pub fn principals(&self) -> impl Iterator<Item = &Principal> {
        self.principals.iter().collect::<BTreeMap<_, _>>().into_values().map(Arc::as_ref)
    }

    pub fn grants(&self) -> impl Iterator<Item = &Grant<M>> {
        self.grants.iter().collect::<BTreeMap<_, _>>().into_values().flat_map(|grants| grants.iter())
    }

    pub fn grants_to(&self, grantee: &str) -> impl Iterator<Item = &Grant<M>> + use<'_, M> {
        self.grants.get(grantee).into_iter().flat_map(|grants| grants.iter())
    }

    pub fn put_principal(&mut self, principal: Principal) {
        self.remembered = Remembered::default();
        self.principals.insert(principal.name.clone(), principal.into());
    }

    pub fn remove_principal(&mut self, name: &str) {
        self.remembered = Remembered::default();
        self.principals.remove(name);
    }

    pub fn put_grant(&mut self, grant: Grant<M>) {
        self.remembered = Remembered::default();
        Arc::make_mut(self.grants.entry(grant.key.grantee.clone()).or_default()).insert(grant);
    }

    pub fn remove_grant(&mut self, grant: &Grant<M>) {
        self.remembered = Remembered::default();
        self.grants.get_mut(&grant.key.grantee).map(|grants| Arc::make_mut(grants).remove(grant));
    }

    /// All that `name` reaches, each with the member that it was first reached from.
    fn walk<'a>(&'a self, name: &'a str, follows: &dyn Fn(&Origin) -> bool) -> HashMap<&'a str, Option<&'a str>> {
        let (mut reached, mut unvisited) = (HashMap::from([(name, None)]), VecDeque::from([name]));
        while let Some(member) = unvisited.pop_front() {
            let Some(Principal { roles, origin, .. }) = self.principal(member) else { continue };
            for role in
                roles.iter().chain(origin.iter().filter(|origin| follows(origin)).flat_map(|origin| &origin.roles))
            {
                reached.entry(role.as_str()).or_insert_with(|| {
                    unvisited.push_back(role);
                    Some(member)
                });
            }
        }
        reached
    }
}

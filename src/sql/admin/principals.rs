use cloakroom_policies::{Principal, PrincipalKind};

use super::{Decided, Settings};
use crate::catalog::{Change, Record, State};
use crate::error::refuse;
use crate::identity::hash_password;
use crate::names::new_principal_name;
use crate::{Error, Result};

pub fn create(state: &State, kind: PrincipalKind, name: &str, settings: &Settings, if_absent: bool) -> Result<Decided> {
    let name = new_principal_name(kind, name)?;
    match state.policy.principal(&name) {
        Some(existing) if existing.kind == kind && if_absent => {
            return Ok((Vec::new(), format!("the {} {name} exists already", noun(kind))));
        }
        Some(existing) => refuse!("there is a {} {name} already", noun(existing.kind)),
        None => {}
    }
    Ok((vec![put(with_settings(Principal::new(&name, kind), settings)?)], format!("created the {} {name}", noun(kind))))
}

pub fn alter(state: &State, name: &str, settings: &Settings) -> Result<Decided> {
    if settings.password.is_none() && settings.is_only_a_password() {
        refuse!("ALTER USER takes PASSWORD '…', SET attribute = '…', QUOTA, DISABLE or ENABLE");
    }
    Ok((
        vec![put(with_settings(find(state, name, Some(PrincipalKind::User))?.clone(), settings)?)],
        format!("changed the user {name}"),
    ))
}

pub fn drop(state: &State, kind: PrincipalKind, name: &str) -> Result<Decided> {
    if let Some(origin) = find(state, name, Some(kind))?.origin.as_ref().filter(|origin| {
        origin.is_active && state.sources.get(&origin.source).is_some_and(|source| source.kind != "oidc")
    }) {
        refuse!("{name} belongs to the source {}, and would come back; remove it there", origin.source);
    }
    Ok((state.without_principal(name)?, format!("dropped the {} {name}", noun(kind))))
}

pub fn assign(state: &State, roles: &[String], members: &[String], give: bool) -> Result<Decided> {
    let mut changes = Vec::new();
    for name in members {
        let mut member = find(state, name, None)?.clone();
        for role in roles {
            find(state, role, Some(PrincipalKind::Role))?;
            if give && state.policy.held_by(role).contains(name.as_str()) {
                refuse!("{role} holds {name}, so {name} cannot hold {role}");
            } else if give {
                member.roles.insert(role.clone());
            } else if let Some(origin) =
                member.origin.as_ref().filter(|origin| origin.roles.contains(role) && !member.roles.contains(role))
            {
                refuse!(
                    "{name} holds {role} through the source {}; change it there, or DENY what it gives",
                    origin.source
                );
            } else if !member.roles.remove(role) {
                refuse!(
                    "{name} does not hold {role} directly, so nothing would be revoked; SHOW USERS and SHOW ROLES \
                     list what each holds"
                );
            }
        }
        changes.push(put(member));
    }
    let (roles, members) = (roles.join(", "), members.join(", "));
    Ok((
        changes,
        if give { format!("granted {roles} to {members}") } else { format!("revoked {roles} from {members}") },
    ))
}

pub fn find<'a>(state: &'a State, name: &str, kind: Option<PrincipalKind>) -> Result<&'a Principal> {
    let found = state.policy.principal(name).filter(|principal| kind.is_none_or(|kind| principal.kind == kind));
    found.ok_or_else(|| Error::Invalid(format!("there is no {} {name:?}", kind.map_or("user or role", noun))))
}

impl Settings {
    pub fn is_only_a_password(&self) -> bool {
        self.attributes.is_empty() && self.disabled.is_none() && self.quotas.is_empty()
    }
}

pub fn with_settings(mut user: Principal, settings: &Settings) -> Result<Principal> {
    if let Some(password) = &settings.password {
        user.password = Some(tokio::task::block_in_place(|| hash_password(password))?);
    }
    user.disabled = settings.disabled.unwrap_or(user.disabled);
    for (privilege, quota) in &settings.quotas {
        match quota {
            Some(quota) => user.quotas.insert(*privilege, *quota),
            None => user.quotas.remove(privilege),
        };
    }
    for (name, value) in &settings.attributes {
        match value {
            Some(value) => user.attributes.insert(name.clone(), value.to_string()),
            None => user.attributes.remove(name),
        };
    }
    Ok(user)
}

fn put(principal: Principal) -> Change {
    Change::Put(Record::Principal(principal))
}

fn noun(kind: PrincipalKind) -> &'static str {
    match kind {
        PrincipalKind::User => "user",
        PrincipalKind::Role => "role",
    }
}

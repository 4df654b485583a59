//! Root keys' rotation, and what each key is needed for.

use std::sync::Arc;

use cloakroom_formats::DataKey;
use cloakroom_keys::{Place, Roots};
use tokio::task::block_in_place;

use crate::Result;
use crate::caller::Request;
use crate::catalog::{Change, Protection, State, Storage, Table, key_name};
use crate::error::refuse;

pub struct KeyUse {
    pub status: &'static str,
    pub tables: Vec<String>,
    pub copies: Vec<String>,
}

/// With no places, each root key gets a new version where it is.
pub async fn rotate_roots(
    request: &Request,
    root_key: Option<&Place>,
    token_key: Option<Option<&Place>>,
) -> Result<()> {
    let tables = &request.services.tables;
    let (old, open) = (tables.catalog.roots(), |place: &Place| place.open_or_create(&tables.home.credentials));
    let roots = block_in_place(|| {
        if root_key.is_none() && token_key.is_none() {
            std::iter::once(&old.root).chain(&old.tokens).try_for_each(|root| root.rotate())?;
        }
        let tokens = token_key.map_or(Ok(old.tokens), |place| place.map(open).transpose())?;
        Ok::<_, cloakroom_keys::Error>(Roots { root: root_key.map_or(Ok(old.root), open)?, tokens })
    })?;
    request.activity.commit(|_| Ok((vec![Change::Rewrap(roots)], ()))).await
}

pub fn key_use(state: &State, name: &str, version: u32) -> KeyUse {
    let element = state.elements.values().find(|element| key_name(&element.name) == name);
    let status = match element {
        Some(element) if element.key_version == version => "current",
        Some(element) if element.next_version == Some(version) => "next",
        None if !name.starts_with(&key_name(""))
            && state.keyring.newest_version(name).is_ok_and(|newest| newest == version) =>
        {
            "current"
        }
        _ => "old",
    };
    let is_this = |leaf: &Protection| key_name(&leaf.element) == name && leaf.key_version == version;
    let needs = |table: &&Arc<Table>| {
        table.layout.protections.iter().any(is_this)
            || (name == DataKey::WRAPPING_KEY && table.all_files().any(|file| file.files_key == version))
    };
    let tables = state
        .tables
        .values()
        .chain(state.dropped.values())
        .filter(needs)
        .map(|table| format!("the table {}", table.name));
    let copies = state.outside_copies.values().filter(|copy| copy.keys.contains(&(name.to_owned(), version)));
    KeyUse { status, tables: tables.collect(), copies: copies.map(|copy| copy.name.clone()).collect() }
}

pub async fn destroy(request: &Request, name: &str, version: u32, abandons_copies: bool) -> Result<()> {
    let (tables, element) = (&request.services.tables, name.strip_prefix(&key_name("")));
    tables.sweep().await?;
    let decide = |state: &Arc<State>| {
        let (mut without, destruction) = (State::clone(state), Change::DestroyKey(name.to_owned(), version));
        without.apply(destruction.clone())?;
        let KeyUse { status, tables: mut needed_by, copies } = key_use(state, name, version);
        for table in state.tables.values() {
            let fails_without = || {
                tables.forget(table);
                block_in_place(|| tables.open(table, &without)).is_err()
            };
            // Nothing records which keys the files in an attached folder have, nor which a retired file has.
            if matches!(&table.storage, Storage::Attached(attachment) if attachment.file_ids.is_some())
                && fails_without()
            {
                needed_by.push(format!("the files that are attached as {}, which do not open without it", table.name));
            } else if element.is_some_and(|element| table.layout.has(element)) && !table.retired.is_empty() {
                needed_by.push(format!("a reader of {}, perhaps; try again when it has ended", table.name));
            }
        }
        let copies = copies.into_iter().chain(element.map(|_| "any tokens that were handed out".into()));
        match (needed_by.first(), copies.collect::<Vec<_>>().first()) {
            _ if status != "old" => refuse!("version {version} of {name} is the {status} one; rotate it first"),
            (Some(user), _) => refuse!("version {version} of {name} is needed by {user}"),
            (_, Some(copy)) if !abandons_copies => {
                refuse!(
                    "version {version} of {name} is needed by {copy}; with --abandon-copies, what is outside never opens again"
                )
            }
            _ => Ok((vec![destruction], ())),
        }
    };
    request.activity.commit(decide).await
}

//! Loads from clients: each part is protected into a file of its own at any gateway, and one commit names the parts.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use cloakroom_policies::Privilege;
use cloakroom_tokens::{Leaf, leaf_values, leaves};
use serde::{Deserialize, Serialize};
use tokio::task::block_in_place;

use super::load::{new_table, not_stored};
use super::table_file::TableFile;
use super::{Progress, Rules};
use crate::catalog::{State, Storage, StoredFile, Table};
use crate::error::refuse;
use crate::files::{Dataset, MemoryRows, examine};
use crate::names::new_name;
use crate::sql::{Caller, Direction, SHOWN_AS_KEY};
use crate::tables::{Removal, TableChange};
use crate::{Error, Result};

pub struct LoadRequest {
    pub table: String,
    pub mode: LoadMode,
    /// With these, a table that is missing is created: its columns, and their treatments.
    pub creation: Option<(SchemaRef, BTreeMap<String, String>)>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum LoadMode {
    #[default]
    Append,
    Overwrite,
}

/// A load as its client carries it.
#[derive(Serialize, Deserialize)]
pub struct Sealed {
    pub id: String,
    table: String,
    table_id: String,
    /// Parts are written under the table's layout, so it must not change before the commit.
    layout: String,
    mode: LoadMode,
    new_table: Option<Table>,
}

pub async fn begin(caller: &Arc<Caller>, LoadRequest { table: name, mode, creation }: &LoadRequest) -> Result<Sealed> {
    let name = new_name("a table", name)?;
    let (table, is_new) = match (caller.state.tables.get(&name), creation) {
        (None, Some((schema, columns))) => (design(caller, &name, schema, columns).await?, true),
        (Some(table), creation) => {
            authorize(caller, table, *mode, false)?;
            creation
                .iter()
                .flat_map(|(_, columns)| columns)
                .try_for_each(|(column, treatment)| check_rule(table, column, treatment))?;
            (Table::clone(table), false)
        }
        (None, None) if caller.access.may_create() => {
            refuse!("there is no table {name}; give its columns' treatments to create it")
        }
        (None, None) => return Err(may_not(caller, Privilege::Insert, &name)),
    };
    authorize(caller, &table, *mode, is_new)?;
    let (id, table_id, layout) = (cloakroom_keys::random_id()?, table.id.clone(), table.layout.digest()?);
    Ok(Sealed { id, table: name, table_id, layout, mode: *mode, new_table: is_new.then_some(table) })
}

impl Sealed {
    /// Writes a file that is not yet part of the table.
    pub async fn write_part(
        &self,
        caller: &Arc<Caller>,
        schema: SchemaRef,
        batches: &[RecordBatch],
    ) -> Result<StoredFile> {
        let table = self.table(caller)?;
        let is_shown = |leaf: &Leaf| leaf.field.metadata().get(SHOWN_AS_KEY).is_some_and(|shown| shown != "clear");
        let is_protected = |leaf: &Leaf| {
            table
                .layout
                .protections
                .iter()
                .any(|protection| protection.path.join(".").to_lowercase() == leaf.name().to_lowercase())
        };
        if let Some(leaf) = leaves(&schema).iter().find(|leaf| is_shown(leaf) && is_protected(leaf)) {
            refuse!(
                "the column {:?} is marked as tokens or masks, which are never tokenized again; load clear values",
                leaf.name()
            );
        }
        let dataset = Dataset::of_rows("the part", Arc::new(MemoryRows::new(schema, batches)))?.under(
            &table.layout,
            &table.dropped,
            None,
        )?;
        for (element, values) in protected_values(&table, batches)? {
            caller.spend(Privilege::Tokenize, element, values).await?;
        }
        let file = block_in_place(|| {
            let unjudged = examine(&dataset, |leaf| table.blank.contains(&leaf.path))?;
            if let Some((column, found)) =
                unjudged.into_iter().find_map(|(sample, found)| Some((sample.path.join("."), found?)))
            {
                refuse!(
                    "the column {column:?} looks sensitive ({}), and the table has no rule for it; create the table with an element for it, or with `clear`",
                    found.kind
                );
            }
            TableFile::write(
                &caller.services().tables,
                &caller.state,
                &table,
                &dataset,
                &(Arc::new(|_, _| {}) as Progress),
            )?
            .publish()
        })?;
        caller.request.activity.note(|record| record.rows = Some(file.rows));
        Ok(file)
    }

    pub async fn commit(&self, caller: &Arc<Caller>, added: Vec<StoredFile>) -> Result<u64> {
        let removal = if self.mode == LoadMode::Overwrite { Removal::Everything } else { Removal::Nothing };
        let change = TableChange {
            table: self.table(caller)?,
            is_new: self.new_table.is_some(),
            added,
            removal,
            load: Some(self.id.clone()),
        };
        let recheck = |state: &Arc<State>| self.table(&caller.request.caller_in(state)?).map(|_| Vec::new());
        caller.services().tables.commit(&change, &caller.request.activity, recheck).await
    }

    /// The table, if the caller may still load it.
    fn table(&self, caller: &Arc<Caller>) -> Result<Table> {
        let changed = || Error::Conflict(format!("the table {}", self.table));
        let table = caller
            .state
            .tables
            .get(&self.table)
            .map(|table| &**table)
            .or(self.new_table.as_ref())
            .ok_or_else(changed)?;
        authorize(caller, table, self.mode, !caller.state.tables.contains_key(&self.table))?;
        let has_keys = table.layout.protections.iter().all(|leaf| {
            caller.state.elements.get(&leaf.element).is_some_and(|now| now.key_version == leaf.key_version)
        });
        if table.id == self.table_id && table.layout.digest()? == self.layout && has_keys {
            Ok(table.clone())
        } else {
            Err(changed())
        }
    }
}

/// A table that exists only in the load until its commit. Any new elements are committed now, since keys must be
/// durable before files depend on them.
async fn design(
    caller: &Arc<Caller>,
    name: &str,
    schema: &SchemaRef,
    columns: &BTreeMap<String, String>,
) -> Result<Table> {
    require_create(caller)?;
    let rules = Rules { columns: columns.clone().into_iter().collect(), ..Rules::default() };
    let mut resolved = rules
        .resolve(&caller.state, &Dataset::of_rows("the schema", Arc::new(MemoryRows::new(Arc::clone(schema), &[])))?)?;
    resolved.draft.plan(&resolved.layout)?;
    if !resolved.changes.is_empty() {
        if !caller.access.is_administrator() {
            return Err(Error::Denied(
                "only an administrator makes elements, so name elements that exist, not schemes".into(),
            ));
        }
        caller.services().tables.catalog.commit(|current| Ok((resolved.take_changes(current)?, ()))).await?;
    }
    let is_named = |path: &Vec<String>| resolved.decisions.iter().any(|decision| decision.column == path.join("."));
    let blank =
        leaves(&resolved.layout.schema).into_iter().map(|leaf| leaf.path).filter(|path| !is_named(path)).collect();
    Ok(Table { blank, owner: caller.as_owner(), ..new_table(name, &resolved, Storage::Stored(Vec::new()))? })
}

/// A rule that is given again must be the table's, or the writer would believe in a protection that does not apply.
fn check_rule(table: &Table, column: &str, treatment: &str) -> Result<()> {
    let (column, treatment) = (column.to_lowercase(), treatment.to_lowercase());
    let is_within = |path: &[String]| (1..=path.len()).any(|len| path[..len].join(".").to_lowercase() == column);
    let mut protections = table.layout.protections.iter().filter(|leaf| is_within(&leaf.path)).peekable();
    let agrees = match protections.peek() {
        Some(_) => protections.all(|leaf| {
            [&leaf.element, leaf.scheme.name(), &format!("{}:{}", leaf.element, leaf.scheme.name())]
                .contains(&treatment.as_str())
        }),
        None if leaves(&table.layout.schema).iter().any(|leaf| is_within(&leaf.path)) => {
            treatment == crate::names::CLEAR
        }
        None => treatment == crate::names::DROP,
    };
    if agrees {
        Ok(())
    } else {
        refuse!("the table {} has its own rules, and they treat {column:?} otherwise", table.name)
    }
}

fn authorize(caller: &Arc<Caller>, table: &Table, mode: LoadMode, is_new: bool) -> Result<()> {
    caller.request.activity.note(|record| _ = record.tables.insert(table.name.clone()));
    if is_new {
        require_create(caller)?;
    } else {
        require_whole_rows(caller, table)?;
        if mode == LoadMode::Overwrite {
            require_emptying(caller, table)?;
        }
    }
    table.layout.protections.iter().try_for_each(|leaf| caller.converter(Direction::Tokenize, &leaf.element).map(drop))
}

/// A part has every column, and its errors name them.
fn require_whole_rows(caller: &Caller, table: &Table) -> Result<()> {
    require_writing(caller, Privilege::Insert, table)?;
    match caller.access.hidden_columns(&table.name).is_empty() {
        true => Ok(()),
        false => Err(may_not(caller, Privilege::Insert, &table.name)),
    }
}

/// Emptying a table takes hidden rows too, so the caller must see them all.
fn require_emptying(caller: &Caller, table: &Table) -> Result<()> {
    require_writing(caller, Privilege::Delete, table)?;
    match caller.table(&table.name).is_ok_and(|(_, access)| access.rows != cloakroom_policies::Rows::All) {
        true => Err(Error::Denied(format!(
            "{} sees only some rows of {}, and so cannot overwrite it",
            caller.name, table.name
        ))),
        false => Ok(()),
    }
}

pub fn require_writing(caller: &Caller, privilege: Privilege, table: &Table) -> Result<()> {
    match &table.storage {
        _ if !caller.access.may_write(privilege, &table.name) => Err(may_not(caller, privilege, &table.name)),
        Storage::Stored(_) => Ok(()),
        _ => Err(not_stored(table)),
    }
}

pub fn require_create(caller: &Caller) -> Result<()> {
    if caller.access.may_create() {
        Ok(())
    } else {
        Err(Error::Denied(format!("{} needs CREATE to make a table", caller.name)))
    }
}

/// The same whether or not the table exists.
pub fn may_not(caller: &Caller, privilege: Privilege, table: &str) -> Error {
    Error::Denied(format!(
        "there is no table {table:?} on which {} has {}",
        caller.name,
        format!("{privilege:?}").to_uppercase()
    ))
}

/// How many values each element is about to tokenize.
pub fn protected_values<'a>(table: &'a Table, batches: &[RecordBatch]) -> Result<BTreeMap<&'a str, u64>> {
    let mut counts = BTreeMap::new();
    for (batch, leaf) in batches.iter().flat_map(|batch| table.layout.protections.iter().map(move |leaf| (batch, leaf)))
    {
        let fields = batch.schema_ref().fields();
        if let Some(at) = crate::names::find(fields.iter().map(|field| field.name().as_str()), &leaf.path[0])? {
            let values = leaf_values(&fields[at], batch.column(at), &leaf.path[1..])?;
            *counts.entry(leaf.element.as_str()).or_default() += (values.len() - values.logical_null_count()) as u64;
        }
    }
    Ok(counts)
}

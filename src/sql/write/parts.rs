//! Loads from clients: each part is protected into a file of its own at any gateway, and one commit names the parts.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use cloakroom_formats::Source;
use cloakroom_policies::Privilege;
use cloakroom_tokens::{Leaf, leaf_values, leaves};
use serde::{Deserialize, Serialize};
use tokio::task::block_in_place;

use super::assign::{RowCheck, require_unshifted};
use super::create::{design, require_create};
use super::rows::sees_every_row;
use crate::caller::{Caller, Request};
use crate::catalog::{PastLoad, State, Storage, StoredFile, Table};
use crate::error::refuse;
use crate::files::{Dataset, MemoryRows, Opener, examine, no_progress};
use crate::names::{self, CLEAR, DROP, new_name};
use crate::sql::{Direction, SHOWN_AS_KEY};
use crate::tables::{Arrival, Load, NewFiles};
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
#[derive(Clone, Serialize, Deserialize)]
pub struct SealedLoad {
    pub id: String,
    table: String,
    table_id: String,
    /// Parts are written under the table's layout, so it must not change before the commit.
    layout: String,
    mode: LoadMode,
    new_table: Option<Arc<Table>>,
}

impl SealedLoad {
    pub async fn begin(
        caller: &Arc<Caller>,
        LoadRequest { table: name, mode, creation }: &LoadRequest,
    ) -> Result<Self> {
        let name = new_name("a table", name)?;
        let (table, is_new) = match (caller.state.tables.contains_key(&name), creation) {
            (false, Some((schema, columns))) => (Arc::new(new_table(caller, &name, schema, columns).await?), true),
            (false, None) if caller.access.may_create(&name) => {
                refuse!("there is no table {name}; give its columns' treatments to create it")
            }
            _ => (caller.table_for(Privilege::Insert, &name)?, false),
        };
        authorize(caller, &table, *mode, is_new)?;
        let rules = creation.iter().filter(|_| !is_new).flat_map(|(_, columns)| columns);
        rules.into_iter().try_for_each(|(column, treatment)| check_rule(&table, column, treatment))?;
        let (id, table_id, layout) = (cloakroom_keys::random_id()?, table.id.clone(), table.layout.digest()?);
        Ok(Self { id, table: name, table_id, layout, mode: *mode, new_table: is_new.then_some(table) })
    }

    /// Writes files that are not yet part of the table.
    pub async fn write_part(
        &self,
        caller: &Arc<Caller>,
        schema: SchemaRef,
        batches: &[RecordBatch],
    ) -> Result<Vec<StoredFile>> {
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
        let mut written = block_in_place(|| write(caller, &table, &dataset, &|_| Ok(())))?;
        written.keep();
        caller.request.activity.note(|record| record.rows = Some(written.files.iter().map(|file| file.rows).sum()));
        Ok(std::mem::take(&mut written.files))
    }

    pub async fn commit(&self, caller: &Arc<Caller>, files: Vec<StoredFile>) -> Result<u64> {
        self.commit_own(caller, NewFiles::borrowed(files)).await
    }

    /// For files that this process wrote, which are removed if it fails.
    pub async fn commit_own(&self, caller: &Arc<Caller>, files: NewFiles) -> Result<u64> {
        let arrival = if self.mode == LoadMode::Overwrite { Arrival::Replace } else { Arrival::Append };
        let (is_new, ids) = (self.new_table.is_some(), vec![format!("{}{}", PastLoad::PARTS, self.id)]);
        let load = Load { table: self.table(caller)?, is_new, files, arrival, ids };
        let recheck = |state: &Arc<State>| self.table(&caller.request.caller_in(state)?).map(|_| Vec::new());
        caller.services().tables.load(load, &caller.request.activity, recheck).await
    }

    /// The table, if the caller may still load it.
    fn table(&self, caller: &Arc<Caller>) -> Result<Arc<Table>> {
        let (existing, changed) =
            (caller.state.tables.get(&self.table), || Error::Conflict(format!("the table {}", self.table)));
        let table = existing.or(self.new_table.as_ref()).ok_or_else(changed)?;
        authorize(caller, table, self.mode, self.new_table.is_some())?;
        let has_keys = table.layout.protections.iter().all(|leaf| {
            caller.state.elements.get(&leaf.element).is_some_and(|now| now.key_version == leaf.key_version)
        });
        if table.id == self.table_id && table.layout.digest()? == self.layout && has_keys {
            Ok(Arc::clone(table))
        } else {
            Err(changed())
        }
    }
}

/// Begins a load and writes a whole file as its one part. It blocks.
pub fn write_file(
    request: &Request,
    name: &str,
    columns: &BTreeMap<String, String>,
    source: Arc<dyn Source>,
) -> Result<(SealedLoad, NewFiles)> {
    let (tables, runner) = (&request.services.tables, &request.runner);
    let existing = runner.block_on(request.caller())?.table_for(Privilege::Insert, &name.to_lowercase()).ok();
    if existing.is_some() && !columns.is_empty() {
        refuse!("the table {name} exists; choose another name, or add to it under its own rules");
    }
    let known_fields = existing.iter().flat_map(|table| table.layout.schema.fields()).cloned();
    Opener::of_source(&tables.formats, source).expecting(known_fields).with_dataset(true, |dataset| {
        dataset.require_clear()?;
        let creation = Some((Arc::clone(&dataset.layout.schema), columns.clone()));
        let wanted = LoadRequest { table: name.to_owned(), mode: LoadMode::Append, creation };
        let load = runner.block_on(async { SealedLoad::begin(&request.caller().await?, &wanted).await })?;
        // The load may have made elements.
        let caller = runner.block_on(request.caller())?;
        let table = load.table(&caller)?;
        let spend = |stored: &RecordBatch| {
            let counts = protected_values(&table, std::slice::from_ref(stored))?;
            counts
                .into_iter()
                .try_for_each(|(element, values)| runner.block_on(caller.spend(Privilege::Tokenize, element, values)))
        };
        Ok((load, write(&caller, &table, &dataset.under(&table.layout, &table.dropped, None)?, &spend)?))
    })
}

/// The elements of a table, or of one that these treatments would make, on which the caller has no TOKENIZE.
pub async fn elements_lacked(
    caller: &Arc<Caller>,
    name: &str,
    schema: &SchemaRef,
    columns: &BTreeMap<String, String>,
) -> Result<BTreeSet<String>> {
    let name = new_name("a table", name)?;
    let table = match caller.state.tables.contains_key(&name) {
        true => caller.table_for(Privilege::Insert, &name)?,
        false => Arc::new(new_table(caller, &name, schema, columns).await?),
    };
    let elements = table.layout.protections.iter().map(|leaf| leaf.element.clone());
    Ok(elements.filter(|element| caller.access.tokenize(element).is_none()).collect())
}

fn write(
    caller: &Arc<Caller>,
    table: &Table,
    dataset: &Dataset,
    count: &(dyn Fn(&RecordBatch) -> Result<()> + Sync),
) -> Result<NewFiles> {
    let unjudged = examine(dataset, |leaf| table.blank.contains(&leaf.path))?;
    if let Some((column, found)) =
        unjudged.into_iter().find_map(|(sample, found)| Some((sample.path.join("."), found?)))
    {
        refuse!(
            "the column {column:?} looks sensitive ({}), and the table has no rule for it; create the table with an element for it, or with `clear`",
            found.kind
        );
    }
    let (check, request) = (RowCheck::new(caller, table)?, &caller.request);
    let admit = |stored| request.require_wanted().and_then(|()| count(&stored)).and_then(|()| check.admit(stored));
    let written = caller.services().tables.writer(&caller.state, table)?.protect(
        dataset,
        &no_progress(),
        &request.runner,
        &admit,
    )?;
    request.require_wanted().map(|()| written)
}

/// A table that exists only in the load until its commit. Any new elements are committed now, since keys must be
/// durable before files depend on them.
async fn new_table(
    caller: &Arc<Caller>,
    name: &str,
    schema: &SchemaRef,
    columns: &BTreeMap<String, String>,
) -> Result<Table> {
    require_create(caller, name)?;
    let rules = design(caller, schema, columns.clone().into_iter().collect())?;
    caller.services().tables.catalog.commit(|current| Ok((rules.changes_for(current)?, ()))).await?;
    let is_named = |path: &Vec<String>| rules.decisions.iter().any(|decision| decision.column == path.join("."));
    let blank = leaves(&rules.layout.schema).into_iter().map(|leaf| leaf.path).filter(|path| !is_named(path)).collect();
    Ok(Table { blank, owner: caller.as_owner(), ..rules.new_table(name, Storage::Stored(Vec::new()))? })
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
        None if leaves(&table.layout.schema).iter().any(|leaf| is_within(&leaf.path)) => treatment == CLEAR,
        None => treatment == DROP,
    };
    if agrees {
        Ok(())
    } else {
        refuse!("the table {} has its own rules, and they treat {column:?} otherwise", table.name)
    }
}

fn authorize(caller: &Arc<Caller>, table: &Table, mode: LoadMode, is_new: bool) -> Result<()> {
    let (name, denied) = (&table.name, |why: &str| Err(Error::Denied(format!("{} {why}", caller.name))));
    caller.request.activity.note(|record| _ = record.tables.insert(name.clone()));
    if is_new {
        require_create(caller, name)?;
    } else {
        caller.table_for(Privilege::Insert, name)?.require_writable()?;
        // A part has every column, and its errors name them.
        if !caller.access.hidden_columns(name).is_empty() {
            return denied("can add to this table only with INSERT in SQL");
        } else if mode == LoadMode::Overwrite && !sees_every_row(caller, &*caller.table_for(Privilege::Delete, name)?) {
            return denied(
                "may not see every row of this table, so they can overwrite it only with INSERT OVERWRITE in SQL",
            );
        }
    }
    table.layout.protections.iter().try_for_each(|leaf| {
        require_unshifted(caller, table, &leaf.path[0])?;
        caller.converter(Direction::Tokenize, &leaf.element).map(drop)
    })
}

/// How many values each element is about to tokenize.
fn protected_values<'a>(table: &'a Table, batches: &[RecordBatch]) -> Result<BTreeMap<&'a str, u64>> {
    let mut counts = BTreeMap::new();
    for (batch, leaf) in batches.iter().flat_map(|batch| table.layout.protections.iter().map(move |leaf| (batch, leaf)))
    {
        let fields = batch.schema_ref().fields();
        if let Some(at) = names::find(fields.iter().map(|field| field.name().as_str()), &leaf.path[0])? {
            let values = leaf_values(&fields[at], batch.column(at), &leaf.path[1..])?;
            *counts.entry(leaf.element.as_str()).or_default() += (values.len() - values.logical_null_count()) as u64;
        }
    }
    Ok(counts)
}

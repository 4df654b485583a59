//! CREATE TABLE, and views of both kinds.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::new_empty_array;
use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef, TimeUnit};
use cloakroom_formats::map_leaves;
use cloakroom_policies::Privilege;
use cloakroom_tokens::change_leaf;

use super::assign::{Destination, RowCheck};
use super::compose::sql;
use super::rows::{Prepared, insert};
use super::{Job, NewColumn, Staged, rows_in_words};
use crate::caller::Caller;
use crate::catalog::{Definition, Layout, Protection, Storage, Table};
use crate::error::refuse;
use crate::files::{Dataset, MemoryRows};
use crate::names::{CLEAR, DROP, Paths, new_name};
use crate::protect::{Resolved as ResolvedRules, Rules};
use crate::sql::guard::{Marks, Seen};
use crate::sql::query::{QueryOptions, Resolved};
use crate::sql::scan::row_rules::SystemColumn;
use crate::sql::source::{Source, Way};
use crate::sql::text::script::spell;
use crate::sql::text::statement::{Query, tokenize};
use crate::sql::{materialized, system};
use crate::tables::{NewFiles, TableChange};
use crate::{Error, Result};

pub fn require_create(caller: &Caller, name: &str) -> Result<()> {
    if caller.access.may_create(name) {
        Ok(())
    } else {
        Err(Error::Denied(format!("{} needs CREATE to make a table or a view", caller.name)))
    }
}

pub fn table(job: &Job, name: &str, columns: &[NewColumn], key: &[String]) -> Result<Staged> {
    let (name, rules) = (free_name(job, name)?, design_columns(job, columns)?);
    let mut table = Table { owner: job.caller.as_owner(), ..rules.new_table(&name, Storage::Stored(Vec::new()))? };
    table.required = columns.iter().filter(|column| column.is_required).map(|column| column.name.clone()).collect();
    if !key.is_empty() {
        set_key(&mut table, key)?;
    }
    let staged = Staged::new(Some(TableChange::of(&Arc::new(table), true)), format!("created the table {name}"), None);
    Ok(staged.and(move |state, _| rules.changes_for(state)))
}

pub fn design_columns(job: &Job, columns: &[NewColumn]) -> Result<ResolvedRules> {
    let field = |column: &NewColumn| {
        let resolved = job.resolve(&Query::new(sql("SELECT CAST(NULL AS {})", &[&column.data_type])?)?)?;
        let planned = resolved.unguarded().map_err(|error| error.at(format!("the column {:?}", column.name)))?.1;
        let written = spell(&column.data_type).to_lowercase();
        let data_type = match planned.schema().field(0).data_type() {
            // As in other databases: nanoseconds end in 2262, and the engine has no zone of its own.
            DataType::Timestamp(unit, _) => {
                let has_zone = written.starts_with("timestamptz") || written.contains("with time zone");
                DataType::Timestamp(
                    if written.contains('(') { *unit } else { TimeUnit::Microsecond },
                    has_zone.then(|| "+00:00".into()),
                )
            }
            other => other.clone(),
        };
        Ok(Field::new(&column.name, data_type, true))
    };
    let schema = storable(job, &columns.iter().map(field).collect::<Result<Vec<_>>>()?)?;
    let rule = |column: &NewColumn| match column.element.as_deref() {
        Some(CLEAR | DROP) => Some(refuse_rule(&column.name)),
        element => element.map(|element| Ok((column.name.clone(), element.to_owned()))),
    };
    design(&job.caller, &schema, columns.iter().filter_map(rule).collect::<Result<_>>()?)
}

fn refuse_rule<T>(column: &str) -> Result<T> {
    refuse!("the column {column:?}: PROTECTED WITH names an element or a scheme")
}

/// Applies rules as `protect --column` does. Any new elements are in the result's draft.
pub fn design(caller: &Caller, schema: &SchemaRef, columns: Vec<(String, String)>) -> Result<ResolvedRules> {
    let is_known = |treatment: &String| {
        caller.state.elements.contains_key(&treatment.to_lowercase()) || [CLEAR, DROP].contains(&treatment.as_str())
    };
    if let Some((_, unknown)) =
        columns.iter().find(|(_, treatment)| !is_known(treatment) && !caller.access.is_administrator())
    {
        return Err(Error::Denied(format!(
            "there is no element {unknown:?}, and only an administrator makes one from a scheme"
        )));
    }
    let no_rows = Dataset::of_rows("the table", Arc::new(MemoryRows::new(Arc::clone(schema), &[])))?;
    let resolved = Rules { columns, ..Rules::default() }.resolve(&caller.state, &no_rows)?;
    resolved.draft.plan(&resolved.layout).map(|_| resolved)
}

pub fn set_key(table: &mut Table, names: &[String]) -> Result<()> {
    let paths = Paths::of(&table.layout.schema);
    let key = names
        .iter()
        .map(|name| Ok(paths.resolve_parts(std::slice::from_ref(name))?.concat()))
        .collect::<Result<Vec<_>>>()?;
    if table.key_columns(&key)?.into_iter().collect::<HashSet<_>>().len() < key.len().max(1) {
        refuse!("a primary key has one or more columns, each once");
    }
    table.layout.schema.fields().iter().try_for_each(|field| require_ordinary_name(field.name()))?;
    table.required.extend(key.clone());
    table.primary_key = key;
    Ok(())
}

pub fn require_ordinary_name(name: &str) -> Result<()> {
    match SystemColumn::named(name) {
        Some(_) => refuse!("{name} is the name of a system column"),
        None if name.is_empty() || name.contains(char::is_control) => {
            refuse!("a column's name is not empty, and has no control characters")
        }
        None => Ok(()),
    }
}

pub fn from_query(job: &Job, name: &str, query: &Query, is_view: bool) -> Result<Staged> {
    let (name, resolved) = (free_name(job, name)?, job.resolve(query)?);
    let definition = is_view.then(|| define(&job.caller, query, &resolved, true)).transpose()?;
    let blank = Table::new(
        &name,
        Layout { schema: Arc::new(Schema::empty()), protections: Vec::new() },
        Storage::Stored(Vec::new()),
    )?;
    let (table, added) = compute(job, Table { owner: job.caller.as_owner(), definition, ..blank }, resolved)?;
    let rows = added.files.iter().map(|file| file.rows).sum();
    let message = format!(
        "created the {} {name}, with {}",
        if is_view { "materialized view" } else { "table" },
        rows_in_words(rows)
    );
    Ok(Staged::new(Some(TableChange { added, ..TableChange::of(&Arc::new(table), true) }), message, Some(rows)))
}

pub fn refresh(job: &Job, view: &Arc<Table>) -> Result<Staged> {
    let (Storage::Stored(files), Some(old)) = (&view.storage, &view.definition) else {
        refuse!("{} is not a materialized view", view.name)
    };
    let work = || {
        let owner = Job { caller: job.caller.acting_for(view.owner.as_deref())?, stop: job.stop.clone() };
        let query = Query::new(tokenize(&old.sql)?)?;
        // Only the columns that it was made with, so that its grants go on meaning the same.
        let names = view
            .layout
            .schema
            .fields()
            .iter()
            .map(|field| crate::sql::quoted_name(field.name()))
            .collect::<Vec<_>>()
            .join(", ");
        let resolved = owner
            .resolve(&Query::new(sql("SELECT {} FROM ({}) AS computed", &[&tokenize(&names)?, &query.tokens])?)?)?
            .limited_to(old);
        let definition = Some(define(&owner.caller, &query, &resolved, true)?);
        compute(&owner, Table { definition, ..Table::clone(view) }, resolved)
    };
    let (new, added) = work().map_err(|error| crate::sql::source::explain_view(view, &job.caller, error))?;
    let (rows, removed) =
        (added.files.iter().map(|file| file.rows).sum(), files.iter().map(|file| file.path.clone()).collect());
    let message = format!("refreshed {}", view.name)
        + &if job.caller.table(&view.name).is_ok_and(|(_, access)| access.rows == cloakroom_policies::Rows::All) {
            format!(", with {}", rows_in_words(rows))
        } else {
            String::new()
        };
    Ok(Staged::new(Some(TableChange { added, removed, ..TableChange::of(view, false) }), message, None).and(
        move |_, table| {
            if table.layout != new.layout {
                table.oldest_version = table.version;
            }
            (table.layout, table.definition) = (new.layout, new.definition);
            Ok(Vec::new())
        },
    ))
}

/// Tokens are not checked here, since what the view may do with a column depends on who reads it.
pub fn view(job: &Job, name: &str, query: &Query, replaces: bool) -> Result<Staged> {
    let existing =
        job.caller.state.tables.get(name).filter(|existing| replaces && matches!(existing.storage, Storage::View));
    let (name, resolved) = (
        if existing.is_some() { name.to_owned() } else { free_name(job, name)? },
        Resolved::on_way(
            query,
            Arc::clone(&job.caller),
            &QueryOptions::default(),
            Way::default().through_view(Arc::clone(&job.caller))?,
        )?,
    );
    let (plan, definition) = (resolved.unguarded()?.1, define(&job.caller, query, &resolved, false)?);
    if materialized::below(&definition, &job.caller.state).iter().any(|source| source.name == name) {
        refuse!("the view {name} would use itself");
    }
    let fields: Vec<Field> = plan
        .schema()
        .fields()
        .iter()
        .map(|field| Field::new(resolved.result_name(field.name()), field.data_type().clone(), true))
        .collect();
    require_distinct(&fields)?;
    let layout = Layout { schema: Arc::new(Schema::new(fields)), protections: Vec::new() };
    let new = Table {
        owner: job.caller.as_owner(),
        definition: Some(definition),
        ..Table::new(&name, layout, Storage::View)?
    };
    let change = existing
        .map_or_else(|| TableChange::of(&Arc::new(new.clone()), true), |existing| TableChange::of(existing, false));
    // Whoever replaces it becomes its owner, or they could read with the old owner's rights.
    Ok(Staged::new(Some(change), format!("created the view {name}"), None).and(move |state, view| {
        if new
            .definition
            .iter()
            .flat_map(|definition| definition.sources.keys())
            .any(|source| !state.tables.contains_key(source))
        {
            return Err(Error::Conflict("a table of the view".into()));
        }
        (view.layout, view.definition, view.owner) = (new.layout, new.definition, new.owner);
        Ok(Vec::new())
    }))
}

fn define(caller: &Caller, query: &Query, resolved: &Resolved, is_materialized: bool) -> Result<Definition> {
    if query.names_system_column || system::is_on_catalog(query, caller) {
        refuse!("a view cannot use _acl, _expires or the system catalog");
    }
    let columns = |source: &Source| source.names().fields().iter().map(|field| field.name().clone()).collect();
    let sources = resolved.sources.iter().map(|(name, source)| (name.clone(), columns(source))).collect();
    let definition = Definition { sql: spell(&query.tokens), sources, computed_under: Default::default() };
    Ok(Definition {
        computed_under: if is_materialized {
            materialized::check_computing(&definition, caller)?
        } else {
            Default::default()
        },
        ..definition
    })
}

/// Gives `table` the layout of a query's result, and writes that.
fn compute(job: &Job, table: Table, resolved: Resolved) -> Result<(Table, NewFiles)> {
    let (planned, mut fields, mut protections) = (resolved.plan()?, Vec::new(), Vec::new());
    for (field, marks) in resolved.schema(&planned)?.fields().iter().zip(&planned.guarded.marks) {
        fields.push(
            clear_field(job, field, marks, &mut protections)
                .map_err(|error| error.at(format!("the column {:?}", field.name())))?,
        );
    }
    let table = Table { layout: Layout { schema: storable(job, &fields)?, protections }, ..table };
    let (writer, destinations) = (
        job.caller.services().tables.writer(&job.caller.state, &table)?,
        Vec::from_iter((0..fields.len()).map(Destination::Column)),
    );
    let prepared = Prepared::new(job, &table, &writer, (resolved, planned), &destinations, Privilege::Insert)?;
    let files = insert(job, &writer, prepared, &RowCheck::unfiltered(&job.caller.state, &writer.plan)?)?;
    let files = writer.finish(files);
    Ok((table, files))
}

/// A result's column as a table would hold it clear. Each leaf that is a protected column's adds a protection.
fn clear_field(job: &Job, field: &FieldRef, marks: &Marks, protections: &mut Vec<Protection>) -> Result<Field> {
    let mut field = Field::clone(field);
    for mark in marks.iter().filter(|mark| !matches!(mark.seen, Seen::Masked | Seen::Blurred)) {
        let Some(source) = &mark.source else {
            refuse!(
                "its values come from tokenize(), or from columns of different types; make the table with CREATE TABLE, and INSERT clear values"
            )
        };
        field = change_leaf(&field, &new_empty_array(field.data_type()), &mark.path, &|leaf, _| {
            Ok((leaf.clone().with_data_type(source.clone()), new_empty_array(source)))
        })?
        .0;
        let element = job.caller.state.definition(mark.element.name())?.clone();
        let path = [std::slice::from_ref(field.name()), &mark.path].concat();
        protections.push(Protection {
            path,
            element: element.name,
            key_version: element.key_version,
            scheme: element.scheme,
        });
    }
    Ok(field)
}

/// Without the engine's own types and metadata.
fn storable(job: &Job, fields: &[Field]) -> Result<SchemaRef> {
    require_distinct(fields)?;
    let mut plain = |leaf: &Field| {
        let data_type = match leaf.data_type() {
            DataType::Utf8View | DataType::Null => DataType::Utf8,
            DataType::BinaryView => DataType::Binary,
            other => other.clone(),
        };
        Ok::<_, std::convert::Infallible>(Field::new(leaf.name(), data_type, leaf.is_nullable()))
    };
    let schema = Schema::new(
        fields
            .iter()
            .flat_map(|field| map_leaves(field, &mut plain))
            .map(|field| field.with_nullable(true))
            .collect::<Vec<_>>(),
    );
    job.caller.services().tables.formats.output_for("parquet")?.0.stored_schema(&schema)?;
    Ok(Arc::new(schema))
}

fn require_distinct(fields: &[Field]) -> Result<()> {
    let mut seen = HashSet::new();
    match fields.iter().find(|field| !seen.insert(field.name())) {
        Some(twin) => refuse!("two columns are named {:?}; give one another name with AS", twin.name()),
        None if fields.is_empty() => refuse!("there are no columns"),
        None => fields.iter().try_for_each(|field| require_ordinary_name(field.name())),
    }
}

fn free_name(job: &Job, name: &str) -> Result<String> {
    let name = new_name("a table", name)?;
    if job.caller.state.tables.contains_key(&name) {
        refuse!("there is a table or a view {name} already")
    } else {
        Ok(name)
    }
}

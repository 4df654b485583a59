//! ALTER TABLE and VACUUM.

use std::ops::ControlFlow;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{FieldRef, Schema};
use cloakroom_policies::{Grant, Privilege, Scope};
use cloakroom_tokens::Mask;
use datafusion::sql::sqlparser::ast;
use datafusion::sql::sqlparser::tokenizer::Token;

use super::assign::{Destination, RowCheck, destinations};
use super::create::{design, design_columns, require_ordinary_name, set_key};
use super::{Alter, Job, NewColumn, Staged, rows_in_words};
use crate::caller::Caller;
use crate::catalog::{Change, Record, RecordId, State, Storage, Table};
use crate::error::refuse;
use crate::names::{CLEAR, DROP};
use crate::sql::Direction;
use crate::sql::scan::row_filter::RowFilter;
use crate::sql::scan::row_rules::SystemColumn;
use crate::sql::text::script::spell;
use crate::sql::text::statement::{is_space, parse_query, tokenize, words};
use crate::tables::TableChange;
use crate::{Error, Result};

pub fn stage(job: &Job, table: &Arc<Table>, alter: &Alter) -> Result<Staged> {
    table.require_writable()?;
    match alter {
        Alter::Add(column) => add(job, table, column),
        Alter::Drop(name) => drop_column(job, table, find(job, table, name)?),
        Alter::Rename(name, new) => rename(job, table, find(job, table, name)?, new),
        Alter::Protect(name, element) => protect(job, table, find(job, table, name)?, element),
        Alter::AddKey(names) => add_key(job, table, names),
        Alter::Ttl(ttl) => set_ttl(job, table, *ttl),
    }
}

pub fn vacuum(job: &Job, table: &Arc<Table>) -> Result<Staged> {
    if !matches!(table.storage, Storage::Stored(_)) {
        refuse!("{} has no files of Cloakroom's own to vacuum", table.name);
    }
    let (change, expired) =
        job.caller.services().tables.vacuum(table, &job.caller.state, true, job.caller.now.timestamp_micros())?;
    // The count could be of rows that are hidden from the caller.
    let count =
        job.caller.access.operate().map(|_| format!(", which removed {} that had expired", rows_in_words(expired)));
    Ok(Staged::new(
        Some(change).filter(|change| !change.removed.is_empty()),
        format!("vacuumed {}{}", table.name, count.unwrap_or_default()),
        None,
    ))
}

fn add(job: &Job, table: &Arc<Table>, column: &NewColumn) -> Result<Staged> {
    require_free(table, &column.name, None)?;
    if column.is_key || column.is_required {
        refuse!("a new column is NULL in the rows that are there, so it cannot be NOT NULL or a key");
    }
    let (rules, mut new) = (design_columns(job, std::slice::from_ref(column))?, Table::clone(table));
    set_fields(&mut new, |fields| fields.extend(rules.layout.schema.fields().iter().cloned()));
    new.layout.protections.extend(rules.layout.protections.clone());
    new.dropped.retain(|dropped| dropped.to_lowercase() != column.name.to_lowercase());
    Ok(redefine(TableChange::of(table, false), new, format!("added the column {}", column.name), move |state| {
        rules.changes_for(state)
    }))
}

fn drop_column(job: &Job, table: &Arc<Table>, at: usize) -> Result<Staged> {
    let (name, caller, mut new) =
        (table.layout.schema.field(at).name().clone(), Arc::clone(&job.caller), Table::clone(table));
    if table.primary_key.contains(&name) || table.layout.schema.fields().len() == 1 {
        refuse!("the column {name:?} is in the primary key, or is the only one");
    }
    let (old, message) = (Arc::clone(table), format!("dropped the column {name}"));
    set_fields(&mut new, |fields| drop(fields.remove(at)));
    new.layout.protections.retain(|leaf| leaf.path[0] != name);
    new.blank.retain(|path| path[0] != name);
    new.required.remove(&name);
    new.cluster_by.take_if(|column| *column == name);
    let forget_grants = move |state: &Arc<State>| {
        require_no_view(&caller, state, &old, &name)?;
        if state.policy.grants().any(|grant| {
            filters_on(grant, &old, at, &caller) || (shifts_by(grant, &old, &name) && !is_on(grant, &old, &name))
        }) {
            refuse!("a row filter or a shift mask uses the column {name:?}; revoke that first");
        }
        Ok(state
            .policy
            .grants()
            .filter(|grant| is_on(grant, &old, &name))
            .map(|grant| Change::Remove(RecordId::Grant(grant.clone())))
            .collect())
    };
    forget_grants(&job.caller.state)?;
    let kept: Vec<usize> = (0..table.layout.schema.fields().len()).filter(|&other| other != at).collect();
    let change = rewrite_all(job, &job.caller.state, table, &new, &|batch| Ok(batch.project(&kept)?))?;
    Ok(redefine(change, new, message, forget_grants))
}

fn rename(job: &Job, table: &Arc<Table>, at: usize, to: &str) -> Result<Staged> {
    require_free(table, to, Some(at))?;
    let (from, to, mut new) = (table.layout.schema.field(at).name().clone(), to.to_owned(), Table::clone(table));
    let respell = |name: &mut String| {
        if *name == from {
            name.clone_from(&to)
        }
    };
    set_fields(&mut new, |fields| fields[at] = Arc::new(fields[at].as_ref().clone().with_name(&to)));
    new.layout
        .protections
        .iter_mut()
        .map(|leaf| &mut leaf.path[0])
        .chain(new.blank.iter_mut().map(|path| &mut path[0]))
        .chain(&mut new.primary_key)
        .chain(&mut new.cluster_by)
        .for_each(respell);
    new.required = table.required.iter().map(|name| if *name == from { &to } else { name }).cloned().collect();
    new.dropped.retain(|dropped| dropped.to_lowercase() != to.to_lowercase());
    let (caller, old, renamed, message) =
        (Arc::clone(&job.caller), Arc::clone(table), new.clone(), format!("renamed the column {from} to {to}"));
    let follow = move |state: &Arc<State>| {
        require_no_view(&caller, state, &old, &from)?;
        let mut changes = Vec::new();
        for grant in state.policy.grants() {
            let mut moved = grant.clone();
            if let Scope::Table { path, .. } = &mut moved.key.scope
                && is_on(grant, &old, &from)
            {
                path[0].clone_from(&to);
            }
            match &mut moved.mask {
                Some(Mask::Shift { by, .. })
                    if shifts_by(grant, &old, &from) && grant.key.scope.is_in_table(&old.name) =>
                {
                    by.clone_from(&to)
                }
                _ if shifts_by(grant, &old, &from) => {
                    refuse!("a shift mask on a whole element goes by the column {from:?}; revoke that first")
                }
                _ => {}
            }
            if let Some(filter) = moved.key.row_filter.as_mut().filter(|_| filters_on(grant, &old, at, &caller)) {
                let before = RowFilter::compile(&[filter.clone()].into(), &old, &caller)?.columns;
                *filter = rename_in(filter, &from, &to)?;
                if !RowFilter::compile(&[filter.clone()].into(), &renamed, &caller)
                    .is_ok_and(|after| after.columns == before)
                {
                    refuse!(
                        "a row filter uses the column {from:?} in a way that cannot follow the new name; revoke that first"
                    );
                }
            }
            changes.extend(
                (moved != *grant)
                    .then(|| [Change::Remove(RecordId::Grant(grant.clone())), Change::Put(Record::Grant(moved))])
                    .into_iter()
                    .flatten(),
            );
        }
        Ok(changes)
    };
    Ok(redefine(TableChange::of(table, false), new, message, follow))
}

fn protect(job: &Job, table: &Arc<Table>, at: usize, element: &str) -> Result<Staged> {
    let (caller, name, mut new) = (&job.caller, table.layout.schema.field(at).name(), Table::clone(table));
    if table.layout.protections.iter().any(|leaf| leaf.path[0] == *name) {
        refuse!("the column {name:?} is protected already; to change its element, load the table anew");
    } else if [CLEAR, DROP].contains(&element) {
        refuse!("PROTECTED WITH takes an element, and {element} is none");
    }
    let rules =
        design(caller, &Arc::new(table.layout.schema.project(&[at])?), vec![(name.clone(), element.to_owned())])?;
    let (asker, source) = (Arc::clone(caller), table.name.clone());
    let require_no_copy = move |state: &State| {
        let draws_on_it = |view: &&Arc<Table>| {
            view.definition.as_ref().is_some_and(|definition| definition.computed_under.contains_key(&source))
        };
        match state.tables.values().find(draws_on_it) {
            Some(view) => {
                refuse!("{} is materialized, and could keep clear copies; drop that first", asker.name_of_view(view))
            }
            None => Ok(()),
        }
    };
    require_no_copy(&caller.state)?;
    let is_filtered = caller.state.policy.grants().any(|grant| filters_on(grant, table, at, caller));
    for leaf in &rules.layout.protections {
        if caller.state.elements.contains_key(&leaf.element) {
            caller.converter(Direction::Tokenize, &leaf.element)?;
            job.wait(caller.spend(
                Privilege::Tokenize,
                &leaf.element,
                table.files().iter().map(|file| file.rows).sum(),
            ))?;
        }
        if is_filtered && !(caller.access.administers(&leaf.element) && leaf.scheme.is_reversible()) {
            return Err(Error::Denied(format!(
                "a row filter uses the column {name:?}, so protecting it takes an administrator of a reversible element"
            )));
        }
    }
    set_fields(&mut new, |fields| fields[at] = Arc::clone(&rules.layout.schema.fields()[0]));
    new.layout.protections.extend(rules.layout.protections.clone());
    new.blank.retain(|path| path[0] != *name);
    new.key_columns(&new.primary_key)?;
    let (plan, stored) =
        (rules.draft.plan(&rules.layout)?, Arc::clone(rules.draft.plan(&new.layout)?.protected_schema()));
    let check = RowCheck::unfiltered(&rules.draft, &plan)?;
    let protect = |batch: &RecordBatch| {
        let clear = cloakroom_formats::conform(&batch.project(&[at])?, &rules.layout.schema)?;
        let mut columns = batch.columns().to_vec();
        // The number of the row would tell of hidden ones.
        let unfit = |error: Error| {
            if caller.access.operate().is_some() {
                error
            } else {
                Error::Invalid(format!("a value of {name:?} does not fit the element"))
            }
        };
        columns[at] = Arc::clone(crate::files::protect_once(&plan, &clear).map_err(unfit)?.column(0));
        let batch = RecordBatch::try_new(Arc::clone(&stored), columns)?;
        check.check(&batch).map(|()| batch)
    };
    let change = rewrite_all(job, &rules.draft, table, &new, &protect)?;
    Ok(redefine(change, new, format!("protected the column {name}"), move |state| {
        require_no_copy(state).and_then(|()| rules.changes_for(state))
    }))
}

fn add_key(job: &Job, table: &Arc<Table>, names: &[String]) -> Result<Staged> {
    if !table.primary_key.is_empty() {
        refuse!("{} has a primary key already", table.name);
    }
    let mut new = Table::clone(table);
    names.iter().try_for_each(|name| find(job, table, name).map(drop))?;
    set_key(&mut new, names)?;
    job.caller.services().tables.check_unique(&new, table.files(), &[], &job.caller.state)?;
    Ok(redefine(TableChange::of(table, false), new, format!("added a primary key to {}", table.name), |_| {
        Ok(Vec::new())
    }))
}

fn set_ttl(job: &Job, table: &Arc<Table>, ttl: Option<i64>) -> Result<Staged> {
    if !job.caller.access.is_administrator() {
        return Err(Error::Denied(format!("{} is not an administrator, and only those set a TTL", job.caller.name)));
    } else if table.primary_key.is_empty() {
        refuse!("only a table with a primary key has a TTL; see ALTER TABLE … ADD PRIMARY KEY");
    }
    // Rows that have expired go first, or a longer TTL would bring them back.
    let (change, _) =
        job.caller.services().tables.vacuum(table, &job.caller.state, false, job.caller.now.timestamp_micros())?;
    let change = TableChange { isolation: crate::tables::Isolation::Nothing, ..change };
    Ok(Staged::new(Some(change), format!("set the TTL of {}", table.name), None).and(move |_, table| {
        (table.ttl, table.row_rules_version) = (ttl, table.row_rules_version + 1);
        Ok(Vec::new())
    }))
}

/// Earlier snapshots have other columns, so they cannot be opened anew.
fn redefine(
    change: TableChange,
    new: Table,
    message: String,
    also: impl FnOnce(&Arc<State>) -> Result<Vec<Change>> + Send + 'static,
) -> Staged {
    Staged::new(Some(change), message, None).and(move |state, table| {
        (table.layout, table.dropped, table.blank, table.oldest_version) =
            (new.layout, new.dropped, new.blank, table.version);
        (table.primary_key, table.required, table.cluster_by) = (new.primary_key, new.required, new.cluster_by);
        also(state)
    })
}

fn rewrite_all(
    job: &Job,
    state: &State,
    old: &Arc<Table>,
    new: &Table,
    change: &(dyn Fn(&RecordBatch) -> Result<RecordBatch> + Sync),
) -> Result<TableChange> {
    let tables = &job.caller.services().tables;
    let (opened, writer) = (tables.open(old, state)?, tables.writer(state, new)?);
    let rewrite = |file: usize| {
        job.check()
            .and_then(|()| {
                writer.rewrite(&opened, old.files(), &[file], &|batch, _| change(batch), &|_, rules| Some(rules))
            })
            .transpose()
    };
    let files = (0..old.files().len()).filter_map(rewrite).collect::<Result<_>>()?;
    Ok(TableChange {
        added: writer.finish(files),
        removed: old.files().iter().map(|file| file.path.clone()).collect(),
        ..TableChange::of(old, false)
    })
}

fn find(job: &Job, table: &Table, name: &str) -> Result<usize> {
    let is_system = SystemColumn::named(name).is_some() && !table.primary_key.is_empty();
    match if is_system { None } else { destinations(&job.caller, table, &[name.to_owned()])?.pop() } {
        Some(Destination::Column(at)) => Ok(at),
        _ => refuse!("{name} is a system column, and cannot be altered"),
    }
}

fn require_free(table: &Table, name: &str, except: Option<usize>) -> Result<()> {
    let is_taken =
        |(at, field): (usize, &FieldRef)| Some(at) != except && field.name().to_lowercase() == name.to_lowercase();
    if table.layout.schema.fields().iter().enumerate().any(is_taken) {
        refuse!("the name {name:?} is taken in {}", table.name)
    } else {
        require_ordinary_name(name)
    }
}

fn set_fields(table: &mut Table, change: impl FnOnce(&mut Vec<FieldRef>)) {
    let mut fields = table.layout.schema.fields().to_vec();
    change(&mut fields);
    table.layout.schema = Arc::new(Schema::new(fields));
}

/// By name alone, so it may take a namesake in another table for this column.
fn require_no_view(caller: &Caller, state: &State, table: &Table, column: &str) -> Result<()> {
    for (view, definition) in state.dependents(&table.name).filter_map(|view| Some((view, view.definition.as_ref()?))) {
        let tokens = tokenize(&definition.sql)?;
        let had_it = definition.sources.get(&table.name).is_some_and(|then| then.contains(column));
        if had_it && (words(&tokens).any(|name| name == column.to_lowercase()) || has_star(&*parse_query(tokens)?)) {
            refuse!("{} uses the column {column:?}; drop that first", caller.name_of_view(view));
        }
    }
    Ok(())
}

fn has_star(query: &ast::Query) -> bool {
    struct Stars;
    impl ast::Visitor for Stars {
        type Break = ();

        fn pre_visit_select(&mut self, select: &ast::Select) -> ControlFlow<()> {
            let is_star =
                |item| matches!(item, &ast::SelectItem::Wildcard(_) | &ast::SelectItem::QualifiedWildcard(..));
            if select.projection.is_empty() || select.projection.iter().any(is_star) {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        }
    }
    ast::Visit::visit(query, &mut Stars).is_break()
}

fn is_on(grant: &Grant<Mask>, table: &Table, column: &str) -> bool {
    matches!(&grant.key.scope, Scope::Table { name, path } if *name == table.name && path.first().is_some_and(|first| first == column))
}

fn filters_on(grant: &Grant<Mask>, table: &Table, column: usize, caller: &Arc<Caller>) -> bool {
    let filter = grant.key.row_filter.as_ref().filter(|_| grant.key.scope.is_in_table(&table.name));
    filter.is_some_and(|filter| {
        !RowFilter::compile(&[filter.clone()].into(), table, caller)
            .is_ok_and(|compiled| !compiled.columns.contains(&column))
    })
}

fn shifts_by(grant: &Grant<Mask>, table: &Table, column: &str) -> bool {
    let reaches = grant.key.scope.is_in_table(&table.name)
        || table.layout.protections.iter().any(|leaf| grant.key.scope == Scope::Element(leaf.element.clone()));
    reaches && matches!(&grant.mask, Some(Mask::Shift { by, .. }) if by == column)
}

/// Every word with the old name, but for a function's.
fn rename_in(filter: &str, from: &str, to: &str) -> Result<String> {
    let mut tokens = tokenize(filter)?;
    for at in 0..tokens.len() {
        let is_call =
            tokens[at + 1..].iter().find(|next| !is_space(next)).is_some_and(|next| next.token == Token::LParen);
        if matches!(&tokens[at].token, Token::Word(word) if word.value.to_lowercase() == from.to_lowercase())
            && !is_call
        {
            tokens[at].token = tokenize(&crate::sql::quoted_name(to))?.remove(0).token;
        }
    }
    Ok(spell(&tokens))
}

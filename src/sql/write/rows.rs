//! INSERT, UPDATE, DELETE and MERGE: runs their queries, and turns the results into files.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, UInt32Array, new_null_array};
use arrow::compute::{concat, interleave, take_record_batch};
use arrow::datatypes::UInt64Type;
use cloakroom_formats::Part;
use cloakroom_policies::{Privilege, Rows as Visible};
use futures::TryStreamExt;

use super::assign::{Assignment, Destination, RowCheck, Value, deciding_columns, destinations};
use super::{Job, Staged, Step, rows_in_words};
use crate::caller::Caller;
use crate::catalog::{StoredFile, Table};
use crate::error::{lock, refuse};
use crate::files::{RowPlace, next_part};
use crate::sql::query::{Planned, Resolved};
use crate::sql::scan::reader::place_of;
use crate::sql::scan::row_rules::SystemColumn;
use crate::sql::{Rows, lineage};
use crate::tables::{Isolation, Opened, Overrides, TableChange, Writer};
use crate::{Error, Result};

/// A step that was found to be allowed, and has not started.
pub struct Prepared {
    resolved: Resolved,
    planned: Planned,
    assignments: Vec<Assignment>,
    privilege: Privilege,
}

/// The rows of an UPDATE or a DELETE, as they come.
struct Running {
    rows: Rows,
    unused: Option<RecordBatch>,
    assignments: Vec<Assignment>,
    privilege: Privilege,
}

/// What one step does to one file.
struct Edit {
    /// In ascending order.
    rows: Vec<usize>,
    deletes: bool,
    values: Vec<(Destination, ArrayRef)>,
}

pub fn authorize(caller: &Caller, name: &str, step: &Step) -> Result<()> {
    let sets_only_system_columns =
        step.privilege == Privilege::Update && step.columns.iter().all(|name| SystemColumn::named(name).is_some());
    let table = match caller.state.tables.get(name) {
        Some(table)
            if sets_only_system_columns && caller.access.is_administrator() && !table.primary_key.is_empty() =>
        {
            Arc::clone(table)
        }
        // Someone who can read it may be told why they cannot write to it.
        Some(table) if table.require_writable().is_err() && caller.table(name).is_ok() => Arc::clone(table),
        _ => caller.table_for(step.privilege, name)?,
    };
    table.require_writable()?;
    if step.query.target.is_some() { caller.table(name).map(drop) } else { Ok(()) }
}

pub fn stage(job: &Job, table: &Arc<Table>, steps: &[Step], overwrites: bool, is_blind: bool) -> Result<Staged> {
    let (tables, state) = (&job.caller.services().tables, &job.caller.state);
    let (writer, check, mut change) =
        (tables.writer(state, table)?, RowCheck::new(&job.caller, table)?, TableChange::of(table, false));
    let mut prepared = steps.iter().map(|step| prepare(job, table, &writer, step)).collect::<Result<Vec<_>>>()?;
    if overwrites && sees_every_row(&job.caller, table) {
        prepared.remove(0);
        change.removed = table.files().iter().map(|file| file.path.clone()).collect();
    }
    let writes = |test: &dyn Fn(Destination) -> bool, privilege| {
        prepared
            .iter()
            .filter(|step| step.privilege == privilege)
            .flat_map(|step| &step.assignments)
            .any(|assignment| test(assignment.destination))
    };
    let is_system = |destination| matches!(destination, Destination::System(_));
    let sets_rules = writes(&is_system, Privilege::Update) || writes(&is_system, Privilege::Insert);
    let key = table.key_columns(&table.primary_key)?;
    let changes_keys =
        writes(&|destination| matches!(destination, Destination::Column(at) if key.contains(&at)), Privilege::Update);
    let (inserts, edits): (Vec<_>, Vec<_>) = prepared.into_iter().partition(|step| step.privilege == Privilege::Insert);
    change.isolation = match () {
        _ if is_blind => Isolation::Blind,
        _ if inserts.is_empty() && !changes_keys => Isolation::BeforeAppends,
        _ => Isolation::Nothing,
    };
    let (rewritten, edited) = edit(job, table, &writer, edits, &check, &mut change.removed)?;
    let mut inserted = Vec::new();
    for step in inserts {
        inserted.extend(insert(job, &writer, step, &check)?);
    }
    if overwrites {
        inserted = tables.inherit_rules(&writer, table, inserted, state)?;
    }
    let rows = inserted.iter().map(|file| file.rows).sum::<u64>() + if overwrites { 0 } else { edited };
    let (new, others) = match changes_keys {
        true => ([&rewritten[..], &inserted].concat(), change.files_after()),
        false => (inserted.clone(), [change.files_after(), rewritten.clone()].concat()),
    };
    tables.check_unique(table, &new, &others, state)?;
    change.added = writer.finish([rewritten, inserted].concat());
    let verb = match steps {
        [step] if step.privilege == Privilege::Update => "updated",
        [step] if step.privilege == Privilege::Delete => "deleted",
        _ if steps.iter().all(|step| step.privilege == Privilege::Insert) || overwrites => "inserted",
        _ => "merged",
    };
    let change = Some(change).filter(|change| !change.added.files.is_empty() || !change.removed.is_empty());
    Ok(Staged::new(change, format!("{verb} {}", rows_in_words(rows)), Some(rows)).and(move |_, table| {
        table.row_rules_version += u64::from(sets_rules);
        table.loads.retain(|load| !overwrites || load.is_in_parts());
        Ok(Vec::new())
    }))
}

/// Judged from the policy alone, so that the answer tells nothing of hidden rows.
pub fn sees_every_row(caller: &Caller, table: &Table) -> bool {
    let has_no_filter = caller.access.table(&table.facts()).is_none_or(|access| access.rows == Visible::All);
    caller.access.operate().is_some() || (has_no_filter && table.primary_key.is_empty())
}

fn prepare(job: &Job, table: &Table, writer: &Writer, step: &Step) -> Result<Prepared> {
    let resolved = job.resolve(&step.query)?;
    let destinations =
        if step.privilege == Privilege::Delete { Vec::new() } else { destinations(&job.caller, table, &step.columns)? };
    if step.privilege == Privilege::Update {
        let deciding = deciding_columns(&job.caller, table)?;
        if let Some(&at) = deciding.iter().find(|&&at| destinations.contains(&Destination::Column(at))) {
            let name = table.layout.schema.field(at).name();
            return Err(Error::Denied(format!(
                "the column {name:?} decides what {} is shown of other columns, so they cannot update it",
                job.caller.name
            )));
        }
    }
    Prepared::new(
        job,
        table,
        writer,
        resolved.plan().map(|planned| (resolved, planned))?,
        &destinations,
        step.privilege,
    )
}

impl Prepared {
    pub fn new(
        job: &Job,
        table: &Table,
        writer: &Writer,
        (resolved, planned): (Resolved, Planned),
        destinations: &[Destination],
        privilege: Privilege,
    ) -> Result<Self> {
        let (fields, origins) = (planned.guarded.plan.schema().fields(), lineage::origins(&planned.guarded.plan));
        let first = usize::from(privilege != Privilege::Insert);
        if fields.len() - first != destinations.len() {
            refuse!("there are {} values in a row, for {} columns", fields.len() - first, destinations.len());
        }
        let assign = |(destination, at): (&Destination, usize)| {
            let value = Value { field: &fields[at], marks: &planned.guarded.marks[at], origins: origins[at] };
            Assignment::new(&job.caller, table, &writer.plan, *destination, &value)
        };
        let assignments = destinations.iter().zip(first..).map(assign).collect::<Result<_>>()?;
        Ok(Self { resolved, planned, assignments, privilege })
    }

    fn start(self, job: &Job) -> Result<Running> {
        let Self { resolved, planned, assignments, privilege } = self;
        let holds = job.wait(resolved.hold())?;
        let rows = job.wait(job.caller.request.runner.stream(async move { resolved.start(planned, holds).await }))?;
        Ok(Running { rows, unused: None, assignments, privilege })
    }
}

pub fn insert(job: &Job, writer: &Writer, step: Prepared, check: &RowCheck) -> Result<Vec<StoredFile>> {
    let Running { mut rows, assignments, .. } = step.start(job)?;
    let (schema, assignments, system) = (writer.plan.protected_schema(), &assignments, Mutex::new(Vec::new()));
    let store = &|batch: RecordBatch| {
        let mut columns: Vec<ArrayRef> =
            schema.fields().iter().map(|field| new_null_array(field.data_type(), batch.num_rows())).collect();
        for (assignment, values) in assignments.iter().zip(batch.columns()) {
            if let Destination::Column(at) = assignment.destination {
                columns[at] = assignment.apply(job, &writer.plan, values)?;
            }
        }
        let stored = RecordBatch::try_new(Arc::clone(schema), columns)?;
        check.check(&stored).map(|()| stored)
    };
    let note_system_columns = |batch: &RecordBatch| {
        let values = assignments.iter().map(|assignment| assignment.destination).zip(batch.columns().iter().cloned());
        lock(&system).extend(values.filter(|(destination, _)| matches!(destination, Destination::System(_))));
    };
    let mut batches = std::iter::from_fn(|| job.wait(rows.batches.try_next()).transpose())
        .inspect(|batch| batch.iter().for_each(note_system_columns));
    let mut has_failed = false;
    let parts = std::iter::from_fn(|| {
        let part = (!has_failed)
            .then(|| next_part(&mut batches, |batch| batch))?
            .inspect_err(|_| has_failed = true)
            .transpose()?;
        Some(Box::new(move || Ok(part?.into_iter().map(store).collect::<Result<Vec<_>>>()?)) as Part)
    });
    let (mut files, system, mut first) = (writer.insert(parts)?, std::mem::take(&mut *lock(&system)), 0);
    for file in files.iter_mut().filter(|_| !system.is_empty()) {
        let mut rules = Overrides::none(file).rows(0..file.rows);
        for column in SystemColumn::ALL {
            let pieces: Vec<&dyn Array> = system
                .iter()
                .filter(|(destination, _)| *destination == Destination::System(column))
                .map(|(_, values)| &**values)
                .collect();
            if !pieces.is_empty() {
                column.write(&concat(&pieces)?.slice(first, rules.len()), rules.iter_mut())?;
            }
        }
        (*file, first) = (writer.with_rules(file, &rules)?, first + rules.len());
    }
    Ok(files)
}

/// Goes through the files in order, since each step's rows come in that order. Returns the new entries, and the rows.
fn edit(
    job: &Job,
    table: &Table,
    writer: &Writer,
    steps: Vec<Prepared>,
    check: &RowCheck,
    removed: &mut HashSet<String>,
) -> Result<(Vec<StoredFile>, u64)> {
    let mut steps = steps.into_iter().map(|step| step.start(job)).collect::<Result<Vec<_>>>()?;
    let (mut entries, mut count, mut opened) = (Vec::new(), 0, None);
    while let Some(file) = steps
        .iter_mut()
        .filter_map(|step| step.next_file(job).transpose())
        .collect::<Result<Vec<_>>>()?
        .into_iter()
        .min()
    {
        let edits = steps.iter_mut().map(|step| step.take_file(job, writer, file)).collect::<Result<Vec<_>>>()?;
        let mut rows: Vec<usize> = edits.iter().flat_map(|edit| edit.rows.iter().copied()).collect();
        rows.sort_unstable();
        if rows.windows(2).any(|pair| pair[0] == pair[1]) {
            refuse!("a row of {} is matched more than once, so what should become of it is not clear", table.name);
        }
        count += rows.len() as u64;
        removed.insert(table.files()[file].path.clone());
        let opened = match &opened {
            Some(opened) => opened,
            None => opened.insert(job.caller.services().tables.open(table, &job.caller.state)?),
        };
        entries.extend(rewrite(table, writer, opened, file, &edits, check)?);
    }
    Ok((entries, count))
}

fn rewrite(
    table: &Table,
    writer: &Writer,
    opened: &Opened,
    file: usize,
    edits: &[Edit],
    check: &RowCheck,
) -> Result<Option<StoredFile>> {
    let entry = &table.files()[file];
    let (mut rules, mut is_deleted, mut changes_data) =
        (opened.overrides[file].rows(0..entry.rows), vec![false; entry.rows as usize], false);
    for Edit { rows, deletes, values } in edits.iter().filter(|edit| !edit.rows.is_empty()) {
        rows.iter().for_each(|&row| is_deleted[row] = *deletes);
        changes_data |= *deletes;
        for (destination, values) in values {
            let mut wanted = rows.iter().peekable();
            match destination {
                Destination::System(column) => column.write(
                    values,
                    rules.iter_mut().enumerate().filter_map(|(row, rules)| wanted.next_if_eq(&&row).map(|_| rules)),
                )?,
                Destination::Column(_) => changes_data = true,
            }
        }
    }
    if !changes_data {
        return writer.with_rules(entry, &rules).map(Some);
    }
    let update = |batch: &RecordBatch, place: RowPlace| {
        let (mut columns, mut changed) = (batch.columns().to_vec(), Vec::new());
        for Edit { rows, values, .. } in edits.iter().filter(|edit| !edit.deletes) {
            let here = rows.partition_point(|&row| row < place.row)
                ..rows.partition_point(|&row| row < place.row + batch.num_rows());
            let mut picks: Vec<(usize, usize)> =
                (0..batch.num_rows()).filter(|_| !here.is_empty()).map(|row| (0, row)).collect();
            here.clone().for_each(|at| picks[rows[at] - place.row] = (1, at));
            changed.extend(here.map(|at| (rows[at] - place.row) as u32));
            for (destination, values) in values.iter().filter(|_| !picks.is_empty()) {
                if let Destination::Column(at) = *destination {
                    columns[at] = interleave(&[&columns[at], values], &picks)?;
                }
            }
        }
        let batch = RecordBatch::try_new(batch.schema(), columns)?;
        check.check(&take_record_batch(&batch, &UInt32Array::from(changed))?).map(|()| batch)
    };
    writer.rewrite(opened, table.files(), &[file], &update, &|place, _| {
        (!is_deleted[place.row]).then(|| rules[place.row].clone())
    })
}

impl Running {
    /// The file of the next row.
    fn next_file(&mut self, job: &Job) -> Result<Option<usize>> {
        while self.unused.as_ref().is_none_or(|batch| batch.num_rows() == 0) {
            let Some(batch) = job.wait(self.rows.batches.try_next())? else { return Ok(None) };
            self.unused = Some(batch);
        }
        Ok(self.unused.as_ref().map(|batch| place_of(ids(batch)[0]).file))
    }

    fn take_file(&mut self, job: &Job, writer: &Writer, file: usize) -> Result<Edit> {
        let (mut rows, mut pieces) = (Vec::new(), vec![Vec::new(); self.assignments.len()]);
        while self.next_file(job)? == Some(file)
            && let Some(batch) = self.unused.take()
        {
            let own = batch.slice(0, ids(&batch).partition_point(|&id| place_of(id).file == file));
            self.unused = Some(batch.slice(own.num_rows(), batch.num_rows() - own.num_rows()));
            rows.extend(ids(&own).iter().map(|&id| place_of(id).row));
            for ((assignment, values), pieces) in self.assignments.iter().zip(&own.columns()[1..]).zip(&mut pieces) {
                pieces.push(assignment.apply(job, &writer.plan, values)?);
            }
        }
        let deletes = self.privilege == Privilege::Delete;
        // A row that a DELETE matches twice is simply deleted.
        rows.dedup_by(|next, last| deletes && next == last);
        let joined = |(assignment, pieces): (&Assignment, Vec<ArrayRef>)| {
            Ok((assignment.destination, concat(&pieces.iter().map(AsRef::as_ref).collect::<Vec<_>>())?))
        };
        let values =
            self.assignments.iter().zip(pieces).filter(|_| !rows.is_empty()).map(joined).collect::<Result<_>>()?;
        Ok(Edit { rows, deletes, values })
    }
}

fn ids(batch: &RecordBatch) -> &[u64] {
    batch.column(0).as_primitive::<UInt64Type>().values()
}

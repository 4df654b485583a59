//! What may go from a query's column into a table's, and how it gets there.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, Field, Schema};
use cloakroom_formats::conform;
use cloakroom_policies::{ColumnAccess, Privilege, Rows, View};
use cloakroom_tokens::{ColumnPlan, Mask, Step, cast_exactly, leaf_values, leaves};

use super::Job;
use crate::caller::Caller;
use crate::catalog::{Protection, State, Table};
use crate::error::refuse;
use crate::files::protect_once;
use crate::names::Paths;
use crate::sql::Direction;
use crate::sql::guard::{Mark, Marks, Seen};
use crate::sql::lineage::Origins;
use crate::sql::mend::literals::FLOAT_DIGITS;
use crate::sql::scan::row_filter::RowFilter;
use crate::sql::scan::row_rules::SystemColumn;
use crate::subjects::Erased;
use crate::{Error, Result};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Destination {
    Column(usize),
    System(SystemColumn),
}

/// A way into a destination that was found to be allowed.
pub struct Assignment {
    pub destination: Destination,
    /// For a protected column that is copied: its leaves that come as clear values. `None` if all of it is new.
    clear_leaves: Option<Vec<Step>>,
}

/// A column of a query's result.
pub struct Value<'a> {
    pub field: &'a Field,
    pub marks: &'a Marks,
    pub origins: Origins,
}

/// Rows that a writer adds or changes must be rows that they can then see, and no erased person's.
pub struct RowCheck {
    filter: Option<RowFilter>,
    plan: ColumnPlan,
    erased: Erased,
}

impl Destination {
    pub fn clear_type(self, table: &Table) -> DataType {
        match self {
            Self::Column(at) => table.layout.schema.field(at).data_type().clone(),
            Self::System(column) => column.field().data_type().clone(),
        }
    }
}

/// With no names, every column that exists for the caller.
pub fn destinations(caller: &Caller, table: &Table, names: &[String]) -> Result<Vec<Destination>> {
    let (schema, hidden) = (&table.layout.schema, caller.access.hidden_columns(&table.name));
    let visible: Vec<usize> =
        (0..schema.fields().len()).filter(|&at| !hidden.contains(schema.field(at).name())).collect();
    let (paths, mut found) = (Paths::of(&schema.project(&visible)?), Vec::new());
    for name in names {
        let destination = match SystemColumn::named(name)
            .filter(|_| caller.access.is_administrator() && schema.column_with_name(name).is_none())
        {
            Some(_) if table.primary_key.is_empty() => {
                refuse!("only a table with a primary key has {name}; see ALTER TABLE … ADD PRIMARY KEY")
            }
            Some(column) => Destination::System(column),
            None => Destination::Column(schema.index_of(&paths.resolve_parts(std::slice::from_ref(name))?.concat())?),
        };
        if found.contains(&destination) {
            refuse!("the column {name:?} is named twice")
        } else {
            found.push(destination)
        }
    }
    Ok(if names.is_empty() { visible.into_iter().map(Destination::Column).collect() } else { found })
}

impl Assignment {
    pub fn new(
        caller: &Arc<Caller>,
        table: &Table,
        plan: &ColumnPlan,
        destination: Destination,
        value: &Value,
    ) -> Result<Self> {
        let name = match destination {
            Destination::Column(at) => table.layout.schema.field(at).name().as_str(),
            Destination::System(column) => column.name(),
        };
        let steps: Vec<&Step> = plan.steps().iter().filter(|step| step.leaf.path[0] == name).collect();
        require_unshifted(caller, table, name)?;
        let clear_leaves =
            Self::decide(caller, table, &steps, value).map_err(|error| error.at(format!("the column {name:?}")))?;
        Ok(Self { destination, clear_leaves })
    }

    /// The values as they are stored. New ones count against the caller's quota.
    pub fn apply(&self, job: &Job, plan: &ColumnPlan, values: &ArrayRef) -> Result<ArrayRef> {
        let Destination::Column(at) = self.destination else { return Ok(Arc::clone(values)) };
        let (clear, stored) = (plan.clear_schema().field(at), Arc::new(plan.protected_schema().project(&[at])?));
        let Some(clear_leaves) = &self.clear_leaves else {
            let values = convert(values, clear)?;
            for step in plan.steps().iter().filter(|step| step.leaf.path[0] == *clear.name()) {
                let leaves = leaf_values(clear, &values, &step.leaf.path[1..])?;
                job.wait(job.caller.spend(
                    Privilege::Tokenize,
                    step.element.name(),
                    (leaves.len() - leaves.logical_null_count()) as u64,
                ))?;
            }
            return Ok(Arc::clone(
                protect_once(plan, &RecordBatch::try_from_iter_with_nullable([(clear.name(), values, true)])?)?
                    .column(0),
            ));
        };
        let start = (Field::new(clear.name(), values.data_type().clone(), true), Arc::clone(values));
        let (_, tokens) = clear_leaves.iter().try_fold(start, |(field, values), step| step.protect(&field, &values))?;
        Ok(Arc::clone(conform(&RecordBatch::try_from_iter([(clear.name(), tokens)])?, &stored)?.column(0)))
    }

    fn decide(
        caller: &Arc<Caller>,
        table: &Table,
        steps: &[&Step],
        Value { field, marks, origins }: &Value,
    ) -> Result<Option<Vec<Step>>> {
        let is_token = |mark: &Mark| matches!(mark.seen, Seen::Token | Seen::OpenToken);
        let column = steps.first().and_then(|step| table.layout.schema.field_with_name(&step.leaf.path[0]).ok());
        let paths = |field: &Field| {
            leaves(&Schema::new(vec![field.clone()]))
                .into_iter()
                .map(|leaf| (leaf.path[1..].to_vec(), leaf.repeated))
                .collect::<Vec<_>>()
        };
        let mark_of = |step: &&Step| {
            marks.iter().find(|mark| {
                mark.path == step.leaf.path[1..]
                    && Arc::ptr_eq(&mark.element, &step.element)
                    && mark.source.as_ref() == Some(step.leaf.field.data_type())
            })
        };
        let copied =
            steps.iter().map(mark_of).collect::<Option<Vec<_>>>().filter(|copied| {
                copied.len() == marks.len() && column.is_some_and(|column| paths(column) == paths(field))
            });
        match (column, copied) {
            _ if origins.mask || marks.iter().any(|mark| matches!(mark.seen, Seen::Masked | Seen::Blurred)) => {
                refuse!("its values are masks, or are computed from masks, and those are never stored")
            }
            (_, Some(copied)) => {
                steps
                    .iter()
                    .zip(&copied)
                    .filter(|(_, mark)| is_token(mark))
                    .try_for_each(|(step, mark)| check_token_copy(caller, table, step, mark))?;
                Ok(Some(
                    steps
                        .iter()
                        .zip(copied)
                        .filter(|(_, mark)| !is_token(mark))
                        .map(|(step, _)| Step::clone(step))
                        .collect(),
                ))
            }
            _ if origins.clear && column.is_none_or(|column| paths(column).len() > steps.len()) => {
                refuse!(
                    "its values come from a revealed column, and would be stored unprotected; give it PROTECTED WITH in CREATE TABLE, and INSERT them"
                )
            }
            (None, _) if marks.iter().any(|mark| mark.seen == Seen::Token) => refuse!(
                "it is not protected, so tokens would pass for values there; write token(column) if that is meant"
            ),
            (Some(_), _) if origins.token => {
                refuse!(
                    "its values are tokens, or are computed from tokens, and those are never tokenized again; write clear values, or copy a column of the same element and type"
                )
            }
            _ => steps
                .iter()
                .try_for_each(|step| caller.converter(Direction::Tokenize, step.element.name()).map(drop))
                .map(|()| None),
        }
    }
}

/// Otherwise a writer could carry a token to where they may reveal it, look it up, or try a row filter on it.
fn check_token_copy(caller: &Caller, table: &Table, step: &Step, mark: &Mark) -> Result<()> {
    let at = table.layout.protections.iter().position(|leaf| leaf.path == step.leaf.path);
    let shows_no_more = |(access, at): (cloakroom_policies::TableAccess<_>, usize)| {
        let is_token = matches!(access.columns[at].view, View::Token | View::Revealed { mask: Some(Mask::Token), .. });
        is_token && access.rows == Rows::All && (mark.lookup || !access.columns[at].lookup)
    };
    match caller.access.through_view(&table.facts()).zip(at).is_some_and(shows_no_more) {
        true => Ok(()),
        false => Err(Error::Denied(format!(
            "{} sees only tokens of these values, and could learn more of them here",
            caller.name
        ))),
    }
}

/// Whoever sees a date of their own choice shifted has the offset, and with it the person's other dates.
pub fn require_unshifted(caller: &Caller, table: &Table, column: &str) -> Result<()> {
    let views = caller.access.through_view(&table.facts()).into_iter().flat_map(|access| access.columns);
    let is_shifted = |(leaf, access): (&Protection, ColumnAccess<Mask>)| {
        leaf.path[0] == column && matches!(access.view, View::Revealed { mask: Some(Mask::Shift { .. }), .. })
    };
    match table.layout.protections.iter().zip(views).any(is_shifted) {
        true => Err(Error::Denied(format!(
            "{} sees the column {column:?} shifted, so they cannot write to it",
            caller.name
        ))),
        false => Ok(()),
    }
}

/// The columns whose change could show the caller more: those that decide where they see values or how a date is
/// shifted, and those that their row filter weighs against a value that they cannot see.
pub fn deciding_columns(caller: &Arc<Caller>, table: &Table) -> Result<BTreeSet<usize>> {
    let (mut columns, access) = (BTreeSet::new(), caller.table(&table.name)?.1);
    let is_unseen = |at: &usize| {
        let name = table.layout.schema.field(*at).name();
        let mut leaves = table.layout.protections.iter().zip(&access.columns).filter(|(leaf, _)| leaf.path[0] == *name);
        access.hidden.contains(name)
            || leaves.any(|(_, leaf)| !matches!(leaf.view, View::Revealed { mask: None, rows: Rows::All, .. }))
    };
    if let Some(filter) = RowFilter::of(&access.rows, table, caller)?
        .filter(|filter| filter.columns.len() > 1 && filter.columns.iter().any(is_unseen))
    {
        columns.extend(filter.columns);
    }
    for column in access.columns {
        let View::Revealed { mask, rows, .. } = column.view else { continue };
        columns.extend(RowFilter::of(&rows, table, caller)?.into_iter().flat_map(|filter| filter.columns));
        if let Some(Mask::Shift { by, .. }) = mask {
            columns.extend(table.layout.schema.index_of(&by).ok());
        }
    }
    Ok(columns)
}

impl RowCheck {
    pub fn new(caller: &Arc<Caller>, table: &Table) -> Result<Self> {
        let rows = caller.access.table(&table.facts()).map_or(Rows::All, |access| access.rows);
        Ok(Self {
            filter: RowFilter::of(&rows, table, caller)?,
            ..Self::unfiltered(&caller.state, &caller.state.plan(&table.layout)?)?
        })
    }

    /// For a table that is being made, or made anew.
    pub fn unfiltered(state: &State, plan: &ColumnPlan) -> Result<Self> {
        Ok(Self { filter: None, plan: plan.clone(), erased: Erased::new(state, plan)? })
    }

    /// `stored` has every column.
    pub fn check(&self, stored: &RecordBatch) -> Result<()> {
        match self.erased.rows(stored)? {
            Some(_) => refuse!("a row has the value of someone who was erased, and cannot be stored"),
            None => self.check_filter(stored),
        }
    }

    /// For a load, which goes on without the rows of erased people.
    pub fn admit(&self, stored: RecordBatch) -> Result<RecordBatch> {
        self.check_filter(&stored).and_then(|()| self.erased.leave_out(stored))
    }

    fn check_filter(&self, stored: &RecordBatch) -> Result<()> {
        let Self { filter: Some(filter), plan, .. } = self else { return Ok(()) };
        match filter.passes(&plan.reveal(&stored.project(&filter.columns)?)?)?.false_count() {
            0 => Ok(()),
            _ => Err(Error::Denied("a row would be outside the writer's own row filter".into())),
        }
    }
}

/// SQL's cast for storing, except that a fraction is never cut off. The engine's messages would quote the value.
fn convert(values: &ArrayRef, column: &Field) -> Result<ArrayRef> {
    let (from, to) = (values.data_type(), column.data_type());
    let cast = |values: &ArrayRef, to: &DataType| {
        cast_with_options(values, to, &CastOptions { safe: false, ..Default::default() }).ok()
    };
    let converted = match () {
        _ if from.is_null() => Some(arrow::array::new_null_array(to, values.len())),
        _ if from.is_numeric() && to.is_integer() => cast_exactly(values, to).ok(),
        // A number is no date, though the engine would take it for a count of days.
        _ if from.is_numeric() && to.is_temporal() || from.is_temporal() && to.is_numeric() => None,
        // Through its digits, since scaling a float can be off in the last place.
        _ if from.is_decimal() && to.is_floating() || from.is_floating() && to.is_decimal() => {
            let converted = cast(values, &DataType::Utf8).and_then(|text| cast(&text, to));
            let has_noise = |text: &str| text.replace(['-', '.'], "").trim_matches('0').len() > FLOAT_DIGITS;
            let texts =
                converted.as_ref().filter(|_| to.is_decimal()).and_then(|decimals| cast(decimals, &DataType::Utf8));
            if texts.is_some_and(|texts| texts.as_string::<i32>().iter().flatten().any(has_noise)) {
                refuse!(
                    "the column {:?}: a float is exact to only {FLOAT_DIGITS} digits; CAST the numbers to DECIMAL before computing",
                    column.name()
                );
            }
            converted
        }
        _ => cast(values, to),
    };
    converted.ok_or_else(|| {
        Error::Invalid(format!("the column {:?}: a value of type {from} does not fit its type, {to}", column.name()))
    })
}

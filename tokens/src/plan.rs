use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions};
use arrow::datatypes::{Field, Schema, SchemaRef};

use crate::leaves::{Leaf, change_leaf, leaves};
use crate::{Element, Error, Result};

/// Which leaves of a schema are tokenized, and by what. It applies that to batches, or inverts it.
#[derive(Clone, Debug)]
pub struct ColumnPlan {
    clear: SchemaRef,
    protected: SchemaRef,
    steps: Vec<Step>,
}

#[derive(Clone, Debug)]
pub struct Step {
    pub leaf: Leaf,
    pub element: Arc<Element>,
}

impl ColumnPlan {
    /// Fails if a path names no leaf of `clear`, or if its element does not take the leaf's type.
    pub fn new(clear: SchemaRef, elements: impl IntoIterator<Item = (Vec<String>, Arc<Element>)>) -> Result<Self> {
        let mut by_path = HashMap::new();
        for leaf in leaves(&clear) {
            // Only the first of two namesakes would be protected.
            if let Some(twin) = by_path.insert(leaf.path.clone(), leaf) {
                return Err(Error::Options("two columns have this name".into()).in_column(twin.name()));
            }
        }
        let step = |(path, element): (Vec<String>, Arc<Element>)| match by_path.remove(&path) {
            Some(leaf) => Ok(Step { leaf, element }),
            None => Err(Error::Options("there is no such column".into()).in_column(path.join("."))),
        };
        let steps = elements.into_iter().map(step).collect::<Result<_>>()?;
        let mut plan = Self { protected: Arc::clone(&clear), clear, steps };
        plan.protected = plan.protect(&RecordBatch::new_empty(Arc::clone(&plan.clear)))?.schema();
        Ok(plan)
    }

    pub fn clear_schema(&self) -> &SchemaRef {
        &self.clear
    }

    pub fn protected_schema(&self) -> &SchemaRef {
        &self.protected
    }

    pub fn steps(&self) -> &[Step] {
        &self.steps
    }

    /// Tokenizes a batch of any of the schema's columns.
    pub fn protect(&self, batch: &RecordBatch) -> Result<RecordBatch> {
        self.apply(batch, Step::protect)
    }

    /// Inverts `protect`. One-way tokens stay as they are.
    pub fn reveal(&self, batch: &RecordBatch) -> Result<RecordBatch> {
        self.apply(batch, |step, field, tokens| match step.element.scheme().is_reversible() {
            true => step.reveal(field, tokens),
            false => Ok((field.clone(), Arc::clone(tokens))),
        })
    }

    /// Turns tokens of `other`, a plan with the same leaves under other keys, into this one's.
    pub fn retokenize(&self, other: &Self, batch: &RecordBatch) -> Result<RecordBatch> {
        self.apply(batch, |step, field, tokens| {
            let is_other = |old: &&Step| {
                old.leaf.path == step.leaf.path && old.element.key_version() != step.element.key_version()
            };
            let Some(old) = other.steps.iter().find(is_other) else { return Ok((field.clone(), Arc::clone(tokens))) };
            step.change(field, tokens, |leaf, tokens| {
                Ok((leaf.clone(), step.element.protect(&old.element.reveal(tokens, step.leaf.field.data_type())?)?))
            })
        })
    }

    fn apply(
        &self,
        batch: &RecordBatch,
        change: impl Fn(&Step, &Field, &ArrayRef) -> Result<(Field, ArrayRef)>,
    ) -> Result<RecordBatch> {
        let schema = batch.schema();
        let (mut fields, mut columns) = (schema.fields().to_vec(), batch.columns().to_vec());
        let places: HashMap<&String, usize> = schema.fields().iter().map(|field| field.name()).zip(0..).collect();
        for step in &self.steps {
            if let Some(&at) = places.get(&step.leaf.path[0]) {
                let (field, column) = change(step, &fields[at], &columns[at])?;
                (fields[at], columns[at]) = (field.into(), column);
            }
        }
        let rows = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
        Ok(RecordBatch::try_new_with_options(Arc::new(Schema::new(fields)), columns, &rows)?)
    }
}

impl Step {
    /// Takes and gives the whole column that the leaf is in, as do `reveal` and `change`.
    pub fn protect(&self, field: &Field, column: &ArrayRef) -> Result<(Field, ArrayRef)> {
        self.change(field, column, |leaf, values| {
            let tokens = self.element.protect(values)?;
            // The metadata describes the clear values, as a UUID's logical type does.
            let nullable = leaf.is_nullable() || leaf.data_type().is_null();
            Ok((Field::new(leaf.name(), tokens.data_type().clone(), nullable), tokens))
        })
    }

    pub fn reveal(&self, field: &Field, column: &ArrayRef) -> Result<(Field, ArrayRef)> {
        self.change(field, column, |leaf, tokens| {
            let source = self.leaf.field.as_ref().clone().with_name(leaf.name()).with_nullable(leaf.is_nullable());
            Ok((source, self.element.reveal(tokens, self.leaf.field.data_type())?))
        })
    }

    pub(crate) fn change(
        &self,
        field: &Field,
        column: &ArrayRef,
        change: impl Fn(&Field, &ArrayRef) -> Result<(Field, ArrayRef)>,
    ) -> Result<(Field, ArrayRef)> {
        change_leaf(field, column, &self.leaf.path[1..], &change).map_err(|error| error.in_column(self.leaf.name()))
    }
}

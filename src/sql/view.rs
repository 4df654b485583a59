//! A table as one caller sees it: the barrier, and above it the expressions that reveal and mask.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use arrow::array::{ArrayRef, AsArray, Int32Array, new_empty_array};
use arrow::datatypes::{DataType, Field, Schema};
use chrono::NaiveDate;
use cloakroom_policies::{ColumnAccess, MayReveal, Rows, View};
use cloakroom_tokens::{ColumnPlan, Mask, MaskInputs, Step, leaf_values};
use datafusion::catalog::TableProvider;
use datafusion::common::{self, Column, TableReference};
use datafusion::datasource::{ViewTable, provider_as_source};
use datafusion::logical_expr::{Expr, LogicalPlanBuilder};
use sha2::{Digest, Sha256};

use super::functions::{Function, Role};
use super::guard::{Mark, Marks, Seen};
use super::materialized;
use super::parts::Part;
use super::scan::barrier::{Barrier, Output, Policy, Supply};
use super::scan::row_filter::RowFilter;
use super::scan::row_rules::SystemColumn;
use super::source::reach;
use super::text::spelling::Spellings;
use crate::caller::Caller;
use crate::catalog::Table;
use crate::subjects::Witness;
use crate::{Error, Result};

pub struct TableView {
    pub table: Arc<Table>,
    plan: ColumnPlan,
    /// The caller and the owners of the views on the way, each with the rows that they may see.
    readers: Vec<(Arc<Caller>, Rows)>,
    pub columns: Vec<ColumnView>,
    /// Whether it has `_acl` and `_expires`.
    pub has_system_columns: bool,
    /// The name of a column that says where each row is stored, for a write.
    pub row_column: Option<String>,
    /// Differs whenever what the caller may see of the table does.
    pub fingerprint: [u8; 32],
}

/// A column that exists for the caller.
pub struct ColumnView {
    /// Its place in the table.
    pub index: usize,
    /// As stored, with tokens.
    pub stored: Field,
    pub leaves: Vec<LeafView>,
    /// In a view: it can be named, so that the view can be planned, but never read.
    is_forbidden: bool,
}

#[derive(Clone)]
pub struct LeafView {
    pub step: Step,
    pub lookup: bool,
    /// `None` where the caller sees the token.
    pub revealed: Option<Revealed>,
}

#[derive(Clone)]
pub struct Revealed {
    pub mask: Option<Mask>,
    pub rows: Rows,
    /// In a preview: the other user, and the rows on which they are shown it.
    previewed: Option<(Arc<Caller>, Rows)>,
    _proof: MayReveal,
}

impl TableView {
    pub fn new(caller: &Arc<Caller>, name: &str) -> Result<Self> {
        Self::through(caller, &[], name)
    }

    /// `owners` are those of the views that lead to the table, the innermost last.
    pub fn through(caller: &Arc<Caller>, owners: &[Arc<Caller>], name: &str) -> Result<Self> {
        let (table, mut accesses) = reach(caller, owners, name)?;
        materialized::check_reading(&table, std::iter::once(caller).chain(owners))?;
        let described = format!(
            "{:?}",
            (&accesses, &table.id, table.layout.digest()?, table.row_rules_version, caller.row_context(&table))
        );
        let fingerprint = Sha256::digest(described).into();
        let readers = std::iter::once(caller)
            .chain(owners)
            .cloned()
            .zip(accesses.iter().map(|access| access.rows.clone()))
            .collect();
        // A column that is hidden from the view's own owner is not there at all, so that `*` means what it did to them.
        let hidden = accesses.last().map(|access| access.hidden.clone()).unwrap_or_default();
        let forbidden: BTreeSet<String> = accesses.iter().flat_map(|access| access.hidden.clone()).collect();
        let decisions = accesses.swap_remove(0).columns;
        let plan = caller.state.plan(&table.layout)?;
        let mut leaves: HashMap<String, Vec<LeafView>> = HashMap::new();
        for (step, ColumnAccess { view, lookup }) in plan.steps().iter().zip(decisions) {
            let revealed = match view {
                // A grant on a whole table or element may reach a leaf that it does not fit.
                View::Revealed { mask: None, .. } if !step.element.scheme().is_reversible() => None,
                View::Revealed { mask: Some(mask), rows, proof } if !fits(&mask, step, &table) => {
                    Some(Revealed { mask: Some(Mask::Redact), rows, previewed: None, _proof: proof })
                }
                View::Revealed { mask, rows, proof } => Some(Revealed { mask, rows, previewed: None, _proof: proof }),
                View::Token => None,
            };
            leaves.entry(step.leaf.path[0].clone()).or_default().push(LeafView {
                step: step.clone(),
                lookup,
                revealed,
            });
        }
        let column = |(index, field): (usize, &Arc<Field>)| ColumnView {
            index,
            stored: Field::new(field.name(), field.data_type().clone(), true).with_metadata(extension_of(field)),
            leaves: leaves.remove(field.name()).unwrap_or_default(),
            is_forbidden: forbidden.contains(field.name()),
        };
        let columns = plan
            .protected_schema()
            .fields()
            .iter()
            .enumerate()
            .filter(|(_, field)| !hidden.contains(field.name()))
            .map(column)
            .collect();
        Ok(Self { table, plan, readers, columns, has_system_columns: false, row_column: None, fingerprint })
    }

    /// For a preview: only the rows and columns that `user` may see too, each in the weaker of the two forms.
    pub fn narrow_to(&mut self, user: &Arc<Caller>) -> Result<()> {
        let Self { readers, columns, .. } = Self::new(user, &self.table.name)?;
        let theirs: HashMap<usize, ColumnView> = columns.into_iter().map(|column| (column.index, column)).collect();
        self.readers.extend(readers);
        self.columns.retain(|column| theirs.contains_key(&column.index));
        for (own, other) in
            self.columns.iter_mut().flat_map(|column| column.leaves.iter_mut().zip(&theirs[&column.index].leaves))
        {
            let Some(revealed) = &mut own.revealed else { continue };
            let mask = other.revealed.as_ref().map_or(Some(Mask::Token), |other| other.mask.clone());
            revealed.mask = match (revealed.mask.take(), mask) {
                (Some(own), Some(other)) if own != other => Some(Mask::Redact),
                (own, other) => own.or(other),
            };
            revealed.previewed = other.revealed.as_ref().map(|other| (Arc::clone(user), other.rows.clone()));
        }
        Ok(())
    }

    pub fn stored_schema(&self) -> Schema {
        Schema::new(self.columns.iter().map(|column| column.stored.clone()).collect::<Vec<_>>())
    }

    pub fn shown_schema(&self) -> Result<Schema> {
        let field = |column: &ColumnView| Ok(column.stored.clone().with_data_type(column.shown_type()?));
        Ok(Schema::new(self.columns.iter().map(field).collect::<Result<Vec<_>>>()?))
    }

    /// Whether rows could be hidden, whatever the table holds now.
    pub fn hides_rows(&self) -> bool {
        self.readers.iter().any(|(_, rows)| *rows != Rows::All) || !self.table.primary_key.is_empty()
    }

    pub fn forbids_columns(&self) -> bool {
        self.columns.iter().any(|column| column.is_forbidden)
    }

    pub fn reveals(&self) -> bool {
        self.columns.iter().any(ColumnView::is_changed)
    }

    pub fn provider(
        &self,
        caller: &Arc<Caller>,
        spellings: &Spellings,
        part: Option<&Part>,
    ) -> common::Result<Arc<dyn TableProvider>> {
        let (mut outputs, mut shown) = (Vec::new(), Vec::new());
        for column in &self.columns {
            let name = spellings.of(column.stored.name());
            // Under a name of its own, the optimizer can never take the stored column for the shown one.
            let stored = if column.is_changed() { format!("{name}\u{1}stored") } else { name.clone() };
            let mut arguments = vec![Expr::Column(Column::new_unqualified(&stored))];
            let revealed = || column.leaves.iter().filter_map(|leaf| leaf.revealed.as_ref());
            let previewed =
                revealed().filter_map(|revealed| revealed.previewed.as_ref().map(|(user, rows)| (user, rows)));
            let limits = revealed().map(|revealed| (caller, &revealed.rows)).chain(previewed);
            let limits = limits
                .filter_map(|(reader, rows)| RowFilter::of(rows, &self.table, reader).transpose())
                .collect::<Result<_>>()?;
            let as_text_view = column.leaves.is_empty() && column.stored.data_type() == &DataType::Utf8;
            let data_type = if as_text_view { DataType::Utf8View } else { column.stored.data_type().clone() };
            outputs.push(Output {
                field: Field::new(&stored, data_type, true).with_metadata(column.stored.metadata().clone()),
                supply: Supply::Stored { column: column.index, limits },
                is_forbidden: column.is_forbidden,
                marks: column.marks(false),
                is_revealed: column.leaves.iter().any(LeafView::shows_value),
            });
            for revealed in revealed() {
                if let Some(Mask::Shift { days, by }) = &revealed.mask {
                    let field = Field::new(format!("{name}\u{1}offset {}", arguments.len()), DataType::Int32, true);
                    arguments.push(Expr::Column(Column::new_unqualified(field.name())));
                    let column = self.table.layout.schema.index_of(by)?;
                    outputs.push(Output::extra(field, Supply::ShiftOffsets { column, days: *days }));
                }
            }
            shown.push(if column.is_changed() {
                column.show(arguments, caller)?.alias(name)
            } else {
                arguments.swap_remove(0)
            });
        }
        let system = SystemColumn::ALL
            .into_iter()
            .filter(|_| self.has_system_columns)
            .map(|column| (column.field().with_name(spellings.of(column.name())), Supply::System(column)));
        for (field, supply) in
            system.chain(self.row_column.iter().map(|name| (Field::new(name, DataType::UInt64, true), Supply::RowId)))
        {
            shown.push(Expr::Column(Column::new_unqualified(field.name())));
            outputs.push(Output::extra(field, supply));
        }
        let policy = Policy {
            table: Arc::clone(&self.table),
            caller: Arc::clone(caller),
            plan: self.plan.clone(),
            filters: self
                .readers
                .iter()
                .filter_map(|(reader, rows)| RowFilter::of(rows, &self.table, reader).transpose())
                .collect::<Result<_>>()?,
            acl_holders: self
                .readers
                .iter()
                .filter(|_| !self.has_system_columns)
                .map(|(reader, _)| Arc::clone(reader))
                .collect(),
            hides_rows: self.hides_rows(),
            outputs,
        };
        let barrier = Arc::new(Barrier::new(policy, part));
        if !self.reveals() {
            return Ok(barrier);
        }
        let scan = LogicalPlanBuilder::scan(
            TableReference::bare(self.table.name.as_str()),
            provider_as_source(barrier),
            None,
        )?;
        Ok(Arc::new(ViewTable::new(scan.project(shown)?.build()?, None)))
    }
}

impl LeafView {
    fn shows_value(&self) -> bool {
        self.revealed.as_ref().is_some_and(|revealed| revealed.mask != Some(Mask::Token))
    }
}

impl ColumnView {
    pub fn shown_type(&self) -> Result<DataType> {
        let offsets = vec![new_empty_array(&DataType::Int32); self.leaves.len()];
        let arguments = [&[new_empty_array(self.stored.data_type())], &offsets[..]].concat();
        Ok(show(&self.leaves, &self.stored, &arguments, NaiveDate::default())?.data_type().clone())
    }

    fn is_changed(&self) -> bool {
        self.leaves.iter().any(|leaf| leaf.revealed.is_some())
    }

    fn show(&self, arguments: Vec<Expr>, caller: &Caller) -> Result<Expr> {
        let is_masked =
            self.leaves.iter().any(|leaf| leaf.revealed.as_ref().is_some_and(|revealed| revealed.mask.is_some()));
        let (leaves, stored) = (self.leaves.clone(), self.stored.clone());
        let (today, count) = (caller.now.date_naive(), Arc::clone(&caller.values_revealed));
        let is_blank = |leaf: &&LeafView| {
            leaf.revealed.as_ref().is_some_and(|revealed| matches!(revealed.mask, Some(Mask::Null | Mask::Redact)))
        };
        let reversed = leaves.iter().filter(|leaf| leaf.shows_value() && !is_blank(leaf)).map(|leaf| &leaf.step);
        let witness = Witness::new(&caller.state, reversed, &caller.request.activity)?;
        let body = move |arguments: &[ArrayRef], _| {
            witness.note(&stored, &arguments[0])?;
            for leaf in leaves.iter().filter(|leaf| leaf.shows_value()) {
                let tokens = leaf_values(&stored, &arguments[0], &leaf.step.leaf.path[1..])?;
                count.fetch_add((tokens.len() - tokens.logical_null_count()) as u64, Ordering::Relaxed);
            }
            show(&leaves, &stored, arguments, today)
        };
        let function = Function::pure(
            if is_masked { "mask" } else { "reveal" },
            Role::Show(self.marks(true)),
            arguments.len(),
            self.shown_type()?,
            body,
        );
        Ok(function.call(arguments))
    }

    /// What the guard must know of the column, as stored or as shown.
    fn marks(&self, as_shown: bool) -> Marks {
        let mark = |leaf: &LeafView| {
            let seen = match leaf.revealed.as_ref().filter(|_| as_shown).map(|revealed| &revealed.mask) {
                None => Seen::Token,
                Some(None) => Seen::Clear,
                Some(Some(Mask::Token)) => Seen::OpenToken,
                Some(Some(mask)) if mask.identifies() => Seen::Masked,
                Some(Some(_)) => Seen::Blurred,
            };
            Mark {
                path: leaf.step.leaf.path[1..].to_vec(),
                element: Arc::clone(&leaf.step.element),
                seen,
                source: Some(leaf.step.leaf.field.data_type().clone()),
                lookup: leaf.lookup,
                has_twin: false,
            }
        };
        self.leaves.iter().map(mark).collect()
    }
}

/// `arguments` are the stored column, then the offsets of each leaf that is shifted.
fn show(leaves: &[LeafView], stored: &Field, arguments: &[ArrayRef], today: NaiveDate) -> Result<ArrayRef> {
    let mut offsets = arguments[1..].iter();
    let mut shown = (stored.clone(), Arc::clone(&arguments[0]));
    for (step, revealed) in leaves.iter().filter_map(|leaf| Some((&leaf.step, leaf.revealed.as_ref()?))) {
        shown = match &revealed.mask {
            None => step.reveal(&shown.0, &shown.1)?,
            Some(mask) => {
                let offsets = matches!(mask, Mask::Shift { .. }).then(|| offsets.next()?.as_primitive_opt()).flatten();
                mask.apply(step, &shown.0, &shown.1, &MaskInputs { today, offsets })?
            }
        };
    }
    Ok(shown.1)
}

/// What tells a client that sixteen bytes are a UUID, for instance.
fn extension_of(field: &Field) -> HashMap<String, String> {
    field.metadata().clone().into_iter().filter(|(key, _)| key.starts_with("ARROW:extension:")).collect()
}

fn fits(mask: &Mask, step: &Step, table: &Table) -> bool {
    check_mask(mask, step, table).is_ok()
}

/// Why a mask cannot be put on a leaf, if it cannot.
pub fn check_mask(mask: &Mask, step: &Step, table: &Table) -> Result<()> {
    if let Mask::Shift { by, .. } = mask {
        let is_plain =
            table.layout.schema.column_with_name(by).is_some_and(|(_, field)| !field.data_type().is_nested());
        if !is_plain {
            return Err(Error::Invalid(format!("{} has no plain column {by:?} to shift by", table.name)));
        }
    }
    let column = table.layout.schema.field_with_name(&step.leaf.path[0])?;
    let (field, tokens) = step.protect(column, &new_empty_array(column.data_type()))?;
    let inputs = MaskInputs { today: NaiveDate::default(), offsets: Some(&Int32Array::from(Vec::<i32>::new())) };
    mask.apply(step, &field, &tokens, &inputs)?;
    Ok(())
}

//! The people behind the values: their fingerprints, their pseudonyms, and which rows are those of the erased.
//!
//! All of it goes by the clear value and a key of its own, so no rotation changes it.

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, RecordBatch};
use arrow::compute::{filter_record_batch, not, or};
use arrow::datatypes::DataType;
use cloakroom_keys::{Key, KeyVersion};
use cloakroom_tokens::{ColumnPlan, Element, Scheme, Step, leaf_values, rows_where};

use crate::Result;
use crate::audit::Activity;
use crate::catalog::{Fingerprint, SUBJECTS_KEY, State};

pub struct Fingerprints {
    element: Arc<Element>,
    key: Key,
}

/// Finds the rows of erased people among a table's.
pub struct Erased(Vec<(Step, Fingerprints, imbl::HashSet<Fingerprint>)>);

/// Notes the values of audited elements that are about to be shown.
#[derive(Clone)]
pub struct Witness {
    steps: Arc<[(Step, Fingerprints)]>,
    activity: Activity,
}

impl Fingerprints {
    pub fn new(state: &State, element: &Arc<Element>) -> Result<Self> {
        let key = state.keyring.get(SUBJECTS_KEY, 1)?.key.derive(&format!("fingerprints/{}", element.name()));
        Ok(Self { element: Arc::clone(element), key })
    }

    /// `None` for a value that is NULL, or empty apart from its separators.
    pub fn of_values(&self, values: &ArrayRef) -> cloakroom_tokens::Result<Vec<Option<Fingerprint>>> {
        if self.element.scheme().is_reversible() {
            self.sign(values)
        } else {
            self.sign(&self.element.protect(values)?)
        }
    }

    pub fn of_tokens(
        &self,
        tokens: &ArrayRef,
        source: &DataType,
    ) -> cloakroom_tokens::Result<Vec<Option<Fingerprint>>> {
        if self.element.scheme().is_reversible() {
            self.sign(&self.element.reveal(tokens, source)?)
        } else {
            self.sign(tokens)
        }
    }

    fn sign(&self, values: &ArrayRef) -> cloakroom_tokens::Result<Vec<Option<Fingerprint>>> {
        let sign = |identity: &[u8]| self.key.sign(identity).first_chunk().copied().filter(|_| !identity.is_empty());
        Ok(self.element.identities(values)?.iter().map(|identity| sign(identity?)).collect())
    }
}

/// Makes and reverses one recipient's pseudonyms for an element.
pub fn pseudonyms(state: &State, element: &Element, recipient: &str) -> Result<Element> {
    let key = state.keyring.get(SUBJECTS_KEY, 1)?.key.derive(&format!("pseudonyms/{}/{recipient}", element.name()));
    let scheme = Scheme::new(if element.scheme().is_deterministic() { "siv" } else { "gcm" }, [])?;
    Ok(Element::new(element.name(), scheme, &KeyVersion::new(key, None)?)?)
}

impl Erased {
    pub fn new(state: &State, plan: &ColumnPlan) -> Result<Self> {
        let of_step = |step: &Step| {
            let erased = state.erased.get(step.element.name()).filter(|erased| !erased.is_empty())?;
            Some(
                Fingerprints::new(state, &step.element)
                    .map(|fingerprints| (step.clone(), fingerprints, erased.clone())),
            )
        };
        plan.steps().iter().filter_map(of_step).collect::<Result<_>>().map(Self)
    }

    /// The names of the columns that it looks at.
    pub fn columns(&self) -> impl Iterator<Item = &String> {
        self.0.iter().map(|(step, ..)| &step.leaf.path[0])
    }

    /// For a batch as it is stored. `None` if there are no such rows.
    pub fn rows(&self, stored: &RecordBatch) -> Result<Option<BooleanArray>> {
        let mut found = None;
        for (step, fingerprints, erased) in &self.0 {
            let Some((at, field)) = stored.schema_ref().column_with_name(&step.leaf.path[0]) else { continue };
            let is_erased = |tokens: &ArrayRef| {
                let values = fingerprints.of_tokens(tokens, step.leaf.field.data_type())?;
                Ok(values.iter().map(|value| Some(value.is_some_and(|value| erased.contains(&value)))).collect())
            };
            let rows = rows_where(field, stored.column(at), &step.leaf.path[1..], &is_erased)?;
            found = Some(found.map_or(Ok(rows.clone()), |earlier| or(&earlier, &rows))?);
        }
        Ok(found.filter(BooleanArray::has_true))
    }

    pub fn leave_out(&self, stored: RecordBatch) -> Result<RecordBatch> {
        Ok(self.rows(&stored)?.map_or(Ok(stored.clone()), |rows| filter_record_batch(&stored, &not(&rows)?))?)
    }
}

impl Witness {
    pub fn new<'a>(state: &State, steps: impl IntoIterator<Item = &'a Step>, activity: &Activity) -> Result<Self> {
        let audited = steps.into_iter().filter(|step| audits_values(state, &step.element));
        let steps = audited.map(|step| Ok((step.clone(), Fingerprints::new(state, &step.element)?)));
        Ok(Self { steps: steps.collect::<Result<_>>()?, activity: activity.clone() })
    }

    /// `tokens` are the stored column `field`.
    pub fn note(&self, field: &arrow::datatypes::Field, tokens: &ArrayRef) -> Result<()> {
        for (step, fingerprints) in self.steps.iter().filter(|(step, _)| step.leaf.path[0] == *field.name()) {
            let tokens = leaf_values(field, tokens, &step.leaf.path[1..])?;
            self.activity
                .note_values(fingerprints.of_tokens(&tokens, step.leaf.field.data_type())?.into_iter().flatten());
        }
        Ok(())
    }
}

pub fn audits_values(state: &State, element: &Element) -> bool {
    state.elements.get(element.name()).is_some_and(|definition| definition.audits_values)
}

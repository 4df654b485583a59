//! A result's final form: its columns' names, and metadata that tells another engine which columns are tokens.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use cloakroom_tokens::{change_leaf, is_text};

use super::guard::{Mark, Marks, Seen};
use crate::Result;

pub const ELEMENT_KEY: &str = "cloakroom.element";
pub const KEY_VERSION_KEY: &str = "cloakroom.key_version";
/// `token`, `mask` or `clear`.
pub const SHOWN_AS_KEY: &str = "cloakroom.shown_as";

pub struct Presentation {
    pub schema: SchemaRef,
    /// The engine's fields, renamed.
    named: Vec<Field>,
    marks: Vec<Marks>,
    tokens_as_text: bool,
}

impl Presentation {
    pub fn new(
        engine: &SchemaRef,
        name: impl Fn(&str) -> String,
        marks: Vec<Marks>,
        tokens_as_text: bool,
    ) -> Result<Self> {
        let named = engine.fields().iter().map(|field| {
            Field::new(name(field.name()), field.data_type().clone(), true).with_metadata(
                // The engine leaves an extension's name on a value that was cast to another type.
                field.try_canonical_extension_type().map(|_| field.metadata().clone()).unwrap_or_default(),
            )
        });
        let mut presentation = Self { schema: Arc::clone(engine), named: named.collect(), marks, tokens_as_text };
        let fields =
            presentation.columns(&RecordBatch::new_empty(Arc::clone(engine)))?.into_iter().map(|(field, _)| field);
        presentation.schema = Arc::new(Schema::new(fields.collect::<Vec<_>>()));
        Ok(presentation)
    }

    pub fn apply(&self, batch: &RecordBatch) -> Result<RecordBatch> {
        let columns = self.columns(batch)?.into_iter().map(|(_, column)| column).collect();
        let rows = RecordBatchOptions::new().with_row_count(Some(batch.num_rows())).with_match_field_names(false);
        Ok(RecordBatch::try_new_with_options(Arc::clone(&self.schema), columns, &rows)?)
    }

    fn columns(&self, batch: &RecordBatch) -> Result<Vec<(Field, ArrayRef)>> {
        let column = |(at, field): (usize, &Field)| {
            let mut marks = self.marks.get(at).into_iter().flatten();
            marks.try_fold((field.clone(), Arc::clone(batch.column(at))), |(field, column), mark| {
                Ok(change_leaf(&field, &column, &mark.path, &|leaf, values| self.mark(leaf, values, mark))?)
            })
        };
        self.named.iter().enumerate().map(column).collect()
    }

    fn mark(&self, leaf: &Field, values: &ArrayRef, mark: &Mark) -> cloakroom_tokens::Result<(Field, ArrayRef)> {
        let shown_as = match mark.seen {
            Seen::Token | Seen::OpenToken => "token",
            Seen::Masked | Seen::Blurred => "mask",
            Seen::Clear => "clear",
        };
        let values =
            if self.tokens_as_text && shown_as == "token" { token_as_text(values)? } else { Arc::clone(values) };
        let mut leaf = leaf.clone().with_data_type(values.data_type().clone());
        leaf.metadata_mut().clear();
        if mark.element.scheme().name() == "uuid" && values.data_type() == &DataType::FixedSizeBinary(16) {
            leaf.metadata_mut().insert("ARROW:extension:name".into(), "arrow.uuid".into());
        }
        leaf.metadata_mut().extend(
            [(ELEMENT_KEY, mark.element.name()), (SHOWN_AS_KEY, shown_as)]
                .map(|(key, value)| (key.into(), value.into())),
        );
        leaf.metadata_mut()
            .extend((shown_as == "token").then(|| (KEY_VERSION_KEY.into(), mark.element.key_version().to_string())));
        Ok((leaf, values))
    }
}

/// As text, a number or date token cannot be summed or compared by mistake. Detokenizing reads it back.
pub fn token_as_text(tokens: &ArrayRef) -> std::result::Result<ArrayRef, arrow::error::ArrowError> {
    let strict = arrow::compute::CastOptions { safe: false, ..Default::default() };
    if is_text(tokens.data_type()) {
        Ok(Arc::clone(tokens))
    } else {
        arrow::compute::cast_with_options(tokens, &DataType::Utf8, &strict)
    }
}

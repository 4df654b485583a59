use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, make_array};
use arrow::compute::cast;
use arrow::datatypes::{DataType, FieldRef, Float64Type, Schema};
use arrow::error::ArrowError;
use arrow::ipc::writer::StreamWriter;
use arrow::json::writer::{self as json, EncoderFactory, EncoderOptions, NullableEncoder, make_encoder};
use cloakroom_formats::CsvWriter;

use super::compact;
use crate::Result;

const CSV: CsvWriter = CsvWriter { delimiter: b',', for_people: true };

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Encoding {
    Csv,
    /// Objects with commas between them. The caller adds the brackets.
    Json,
    JsonLines,
    Arrow,
}

/// Each call gives the next bytes of one result.
pub struct Encoder {
    /// For JSON, as `"name":`.
    keys: Vec<String>,
    names: Vec<String>,
    encoding: Encoding,
    arrow: Option<StreamWriter<Vec<u8>>>,
    has_rows: bool,
}

impl Encoder {
    pub fn start(encoding: Encoding, schema: &Schema) -> Result<(Self, Vec<u8>)> {
        let (names, mut start) = (distinct_names(schema), Vec::new());
        let keys = names.iter().map(|name| Ok(serde_json::to_string(name)? + ":")).collect::<Result<_>>()?;
        let mut arrow = (encoding == Encoding::Arrow).then(|| StreamWriter::try_new(Vec::new(), schema)).transpose()?;
        match &mut arrow {
            Some(writer) => start = std::mem::take(writer.get_mut()),
            None if encoding == Encoding::Csv && !names.is_empty() => CSV.header(schema, &mut start),
            None => {}
        }
        Ok((Self { keys, names, encoding, arrow, has_rows: false }, start))
    }

    /// The keys of JSON's objects.
    pub fn names(&self) -> &[String] {
        &self.names
    }

    pub fn rows(&mut self, batch: &RecordBatch) -> Result<Vec<u8>> {
        let mut out = Vec::new();
        match &mut self.arrow {
            Some(writer) => {
                let batch = compact(batch)?;
                writer.get_mut().reserve(
                    batch
                        .columns()
                        .iter()
                        .map(|column| column.to_data().get_slice_memory_size().unwrap_or(0) + 1024)
                        .sum(),
                );
                writer.write(&batch)?;
                out = std::mem::take(writer.get_mut());
            }
            None if self.encoding == Encoding::Csv => CSV.rows(batch, &mut out)?,
            None => self.json(batch, &mut out)?,
        }
        Ok(out)
    }

    /// After an error it is not called, so that the result does not look whole.
    pub fn end(self) -> Result<Vec<u8>> {
        Ok(self.arrow.map(StreamWriter::into_inner).transpose()?.unwrap_or_default())
    }

    fn json(&mut self, batch: &RecordBatch, out: &mut Vec<u8>) -> Result<()> {
        let (options, fields) = (json_options(), batch.schema_ref().fields());
        let encoders = fields.iter().zip(batch.columns()).map(|(field, column)| make_encoder(field, column, &options));
        let mut encoders = encoders.collect::<std::result::Result<Vec<_>, _>>()?;
        for row in 0..batch.num_rows() {
            out.extend(
                (std::mem::replace(&mut self.has_rows, true) && self.encoding == Encoding::Json).then_some(b','),
            );
            out.push(b'{');
            for (at, (key, encoder)) in self.keys.iter().zip(&mut encoders).enumerate() {
                out.extend((at > 0).then_some(b','));
                out.extend_from_slice(key.as_bytes());
                if encoder.is_null(row) { out.extend_from_slice(b"null") } else { encoder.encode(row, out) }
            }
            out.extend_from_slice(if self.encoding == Encoding::Json { b"}" } else { b"}\n" });
        }
        Ok(())
    }
}

pub fn json_options() -> EncoderOptions {
    EncoderOptions::default().with_explicit_nulls(true).with_encoder_factory(Arc::new(NotFinite))
}

/// JSON has no NaN or infinity, and Arrow would write NULL for them. They become strings.
#[derive(Debug)]
struct NotFinite;

struct Floats(ArrayRef);

impl EncoderFactory for NotFinite {
    fn make_default_encoder<'a>(
        &self,
        _: &'a FieldRef,
        array: &'a dyn Array,
        _: &'a EncoderOptions,
    ) -> std::result::Result<Option<NullableEncoder<'a>>, ArrowError> {
        if !array.data_type().is_floating() {
            return Ok(None);
        }
        let floats = cast(&make_array(array.to_data()), &DataType::Float64)?;
        let is_finite = floats.as_primitive::<Float64Type>().iter().flatten().all(f64::is_finite);
        Ok((!is_finite).then(|| NullableEncoder::new(Box::new(Floats(floats)), array.nulls().cloned())))
    }
}

impl json::Encoder for Floats {
    fn encode(&mut self, row: usize, out: &mut Vec<u8>) {
        let text = match self.0.as_primitive::<Float64Type>().value(row) {
            f64::INFINITY => "\"Infinity\"".into(),
            f64::NEG_INFINITY => "\"-Infinity\"".into(),
            value if value.is_nan() => "\"NaN\"".into(),
            value => format!("{value:?}"),
        };
        out.extend_from_slice(text.as_bytes());
    }
}

/// Readers of JSON keep only one of two keys that are alike.
fn distinct_names(schema: &Schema) -> Vec<String> {
    let mut taken = HashSet::new();
    let name = |field: &FieldRef| {
        let mut candidates =
            std::iter::once(field.name().clone()).chain((1..).map(|number| format!("{}:{number}", field.name())));
        candidates.find(|name| taken.insert(name.clone())).unwrap_or_default()
    };
    schema.fields().iter().map(name).collect()
}

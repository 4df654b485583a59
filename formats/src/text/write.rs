//! Writes CSV and JSON Lines.

use std::io::Write;
use std::sync::Arc;

use arrow::array::*;
use arrow::datatypes::*;
use arrow::json::writer::{LineDelimited, WriterBuilder};
use arrow::util::display::{ArrayFormatter, FormatOptions};

use super::spelling::{SPELLING_KEY, Spelling, spell_float};
use super::{Csv, JsonLines};
use crate::types::simplest;
use crate::*;

/// Writes CSV in which NULL is nothing and the empty string is `""`.
#[derive(Clone, Copy)]
pub struct CsvWriter {
    pub delimiter: u8,
    /// Puts `'` before text that a spreadsheet would run as a formula, and spells values the usual way.
    /// Without it, values come out as they were read.
    pub for_people: bool,
}

impl CsvWriter {
    pub fn header(&self, schema: &Schema, out: &mut Vec<u8>) {
        for (at, field) in schema.fields().iter().enumerate() {
            out.extend((at > 0).then_some(self.delimiter));
            self.put(field.name(), true, out);
        }
        out.push(b'\n');
    }

    pub fn rows(&self, batch: &RecordBatch, out: &mut Vec<u8>) -> Result<()> {
        let fields = batch.schema_ref().fields();
        let spell = |(field, column): (&FieldRef, &ArrayRef)| spell_column(field, column, !self.for_people);
        let texts: Vec<StringArray> = fields.iter().zip(batch.columns()).map(spell).collect::<Result<_>>()?;
        let is_text: Vec<bool> = fields.iter().map(|field| simplest(field.data_type()) == DataType::Utf8).collect();
        // One look at a column's bytes usually shows that none of its cells needs a look.
        let plain: Vec<bool> =
            texts.iter().map(|text| !self.for_people && !self.needs_quotes(used_bytes(text))).collect();
        out.reserve(texts.iter().map(|text| used_bytes(text).len() + text.len()).sum());
        for row in 0..batch.num_rows() {
            for (at, text) in texts.iter().enumerate() {
                match text.is_valid(row).then(|| text.value(row)) {
                    Some(cell) if plain[at] && !cell.is_empty() => out.extend_from_slice(cell.as_bytes()),
                    Some(cell) => self.put(cell, is_text[at], out),
                    None => {}
                }
                out.push(if at + 1 == texts.len() { b'\n' } else { self.delimiter });
            }
        }
        Ok(())
    }

    fn needs_quotes(&self, bytes: &[u8]) -> bool {
        memchr::memchr3(self.delimiter, b'"', b'\n', bytes).is_some() || memchr::memchr(b'\r', bytes).is_some()
    }

    fn put(&self, cell: &str, is_text: bool, out: &mut Vec<u8>) {
        let guard = if self.for_people && is_text && could_run(cell) { "'" } else { "" };
        if cell.is_empty() || self.needs_quotes(cell.as_bytes()) {
            out.extend(["\"", guard, &cell.replace('"', "\"\""), "\""].iter().flat_map(|part| part.bytes()));
        } else {
            out.extend_from_slice(guard.as_bytes());
            out.extend_from_slice(cell.as_bytes());
        }
    }
}

/// A sign before only digits and punctuation, as in a phone number, can call nothing.
fn could_run(cell: &str) -> bool {
    let harmless = |rest: &str| rest.bytes().all(|byte| byte.is_ascii_digit() || b" ().,-+*/".contains(&byte));
    let start = cell.trim_start();
    cell.starts_with(['\t', '\r'])
        || start.starts_with(['=', '@'])
        || start.strip_prefix(['+', '-']).is_some_and(|rest| !harmless(rest))
}

fn used_bytes(text: &StringArray) -> &[u8] {
    &text.value_data()[text.value_offsets()[0] as usize..text.value_offsets()[text.len()] as usize]
}

/// A column as text; `as_read` asks for the spelling that its field remembers.
fn spell_column(field: &Field, column: &ArrayRef, as_read: bool) -> Result<StringArray> {
    if let Some(text) = column.as_string_opt() {
        return Ok(text.clone());
    }
    let spelling = Spelling::of(field).filter(|_| as_read && field.metadata().contains_key(SPELLING_KEY));
    let mut options = FormatOptions::new().with_display_error(false);
    if let Some(Spelling::Moment(moment)) = spelling.as_ref().filter(|spelling| !spelling.is_iso_date()) {
        let pattern = Some(moment.pattern.as_str());
        options = options.with_date_format(pattern).with_timestamp_format(pattern).with_timestamp_tz_format(pattern);
    }
    let failed =
        |_| Error::Column { column: field.name().clone(), cause: "a value is beyond what text can spell".into() };
    let formatter = ArrayFormatter::try_new(column, &options).map_err(failed)?;
    let (mut text, mut cell) = (StringBuilder::with_capacity(column.len(), 10 * column.len()), String::new());
    let nulls = column.logical_nulls();
    for row in 0..column.len() {
        if nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) {
            text.append_null();
            continue;
        }
        cell.clear();
        match &spelling {
            Some(Spelling::Truth(words)) => cell.push_str(words[usize::from(column.as_boolean().value(row))]),
            Some(Spelling::Float { point, whole_has_point }) => {
                spell_float(column.as_primitive::<Float64Type>().value(row), *point, *whole_has_point, &mut cell)
            }
            Some(Spelling::Decimal { point: b',', .. }) => {
                cell = formatter.value(row).try_to_string().map_err(failed)?.replace('.', ",")
            }
            _ => formatter.value(row).write(&mut cell).map_err(failed)?,
        }
        text.append_value(&cell);
    }
    Ok(text.finish())
}

/// The types whose spelling reads back.
fn spellable(data_type: &DataType) -> Option<DataType> {
    match simplest(data_type) {
        DataType::Null => Some(DataType::Utf8),
        DataType::Duration(_) | DataType::Interval(_) => None,
        simple => (simple.is_numeric() || simple.is_temporal() || matches!(simple, DataType::Utf8 | DataType::Boolean))
            .then_some(simple),
    }
}

/// Each part is a gzip member or a zstd frame of its own, so they compress in parallel.
fn write_text(
    spec: &WriteSpec,
    header: Vec<u8>,
    parts: Parts,
    sink: Sink,
    rows: impl Fn(&RecordBatch, &mut Vec<u8>) -> Result<()> + Send + Sync,
) -> Result<()> {
    let pack = |text: Vec<u8>| match spec.codec.unwrap_or(Codec::None) {
        Codec::None => Ok(text),
        Codec::Zstd => Codec::Zstd.compress(&text),
        Codec::Gzip => {
            let mut packed = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
            packed.write_all(&text)?;
            Ok(packed.finish()?)
        }
        Codec::Snappy => Err(Error::Invalid("text files take the codecs none, gzip and zstd".into())),
    };
    sink.write_all(&pack(header)?)?;
    let encode = |_, batches: Vec<RecordBatch>| {
        let (mut text, count) = (Vec::new(), batches.len());
        for (at, batch) in batches.into_iter().enumerate() {
            rows(&batch, &mut text)?;
            if at == 0 {
                text.reserve(text.len() * count);
            }
        }
        pack(text)
    };
    parts.encode_in_order(encode, |text| Ok(sink.write_all(&text)?))
}

impl OutputFormat for Csv {
    fn extensions(&self) -> &'static [&'static str] {
        self.extensions
    }

    fn stored_type(&self, field: &Field) -> Option<DataType> {
        spellable(field.data_type())
    }

    fn write(&self, spec: &WriteSpec, parts: Parts, sink: Sink) -> Result<()> {
        let (writer, mut header) = (CsvWriter { delimiter: self.delimiter, for_people: false }, Vec::new());
        writer.header(&spec.schema, &mut header);
        write_text(spec, header, parts, sink, |batch, out| writer.rows(batch, out))
    }
}

impl OutputFormat for JsonLines {
    fn extensions(&self) -> &'static [&'static str] {
        super::json::EXTENSIONS
    }

    fn stored_type(&self, field: &Field) -> Option<DataType> {
        match simplest(field.data_type()) {
            nested @ (DataType::Struct(_) | DataType::List(_)) => Some(nested),
            // A list of pairs keeps the keys' type, their order, and any repeats.
            DataType::Map(entry, _) => Some(DataType::List(entry)),
            leaf => spellable(&leaf),
        }
    }

    fn write(&self, spec: &WriteSpec, parts: Parts, sink: Sink) -> Result<()> {
        write_text(spec, Vec::new(), parts, sink, |batch, out| {
            let columns = batch.schema_ref().fields().iter().zip(batch.columns());
            let columns = columns
                .map(|(field, column)| Ok((field.name(), for_json(field, column)?)))
                .collect::<Result<Vec<_>>>()?;
            let mut writer = WriterBuilder::new().with_explicit_nulls(true).build::<_, LineDelimited>(out);
            writer.write(&RecordBatch::try_from_iter(columns)?)?;
            Ok(writer.finish()?)
        })
    }
}

/// Spells dates here, since Arrow's JSON writer puts an error's text in place of one that it cannot, and
/// refuses the floats that it would turn into NULL.
fn for_json(field: &Field, column: &ArrayRef) -> Result<ArrayRef> {
    let finite = match column.data_type() {
        DataType::Struct(fields) if !fields.is_empty() => {
            let members = fields
                .iter()
                .zip(column.as_struct().columns())
                .map(|(field, member)| for_json(field, member))
                .collect::<Result<Vec<_>>>()?;
            let fields = fields
                .iter()
                .zip(&members)
                .map(|(field, member)| Field::new(field.name(), member.data_type().clone(), true));
            return Ok(Arc::new(StructArray::try_new(fields.collect(), members, column.nulls().cloned())?));
        }
        DataType::List(item) => {
            let (list, items) = (column.as_list::<i32>(), for_json(item, column.as_list::<i32>().values())?);
            let item = Field::new_list_field(items.data_type().clone(), true);
            return Ok(Arc::new(ListArray::try_new(
                item.into(),
                list.offsets().clone(),
                items,
                list.nulls().cloned(),
            )?));
        }
        temporal if temporal.is_temporal() => return Ok(Arc::new(spell_column(field, column, true)?)),
        DataType::Float64 => column.as_primitive::<Float64Type>().iter().flatten().all(f64::is_finite),
        DataType::Float32 => column.as_primitive::<Float32Type>().iter().flatten().all(f32::is_finite),
        _ => true,
    };
    let cause = "JSON cannot hold NaN or infinity; choose another format";
    if finite {
        Ok(Arc::clone(column))
    } else {
        Err(Error::Column { column: field.name().clone(), cause: cause.into() })
    }
}

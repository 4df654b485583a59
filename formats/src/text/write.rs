//! Writes CSV and JSON Lines.

use std::io::Write;
use std::sync::Arc;

use arrow::array::*;
use arrow::datatypes::*;
use arrow::json::writer::{EncoderOptions, make_encoder};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use chrono::{Datelike, NaiveDate};

use super::rows::{Cells, Column, join};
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
        let column = |(at, field): (usize, &FieldRef)| {
            let mut cells = spell_column(field, batch.column(at), !self.for_people)?;
            let is_text = simplest(field.data_type()) == DataType::Utf8;
            // One look at a column's bytes usually shows that none of its cells needs a look.
            if (self.for_people && is_text) || self.needs_quotes(cells.bytes()) || cells.has_empty_cell() {
                let text = cells.into_array()?;
                cells = Cells::spell(&text, |row, out| {
                    self.put(text.value(row), is_text, out);
                    Ok(())
                })?;
            }
            let after = vec![if at + 1 == batch.num_columns() { b'\n' } else { self.delimiter }];
            Ok(Column { cells, before: Vec::new(), null: after.clone(), after })
        };
        join(batch.schema_ref().fields().iter().enumerate().map(column).collect::<Result<_>>()?, batch.num_rows(), out);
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

/// `as_read` asks for the spelling that the field remembers.
fn spell_column(field: &Field, column: &ArrayRef, as_read: bool) -> Result<Cells> {
    let spelling = Spelling::of(field).filter(|_| as_read && field.metadata().contains_key(SPELLING_KEY));
    let mut options = FormatOptions::new().with_display_error(false);
    let mut dates = column.as_primitive_opt::<Date32Type>();
    if let Some(Spelling::Moment(moment)) = spelling.as_ref().filter(|spelling| !spelling.is_iso_date()) {
        let pattern = Some(moment.pattern.as_str());
        options = options.with_date_format(pattern).with_timestamp_format(pattern).with_timestamp_tz_format(pattern);
        dates = None;
    }
    let failed =
        |_| Error::Column { column: field.name().clone(), cause: "a value is beyond what text can spell".into() };
    let (formatter, mut cell) = (ArrayFormatter::try_new(column, &options).map_err(failed)?, String::new());
    let mut as_arrow_does = |row: usize, out: &mut Vec<u8>| {
        cell.clear();
        formatter.value(row).write(&mut cell).map_err(failed).map(|()| out.extend_from_slice(cell.as_bytes()))
    };
    match (column.data_type(), &spelling) {
        (DataType::Utf8, _) => Ok(Cells::of(column.as_string())),
        (DataType::Int64, _) => {
            let numbers = column.as_primitive::<Int64Type>();
            Cells::spell(column, |row, out| {
                Ok(out.write_all(itoa::Buffer::new().format(numbers.value(row)).as_bytes())?)
            })
        }
        (_, Some(Spelling::Truth(words))) => Cells::spell(column, |row, out| {
            Ok(out.write_all(words[usize::from(column.as_boolean().value(row))].as_bytes())?)
        }),
        (_, &Some(Spelling::Float { point, whole_has_point })) => {
            let floats = column.as_primitive::<Float64Type>();
            Cells::spell(column, |row, out| Ok(spell_float(floats.value(row), point, whole_has_point, out)?))
        }
        (_, Some(Spelling::Decimal { point: b',', .. })) => Cells::spell(column, |row, out| {
            Ok(out.write_all(formatter.value(row).try_to_string().map_err(failed)?.replace('.', ",").as_bytes())?)
        }),
        _ => Cells::spell(column, |row, out| match dates.and_then(|dates| iso_date(dates.value(row))) {
            Some(date) => Ok(out.write_all(&date)?),
            None => as_arrow_does(row, out),
        }),
    }
}

/// As Arrow spells the years 0 to 9999, in a fifth of its time.
fn iso_date(days: i32) -> Option<[u8; 10]> {
    let date = NaiveDate::from_epoch_days(days)?;
    let (year, month, day) = (u32::try_from(date.year()).ok().filter(|&year| year <= 9999)?, date.month(), date.day());
    let digit = |number: u32| b'0' + (number % 10) as u8;
    Some([
        digit(year / 1000),
        digit(year / 100),
        digit(year / 10),
        digit(year),
        b'-',
        digit(month / 10),
        digit(month),
        b'-',
        digit(day / 10),
        digit(day),
    ])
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
            let column = |(at, field): (usize, &FieldRef)| {
                let (cells, quote) = json_cells(field, batch.column(at))?;
                let name = serde_json::to_string(field.name()).map_err(Error::unwritable)?;
                let key = format!("{}{name}:", if at == 0 { '{' } else { ',' });
                let end = if at + 1 == batch.num_columns() { "}\n" } else { "" };
                let [before, after, null] =
                    [format!("{key}{quote}"), format!("{quote}{end}"), format!("{key}null{end}")].map(Vec::from);
                Ok(Column { cells, before, after, null })
            };
            join(
                batch.schema_ref().fields().iter().enumerate().map(column).collect::<Result<_>>()?,
                batch.num_rows(),
                out,
            );
            Ok(())
        })
    }
}

/// A column's values as JSON, and the quote that each still needs around it. Text with nothing to escape is
/// used as it is.
fn json_cells(field: &Field, column: &ArrayRef) -> Result<(Cells, &'static str)> {
    let column = for_json(field, column)?;
    let needs_escapes = |cells: &Cells| {
        cells.bytes().iter().fold(false, |needs, &byte| needs | (byte < b' ') | (byte == b'"') | (byte == b'\\'))
    };
    if let Some(cells) = column.as_string_opt().map(Cells::of).filter(|cells| !needs_escapes(cells)) {
        return Ok((cells, "\""));
    }
    let (field, options) = (
        Arc::new(Field::new("", column.data_type().clone(), true)),
        EncoderOptions::default().with_explicit_nulls(true),
    );
    let mut encoder = make_encoder(&field, &column, &options)?;
    let cells = Cells::spell(&column, |row, out| {
        encoder.encode(row, out);
        Ok(())
    });
    Ok((cells?, ""))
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
        temporal if temporal.is_temporal() => return Ok(Arc::new(spell_column(field, column, true)?.into_array()?)),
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

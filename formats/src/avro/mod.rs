//! Avro container files. A split is a run of blocks.

mod blocks;

use std::collections::HashSet;
use std::io::{Cursor, Read};
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field, IntervalUnit, Schema, SchemaRef, TimeUnit};
use arrow_avro::reader::{ReaderBuilder, read_header_info};
use arrow_avro::schema::{AvroSchema, SCHEMA_METADATA_KEY};
use arrow_avro::writer::WriterBuilder;
use arrow_avro::writer::format::AvroBinaryFormat;
use bytes::Bytes;
use prost::encoding::{decode_varint, encode_varint};

use crate::input::batch_rows;
use crate::source::SourceReader;
use crate::types::{enum_symbols, simplest_signed};
use crate::*;

pub struct Avro;

const EXTENSIONS: &[&str] = &["avro"];
const MAGIC: &[u8] = b"Obj\x01";
const SYNC: u64 = 16;

impl InputFormat for Avro {
    fn extensions(&self) -> &'static [&'static str] {
        EXTENSIONS
    }

    fn recognizes(&self, start: &[u8]) -> bool {
        start.starts_with(MAGIC)
    }

    fn open(&self, source: Arc<dyn Source>, options: &ReadOptions) -> Result<Arc<dyn InputFile>> {
        let info =
            read_header_info(SourceReader::new(&source, 0..source.size(), 16 << 10)).map_err(Error::unreadable)?;
        let header = source.read(0..info.header_len())?;
        let reader = ReaderBuilder::new().with_batch_size(1).build(&header[..]).map_err(|cause| {
            Error::Invalid(format!(
                "its schema cannot be read; it may be recursive, which no table can be ({})",
                scrub(&cause.to_string())
            ))
        })?;
        let text = |key: &str| reader.avro_header().get(key).map(|text| String::from_utf8_lossy(text).into_owned());
        let (descriptor, codec) = (text(DESCRIPTOR_KEY), text("avro.codec").unwrap_or_else(|| "null".into()));
        let header =
            self::header(&text(SCHEMA_METADATA_KEY).unwrap_or_default(), Codec::None, None, &[0; SYNC as usize]).into();
        let (schema, splits) =
            (reader.schema(), splits(&*source, info.header_len(), info.sync(), options.split_bytes)?);
        Ok(Arc::new(AvroFile { source, header, codec, schema, splits, descriptor }))
    }
}

/// Walks every block. The library checks no sync marker, and takes a cut file for a shorter one.
fn splits(source: &dyn Source, first_block: u64, sync: [u8; 16], split_bytes: u64) -> Result<Vec<Split>> {
    let broken = |at: u64| Error::Unreadable(format!("a block near byte {at} is incomplete"));
    let mut splits: Vec<Split> = Vec::new();
    let mut at = first_block;
    loop {
        let window = source.read_some(at - SYNC, SYNC + 20)?;
        let mut rest = window.strip_prefix(&sync[..]).ok_or_else(|| broken(at))?;
        if rest.is_empty() {
            return Ok(splits);
        }
        let mut count = || decode_varint(&mut rest).ok().filter(|zigzag| zigzag % 2 == 0).map(|zigzag| zigzag / 2);
        let (rows, bytes) = count().zip(count()).ok_or_else(|| broken(at))?;
        let end = at + (window.len() - rest.len()) as u64 + bytes;
        if end > source.size() {
            return Err(broken(at));
        }
        match splits.last_mut().filter(|last| last.bytes.end - last.bytes.start < split_bytes) {
            Some(last) => (last.bytes.end, last.rows) = (end, last.rows.map(|before| before.saturating_add(rows))),
            None => splits.push(Split { index: splits.len(), bytes: at..end, rows: Some(rows) }),
        }
        at = end;
    }
}

struct AvroFile {
    source: Arc<dyn Source>,
    /// For uncompressed blocks of the same schema.
    header: Bytes,
    codec: String,
    schema: SchemaRef,
    splits: Vec<Split>,
    descriptor: Option<String>,
}

impl InputFile for AvroFile {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn splits(&self) -> &[Split] {
        &self.splits
    }

    fn read(&self, split: &Split, selection: &Selection) -> Result<Batches> {
        let (mut blocks, header, codec) =
            (self.source.read(split.bytes.clone())?, self.header.clone(), self.codec.clone());
        let wanted_rows = batch_rows(split.rows.unwrap_or(1), split.bytes.end - split.bytes.start);
        let projection = (selection.columns.len() < self.schema.fields().len()).then(|| selection.columns.clone());
        let next_reader = move || {
            let joined = (!blocks.is_empty()).then(|| blocks::join(&mut blocks, &codec, wanted_rows))?;
            Some(joined.and_then(|blocks::Joined { block, batch_rows }| {
                let builder = projection.clone().into_iter().fold(ReaderBuilder::new(), ReaderBuilder::with_projection);
                builder
                    .with_batch_size(batch_rows)
                    .build(Cursor::new(header.clone()).chain(Cursor::new(block)))
                    .map_err(Error::unreadable)
            }))
        };
        Ok(Box::new(std::iter::from_fn(next_reader).flat_map(|reader| -> Batches {
            match reader {
                Ok(reader) => Box::new(reader.map(|batch| batch.map_err(Error::unreadable))),
                Err(error) => Box::new(std::iter::once(Err(error))),
            }
        })))
    }

    fn descriptor(&self) -> Option<&str> {
        self.descriptor.as_deref()
    }
}

impl OutputFormat for Avro {
    fn extensions(&self) -> &'static [&'static str] {
        EXTENSIONS
    }

    fn stored_type(&self, field: &Field) -> Option<DataType> {
        if enum_symbols(field).is_some() {
            return Some(field.data_type().clone());
        }
        Some(match simplest_signed(field.data_type()) {
            DataType::Int8 | DataType::Int16 => DataType::Int32,
            DataType::Timestamp(TimeUnit::Second, zone) => DataType::Timestamp(TimeUnit::Millisecond, zone),
            DataType::Time32(_) => DataType::Time32(TimeUnit::Millisecond),
            DataType::Time64(TimeUnit::Nanosecond) | DataType::Duration(_) => return None,
            DataType::Interval(IntervalUnit::YearMonth | IntervalUnit::DayTime) => return None,
            // Avro's maps have text keys. Others become lists of pairs.
            DataType::Map(entry, _) if !has_text_keys(&entry) => DataType::List(entry),
            other => other,
        })
    }

    fn holds_descriptor(&self) -> bool {
        true
    }

    /// The library writes the rows. The container is ours, since its own takes no metadata and one thread.
    fn write(&self, spec: &WriteSpec, parts: Parts, sink: Sink) -> Result<()> {
        let json = avro_schema(&spec.schema)?;
        let schema =
            spec.schema.as_ref().clone().with_metadata([(SCHEMA_METADATA_KEY.to_owned(), json.clone())].into());
        let encoder =
            || WriterBuilder::new(schema.clone()).build_encoder::<AvroBinaryFormat>().map_err(Error::unwritable);
        encoder()?;
        let codec = spec.codec.unwrap_or(Codec::None);
        let mut sync = [0; SYNC as usize];
        cloakroom_keys::fill_random(&mut sync)?;
        sink.write_all(&header(&json, codec, spec.descriptor, &sync))?;

        let encode = |_, batches: Vec<RecordBatch>| {
            let (mut encoder, mut blocks) = (encoder()?, Vec::new());
            for batch in batches.iter().filter(|batch| batch.num_rows() > 0) {
                encoder.encode(batch).map_err(Error::unwritable)?;
                let rows = encoder.flush();
                let mut block = codec.compress(rows.bytes())?;
                if codec == Codec::Snappy {
                    let mut checksum = flate2::Crc::new();
                    checksum.update(rows.bytes());
                    block.extend(checksum.sum().to_be_bytes());
                }
                put_count(batch.num_rows(), &mut blocks);
                put_bytes(&block, &mut blocks);
                blocks.extend(sync);
            }
            Ok(blocks)
        };
        parts.encode_in_order(encode, |blocks| Ok(sink.write_all(&blocks)?))
    }
}

fn has_text_keys(entry: &Field) -> bool {
    let DataType::Struct(pair) = entry.data_type() else { return false };
    pair.first().is_some_and(|key| simplest_signed(key.data_type()) == DataType::Utf8)
}

/// The library puts `_` for each character that Avro's names cannot have, which can make two names one.
fn avro_schema(schema: &Schema) -> Result<String> {
    let json = AvroSchema::try_from(schema).map_err(Error::unwritable)?.json_string;
    let record: serde_json::Value = serde_json::from_str(&json).map_err(Error::unwritable)?;
    let mut names = HashSet::new();
    match schema.fields().iter().enumerate().find(|(at, _)| !names.insert(record["fields"][at]["name"].as_str())) {
        Some((_, field)) => Err(Error::Column {
            column: field.name().clone(),
            cause: "Avro names have only ASCII letters, digits and _, which makes this the same as another column"
                .into(),
        }),
        None => Ok(json),
    }
}

fn header(schema: &str, codec: Codec, descriptor: Option<&str>, sync: &[u8]) -> Vec<u8> {
    let codec = match codec {
        Codec::None => "null",
        Codec::Snappy => "snappy",
        Codec::Gzip => "deflate",
        Codec::Zstd => "zstandard",
    };
    let mut entries = vec![[SCHEMA_METADATA_KEY, schema], ["avro.codec", codec]];
    entries.extend(descriptor.map(|descriptor| [DESCRIPTOR_KEY, descriptor]));
    let mut header = MAGIC.to_vec();
    put_count(entries.len(), &mut header);
    entries.as_flattened().iter().for_each(|text| put_bytes(text.as_bytes(), &mut header));
    put_count(0, &mut header);
    header.extend(sync);
    header
}

fn put_count(count: usize, out: &mut Vec<u8>) {
    encode_varint(2 * count as u64, out);
}

fn put_bytes(bytes: &[u8], out: &mut Vec<u8>) {
    put_count(bytes.len(), out);
    out.extend_from_slice(bytes);
}

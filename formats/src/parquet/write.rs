use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::{DataType, Field, IntervalUnit, TimeUnit};
use arrow::row::{RowConverter, SortField};
use parquet::arrow::arrow_writer::{ArrowColumnChunk, ArrowRowGroupWriterFactory, compute_leaves};
use parquet::arrow::{ArrowSchemaConverter, ArrowWriter};
use parquet::basic::{Compression, Encoding, Type};
use parquet::encryption::encrypt::FileEncryptionProperties;
use parquet::errors::ParquetError;
use parquet::file::metadata::KeyValue;
use parquet::file::properties::{EnabledStatistics, WriterProperties};

use super::{EXTENSIONS, Parquet};
use crate::types::simplest;
use crate::{BATCH_ROWS, Codec, DESCRIPTOR_KEY, Error, OutputFormat, Parts, Result, Sink, WriteSpec};

/// The library sets aside 1 MiB for each such column of each row group that is being written.
const MOST_PACKED_COLUMNS: usize = 32;

impl OutputFormat for Parquet {
    fn extensions(&self) -> &'static [&'static str] {
        EXTENSIONS
    }

    fn stored_type(&self, field: &Field) -> Option<DataType> {
        Some(match field.data_type() {
            DataType::Union(..) | DataType::Interval(IntervalUnit::MonthDayNano) => return None,
            DataType::Struct(members) if members.is_empty() => return None,
            // Parquet has no unit of seconds, and other readers would see bare numbers.
            DataType::Timestamp(TimeUnit::Second, zone) => DataType::Timestamp(TimeUnit::Millisecond, zone.clone()),
            DataType::Time32(TimeUnit::Second) => DataType::Time32(TimeUnit::Millisecond),
            DataType::Dictionary(_, values) if **values == DataType::Utf8 => field.data_type().clone(),
            encoded @ (DataType::Dictionary(..)
            | DataType::RunEndEncoded(..)
            | DataType::ListView(_)
            | DataType::LargeListView(_)) => simplest(encoded),
            other => other.clone(),
        })
    }

    fn holds_descriptor(&self) -> bool {
        true
    }

    fn encrypts(&self) -> bool {
        true
    }

    fn write(&self, spec: &WriteSpec, parts: Parts, sink: Sink) -> Result<()> {
        let properties = properties(spec, parts.sample()).map_err(failed)?;
        let writer = ArrowWriter::try_new(sink, Arc::clone(&spec.schema), Some(properties));
        let (mut file, factory) = writer.and_then(ArrowWriter::into_serialized_writer).map_err(failed)?;
        let mut append = |chunks: Vec<ArrowColumnChunk>| {
            let mut group = file.next_row_group()?;
            chunks.into_iter().try_for_each(|chunk| chunk.append_to_row_group(&mut group))?;
            group.close().map(drop)
        };
        parts.encode_in_order(
            |number, batches| encode(&factory, number, &batches).map_err(failed),
            |chunks| append(chunks).map_err(failed),
        )?;
        file.close().map(drop).map_err(failed)
    }
}

/// `number` must be the row group's final position, since it is authenticated with each page.
fn encode(
    factory: &ArrowRowGroupWriterFactory,
    number: usize,
    batches: &[RecordBatch],
) -> parquet::errors::Result<Vec<ArrowColumnChunk>> {
    let mut writers = factory.create_column_writers(number)?;
    for batch in batches {
        let mut writers = writers.iter_mut();
        for (field, column) in batch.schema_ref().fields().iter().zip(batch.columns()) {
            for (leaf, writer) in compute_leaves(field, column)?.iter().zip(&mut writers) {
                writer.write(leaf)?;
            }
        }
    }
    writers.into_iter().map(|writer| writer.close()).collect()
}

fn properties(spec: &WriteSpec, sample: Option<&RecordBatch>) -> parquet::errors::Result<WriterProperties> {
    let compression = match spec.codec.unwrap_or(Codec::Snappy) {
        Codec::None => Compression::UNCOMPRESSED,
        Codec::Snappy => Compression::SNAPPY,
        Codec::Gzip => Compression::GZIP(Default::default()),
        Codec::Zstd => Compression::ZSTD(Default::default()),
    };
    let descriptor =
        spec.descriptor.map(|descriptor| vec![KeyValue::new(DESCRIPTOR_KEY.into(), descriptor.to_owned())]);
    // With no page index, reading all rows reads, and so authenticates, every byte.
    let mut builder = WriterProperties::builder()
        .set_compression(compression)
        .set_statistics_enabled(EnabledStatistics::Chunk)
        .set_offset_index_disabled(true)
        .set_write_batch_size(BATCH_ROWS)
        .set_data_page_row_count_limit(16 * BATCH_ROWS)
        .set_key_value_metadata(descriptor);
    if let Some(key) = spec.key {
        let encryption = FileEncryptionProperties::builder(key.key.expose_secret().to_vec());
        builder = builder
            .with_file_encryption_properties(encryption.with_footer_key_metadata(key.material.clone().into()).build()?);
    }
    let parquet = ArrowSchemaConverter::new().convert(&spec.schema)?;
    let mut integers = 0;
    for (leaf, column) in parquet.columns().iter().enumerate() {
        let root = parquet.get_column_root_idx(leaf);
        let (field, path) = (spec.schema.field(root), || column.path().clone());
        let distinct = sample.is_some_and(|sample| mostly_distinct(sample.column(root)));
        builder = builder.set_column_dictionary_enabled(path(), !distinct);
        let is_random = spec.random_columns.contains(field.name());
        if spec.is_for_scans {
            // Packed numbers and a dictionary's indexes are small already, and LZ4 is the fastest to undo.
            let is_integer = matches!(column.physical_type(), Type::INT32 | Type::INT64);
            integers += usize::from(is_integer);
            let is_packed = is_integer && integers <= MOST_PACKED_COLUMNS;
            let codec = if distinct && !is_packed { Compression::LZ4_RAW } else { Compression::UNCOMPRESSED };
            builder = builder.set_column_compression(
                path(),
                if field.data_type().is_nested() { Compression::LZ4_RAW } else { codec },
            );
            if is_packed && !is_random {
                builder = builder.set_column_encoding(path(), Encoding::DELTA_BINARY_PACKED);
            }
        }
        if is_random {
            if !spec.key_columns.contains(field.name()) {
                builder = builder.set_column_statistics_enabled(path(), EnabledStatistics::None);
            }
            if distinct && spec.codec.is_none() {
                builder = builder.set_column_compression(path(), Compression::UNCOMPRESSED);
            }
        }
    }
    Ok(builder.build())
}

/// Whether a dictionary would be wasted effort.
fn mostly_distinct(column: &ArrayRef) -> bool {
    let sample = [column.slice(0, column.len().min(2048))];
    let rows = RowConverter::new(vec![SortField::new(column.data_type().clone())])
        .and_then(|rows| rows.convert_columns(&sample));
    let filled = sample[0].len() - sample[0].null_count();
    !column.data_type().is_nested()
        && rows.is_ok_and(|rows| 10 * rows.iter().collect::<HashSet<_>>().len() > 9 * filled.max(1) + 10)
}

fn failed(error: ParquetError) -> Error {
    match error {
        ParquetError::External(cause) => {
            cause.downcast::<std::io::Error>().map_or_else(Error::unwritable, |io| Error::from(*io))
        }
        other => Error::unwritable(other),
    }
}

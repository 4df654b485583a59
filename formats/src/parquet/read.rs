use std::convert::Infallible;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema, SchemaRef, TimeUnit};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::statistics::StatisticsConverter;
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder};
use parquet::basic::{ColumnOrder, SortOrder, Type};
use parquet::file::metadata::{ColumnChunkMetaData, RowGroupMetaData};

use super::decrypt::Keys;
use super::pages::{HEADER_BYTES, Pages};
use super::{ENCRYPTED_MAGIC, EXTENSIONS, Parquet};
use crate::input::batch_rows;
use crate::source::Prefetched;
use crate::{
    Batches, ColumnStats, DESCRIPTOR_KEY, DataKey, Error, InputFile, InputFormat, ReadOptions, Result, Selection,
    Source, Split, conform, map_leaves,
};

impl InputFormat for Parquet {
    fn extensions(&self) -> &'static [&'static str] {
        EXTENSIONS
    }

    fn recognizes(&self, start: &[u8]) -> bool {
        start.starts_with(b"PAR1") || start.starts_with(ENCRYPTED_MAGIC)
    }

    fn open(&self, source: Arc<dyn Source>, options: &ReadOptions) -> Result<Arc<dyn InputFile>> {
        let keys = Keys::new(&source, options);
        let settings = ArrowReaderOptions::new().with_file_decryption_properties(keys.properties()?);
        let pages = Pages::new(&source, false);
        let footer = ArrowReaderMetadata::load(&pages, settings).map_err(|error| keys.explain(error))?;
        keys.check_framing()?;
        let splits = footer.metadata().row_groups().iter().enumerate().map(split).collect();
        let mut file = ParquetFile { source, keys, footer, splits };
        file.widen_int96()?;
        Ok(Arc::new(file))
    }
}

fn split((index, group): (usize, &RowGroupMetaData)) -> Split {
    let start = group.columns().first().map_or(0, |column| column.data_page_offset()) as u64;
    Split { index, bytes: start..start + group.compressed_size() as u64, rows: Some(group.num_rows() as u64) }
}

struct ParquetFile {
    source: Arc<dyn Source>,
    keys: Arc<Keys>,
    footer: ArrowReaderMetadata,
    splits: Vec<Split>,
}

impl ParquetFile {
    /// The library reads an INT96 timestamp as nanoseconds, and wraps around after 2262, as on Spark's
    /// `9999-12-31`. Such a column is read as microseconds instead.
    fn widen_int96(&mut self) -> Result<()> {
        let (natural, parquet) = (self.schema(), self.footer.parquet_schema());
        let mut physical = parquet.columns().iter().map(|column| column.physical_type());
        if physical.clone().all(|physical| physical != Type::INT96) {
            return Ok(());
        }
        let mut widen = |leaf: &Field| {
            Ok::<_, Infallible>(match (physical.next(), leaf.data_type()) {
                (Some(Type::INT96), DataType::Timestamp(TimeUnit::Nanosecond, zone)) => {
                    leaf.clone().with_data_type(DataType::Timestamp(TimeUnit::Microsecond, zone.clone()))
                }
                _ => leaf.clone(),
            })
        };
        let mut fields: Vec<Field> = natural.fields().iter().flat_map(|field| map_leaves(field, &mut widen)).collect();
        let wide = self.retyped(Schema::new(fields.clone()))?;
        for (column, field) in fields.iter_mut().enumerate().filter(|(column, field)| *field != natural.field(*column))
        {
            let narrow = Arc::new(natural.project(&[column]).map_err(Error::unreadable)?);
            let mut fits = true;
            for split in &self.splits {
                for batch in self.read_as(wide.clone(), split, &[column])? {
                    fits &= conform(&batch?, &narrow).is_ok();
                }
            }
            if fits {
                *field = natural.field(column).clone();
            }
        }
        self.footer = self.retyped(Schema::new(fields))?;
        Ok(())
    }

    fn retyped(&self, schema: Schema) -> Result<ArrowReaderMetadata> {
        let settings = ArrowReaderOptions::new().with_schema(Arc::new(schema));
        ArrowReaderMetadata::try_new(Arc::clone(self.footer.metadata()), settings).map_err(Error::unreadable)
    }

    fn read_as(&self, footer: ArrowReaderMetadata, split: &Split, columns: &[usize]) -> Result<Batches> {
        let group = footer.metadata().row_group(split.index);
        let decoded = |column: &ColumnChunkMetaData| {
            column.uncompressed_size().max(column.unencoded_byte_array_data_bytes().unwrap_or(0)) as u64
        };
        let rows = batch_rows(group.num_rows() as u64, group.columns().iter().map(decoded).sum());
        let mask = ProjectionMask::roots(footer.parquet_schema(), columns.iter().copied());
        let chunks = group.columns().iter().enumerate().filter(|(leaf, _)| mask.leaf_included(*leaf));
        let ranges = chunks
            .map(|(_, chunk)| chunk.byte_range())
            .map(|(start, len)| start..self.source.size().min(start.saturating_add(len).saturating_add(HEADER_BYTES)));
        let source = Prefetched::over(&self.source, &ranges.collect::<Vec<_>>())?;
        let reader = ParquetRecordBatchReaderBuilder::new_with_metadata(
            Pages::new(&source, self.keys.own.get().is_some()),
            footer,
        )
        .with_row_groups(vec![split.index])
        .with_projection(mask)
        .with_batch_size(rows)
        .build()
        .map_err(|error| self.keys.explain(error))?;
        let keys = Arc::clone(&self.keys);
        Ok(Box::new(reader.map(move |batch| batch.map_err(|error| keys.explain(error)))))
    }
}

impl InputFile for ParquetFile {
    fn schema(&self) -> SchemaRef {
        Arc::clone(self.footer.schema())
    }

    fn splits(&self) -> &[Split] {
        &self.splits
    }

    fn read(&self, split: &Split, selection: &Selection) -> Result<Batches> {
        // String views are decoded without a copy, if the reader knows of them.
        let natural = self.schema();
        let mut fields = natural.fields().to_vec();
        for (&column, wanted) in selection.columns.iter().zip(selection.schema.fields()) {
            if fields[column].data_type() == &DataType::Utf8 && wanted.data_type() == &DataType::Utf8View {
                fields[column] = Arc::new(natural.field(column).clone().with_data_type(DataType::Utf8View));
            }
        }
        let footer =
            if fields[..] == natural.fields()[..] { self.footer.clone() } else { self.retyped(Schema::new(fields))? };
        self.read_as(footer, split, &selection.columns)
    }

    fn column_stats(&self, column: usize) -> Option<ColumnStats> {
        let (schema, metadata) = (self.footer.schema(), self.footer.metadata());
        let converter =
            StatisticsConverter::try_new(schema.field(column).name(), schema, self.footer.parquet_schema()).ok()?;
        let (leaf, groups) = (converter.parquet_column_index()?, metadata.row_groups());
        // Old writers compared bytes as signed, and INT96 has no order.
        let ordered = matches!(
            metadata.file_metadata().column_order(leaf),
            ColumnOrder::TYPE_DEFINED_ORDER(SortOrder::SIGNED | SortOrder::UNSIGNED)
        );
        if !ordered
            || groups
                .iter()
                .any(|group| group.column(leaf).statistics().is_some_and(|stats| stats.is_min_max_deprecated()))
        {
            return None;
        }
        let converter = converter.with_missing_null_counts_as_zero(false);
        let nulls = Arc::new(converter.row_group_null_counts(groups).ok()?);
        Some(ColumnStats {
            min: converter.row_group_mins(groups).ok()?,
            max: converter.row_group_maxes(groups).ok()?,
            nulls,
        })
    }

    fn descriptor(&self) -> Option<&str> {
        let entries = self.footer.metadata().file_metadata().key_value_metadata()?;
        entries.iter().find(|entry| entry.key == DESCRIPTOR_KEY)?.value.as_deref()
    }

    fn data_key(&self) -> Option<&DataKey> {
        self.keys.own.get()
    }
}

use std::convert::Infallible;
use std::sync::Arc;

use arrow::array::{ArrayRef, Date32Array, Int64Array, StringArray, UInt64Array};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef, TimeUnit};
use bytes::Bytes;
use orc_rust::array_decoder::NaiveStripeDecoder;
use orc_rust::projection::ProjectionMask;
use orc_rust::reader::ChunkReader;
use orc_rust::reader::metadata::FileMetadata;
use orc_rust::statistics::TypeStatistics;
use orc_rust::stripe::{Stripe, StripeMetadata};
use orc_rust::{ArrowSchemaOptions, TimestampPrecision};

use super::{EXTENSIONS, MAGIC, Orc};
use crate::input::batch_rows;
use crate::source::SourceReader;
use crate::*;

/// Milliseconds either side of 1970 that 64 bits of nanoseconds reach, less a day for time zones.
const NANOSECOND_REACH: u64 = i64::MAX as u64 / 1_000_000 - 86_400_000;

impl InputFormat for Orc {
    fn extensions(&self) -> &'static [&'static str] {
        EXTENSIONS
    }

    fn recognizes(&self, start: &[u8]) -> bool {
        start.starts_with(MAGIC.as_bytes())
    }

    fn open(&self, source: Arc<dyn Source>, _: &ReadOptions) -> Result<Arc<dyn InputFile>> {
        let footer = super::tail::read(&*source)?;
        let split = |(index, stripe): (usize, &StripeMetadata)| Split {
            index,
            bytes: stripe.offset()..stripe.footer_offset() + stripe.footer_length(),
            rows: Some(stripe.number_of_rows()),
        };
        let splits = footer.stripe_metadatas().iter().enumerate().map(split).collect();
        Ok(Arc::new(OrcFile { source, schema: schema(&footer), footer, splits }))
    }
}

/// Timestamps are nanoseconds, except in a column that reaches beyond their range.
fn schema(footer: &FileMetadata) -> SchemaRef {
    let far = |id: usize| match footer.column_file_statistics().get(id).and_then(|stats| stats.type_statistics()) {
        Some(TypeStatistics::Timestamp { min, max, min_utc, max_utc }) => {
            [min, max, min_utc, max_utc].iter().any(|bound| bound.unsigned_abs() > NANOSECOND_REACH)
        }
        _ => false,
    };
    let fields = footer.root_data_type().children().iter().map(|column| {
        let far = column.data_type().all_indices().into_iter().any(far);
        let precision = if far { TimestampPrecision::Microsecond } else { TimestampPrecision::Nanosecond };
        let options = ArrowSchemaOptions::new().with_timestamp_precision(precision);
        Field::new(column.name(), column.data_type().to_arrow_data_type_with_options(options), true)
    });
    Arc::new(Schema::new(fields.collect::<Vec<_>>()))
}

struct OrcFile {
    source: Arc<dyn Source>,
    footer: FileMetadata,
    schema: SchemaRef,
    splits: Vec<Split>,
}

impl OrcFile {
    fn column_id(&self, column: usize) -> usize {
        self.footer.root_data_type().children()[column].data_type().column_index()
    }

    /// A column's field, with each timestamp in the unit that the caller wants for it.
    fn in_wanted_units(&self, column: usize, wanted: &Field) -> Field {
        let mut units: Vec<TimeUnit> = Vec::new();
        let Ok(_) = map_leaves::<Infallible>(wanted, &mut |leaf| {
            units.extend(match leaf.data_type() {
                DataType::Timestamp(unit, _) => Some(*unit),
                DataType::Date64 => Some(TimeUnit::Millisecond),
                _ => None,
            });
            Ok(leaf.clone())
        });
        let mut units = units.into_iter();
        let Ok(field) = map_leaves::<Infallible>(self.schema.field(column), &mut |leaf| match leaf.data_type() {
            DataType::Timestamp(unit, zone) => {
                Ok(leaf.clone().with_data_type(DataType::Timestamp(units.next().unwrap_or(*unit), zone.clone())))
            }
            _ => Ok(leaf.clone()),
        });
        field
    }
}

impl InputFile for OrcFile {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn splits(&self) -> &[Split] {
        &self.splits
    }

    fn read(&self, split: &Split, selection: &Selection) -> Result<Batches> {
        let root = self.footer.root_data_type();
        let selected =
            root.project(&ProjectionMask::roots(root, selection.columns.iter().map(|&column| self.column_id(column))));
        let info = &self.footer.stripe_metadatas()[split.index];
        let stripe = Stripe::new(&mut Chunks(Arc::clone(&self.source)), &self.footer, &selected, info)
            .map_err(Error::unreadable)?;
        let fields = selection
            .columns
            .iter()
            .zip(selection.schema.fields())
            .map(|(&column, wanted)| self.in_wanted_units(column, wanted));
        let schema = Arc::new(Schema::new(fields.collect::<Vec<_>>()));
        let rows = batch_rows(info.number_of_rows(), info.data_length());
        let decoder = NaiveStripeDecoder::new(stripe, schema, rows).map_err(Error::unreadable)?;
        Ok(Box::new(decoder.map(|batch| batch.map_err(Error::unreadable))))
    }

    /// Old writers' bounds for decimals and timestamps cannot be trusted, nor their claim to have no NULLs.
    fn column_stats(&self, column: usize) -> Option<ColumnStats> {
        let (id, stripes) = (self.column_id(column), self.footer.stripe_metadatas());
        let stats = || stripes.iter().map(|stripe| stripe.column_statistics().get(id));
        let typed = || stats().map(|stats| stats?.type_statistics());
        let data_type = self.schema.field(column).data_type();
        let bounds = |upper: bool| -> Option<ArrayRef> {
            let number = |stats: Option<&TypeStatistics>| match stats? {
                TypeStatistics::Integer { min, max, .. } => Some(if upper { *max } else { *min }),
                _ => None,
            };
            let date = |stats: Option<&TypeStatistics>| match stats? {
                TypeStatistics::Date { min, max } => Some(if upper { *max } else { *min }),
                _ => None,
            };
            // Early writers ordered text as UTF-16, which agrees with UTF-8 where the bounds are ASCII.
            let text = |stats: Option<&TypeStatistics>| match stats? {
                TypeStatistics::String { lower_bound, upper_bound, .. } if !upper_bound.is_empty() => {
                    Some(if upper { upper_bound } else { lower_bound }).filter(|bound| bound.is_ascii()).cloned()
                }
                _ => None,
            };
            match data_type {
                DataType::Utf8 => Some(Arc::new(typed().map(text).collect::<StringArray>())),
                DataType::Date32 => Some(Arc::new(typed().map(date).collect::<Date32Array>())),
                _ if data_type.is_integer() => cast(&typed().map(number).collect::<Int64Array>(), data_type).ok(),
                _ => None,
            }
        };
        let nulls = stats().zip(stripes).map(|(stats, stripe)| {
            stats
                .filter(|stats| stats.number_of_values() > 0)
                .and_then(|stats| stripe.number_of_rows().checked_sub(stats.number_of_values()))
        });
        Some(ColumnStats { min: bounds(false)?, max: bounds(true)?, nulls: Arc::new(nulls.collect::<UInt64Array>()) })
    }

    fn descriptor(&self) -> Option<&str> {
        str::from_utf8(self.footer.user_custom_metadata().get(DESCRIPTOR_KEY)?).ok()
    }
}

struct Chunks(Arc<dyn Source>);

impl ChunkReader for Chunks {
    type T = SourceReader;

    fn len(&self) -> u64 {
        self.0.size()
    }

    fn get_read(&self, start: u64) -> std::io::Result<SourceReader> {
        Ok(SourceReader::new(&self.0, start..self.0.size(), 64 << 10))
    }

    fn get_bytes(&self, start: u64, length: u64) -> std::io::Result<Bytes> {
        Ok(self.0.read(start..start.saturating_add(length))?)
    }
}

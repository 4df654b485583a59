//! Encodes one stripe.

use std::sync::Arc;

use arrow::array::*;
use arrow::compute::{cast, concat, filter, is_not_null, max, max_string, min, min_string, take};
use arrow::datatypes::*;
use orc_rust::proto::stream::Kind;
use orc_rust::proto::{self, ColumnStatistics};
use prost::Message;

use super::runs;
use crate::types::map_as_list;
use crate::{Codec, Error, Result, WriteSpec};

pub const CHUNK: usize = 256 << 10;
/// ORC counts seconds from 2015.
const EPOCH: i64 = 1_420_070_400;
const LONGEST_BOUND: usize = 1024;

#[derive(Default)]
pub struct Stripe {
    pub bytes: Vec<u8>,
    pub data_len: u64,
    pub rows: u64,
    /// By column id, which numbers the schema's tree from the root, depth first.
    pub stats: Vec<ColumnStatistics>,
}

pub fn encode(spec: &WriteSpec, codec: Codec, batches: &[RecordBatch]) -> Result<Stripe> {
    let rows = batches.iter().map(|batch| batch.num_rows() as u64).sum();
    let root = ColumnStatistics { number_of_values: Some(rows), has_null: Some(false), ..Default::default() };
    let mut encoder = Encoder {
        stripe: Stripe { rows, stats: vec![root], ..Default::default() },
        streams: Vec::new(),
        codec,
        compress: true,
    };
    for (at, field) in spec.schema.fields().iter().enumerate() {
        let random = spec.random_columns.contains(field.name());
        encoder.compress = !random || spec.codec.is_some();
        let pieces: Vec<&dyn Array> = batches.iter().map(|batch| batch.column(at).as_ref()).collect();
        let encoded = concat(&pieces).map_err(Error::from).and_then(|values| encoder.column(&values, !random));
        encoded.map_err(|error| Error::Column { column: field.name().clone(), cause: error.to_string() })?;
    }
    let Encoder { mut stripe, streams, .. } = encoder;
    stripe.data_len = stripe.bytes.len() as u64;
    let direct =
        proto::ColumnEncoding { kind: Some(proto::column_encoding::Kind::Direct.into()), ..Default::default() };
    let footer = proto::StripeFooter {
        streams,
        columns: vec![direct; stripe.stats.len()],
        writer_timezone: Some("UTC".into()),
        ..Default::default()
    };
    put_chunks(&footer.encode_to_vec(), codec, false, &mut stripe.bytes)?;
    Ok(stripe)
}

/// In a file with a codec, each chunk has a header that gives its length and whether it is compressed.
pub fn put_chunks(bytes: &[u8], codec: Codec, compress: bool, out: &mut Vec<u8>) -> Result<()> {
    if codec == Codec::None {
        out.extend_from_slice(bytes);
        return Ok(());
    }
    for chunk in bytes.chunks(CHUNK) {
        let smaller =
            compress.then(|| codec.compress(chunk)).transpose()?.filter(|smaller| smaller.len() < chunk.len());
        let stored = smaller.as_deref().unwrap_or(chunk);
        out.extend_from_slice(&(2 * stored.len() as u32 + u32::from(smaller.is_none())).to_le_bytes()[..3]);
        out.extend_from_slice(stored);
    }
    Ok(())
}

struct Encoder {
    stripe: Stripe,
    streams: Vec<proto::Stream>,
    codec: Codec,
    compress: bool,
}

impl Encoder {
    /// Only the stream of presence knows of NULLs. The others, and the children, hold what is present.
    fn column(&mut self, all: &ArrayRef, with_bounds: bool) -> Result<()> {
        let values = &if all.null_count() > 0 { filter(all, &is_not_null(all)?)? } else { Arc::clone(all) };
        let mut stats = if with_bounds { bounds(values)? } else { ColumnStatistics::default() };
        (stats.number_of_values, stats.has_null) = (Some(values.len() as u64), Some(all.null_count() > 0));
        self.stripe.stats.push(stats);
        if let Some(nulls) = all.nulls().filter(|nulls| nulls.null_count() > 0) {
            self.stream(Kind::Present, &runs::booleans(nulls.iter()))?;
        }
        match values.data_type() {
            DataType::Boolean => self.stream(Kind::Data, &runs::booleans(values.as_boolean().values().iter())),
            DataType::Int8 => self.stream(Kind::Data, &runs::bytes(values.as_primitive::<Int8Type>().values().inner())),
            DataType::Float32 => {
                self.floats(values.as_primitive::<Float32Type>().values().iter().map(|float| float.to_le_bytes()))
            }
            DataType::Float64 => {
                self.floats(values.as_primitive::<Float64Type>().values().iter().map(|float| float.to_le_bytes()))
            }
            DataType::Utf8 | DataType::Binary => {
                let binary = cast(values, &DataType::Binary)?;
                let (offsets, data) = (binary.as_binary::<i32>().offsets(), binary.as_binary::<i32>().value_data());
                self.stream(Kind::Data, &data[offsets[0] as usize..offsets[values.len()] as usize])?;
                self.lengths(offsets)
            }
            DataType::Decimal128(_, scale) => {
                let mut data = Vec::new();
                values
                    .as_primitive::<Decimal128Type>()
                    .values()
                    .iter()
                    .for_each(|&value| runs::put_varint(runs::zigzag(value), &mut data));
                self.stream(Kind::Data, &data)?;
                self.stream(Kind::Secondary, &runs::signed(&vec![i64::from(*scale); values.len()]))
            }
            DataType::Timestamp(unit, _) => self.timestamps(whole_numbers(values)?.values(), per_second(*unit)),
            DataType::Struct(_) => {
                values.as_struct().columns().iter().try_for_each(|member| self.column(member, with_bounds))
            }
            DataType::Union(variants, _) => {
                let union = values.as_union();
                self.stream(Kind::Data, &runs::bytes(union.type_ids().inner()))?;
                variants.iter().try_for_each(|(id, _)| {
                    let own = (0..union.len())
                        .filter(|&row| union.type_id(row) == id)
                        .map(|row| union.value_offset(row) as u32);
                    self.column(&take(union.child(id), &UInt32Array::from_iter_values(own), None)?, with_bounds)
                })
            }
            DataType::List(_) => {
                let items = self.items(values.as_list())?;
                self.column(&items, with_bounds)
            }
            DataType::Map(..) => {
                let entries = self.items(&map_as_list(values.as_map()))?;
                entries.as_struct().columns().iter().try_for_each(|part| self.column(part, with_bounds))
            }
            _ => self.stream(Kind::Data, &runs::signed(whole_numbers(values)?.values())),
        }
    }

    fn floats<const N: usize>(&mut self, floats: impl Iterator<Item = [u8; N]>) -> Result<()> {
        self.stream(Kind::Data, floats.collect::<Vec<_>>().as_flattened())
    }

    fn lengths(&mut self, offsets: &[i32]) -> Result<()> {
        let lengths: Vec<i64> = offsets.windows(2).map(|pair| i64::from(pair[1] - pair[0])).collect();
        self.stream(Kind::Length, &runs::unsigned(&lengths))
    }

    fn items(&mut self, list: &ListArray) -> Result<ArrayRef> {
        let offsets = list.value_offsets();
        self.lengths(offsets)?;
        Ok(list.values().slice(offsets[0] as usize, (offsets[list.len()] - offsets[0]) as usize))
    }

    fn timestamps(&mut self, ticks: &[i64], per_second: i64) -> Result<()> {
        let (mut seconds, mut fractions) = (Vec::with_capacity(ticks.len()), Vec::with_capacity(ticks.len()));
        for tick in ticks {
            let (second, mut nanos) =
                (tick.div_euclid(per_second), tick.rem_euclid(per_second) * (1_000_000_000 / per_second));
            // Readers take a second off such a time, and would not in the last second of 1969.
            let early = second < 0 && nanos > 999_999;
            if early && second == -1 {
                return Err(Error::Invalid("ORC cannot hold a fraction of the last second of 1969".into()));
            }
            seconds.push((second + i64::from(early)).saturating_sub(EPOCH));
            // The low three bits count the trailing zeros, less one, if there are at least two.
            let mut zeros = 0;
            if nanos != 0 && nanos % 100 == 0 {
                (nanos, zeros) = (nanos / 100, 1);
                while nanos % 10 == 0 && zeros < 7 {
                    (nanos, zeros) = (nanos / 10, zeros + 1);
                }
            }
            fractions.push(nanos << 3 | zeros);
        }
        self.stream(Kind::Data, &runs::signed(&seconds))?;
        self.stream(Kind::Secondary, &runs::unsigned(&fractions))
    }

    /// A stream of the column that was started last.
    fn stream(&mut self, kind: Kind, bytes: &[u8]) -> Result<()> {
        let start = self.stripe.bytes.len();
        put_chunks(bytes, self.codec, self.compress, &mut self.stripe.bytes)?;
        let (column, length) = (self.stripe.stats.len() as u32 - 1, (self.stripe.bytes.len() - start) as u64);
        self.streams.push(proto::Stream { kind: Some(kind.into()), column: Some(column), length: Some(length) });
        Ok(())
    }
}

fn whole_numbers(values: &ArrayRef) -> Result<Int64Array> {
    Ok(cast(values, &DataType::Int64)?.as_primitive().clone())
}

fn per_second(unit: TimeUnit) -> i64 {
    match unit {
        TimeUnit::Second => 1,
        TimeUnit::Millisecond => 1_000,
        TimeUnit::Microsecond => 1_000_000,
        TimeUnit::Nanosecond => 1_000_000_000,
    }
}

fn bounds(values: &ArrayRef) -> Result<ColumnStatistics> {
    let mut stats = ColumnStatistics::default();
    let range = || whole_numbers(values).map(|numbers| min(&numbers).zip(max(&numbers)));
    match values.data_type() {
        DataType::Utf8 => {
            let text = values.as_string::<i32>();
            let range =
                min_string(text).zip(max_string(text)).filter(|(low, high)| low.len().max(high.len()) <= LONGEST_BOUND);
            stats.string_statistics = range.map(|(low, high)| proto::StringStatistics {
                minimum: Some(low.into()),
                maximum: Some(high.into()),
                ..Default::default()
            });
        }
        DataType::Date32 => {
            stats.date_statistics = range()?
                .map(|(low, high)| proto::DateStatistics { minimum: Some(low as i32), maximum: Some(high as i32) });
        }
        DataType::Timestamp(unit, _) => {
            let millis = |tick: i64| Some((i128::from(tick) * 1000).div_euclid(per_second(*unit).into()) as i64);
            stats.timestamp_statistics = range()?.map(|(low, high)| proto::TimestampStatistics {
                minimum_utc: millis(low),
                maximum_utc: millis(high),
                ..Default::default()
            });
        }
        integer if integer.is_integer() => {
            stats.int_statistics = range()?.map(|(low, high)| proto::IntegerStatistics {
                minimum: Some(low),
                maximum: Some(high),
                sum: None,
            });
        }
        _ => {}
    }
    Ok(stats)
}

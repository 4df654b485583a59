use arrow::datatypes::{DataType, Field, Fields};
use orc_rust::proto::r#type::Kind;
use orc_rust::proto::{self, ColumnStatistics, CompressionKind};
use prost::Message;

use super::stripe::{self, CHUNK, Stripe, put_chunks};
use super::{EXTENSIONS, MAGIC, Orc};
use crate::types::simplest_signed;
use crate::*;

/// The last of the Java writer's bug fixes that readers ask about: timestamps' statistics are in UTC.
const WRITER_VERSION: u32 = 6;

impl OutputFormat for Orc {
    fn extensions(&self) -> &'static [&'static str] {
        EXTENSIONS
    }

    fn stored_type(&self, field: &Field) -> Option<DataType> {
        let stored = match simplest_signed(field.data_type()) {
            DataType::FixedSizeBinary(_) => DataType::Binary,
            DataType::Null => DataType::Utf8,
            other => other,
        };
        kind(&stored).map(|_| stored)
    }

    fn holds_descriptor(&self) -> bool {
        true
    }

    fn write(&self, spec: &WriteSpec, parts: Parts, sink: Sink) -> Result<()> {
        let codec = spec.codec.unwrap_or(Codec::Snappy);
        let mut footer =
            proto::Footer { header_length: Some(MAGIC.len() as u64), row_index_stride: Some(0), ..Default::default() };
        add_type(&DataType::Struct(spec.schema.fields().clone()), &mut footer.types);
        let empty = ColumnStatistics { number_of_values: Some(0), has_null: Some(false), ..Default::default() };
        footer.statistics = vec![empty; footer.types.len()];
        let mut metadata = proto::Metadata::default();
        let (mut offset, mut rows) = (MAGIC.len() as u64, 0);
        sink.write_all(MAGIC.as_bytes())?;
        let append = |stripe: Stripe| {
            footer.stripes.push(proto::StripeInformation {
                offset: Some(offset),
                index_length: Some(0),
                data_length: Some(stripe.data_len),
                footer_length: Some(stripe.bytes.len() as u64 - stripe.data_len),
                number_of_rows: Some(stripe.rows),
                ..Default::default()
            });
            (offset, rows) = (offset + stripe.bytes.len() as u64, rows + stripe.rows);
            footer.statistics.iter_mut().zip(&stripe.stats).for_each(|(total, part)| add_stats(total, part));
            metadata.stripe_stats.push(proto::StripeStatistics { col_stats: stripe.stats });
            Ok(sink.write_all(&stripe.bytes)?)
        };
        parts.encode_in_order(|_, batches| stripe::encode(spec, codec, &batches), append)?;
        (footer.content_length, footer.number_of_rows) = (Some(offset), Some(rows));
        Ok(sink.write_all(&tail(&metadata, &footer, codec, spec.descriptor)?)?)
    }
}

fn tail(metadata: &proto::Metadata, footer: &proto::Footer, codec: Codec, descriptor: Option<&str>) -> Result<Vec<u8>> {
    let mut tail = Vec::new();
    put_chunks(&metadata.encode_to_vec(), codec, true, &mut tail)?;
    let metadata_length = tail.len() as u64;
    // Protobuf messages join by concatenation. The descriptor goes first, so no chunk's header cuts into it.
    let entry =
        descriptor.map(|text| proto::UserMetadataItem { name: Some(DESCRIPTOR_KEY.into()), value: Some(text.into()) });
    let entries = proto::Footer { metadata: entry.into_iter().collect(), ..Default::default() };
    put_chunks(&[entries.encode_to_vec(), footer.encode_to_vec()].concat(), codec, false, &mut tail)?;
    let compression = match codec {
        Codec::None => CompressionKind::None,
        Codec::Snappy => CompressionKind::Snappy,
        Codec::Gzip => CompressionKind::Zlib,
        Codec::Zstd => CompressionKind::Zstd,
    };
    let script = proto::PostScript {
        footer_length: Some(tail.len() as u64 - metadata_length),
        compression: Some(compression.into()),
        compression_block_size: Some(CHUNK as u64),
        version: vec![0, 12],
        metadata_length: Some(metadata_length),
        writer_version: Some(WRITER_VERSION),
        magic: Some(MAGIC.into()),
        ..Default::default()
    };
    tail.extend(script.encode_to_vec());
    tail.push(script.encoded_len() as u8);
    Ok(tail)
}

fn kind(data_type: &DataType) -> Option<Kind> {
    Some(match data_type {
        DataType::Boolean => Kind::Boolean,
        DataType::Int8 => Kind::Byte,
        DataType::Int16 => Kind::Short,
        DataType::Int32 => Kind::Int,
        DataType::Int64 => Kind::Long,
        DataType::Float32 => Kind::Float,
        DataType::Float64 => Kind::Double,
        DataType::Utf8 => Kind::String,
        DataType::Binary => Kind::Binary,
        DataType::Decimal128(_, 0..) => Kind::Decimal,
        DataType::Date32 => Kind::Date,
        DataType::Timestamp(_, None) => Kind::Timestamp,
        DataType::Timestamp(_, Some(_)) => Kind::TimestampInstant,
        DataType::Struct(members) if !members.is_empty() => Kind::Struct,
        DataType::List(_) => Kind::List,
        DataType::Map(..) => Kind::Map,
        DataType::Union(variants, _)
            if variants.iter().zip(0..).all(|((id, field), at)| {
                id == at && kind(field.data_type()).is_some() && !field.data_type().is_nested()
            }) =>
        {
            Kind::Union
        }
        _ => return None,
    })
}

/// Adds a type and then its children, and returns its id.
fn add_type(data_type: &DataType, types: &mut Vec<proto::Type>) -> u32 {
    let id = types.len();
    types.push(proto::Type { kind: kind(data_type).map(Into::into), ..Default::default() });
    let mut children = Fields::empty();
    match data_type {
        DataType::Decimal128(precision, scale) => {
            (types[id].precision, types[id].scale) = (Some((*precision).into()), Some(*scale as u32))
        }
        DataType::Struct(members) => {
            types[id].field_names = members.iter().map(|member| member.name().clone()).collect();
            children = members.clone();
        }
        DataType::Union(variants, _) => children = variants.iter().map(|(_, variant)| variant.clone()).collect(),
        DataType::List(item) => children = vec![item.clone()].into(),
        DataType::Map(entry, _) if let DataType::Struct(pair) = entry.data_type() => children = pair.clone(),
        _ => {}
    }
    types[id].subtypes = children.iter().map(|child| add_type(child.data_type(), types)).collect();
    id as u32
}

/// The file's statistics are counts, and the range of timestamps, by which our reader picks their unit.
fn add_stats(total: &mut ColumnStatistics, part: &ColumnStatistics) {
    total.number_of_values = Some(total.number_of_values() + part.number_of_values());
    total.has_null = Some(total.has_null() || part.has_null());
    if let Some(part) = &part.timestamp_statistics {
        let total = total.timestamp_statistics.get_or_insert_with(|| part.clone());
        (total.minimum_utc, total.maximum_utc) =
            (total.minimum_utc.min(part.minimum_utc), total.maximum_utc.max(part.maximum_utc));
    }
}

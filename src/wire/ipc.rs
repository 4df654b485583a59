//! Whole Arrow IPC streams. One from a client can claim far more than its own size, so that is checked first.

use std::panic::{AssertUnwindSafe, catch_unwind};

use arrow::array::{Array, ArrayData, AsArray, RecordBatch, make_array};
use arrow::buffer::Buffer;
use arrow::datatypes::{DataType, Schema, SchemaRef};
use arrow::ipc::reader::StreamDecoder;
use bytes::Bytes;

use super::{Encoder, Encoding};
use crate::{Error, Fault, Result};

/// Once views and dictionaries are spelled out.
const MOST_EXPANDED_BYTES: usize = 1 << 30;
const MOST_ROWS: i64 = 1 << 28;

pub fn encode_stream(schema: &Schema, batches: &[RecordBatch]) -> Result<Vec<u8>> {
    let (mut encoder, mut stream) = Encoder::start(Encoding::Arrow, schema)?;
    for batch in batches {
        stream.extend(encoder.rows(batch)?);
    }
    stream.extend(encoder.end()?);
    Ok(stream)
}

pub fn decode_stream(stream: Bytes) -> Result<(SchemaRef, Vec<RecordBatch>)> {
    check_messages(&stream).ok_or_else(damaged)??;
    let decode = || {
        let (mut decoder, mut rest, mut batches) = (StreamDecoder::new(), Buffer::from(stream), Vec::new());
        while !rest.is_empty() {
            batches.extend(decoder.decode(&mut rest).ok()?);
        }
        decoder.finish().ok()?;
        Some((decoder.schema()?, batches))
    };
    // The library's messages can quote values, and it panics on some damage.
    let (schema, batches) = catch_unwind(AssertUnwindSafe(decode)).ok().flatten().ok_or_else(damaged)?;
    let expanded = batches.iter().flat_map(RecordBatch::columns).map(|column| expanded_bytes(&column.to_data()));
    match expanded.fold(0, usize::saturating_add) <= MOST_EXPANDED_BYTES {
        true => Ok((schema, batches)),
        false => Err(too_large()),
    }
}

/// `None` if the framing is wrong.
fn check_messages(mut stream: &[u8]) -> Option<Result<()>> {
    let mut rows = 0_i64;
    while !stream.is_empty() {
        let (len, rest) = stream.strip_prefix(&[0xff; 4]).unwrap_or(stream).split_first_chunk()?;
        let (header, rest) = rest.split_at_checked(u32::from_le_bytes(*len) as usize)?;
        if header.is_empty() {
            return rest.is_empty().then_some(Ok(()));
        }
        let message = arrow::ipc::root_as_message(header).ok()?;
        if let Some(batch) = message.header_as_record_batch().or_else(|| message.header_as_dictionary_batch()?.data()) {
            if batch.compression().is_some() {
                return Some(Err(Error::Invalid("the Arrow stream's buffers must not be compressed".into())));
            }
            let lengths = batch.nodes().into_iter().flatten().map(|node| node.length()).chain([batch.length()]);
            rows = lengths.fold(rows, |rows, len| rows.saturating_add(if len < 0 { i64::MAX } else { len }));
            if rows > MOST_ROWS {
                return Some(Err(too_large()));
            }
        }
        stream = rest.get(usize::try_from(message.bodyLength()).ok()?..)?;
    }
    Some(Ok(()))
}

fn expanded_bytes(data: &ArrayData) -> usize {
    let array = make_array(data.clone());
    let children = || data.child_data().iter().map(expanded_bytes).fold(0, usize::saturating_add);
    let longest =
        |values: &ArrayData| (0..values.len()).map(|row| expanded_bytes(&values.slice(row, 1))).max().unwrap_or(0);
    match data.data_type() {
        DataType::Utf8View => array.as_string_view().lengths().map(|len| len as usize).sum(),
        DataType::BinaryView => array.as_binary_view().lengths().map(|len| len as usize).sum(),
        DataType::Dictionary(..) | DataType::RunEndEncoded(..) => {
            data.len().saturating_mul(data.child_data().last().map_or(0, longest).max(1))
        }
        DataType::ListView(_) | DataType::LargeListView(_) => data.len().saturating_mul(children()),
        nested if nested.is_nested() => children().saturating_add(array.len()),
        _ => data.get_slice_memory_size().unwrap_or(0).max(data.len()),
    }
}

fn damaged() -> Error {
    Error::Invalid("this is not an Arrow IPC stream, or it is damaged or cut short".into())
}

fn too_large() -> Error {
    Fault::TooLarge.error("the Arrow stream stands for over 1 GiB of values")
}

//! One suite that every built-in format runs, plain and encrypted.
#![expect(clippy::unwrap_used, reason = "a test fails by panicking")]

use std::sync::Arc;

use arrow::array::*;
use arrow::compute::{cast, concat_batches};
use arrow::datatypes::*;
use cloakroom_formats::conformance::{check_input, write_in_parts};
use cloakroom_formats::*;
use cloakroom_keys::Keyring;

fn keyring() -> Arc<Keyring> {
    let mut keyring = Keyring::new().unwrap();
    keyring.add(DataKey::WRAPPING_KEY, None).unwrap();
    Arc::new(keyring)
}

/// Awkward text, edge numbers and NULLs, in each type that the format can hold.
fn random_batch(format: &dyn OutputFormat, rows: usize, seed: u64) -> RecordBatch {
    let mut random = fastrand::Rng::with_seed(seed);
    let pieces = ["", ",", "\t", "\"", "\n", "\r\n", "a", "07", "é", "测", " ", "\\", "NULL", "=1"];
    let mut text = |_| {
        (random.u8(..) > 30)
            .then(|| (0..random.usize(..5)).map(|_| pieces[random.usize(..pieces.len())]).collect::<String>())
    };
    let text: ArrayRef = Arc::new((0..rows).map(&mut text).collect::<StringArray>());
    let mut number = |row| {
        (random.u8(..) > 30).then(|| {
            [i64::MIN, i64::MAX, row as i64, row as i64, row as i64, 7, random.i64(-60_000..60_000)][row / 5 % 7]
        })
    };
    let numbers: ArrayRef = Arc::new((0..rows).map(&mut number).collect::<Int64Array>());
    let small = cast(&numbers, &DataType::Int32).unwrap();
    let ticks: ArrayRef =
        Arc::new(small.as_primitive::<Int32Type>().unary::<_, Int64Type>(|value| i64::from(value) * 1_234_567_891));
    let mut columns = vec![
        Arc::clone(&text),
        Arc::clone(&numbers),
        Arc::new(Float64Array::from_iter_values((0..rows).map(|_| random.f64() * 1e9))),
    ];
    use DataType::*;
    columns.extend([Boolean, Int8, UInt16, UInt64, Decimal128(30, 4)].map(|to| cast(&numbers, &to).unwrap()));
    columns.extend([Date32, Float32].map(|to| cast(&small, &to).unwrap()));
    columns.extend(
        [Timestamp(TimeUnit::Microsecond, None), Timestamp(TimeUnit::Nanosecond, Some("UTC".into()))]
            .map(|to| cast(&ticks, &to).unwrap()),
    );
    columns.extend([Binary, Utf8View].map(|to| cast(&text, &to).unwrap()));
    let members = Fields::from(vec![Field::new("t", Utf8, true), Field::new("n", Int64, true)]);
    let pairs: ArrayRef =
        Arc::new(StructArray::new(members, vec![Arc::clone(&text), Arc::clone(&numbers)], small.nulls().cloned()));
    let offsets = arrow::buffer::OffsetBuffer::from_lengths(
        (0..rows).map(|row| if row + 1 == rows { 0 } else { 2 * ((row + 1) % 2) }),
    );
    columns.push(Arc::new(ListArray::new(
        Field::new_list_field(pairs.data_type().clone(), true).into(),
        offsets,
        Arc::clone(&pairs),
        None,
    )));
    columns.push(pairs);
    let mut map = MapBuilder::new(None, StringBuilder::new(), Date32Builder::new());
    for row in 0..rows {
        for entry in 0..row % 3 {
            map.keys().append_value(entry.to_string());
            map.values().append_option((row % 2 == 0).then_some(row as i32));
        }
        map.append(row % 6 > 0).unwrap();
    }
    columns.push(Arc::new(map.finish()));
    columns.retain(|column| {
        format.stored_schema(&Schema::new(vec![Field::new("x", column.data_type().clone(), true)])).is_ok()
    });
    RecordBatch::try_from_iter_with_nullable(
        columns.into_iter().enumerate().map(|(at, column)| (format!("c{at}"), column, true)),
    )
    .unwrap()
}

fn identify(format: &dyn OutputFormat, bytes: Vec<u8>, options: &ReadOptions) -> Result<Identified> {
    let file = MemoryFile { name: format!("file.{}", format.extensions()[0]), bytes: bytes.into() };
    Formats::default().identify(Arc::new(file), None, options)
}

fn read_all(
    format: &dyn OutputFormat,
    bytes: Vec<u8>,
    options: &ReadOptions,
    schema: &SchemaRef,
) -> Result<RecordBatch> {
    let identified = identify(format, bytes, options)?;
    let file = identified.format.open_all(&[identified.source], options)?.remove(0);
    if identified.data_key.is_none() && file.data_key().is_none() {
        return Err(Error::Invalid("not encrypted".into()));
    }
    let mut batches = Vec::new();
    for split in file.splits() {
        batches.extend(read_split(&*file, split, &Selection::all(Arc::clone(schema)))?.collect::<Result<Vec<_>>>()?);
    }
    Ok(concat_batches(schema, &batches)?)
}

#[test]
fn the_splits_of_every_format_give_each_row_once_in_order() {
    let (keyring, mut random) = (keyring(), fastrand::Rng::with_seed(1));
    let key = DataKey::generate(&keyring).unwrap();
    for format in Formats::default().outputs() {
        let codecs = [
            None,
            Some(Codec::Gzip),
            Some(Codec::Zstd),
            format.holds_descriptor().then_some(Codec::Snappy),
            Some(Codec::None),
        ];
        for (seed, (rows, codec)) in [0, 1, 40, 75, 90].into_iter().zip(codecs).enumerate() {
            let batch = random_batch(&**format, rows, seed as u64);
            let spec = WriteSpec {
                codec,
                key: (rows == 40).then_some(&key),
                descriptor: Some("opaque"),
                ..WriteSpec::plain(batch.schema())
            };
            let options = ReadOptions {
                keyring: Some(Arc::clone(&keyring)),
                written_from: Some(batch.schema()),
                ..ReadOptions::default()
            };
            let file =
                identify(&**format, write_in_parts(&**format, &spec, &batch, random.usize(5..40)).unwrap(), &options)
                    .unwrap();
            let name = format.extensions()[0];
            check_input(&*file.format, &file.source, &options, &batch)
                .map_err(|error| format!("{name}, {rows} rows: {error}"))
                .unwrap();
            let opened = file.format.open(file.source, &options).unwrap();
            assert_eq!(
                file.descriptor.as_deref().or(opened.descriptor()).is_some(),
                format.holds_descriptor() || rows == 40
            );
        }
    }
}

#[test]
fn any_flipped_byte_or_cut_in_an_encrypted_file_is_an_error() {
    let keyring = keyring();
    for format in Formats::default().outputs() {
        let (batch, key) =
            (random_batch(&**format, 6, 1).project(&[0, 1]).unwrap(), DataKey::generate(&keyring).unwrap());
        let spec = WriteSpec { key: Some(&key), descriptor: Some("opaque"), ..WriteSpec::plain(batch.schema()) };
        let bytes = write_in_parts(&**format, &spec, &batch, 3).unwrap();
        let options = ReadOptions {
            keyring: Some(Arc::clone(&keyring)),
            written_from: Some(batch.schema()),
            ..ReadOptions::default()
        };
        let read = |bytes| read_all(&**format, bytes, &options, &batch.schema());
        assert_eq!(read(bytes.clone()).unwrap(), batch);
        assert!(read([&bytes[..], b"x"].concat()).is_err());
        for at in 0..bytes.len() {
            let mut flipped = bytes.clone();
            flipped[at] ^= 1 << (at % 8);
            assert!(read(flipped).is_err(), "{}: byte {at} of {} was flipped", format.extensions()[0], bytes.len());
            assert!(read(bytes[..at].to_vec()).is_err(), "{}: cut at {at}", format.extensions()[0]);
        }
    }
}

#[test]
fn swapped_or_dropped_chunks_are_an_error() {
    let keyring = keyring();
    let mut random = fastrand::Rng::with_seed(2);
    let noise =
        StringArray::from_iter_values((0..400).map(|_| (0..1000).map(|_| random.alphanumeric()).collect::<String>()));
    let batch = RecordBatch::try_from_iter([("noise", Arc::new(noise) as ArrayRef)]).unwrap();
    let options = ReadOptions {
        keyring: Some(Arc::clone(&keyring)),
        written_from: Some(batch.schema()),
        ..ReadOptions::default()
    };
    for format in Formats::default().outputs() {
        let write = || {
            let key = DataKey::generate(&keyring).unwrap();
            let spec = WriteSpec { key: Some(&key), codec: Some(Codec::None), ..WriteSpec::plain(batch.schema()) };
            write_in_parts(&**format, &spec, &batch, 100).unwrap()
        };
        let (bytes, other) = (write(), write());
        let length_at = |at: usize| 4 + u32::from_le_bytes(bytes[at..at + 4].try_into().unwrap()) as usize;
        // A Parquet row group here is a page's header and the page; an envelope has chunks after its header.
        let (start, chunk) = if format.encrypts() {
            (4, length_at(4) + length_at(4 + length_at(4)))
        } else {
            (8 + length_at(8), 65_552)
        };
        let [first, second] = [0, 1].map(|at| &bytes[start + at * chunk..][..chunk]);
        let (head, tail) = (&bytes[..start], &bytes[start + 2 * chunk..]);
        let read = |pieces: &[&[u8]]| read_all(&**format, pieces.concat(), &options, &batch.schema());
        assert_eq!(read(&[head, first, second, tail]).unwrap(), batch);
        for changed in [
            &[head, second, first, tail][..],
            &[head, first, first, tail],
            &[head, first, tail],
            &[head, first, second],
            &[head, &other[start..][..chunk], second, tail],
        ] {
            assert!(read(changed).is_err(), "{}", format.extensions()[0]);
        }
    }
}

#[test]
fn a_cut_avro_file_is_not_taken_for_a_shorter_one() {
    let (format, _) = Formats::default().output_for("avro").unwrap();
    let batch = random_batch(&*format, 20, 3);
    let bytes = write_in_parts(&*format, &WriteSpec::plain(batch.schema()), &batch, 10).unwrap();
    for cut in 1..200 {
        let file = identify(&*format, bytes[..bytes.len() - cut].to_vec(), &ReadOptions::default()).unwrap();
        assert!(file.format.open(file.source, &ReadOptions::default()).is_err());
    }
}

#[test]
fn a_librarys_message_loses_what_it_quotes() {
    assert_eq!(scrub("Cannot cast string '123-45-6789' to Int32"), "Cannot cast string …");
    assert_eq!(scrub("can't decode Decimal128 value 123456789"), "can't decode Decimal128 value …");
}

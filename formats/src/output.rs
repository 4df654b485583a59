use std::collections::HashSet;
use std::io::Write;
use std::str::FromStr;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef};

use crate::encryption::Envelope;
use crate::{DataKey, Error, Pace, Result, conform, in_order};

/// A file format that can be written.
pub trait OutputFormat: Send + Sync {
    /// As for [`InputFormat`](crate::InputFormat).
    fn extensions(&self) -> &'static [&'static str];

    /// The type that holds the field's values without loss, or `None` if the format has none. It is asked
    /// about a nested field, and then about the members of its answer.
    fn stored_type(&self, field: &Field) -> Option<DataType>;

    /// Whether `write` stores the descriptor in the file, in one piece and as it is.
    fn holds_descriptor(&self) -> bool {
        false
    }

    /// Whether `write` encrypts. Other formats are put in an envelope, and never see a key.
    fn encrypts(&self) -> bool {
        false
    }

    /// Writes a whole file. `spec.schema`, and the parts, are in stored types.
    fn write(&self, spec: &WriteSpec, parts: Parts, sink: Sink) -> Result<()>;

    /// The schema that a file gets, or the first column that it cannot hold.
    fn stored_schema(&self, schema: &Schema) -> Result<SchemaRef> {
        let stored = |field: &FieldRef| {
            stored_field(field, &|field| self.stored_type(field)).map_err(|found| Error::Column {
                column: field.name().clone(),
                cause: format!(
                    "{} files cannot hold the type {found}; choose another format, or drop the column",
                    self.extensions()[0]
                ),
            })
        };
        Ok(Arc::new(Schema::new(schema.fields().iter().map(stored).collect::<Result<Vec<_>>>()?)))
    }
}

fn stored_field(
    field: &Field,
    stored_type: &dyn Fn(&Field) -> Option<DataType>,
) -> std::result::Result<FieldRef, DataType> {
    let member = |member: &FieldRef| stored_field(member, stored_type);
    let data_type = match stored_type(field).ok_or_else(|| field.data_type().clone())? {
        DataType::Struct(members) => {
            DataType::Struct(members.iter().map(member).collect::<std::result::Result<_, _>>()?)
        }
        DataType::Map(entry, sorted) => DataType::Map(member(&entry)?, sorted),
        DataType::List(item) => DataType::List(member(&item)?),
        DataType::LargeList(item) => DataType::LargeList(member(&item)?),
        DataType::FixedSizeList(item, size) => DataType::FixedSizeList(member(&item)?, size),
        leaf => leaf,
    };
    let nullable = field.is_nullable() || (field.data_type().is_null() && !data_type.is_null());
    Ok(Arc::new(field.clone().with_data_type(data_type).with_nullable(nullable)))
}

pub type Sink<'a> = &'a mut (dyn Write + Send);

#[derive(Clone)]
pub struct WriteSpec<'a> {
    pub schema: SchemaRef,
    pub descriptor: Option<&'a str>,
    pub key: Option<&'a DataKey>,
    /// `None` for the format's default.
    pub codec: Option<Codec>,
    /// Columns of tokens, which are too random to be worth compressing or describing.
    pub random_columns: HashSet<String>,
    /// Columns that rows are looked up by, which are described even so.
    pub key_columns: HashSet<String>,
    /// Whether to choose what is fastest to read again, over what every other program can read.
    pub is_for_scans: bool,
}

impl WriteSpec<'_> {
    pub fn plain(schema: SchemaRef) -> Self {
        Self {
            schema,
            descriptor: None,
            key: None,
            codec: None,
            random_columns: HashSet::new(),
            key_columns: HashSet::new(),
            is_for_scans: false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Codec {
    None,
    Snappy,
    Gzip,
    Zstd,
}

impl FromStr for Codec {
    type Err = &'static str;

    fn from_str(name: &str) -> std::result::Result<Self, Self::Err> {
        match name {
            "none" => Ok(Self::None),
            "snappy" => Ok(Self::Snappy),
            "gzip" | "gz" | "deflate" | "zlib" => Ok(Self::Gzip),
            "zstd" | "zst" => Ok(Self::Zstd),
            _ => Err("the codecs are none, snappy, gzip and zstd"),
        }
    }
}

impl Codec {
    /// One block, as Avro and ORC store it: `Gzip` is bare deflate there.
    pub(crate) fn compress(self, block: &[u8]) -> Result<Vec<u8>> {
        match self {
            Self::None => Ok(block.to_vec()),
            Self::Snappy => snap::raw::Encoder::new().compress_vec(block).map_err(Error::unwritable),
            Self::Gzip => {
                let mut encoder = flate2::write::DeflateEncoder::new(Vec::new(), flate2::Compression::fast());
                encoder.write_all(block)?;
                Ok(encoder.finish()?)
            }
            Self::Zstd => Ok(zstd::bulk::compress(block, 1)?),
        }
    }
}

/// Makes the rows of a row group, a stripe or a run of lines. It runs on the thread that encodes them.
pub type Part<'a> = Box<dyn FnOnce() -> Result<Vec<RecordBatch>> + Send + 'a>;

/// The parts of a file, in order.
pub struct Parts<'a> {
    sample: Option<RecordBatch>,
    parts: Box<dyn Iterator<Item = Part<'a>> + Send + 'a>,
    schema: SchemaRef,
}

impl Parts<'_> {
    /// The file's first rows, for choosing encodings.
    pub fn sample(&self) -> Option<&RecordBatch> {
        self.sample.as_ref()
    }

    /// Encodes numbered parts in parallel, and appends the results in order.
    pub fn encode_in_order<T: Send>(
        self,
        encode: impl Fn(usize, Vec<RecordBatch>) -> Result<T> + Send + Sync,
        mut append: impl FnMut(T) -> Result<()>,
    ) -> Result<()> {
        let Self { parts, schema, .. } = self;
        let work = |(number, part): (usize, Part)| {
            let batches = part()?.into_iter().map(|batch| conform(&batch, &schema)).collect::<Result<_>>()?;
            Ok([encode(number, batches)])
        };
        std::thread::scope(|scope| {
            in_order(scope, parts.enumerate(), Pace::default(), work).try_for_each(|encoded| append(encoded?))
        })
    }
}

/// Writes `parts` as one file, encrypted if `spec` has a key. `spec.schema` is the parts' own schema.
pub fn write_file<'a>(
    format: &dyn OutputFormat,
    spec: &WriteSpec,
    mut parts: impl Iterator<Item = Part<'a>> + Send + 'a,
    sink: Sink,
) -> Result<()> {
    let schema = format.stored_schema(&spec.schema)?;
    let first = parts.next().map(|part| part()).transpose()?;
    let sample = first.iter().flatten().next().map(|batch| conform(batch, &schema)).transpose()?;
    let first = first.map(|batches| Box::new(move || Ok(batches)) as Part);
    let parts = Parts { sample, parts: Box::new(first.into_iter().chain(parts)), schema: Arc::clone(&schema) };
    let spec = WriteSpec { schema, ..spec.clone() };
    match spec.key.filter(|_| !format.encrypts()) {
        Some(key) => {
            let mut envelope = Envelope::start(sink, key, format.extensions()[0], spec.descriptor)?;
            format.write(&WriteSpec { key: None, descriptor: None, ..spec }, parts, &mut envelope)?;
            envelope.finish()
        }
        None => format.write(&spec, parts, sink),
    }
}

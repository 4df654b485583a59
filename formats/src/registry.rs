use std::sync::Arc;

use crate::avro::Avro;
use crate::encryption::Envelope;
use crate::orc::Orc;
use crate::parquet::Parquet;
use crate::text::{Csv, JsonLines};
use crate::{Codec, DataKey, Error, InputFormat, OutputFormat, ReadOptions, Result, Source};

/// The formats that a gateway knows.
#[derive(Clone)]
pub struct Formats {
    inputs: Vec<Arc<dyn InputFormat>>,
    outputs: Vec<Arc<dyn OutputFormat>>,
}

/// A file whose format is known, with any envelope taken off.
pub struct Identified {
    pub format: Arc<dyn InputFormat>,
    pub source: Arc<dyn Source>,
    /// From the envelope, or from the file beside it. `InputFile::descriptor` is the third place.
    pub descriptor: Option<String>,
    /// The envelope's key.
    pub data_key: Option<DataKey>,
}

impl Default for Formats {
    fn default() -> Self {
        let (csv, tsv) = (Arc::new(Csv::COMMAS), Arc::new(Csv::TABS));
        Self {
            inputs: vec![
                Arc::new(Parquet),
                Arc::new(Avro),
                Arc::new(Orc),
                csv.clone(),
                tsv.clone(),
                Arc::new(JsonLines),
            ],
            outputs: vec![Arc::new(Parquet), Arc::new(Avro), Arc::new(Orc), csv, tsv, Arc::new(JsonLines)],
        }
    }
}

impl Formats {
    /// The ending of the file that holds the descriptor of a format with no place for one.
    pub const SIDECAR: &str = ".cloakroom";

    /// The name of a source that has none, and is CSV unless its content says otherwise.
    pub const STDIN: &str = "standard input";

    pub fn add_input(&mut self, format: Arc<dyn InputFormat>) {
        self.inputs.insert(0, format);
    }

    pub fn add_output(&mut self, format: Arc<dyn OutputFormat>) {
        self.outputs.insert(0, format);
    }

    pub fn outputs(&self) -> &[Arc<dyn OutputFormat>] {
        &self.outputs
    }

    /// The format and codec that a file's name, or a format's, stands for: `out.csv.gz`, `orc`.
    pub fn output_for(&self, name: &str) -> Result<(Arc<dyn OutputFormat>, Option<Codec>)> {
        let (extension, codec) = extension_of(name);
        let format = self.outputs.iter().find(|format| format.extensions().contains(&extension.as_str()));
        let names = || self.outputs.iter().map(|format| format.extensions()[0]);
        Ok((Arc::clone(format.ok_or_else(|| unknown(names(), "--format").in_file(name))?), codec))
    }

    /// Finds the format from the envelope, else from `declared`, else from the name, else from the content.
    pub fn identify(
        &self,
        source: Arc<dyn Source>,
        declared: Option<&str>,
        options: &ReadOptions,
    ) -> Result<Identified> {
        let name = source.name().to_owned();
        self.identify_unnamed(source, declared, options).map_err(|error| error.in_file(&name))
    }

    fn identify_unnamed(
        &self,
        source: Arc<dyn Source>,
        declared: Option<&str>,
        options: &ReadOptions,
    ) -> Result<Identified> {
        let named = |name: &str| {
            let extension = extension_of(name).0;
            self.inputs.iter().find(|format| format.extensions().contains(&extension.as_str())).cloned()
        };
        let unknown = || unknown(self.inputs.iter().map(|format| format.extensions()[0]), "--input-format");
        let start = source.read_some(0, 16)?;
        if Envelope::recognizes(&start) {
            let Envelope { format, descriptor, key, content } = Envelope::open(source, options.keyring.as_deref())?;
            return Ok(Identified {
                format: named(&format).ok_or_else(unknown)?,
                source: content,
                descriptor,
                data_key: Some(key),
            });
        }
        // `PARENT,CHILD` starts as an encrypted Parquet file does, so only bytes that are no text beat the name.
        let is_binary = start.iter().any(|byte| byte.is_ascii_control() && !byte.is_ascii_whitespace());
        let by_content = || self.inputs.iter().find(|format| format.recognizes(&start)).cloned();
        let format = match declared {
            Some(declared) => named(declared),
            None if is_binary && by_content().is_some() => by_content(),
            None if source.name() == Self::STDIN => {
                named(if start.trim_ascii_start().starts_with(b"{") { "jsonl" } else { "csv" })
            }
            None => named(source.name()).or_else(by_content),
        };
        let sidecar = source.read_beside("", Self::SIDECAR)?;
        let descriptor = sidecar.map(|bytes| String::from_utf8_lossy(&bytes).trim().to_owned());
        Ok(Identified { format: format.ok_or_else(unknown)?, source, descriptor, data_key: None })
    }
}

fn extension_of(name: &str) -> (String, Option<Codec>) {
    let name = name.to_lowercase();
    let mut endings = name.rsplit('.');
    let last = endings.next().unwrap_or_default();
    match (last, endings.next()) {
        ("gz" | "zst", Some(before)) => (before.to_owned(), last.parse().ok()),
        _ => (last.to_owned(), None),
    }
}

fn unknown<'a>(names: impl Iterator<Item = &'a str>, option: &str) -> Error {
    Error::Invalid(format!(
        "its format is not known; give {option} with one of {}",
        names.collect::<Vec<_>>().join(", ")
    ))
}

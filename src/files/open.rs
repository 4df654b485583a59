use std::io;
use std::sync::Arc;

use arrow::datatypes::FieldRef;
use cloakroom_formats::{
    ForeignKeys, Formats, Identified, InputFile, Pace, ReadOptions, Source, TextOptions, in_order, is_declared, storage,
};
use cloakroom_tokens::detect;
use sha2::{Digest, Sha256};

use super::{DataFile, Dataset, Descriptor, Located, locate};
use crate::catalog::State;
use crate::error::refuse;
use crate::names::Paths;
use crate::{Error, Result};

pub type TextSettings = TextOptions;

/// What to read, and what the files cannot say about themselves.
#[derive(Clone, Default)]
pub struct Input {
    /// Files, folders or globs. `-` is standard input.
    pub locations: Vec<String>,
    pub format: Option<String>,
    pub text: TextSettings,
    pub foreign_keys: Arc<ForeignKeys>,
}

impl Input {
    pub fn at(location: impl Into<String>) -> Self {
        Self { locations: vec![location.into()], ..Self::default() }
    }
}

/// The files of an input. It can open them again, as it must after a wrong guess at a type.
pub struct Opener<'a> {
    formats: &'a Formats,
    state: Option<&'a State>,
    format: Option<String>,
    options: ReadOptions,
    sources: Vec<(Located, Arc<dyn Source>)>,
}

impl<'a> Opener<'a> {
    /// Without a state, protected files cannot be opened.
    pub fn new(formats: &'a Formats, state: Option<&'a State>, input: &Input) -> Result<Self> {
        let files = if input.locations == ["-"] {
            vec![Located { path: "-".into(), partition: Vec::new() }]
        } else {
            locate(&input.locations)?
        };
        Self::of_files(formats, state, input, files)
    }

    pub fn of_files(
        formats: &'a Formats,
        state: Option<&'a State>,
        input: &Input,
        files: Vec<Located>,
    ) -> Result<Self> {
        let options = ReadOptions {
            keyring: state.map(|state| Arc::clone(&state.keyring)),
            foreign_keys: Arc::clone(&input.foreign_keys),
            text: input.text.clone(),
            ..ReadOptions::default()
        };
        let spool = |name: &str, mut stream: Box<dyn io::Read>| {
            options.spool.store(name, |spool| Ok(io::copy(&mut stream, spool).map(drop)?))
        };
        let source = |file: Located| {
            let source: Arc<dyn Source> = match file.path.metadata() {
                _ if file.path.as_os_str() == "-" => spool(Formats::STDIN, Box::new(io::stdin()))?,
                Ok(pipe) if !pipe.is_file() => spool(&file.shown(), Box::new(std::fs::File::open(&file.path)?))?,
                _ => storage::open(&file.path, file.shown())?,
            };
            Ok((file, source))
        };
        let sources = files.into_iter().map(source).collect::<Result<_>>()?;
        let format = input.format.clone();
        Ok(Self { formats, state, format, options, sources })
    }

    /// For a clear file that has no path.
    pub fn of_source(formats: &'a Formats, source: Arc<dyn Source>) -> Self {
        let file = Located { path: source.name().into(), partition: Vec::new() };
        Self { formats, state: None, format: None, options: ReadOptions::default(), sources: vec![(file, source)] }
    }

    /// Differs once a file is added, removed or changed.
    pub fn stamp(&self) -> [u8; 32] {
        let stamps = self.sources.iter().map(|(file, source)| format!("{:?} {}\n", file.path, source.stamp()));
        stamps.fold(Sha256::new(), Sha256::chain_update).finalize().into()
    }

    /// Gives text files the types of a table's columns, after any that the user declared.
    pub fn expecting(mut self, fields: impl IntoIterator<Item = FieldRef>) -> Self {
        self.options.text.known_fields.extend(fields);
        self
    }

    /// Runs `work`, and once more with types from every row if a sample gave a wrong one.
    pub fn with_dataset<T>(&self, may_sample: bool, work: impl Fn(Dataset) -> Result<T>) -> Result<T> {
        match work(self.open(!may_sample)?) {
            Err(error) if may_sample && matches!(error.cause(), Error::Formats(cause) if cause.is_wrong_guess()) => {
                work(self.open(true)?)
            }
            done => done,
        }
    }

    /// Leaves out the files whose ids `is_known` takes. Returns the others' ids, and how many were left out. An id
    /// stands for a file's name, partition and content.
    pub fn skip_files(&mut self, is_known: impl Fn(&str) -> bool) -> Result<(Vec<String>, usize)> {
        const WINDOW: u64 = 4 << 20;
        let (mut ids, before) = (Vec::new(), self.sources.len());
        for (file, source) in std::mem::take(&mut self.sources) {
            let window = |start| Ok([Ok(Sha256::digest(source.read_some(start, WINDOW)?))]);
            let name = Sha256::new_with_prefix(format!("{:?} {:?}", file.path.file_name(), file.partition));
            let digest = std::thread::scope(|scope| {
                let mut windows = in_order(scope, (0..source.size()).step_by(WINDOW as usize), Pace::default(), window);
                windows.try_fold(name, |digest, window| window.map(|window| digest.chain_update(window)))
            });
            let id = hex::encode(&digest.map_err(|error| error.in_file(source.name()))?.finalize()[..16]);
            if !is_known(&id) {
                ids.push(id);
                self.sources.push((file, source));
            }
        }
        Ok((ids, before - self.sources.len()))
    }

    pub fn open(&self, thorough: bool) -> Result<Dataset> {
        let dataset = Dataset::new(self.open_files(thorough)?, self.state)?;
        self.check_header(&dataset).map_err(|error| error.at(&dataset.files[0].name))?;
        Ok(dataset)
    }

    /// Each file, with its descriptor checked, but not yet compared with the others.
    pub fn open_files(&self, thorough: bool) -> Result<Vec<DataFile>> {
        let options = ReadOptions { thorough, ..self.options.clone() };
        let identify = |(_, source): &(Located, Arc<dyn Source>)| {
            self.formats.identify(Arc::clone(source), self.format.as_deref(), &options)
        };
        let identified = self.sources.iter().map(identify).collect::<std::result::Result<Vec<_>, _>>()?;
        let mut files = Vec::with_capacity(identified.len());
        // Clear files of one format are opened together, so that they get the same types.
        let together = |a: &Identified, b: &Identified| {
            a.descriptor.is_none() && b.descriptor.is_none() && Arc::ptr_eq(&a.format, &b.format)
        };
        for run in identified.chunk_by(together) {
            let outer = run[0]
                .descriptor
                .as_deref()
                .map(|text| self.verify(text, &run[0], run[0].data_key.is_some()))
                .transpose()?;
            let written_from =
                outer.as_ref().zip(self.state).map(|(descriptor, state)| state.plan(&descriptor.layout)).transpose()?;
            let options = ReadOptions {
                written_from: written_from.map(|plan| Arc::clone(plan.protected_schema())),
                ..options.clone()
            };
            let sources: Vec<_> = run.iter().map(|file| Arc::clone(&file.source)).collect();
            for (identified, file) in run.iter().zip(run[0].format.open_all(&sources, &options)?) {
                let descriptor = self.descriptor(identified, &*file, outer.clone())?;
                files.push(DataFile::new(
                    self.sources[files.len()].0.clone(),
                    identified.source.name(),
                    file,
                    descriptor,
                )?);
            }
        }
        Ok(files)
    }

    /// Names are never tokenized, and a declared type must not silently miss.
    fn check_header(&self, dataset: &Dataset) -> Result<()> {
        let (schema, text) = (&dataset.layout.schema, &self.options.text);
        let is_guessed = text.header_line.is_none() && !dataset.is_protected && dataset.files[0].file.guessed_header();
        if let Some(at) = schema.fields().iter().position(|field| is_guessed && detect::is_identifier(field.name())) {
            refuse!(
                "the name of column {} looks like data; give --header-line with the header's line, or --no-header",
                at + 1
            );
        }
        for declared in text.known_fields.iter().filter(|field| is_declared(field)) {
            let name = Paths::of(schema).resolve_parts(std::slice::from_ref(declared.name()))?.concat();
            if schema.field_with_name(&name)?.data_type() != declared.data_type() {
                refuse!("--type is for CSV and JSON, and {name:?} has a type of its own");
            }
        }
        Ok(())
    }

    /// The data key of the first file.
    pub fn data_key(&self) -> Result<zeroize::Zeroizing<String>> {
        let identified = self.formats.identify(Arc::clone(&self.sources[0].1), None, &self.options)?;
        let inner = identified
            .data_key
            .is_none()
            .then(|| identified.format.open_all(&[Arc::clone(&identified.source)], &self.options))
            .transpose()?;
        match identified.data_key.as_ref().or_else(|| inner.as_ref()?[0].data_key()) {
            Some(key) => Ok(hex::encode(key.key.expose_secret()).into()),
            None => refuse!("{}: Cloakroom did not encrypt it", identified.source.name()),
        }
    }

    fn descriptor(
        &self,
        identified: &Identified,
        file: &dyn InputFile,
        outer: Option<Descriptor>,
    ) -> Result<Option<Descriptor>> {
        match (outer, file.descriptor()) {
            (Some(outer), _) => Ok(Some(outer)),
            (None, Some(text)) => self.verify(text, identified, file.data_key().is_some()).map(Some),
            (None, None) => Ok(None),
        }
    }

    fn verify(&self, text: &str, file: &Identified, encrypted: bool) -> Result<Descriptor> {
        Descriptor::open(text, self.options.keyring.as_deref(), &*file.source, encrypted)
            .map_err(|error| error.at(file.source.name()))
    }
}

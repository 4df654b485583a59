//! Turns files, folders and globs into a list of files, with the values of their partition folders.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use cloakroom_formats::Formats;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

use crate::error::refuse;
use crate::{Error, Result};

/// Hive's name for the folder of NULLs.
const NULL_FOLDER: &str = "__HIVE_DEFAULT_PARTITION__";
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
/// How the names start that Hadoop, Spark and Parquet's tools leave beside data.
const MARKERS: [&str; 8] = [
    "_SUCCESS",
    "_temporary",
    "_metadata",
    "_common_metadata",
    "_spark_metadata",
    "_started",
    "_committed",
    "_KEY_MATERIAL_FOR_",
];
const DEEPEST: usize = 32;
const MOST_FILES: usize = 1_000_000;

/// Column names and values, from folders such as `region=north`.
pub type Partition = Vec<(String, Option<String>)>;

#[derive(Clone)]
pub struct Located {
    pub path: PathBuf,
    pub partition: Partition,
}

impl Located {
    /// The path without its partition values, which may be sensitive.
    pub fn shown(&self) -> String {
        let folders = self.path.parent().unwrap_or(Path::new("")).iter().map(|part| {
            let part = part.to_string_lossy();
            part.split_once('=').map_or_else(|| part.to_string(), |(column, _)| format!("{column}=…"))
        });
        folders.collect::<PathBuf>().join(self.path.file_name().unwrap_or_default()).display().to_string()
    }
}

/// In order of name, each file once. Only folders below a given folder, or matched by a glob, are partitions.
pub fn locate(locations: &[String]) -> Result<Vec<Located>> {
    let mut found = Vec::new();
    // A glob that the shell expanded has the same partitions as one that it did not.
    let is_shared = |folder: &&Path| locations.iter().all(|location| Path::new(location).starts_with(folder));
    let shared = locations.first().and_then(|first| Path::new(first).ancestors().find(is_shared));
    for location in locations {
        let (path, before) = (Path::new(location), found.len());
        if path.exists() || !is_glob(location) {
            walk(path, shared.unwrap_or(path), 0, &mut found)?;
        } else {
            let base: PathBuf = path.iter().take_while(|part| !is_glob(&part.to_string_lossy())).collect();
            let matches = glob::glob(location).map_err(|error| Error::Invalid(error.msg.into()).at(location))?;
            for matched in matches {
                let matched = matched.map_err(|error| Error::Io(error.into()).at(location))?;
                if !matched.strip_prefix(&base).unwrap_or(&matched).iter().any(is_bookkeeping) {
                    walk(&matched, &base, 0, &mut found)?;
                }
            }
        }
        if found.len() == before {
            refuse!("{location}: there are no data files there");
        }
    }
    let mut seen = HashSet::new();
    found.retain(|file| seen.insert(fs::canonicalize(&file.path).unwrap_or_else(|_| file.path.clone())));
    Ok(found)
}

fn is_glob(location: &str) -> bool {
    location.contains(['*', '?', '['])
}

/// Names such as `_SUCCESS`, `.part.crc` and `README.md`. A partition's folder is never one, whatever its value.
fn is_bookkeeping(name: &std::ffi::OsStr) -> bool {
    let name = name.to_string_lossy();
    let is_notes = name.ends_with(".md") || ["README", "LICENSE", "NOTICE"].contains(&name.trim_end_matches(".txt"));
    let is_marker = MARKERS.iter().any(|marker| name.starts_with(marker));
    name.starts_with('.') || (!name.contains('=') && (is_marker || is_notes || name.ends_with(Formats::SIDECAR)))
}

fn walk(path: &Path, base: &Path, depth: usize, found: &mut Vec<Located>) -> Result<()> {
    let at = |cause| Error::from(cause).at(Located { path: path.to_owned(), partition: Vec::new() }.shown());
    if !fs::metadata(path).map_err(at)?.is_dir() {
        let folders = path.strip_prefix(base).ok().and_then(Path::parent).unwrap_or(Path::new(""));
        let partition = folders.iter().filter_map(|folder| folder.to_str()?.split_once('=')).map(partition_value);
        found.push(Located { path: path.to_owned(), partition: partition.collect::<Result<_>>()? });
        return if found.len() > MOST_FILES { refuse!("there are over a million files") } else { Ok(()) };
    }
    if depth == DEEPEST {
        refuse!("{}: its folders are nested over {DEEPEST} deep", base.display());
    }
    let mut names = fs::read_dir(path)
        .and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect::<std::io::Result<Vec<_>>>())
        .map_err(at)?;
    if let Some(log) = names.iter().find(|name| ["_delta_log", ".hoodie"].iter().any(|log| *name == log)) {
        refuse!(
            "{}: with {} it is a table with a log, whose files include deleted rows; export it first",
            base.display(),
            log.display()
        );
    }
    names.sort();
    names
        .iter()
        .filter(|name| !is_bookkeeping(name))
        .try_for_each(|name| walk(&path.join(name), base, depth + 1, found))
}

fn partition_value((column, value): (&str, &str)) -> Result<(String, Option<String>)> {
    let decode = |text| match percent_decode_str(text).decode_utf8() {
        Ok(decoded) => Ok(decoded.into_owned()),
        Err(_) => refuse!("a partition folder of {column:?} is not UTF-8"),
    };
    Ok((decode(column)?, (value != NULL_FOLDER).then(|| decode(value)).transpose()?))
}

/// The inverse of reading partition folders.
pub fn partition_folder(partition: &Partition) -> PathBuf {
    let escape = |text: &str| utf8_percent_encode(text, ESCAPED).to_string();
    partition
        .iter()
        .map(|(column, value)| format!("{}={}", escape(column), value.as_deref().map_or(NULL_FOLDER.into(), escape)))
        .collect()
}

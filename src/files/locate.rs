//! Turns files, folders and globs into a list of files, with the values of their partition folders.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use cloakroom_formats::{Formats, storage};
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
    pub fn shown(&self) -> String {
        shown(&self.path)
    }
}

/// The path without its partition values, which may be sensitive.
pub fn shown(path: &Path) -> String {
    let path = path.to_string_lossy();
    let (folders, name) = path.split_at(path.rfind('/').map_or(0, |at| at + 1));
    let hide =
        |folder: &str| folder.split_once('=').map_or_else(|| folder.to_owned(), |(column, _)| format!("{column}=…/"));
    folders.split_inclusive('/').map(hide).collect::<String>() + name
}

/// In order of name, each file once. Only folders below a given folder, or matched by a glob, are partitions.
pub fn locate(locations: &[String]) -> Result<Vec<Located>> {
    let mut found = Vec::new();
    // A glob that the shell expanded has the same partitions as one that it did not.
    let is_shared = |folder: &&Path| locations.iter().all(|location| Path::new(location).starts_with(folder));
    let shared = locations.first().and_then(|first| Path::new(first).ancestors().find(is_shared));
    for location in locations {
        let (path, before) = (Path::new(location), found.len());
        if storage::is_remote(&storage::absolute(path)?) {
            list_objects(location, shared.unwrap_or(path), &mut found).map_err(|error| error.at(shown(path)))?;
        } else if path.exists() || !is_glob(location) {
            walk(path, shared.unwrap_or(path), 0, &mut found)?;
        } else {
            let base = before_glob(path);
            let matches = glob::glob(location).map_err(|error| Error::Invalid(error.msg.into()).at(location))?;
            for matched in matches {
                let matched = matched.map_err(|error| Error::Io(error.into()).at(location))?;
                if !matched.strip_prefix(base).unwrap_or(&matched).iter().any(is_bookkeeping) {
                    walk(&matched, base, 0, &mut found)?;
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

/// An object, the objects below a prefix, or those at or below what a glob matches.
fn list_objects(location: &str, shared: &Path, found: &mut Vec<Located>) -> Result<()> {
    let path = Path::new(location);
    let base = before_glob(path);
    let pattern = is_glob(location).then(|| glob::Pattern::new(location.trim_end_matches('/'))).transpose();
    let pattern = pattern.map_err(|error| Error::Invalid(error.msg.into()))?;
    let mut objects: Vec<PathBuf> = storage::list(base)?.into_iter().map(|object| object.path).collect();
    if objects.is_empty() && !location.ends_with('/') && pattern.is_none() && storage::exists(path)? {
        return add(path, shared, found);
    }
    objects.sort();
    let options = glob::MatchOptions { require_literal_separator: true, ..glob::MatchOptions::new() };
    for object in &objects {
        let below = object.strip_prefix(base).unwrap_or(object);
        let matches = |pattern: &glob::Pattern| object.ancestors().any(|path| pattern.matches_path_with(path, options));
        if pattern.as_ref().is_none_or(matches) {
            refuse_logs(below.iter(), base)?;
            if !below.iter().any(is_bookkeeping) {
                add(object, if pattern.is_some() { base } else { shared }, found)?;
            }
        }
    }
    Ok(())
}

fn before_glob(path: &Path) -> &Path {
    path.ancestors().find(|folder| !is_glob(&folder.to_string_lossy())).unwrap_or(path)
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
    let at = |cause| Error::from(cause).at(shown(path));
    if !fs::metadata(path).map_err(at)?.is_dir() {
        return add(path, base, found);
    }
    if depth == DEEPEST {
        refuse!("{}: its folders are nested over {DEEPEST} deep", base.display());
    }
    let mut names = fs::read_dir(path)
        .and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect::<std::io::Result<Vec<_>>>())
        .map_err(at)?;
    refuse_logs(names.iter().map(|name| &**name), base)?;
    names.sort();
    names
        .iter()
        .filter(|name| !is_bookkeeping(name))
        .try_for_each(|name| walk(&path.join(name), base, depth + 1, found))
}

fn add(path: &Path, base: &Path, found: &mut Vec<Located>) -> Result<()> {
    let folders = path.strip_prefix(base).ok().and_then(Path::parent).unwrap_or(Path::new(""));
    let partition = folders.iter().filter_map(|folder| folder.to_str()?.split_once('=')).map(partition_value);
    found.push(Located { path: path.to_owned(), partition: partition.collect::<Result<_>>()? });
    if found.len() > MOST_FILES { refuse!("there are over a million files") } else { Ok(()) }
}

fn refuse_logs<'a>(mut names: impl Iterator<Item = &'a std::ffi::OsStr>, base: &Path) -> Result<()> {
    match names.find(|name| ["_delta_log", ".hoodie"].iter().any(|log| name == log)) {
        Some(log) => refuse!(
            "{}: with {} it is a table with a log, whose files include deleted rows; export it first",
            base.display(),
            log.display()
        ),
        None => Ok(()),
    }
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

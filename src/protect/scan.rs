//! Says which of their columns look sensitive.

use std::collections::BTreeMap;
use std::path::Path;

use cloakroom_formats::Formats;
use cloakroom_tokens::detect::{Finding, Sample};

use super::{Decision, shared_keys};
use crate::files::{Dataset, Input, Located, Opener, examine, locate};
use crate::names::Paths;
use crate::{Error, Result};

/// The findings for each file, or for each folder of like files. It prints as a rules file.
pub struct ScanReport {
    pub sections: Vec<Section>,
    /// Why each other file in a folder could not be scanned.
    pub skipped: Vec<Error>,
}

pub struct Section {
    pub name: String,
    pub findings: Vec<Decision>,
    /// The path of every leaf, sensitive or not, and whether it had values to judge.
    pub leaves: Vec<(Vec<String>, bool)>,
}

pub struct Scanned {
    pub name: String,
    pub paths: Paths,
    pub columns: Vec<(Sample, Option<Finding>)>,
}

/// Needs no home, and refuses files that are protected already.
pub fn scan(formats: &Formats, input: &Input) -> Result<ScanReport> {
    let (mut scanned, mut skipped) = (Vec::new(), Vec::new());
    for (name, opener) in tables(formats, input)? {
        let judge = |dataset: Dataset| {
            Ok(Scanned {
                name: name.clone(),
                paths: Paths::of(&dataset.layout.schema),
                columns: examine(&dataset, |_| true)?,
            })
        };
        match opener.with_dataset(true, judge) {
            Ok(table) => scanned.push(table),
            Err(error) => skipped.push(error),
        }
    }
    // A folder often holds other things than data, but what was named must be readable.
    if !skipped.is_empty() && (scanned.is_empty() || input.locations.iter().all(|named| Path::new(named).is_file())) {
        return Err(skipped.swap_remove(0));
    }
    let shared = shared_keys::propose(&scanned);
    let section = |(file, scanned): (usize, &Scanned)| {
        let decision = |(column, (sample, finding)): (usize, &(Sample, Option<Finding>))| {
            let found = finding
                .as_ref()
                .map(|found| (found.protection.to_owned(), format!("{}: {}", found.kind, found.reason)));
            let (treatment, reason) = shared.get(&(file, column)).cloned().or(found)?;
            Some(Decision { column: scanned.paths.spell(&sample.path), treatment, reason })
        };
        Section {
            name: scanned.name.clone(),
            findings: scanned.columns.iter().enumerate().filter_map(decision).collect(),
            leaves: scanned
                .columns
                .iter()
                .map(|(sample, _)| (sample.path.clone(), !sample.values.is_empty()))
                .collect(),
        }
    };
    Ok(ScanReport { sections: scanned.iter().enumerate().map(section).collect(), skipped })
}

/// The files of a folder are one table if they have the same columns, and else a table each.
fn tables<'a>(formats: &'a Formats, input: &Input) -> Result<Vec<(String, Opener<'a>)>> {
    if input.locations == ["-"] {
        return Ok(vec![("-".into(), Opener::new(formats, None, input)?)]);
    }
    let mut folders: BTreeMap<_, Vec<Located>> = BTreeMap::new();
    for file in locate(&input.locations)? {
        let folder = file.path.ancestors().nth(1 + file.partition.len()).unwrap_or(Path::new(""));
        folders.entry(folder.to_owned()).or_default().push(file);
    }
    let mut tables = Vec::new();
    for (folder, files) in folders {
        let opener = |files| Opener::of_files(formats, None, input, files);
        let columns = |file: &Located| {
            opener(vec![file.clone()])?.open(false).map(|dataset| Paths::of(dataset.schema()).sorted())
        };
        let first = (files.len() > 1).then(|| columns(&files[0]).ok()).flatten();
        let alike =
            first.is_some() && files.iter().all(|file| !file.partition.is_empty() || columns(file).ok() == first);
        match alike.then(|| opener(files.clone())).transpose()? {
            Some(all) => tables.push((std::path::absolute(folder.join("."))?.components().collect(), all)),
            None => {
                for file in files {
                    tables.push((Path::new(&file.shown()).to_owned(), opener(vec![file])?));
                }
            }
        }
    }
    // Each is named by the shortest ending of its path that is its own.
    let paths: Vec<std::path::PathBuf> = tables.iter().map(|(path, _)| path.clone()).collect();
    let name = |path: &Path| {
        let endings = path.ancestors().skip(1).filter_map(|above| path.strip_prefix(above).ok());
        endings
            .into_iter()
            .find(|ending| paths.iter().filter(|other| other.ends_with(ending)).count() == 1)
            .unwrap_or(path)
            .display()
            .to_string()
    };
    Ok(tables.into_iter().map(|(path, opener)| (name(&path), opener)).collect())
}

//! The rules that `scan` prints and `--rules` reads: TOML, with a section for each file or folder.

use std::collections::HashSet;
use std::fmt::{self, Display};
use std::path::Path;

use cloakroom_tokens::leaves;
use sha2::{Digest, Sha256};
use toml::{Table, Value};

use super::{ScanReport, scan};
use crate::Result;
use crate::error::refuse;
use crate::files::Dataset;
use crate::names::CLEAR;

const VERSION: i64 = 1;
const SEEN: &str = "seen";

pub struct Section {
    /// Columns and their treatments.
    pub listed: Vec<(String, String)>,
    /// The data set's leaves that were not there when it was scanned.
    pub unseen: Vec<Vec<String>>,
    /// Those that were there, but empty.
    pub blank: Vec<Vec<String>>,
}

impl Display for ScanReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let quoted = |text: &str| serde_json::to_string(text).unwrap_or_default().replace('\u{7f}', "\\u007f");
        writeln!(f, "# Save this, review it, and give it to `cloakroom protect --rules`.\nversion = {VERSION}")?;
        for scan::Section { name, findings: decisions, .. } in &self.sections {
            writeln!(f, "\n[{}]", quoted(name))?;
            let rules: Vec<(String, String)> =
                decisions.iter().map(|decision| (quoted(&decision.column), quoted(&decision.treatment))).collect();
            let widest = |part: fn(&(String, String)) -> &String| {
                rules.iter().map(|rule| part(rule).chars().count()).max().unwrap_or(0)
            };
            let (left, right) = (widest(|rule| &rule.0), widest(|rule| &rule.1));
            for ((column, treatment), decision) in rules.iter().zip(decisions) {
                writeln!(
                    f,
                    "{column:left$} = {treatment:right$}  # {}",
                    decision.reason.replace(char::is_control, " ")
                )?;
            }
            if decisions.is_empty() {
                writeln!(f, "# nothing looks sensitive")?;
            }
        }
        writeln!(
            f,
            "\n# Digests of the columns' names, by which `protect` notices a new column. A ? marks an empty one.\n[{SEEN}]"
        )?;
        self.sections.iter().try_for_each(|scan::Section { name, leaves: paths, .. }| {
            writeln!(
                f,
                "{} = \"{}\"",
                quoted(name),
                paths
                    .iter()
                    .map(|(path, judged)| digest(path) + if *judged { "" } else { "?" })
                    .collect::<Vec<_>>()
                    .join(" ")
            )
        })
    }
}

/// The section for `dataset`. A file of one section serves for any input.
pub fn read(path: &Path, dataset: &Dataset) -> Result<Section> {
    let text = std::fs::read_to_string(path)?;
    let mut sections: Table = match text.trim_start_matches('\u{feff}').parse() {
        Ok(sections) => sections,
        Err(error) => {
            let line =
                1 + text.bytes().take(error.span().map_or(0, |span| span.start)).filter(|&byte| byte == b'\n').count();
            refuse!("line {line}: {}", error.message())
        }
    };
    if sections.remove("version") != Some(Value::Integer(VERSION)) {
        refuse!("rules start with `version = {VERSION}`, as `cloakroom scan` prints them");
    }
    let seen = sections.remove(SEEN);
    let input = std::path::absolute(&dataset.files[0].located.path)?;
    let names_input = |name: &&String| sections.len() == 1 || input.ancestors().any(|place| place.ends_with(name));
    let Some((name, Value::Table(section))) =
        sections.iter().filter(|(name, _)| names_input(name)).max_by_key(|(name, _)| name.len())
    else {
        refuse!("it has no section for {}", dataset.files[0].name);
    };
    let rule = |(column, treatment): (&String, &Value)| match treatment {
        Value::String(treatment) => Ok((column.clone(), treatment.clone())),
        _ => refuse!("the rule for {column:?} must be text such as \"{CLEAR}\"; put a name with a dot in quotes"),
    };
    let seen: Option<HashSet<&str>> =
        seen.as_ref().and_then(|seen| Some(seen.get(name)?.as_str()?.split(' ').collect()));
    let has = |path: &[String], mark: &str| seen.as_ref().map(|seen| seen.contains((digest(path) + mark).as_str()));
    let unjudged =
        leaves(&dataset.layout.schema).into_iter().map(|leaf| leaf.path).filter(|path| has(path, "") == Some(false));
    let (blank, unseen) = unjudged.partition(|path| has(path, "?") == Some(true));
    Ok(Section { listed: section.iter().map(rule).collect::<Result<_>>()?, unseen, blank })
}

/// In letters, so that no part of it reads as a number from the data.
fn digest(path: &[String]) -> String {
    Sha256::digest(path.join(".").to_lowercase())[..6].iter().map(|byte| char::from(b'a' + byte % 26)).collect()
}

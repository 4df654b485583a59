//! The rules that `scan` prints and `--rules` reads: TOML, with a section for each file or folder.

use std::fmt::{self, Display};
use std::path::Path;

use toml::{Table, Value};

use super::ScanReport;
use crate::Result;
use crate::error::refuse;
use crate::files::Dataset;
use crate::names::CLEAR;

const VERSION: i64 = 1;

impl Display for ScanReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let quoted = |text: &str| serde_json::to_string(text).unwrap_or_default().replace('\u{7f}', "\\u007f");
        writeln!(f, "# Save this, review it, and give it to `cloakroom protect --rules`.\nversion = {VERSION}")?;
        for (name, decisions) in &self.sections {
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
        Ok(())
    }
}

/// The columns and treatments in the section for `dataset`. A file of one section serves for any input.
pub fn read(path: &Path, dataset: &Dataset) -> Result<Vec<(String, String)>> {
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
    let input = std::path::absolute(&dataset.files[0].located.path)?;
    let names_input = |name: &&String| sections.len() == 1 || input.ancestors().any(|place| place.ends_with(name));
    let Some(Value::Table(section)) =
        sections.keys().filter(names_input).max_by_key(|name| name.len()).map(|name| &sections[name])
    else {
        refuse!("it has no section for {}", dataset.files[0].name);
    };
    let rule = |(column, treatment): (&String, &Value)| match treatment {
        Value::String(treatment) => Ok((column.clone(), treatment.clone())),
        _ => refuse!("the rule for {column:?} must be text such as \"{CLEAR}\"; put a name with a dot in quotes"),
    };
    section.iter().map(rule).collect()
}

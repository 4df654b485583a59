//! Turns what the user asked for, and what a scan found, into a layout.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema};
use cloakroom_formats::{is_declared, was_inferred};
use cloakroom_tokens::detect::Sample;
use cloakroom_tokens::{Leaf, Scheme, leaves};

use super::rules_file;
use crate::catalog::{Change, Layout, Protection, State, Storage, Table};
use crate::error::refuse;
use crate::files::{Dataset, check_blank, examine};
use crate::names::{CLEAR, DROP, Paths, is_reserved, new_element_name};
use crate::{Error, Result};

/// Which columns to protect.
#[derive(Clone, Default)]
pub struct Rules {
    /// A column, and `clear`, `drop`, an element, a scheme, or `element:scheme`. These overrule the rest.
    pub columns: Vec<(String, String)>,
    /// Saved output of `scan`, which takes the place of scanning.
    pub file: Option<PathBuf>,
    /// Whether to protect what a scan finds as well.
    pub scan: bool,
    /// For a new table, the column by which each load is sorted.
    pub cluster_by: Option<String>,
}

/// What happens to a column, and why.
#[derive(Clone)]
pub struct Decision {
    pub column: String,
    pub treatment: String,
    pub reason: String,
}

/// The outcome of applying rules. New elements exist only in `draft` until `changes` are committed, so a
/// load that fails leaves nothing behind.
pub struct Resolved {
    pub draft: State,
    pub changes: Vec<Change>,
    pub layout: Layout,
    pub dropped: Vec<String>,
    /// Leaves that the scan left clear for want of values.
    pub blank: Vec<Vec<String>>,
    pub decisions: Vec<Decision>,
}

/// A treatment and its reason, by path.
type Choices = BTreeMap<Vec<String>, (String, String)>;

impl Rules {
    pub(super) fn is_empty(&self) -> bool {
        self.columns.is_empty() && self.file.is_none()
    }

    pub(crate) fn resolve(&self, state: &State, dataset: &Dataset) -> Result<Resolved> {
        dataset.require_clear()?;
        let schema = &dataset.layout.schema;
        let paths = Paths::of(schema);
        let mut layers = vec![choose(&paths, &self.columns, "named")?];
        let (mut blank, mut untyped) = (Vec::new(), Vec::new());
        if let Some(file) = &self.file {
            let at = |error: Error| error.at(file.display().to_string());
            let rules_file::Section { listed, unseen, blank: unjudged } =
                rules_file::read(file, dataset).map_err(at)?;
            layers.push(choose(&paths, &listed, "in the rules").map_err(at)?);
            if let Some(new) = unseen.iter().find(|path| covering(&layers, path).is_none()) {
                refuse!("the column {:?} is newer than the rules; scan again, or name it with --column", new.join("."));
            }
            blank = unjudged.into_iter().filter(|path| covering(&layers, path).is_none()).collect();
            check_blank(dataset, &blank)?;
        } else if self.scan {
            let found = examine(dataset, |leaf| covering(&layers, &leaf.path).is_none())?.into_iter();
            let unjudged =
                found.as_slice().iter().filter(|(sample, finding)| sample.values.is_empty() && finding.is_none());
            blank = unjudged.map(|(sample, _)| sample.path.clone()).collect();
            let is_declared =
                |sample: &Sample| schema.column_with_name(&sample.path[0]).is_some_and(|(_, field)| is_declared(field));
            let numbers = found.as_slice().iter().filter(|(sample, finding)| {
                dataset.files[0].file.guessed_header()
                    && finding.is_none()
                    && sample.is_mostly_numbers()
                    && !is_declared(sample)
            });
            untyped = numbers.map(|(sample, _)| sample.path.join(".")).collect();
            let found = found.filter_map(|(sample, finding)| {
                finding.map(|found| {
                    (sample.path, (found.protection.to_owned(), format!("{}: {}", found.kind, found.reason)))
                })
            });
            layers.push(found.collect());
        }

        let mut resolved = Resolved { blank, ..Resolved::fixed(state, &dataset.layout, &[], "") };
        for leaf in leaves(schema) {
            let Some((path, (treatment, reason))) = covering(&layers, &leaf.path) else { continue };
            let treatment = resolved
                .apply(&leaf, path, treatment)
                .map_err(|error| error.at(format!("column {:?}", leaf.name())))?;
            resolved.decisions.push(Decision { column: leaf.name(), treatment, reason: reason.clone() });
        }
        let reason = "stays text, and sorts as text: not all its numbers are spelled alike; see --type and --null";
        resolved.decisions.extend(untyped.into_iter().map(|column| Decision {
            column,
            treatment: CLEAR.into(),
            reason: reason.into(),
        }));
        resolved.settle_schema()?;
        Ok(resolved)
    }
}

fn choose(paths: &Paths, listed: &[(String, String)], reason: &str) -> Result<Choices> {
    let mut choices = Choices::new();
    for (column, treatment) in listed {
        let treatment = treatment.trim().to_lowercase();
        if choices
            .insert(paths.resolve(column)?, (treatment.clone(), reason.to_owned()))
            .is_some_and(|(earlier, _)| earlier != treatment)
        {
            refuse!("the column {column:?} is given two treatments");
        }
    }
    Ok(choices)
}

/// The first layer with a rule for the leaf decides, by its most specific one.
fn covering<'a>(layers: &'a [Choices], leaf: &[String]) -> Option<(&'a Vec<String>, &'a (String, String))> {
    layers.iter().find_map(|layer| (1..=leaf.len()).rev().find_map(|len| layer.get_key_value(&leaf[..len])))
}

impl Resolved {
    /// For a layout that is settled already.
    pub fn fixed(state: &State, layout: &Layout, dropped: &[String], reason: &str) -> Self {
        let decisions = decisions_of(layout, reason);
        Self {
            draft: state.clone(),
            changes: Vec::new(),
            layout: layout.clone(),
            dropped: dropped.to_vec(),
            blank: Vec::new(),
            decisions,
        }
    }

    pub fn new_table(&self, name: &str, storage: Storage) -> Result<Table> {
        Ok(Table {
            dropped: self.dropped.clone(),
            blank: self.blank.clone(),
            ..Table::new(name, self.layout.clone(), storage)?
        })
    }

    /// The changes that commit the new elements, if the others are still as the draft has them.
    pub fn changes_for(&self, current: &State) -> Result<Vec<Change>> {
        let is_new = |name: &String| {
            self.changes.iter().any(
                |change| matches!(change, Change::AddKey { name: key, .. } if *key == crate::catalog::key_name(name)),
            )
        };
        for Protection { element, key_version, .. } in &self.layout.protections {
            if !is_new(element) && current.elements.get(element).is_none_or(|now| now.key_version != *key_version) {
                return Err(Error::Conflict(format!("the element {element}")));
            }
        }
        Ok(self.changes.clone())
    }

    /// Returns the treatment as it is shown.
    fn apply(&mut self, leaf: &Leaf, rule_path: &[String], treatment: &str) -> Result<String> {
        match treatment {
            CLEAR => return Ok(CLEAR.into()),
            DROP if rule_path.len() > 1 => {
                refuse!("only a whole column can be dropped; protect this part with gcm or hash instead")
            }
            DROP => {
                self.dropped.extend((self.dropped.last() != Some(&leaf.path[0])).then(|| leaf.path[0].clone()));
                return Ok(DROP.into());
            }
            _ => {}
        }
        let element = self.element_for(leaf, treatment)?;
        let definition = self.draft.definition(&element)?;
        let (key_version, scheme) = (definition.key_version, definition.scheme.clone());
        let shown = describe(&element, &scheme);
        self.layout.protections.push(Protection { path: leaf.path.clone(), element, key_version, scheme });
        Ok(shown)
    }

    fn element_for(&mut self, leaf: &Leaf, treatment: &str) -> Result<String> {
        let (name, scheme) = match treatment.split_once(':') {
            _ if self.draft.elements.contains_key(treatment) => return Ok(treatment.to_owned()),
            Some((name, scheme)) => (new_element_name(name)?, scheme),
            None if Scheme::exists(treatment) => (self.named_after(leaf, treatment), treatment),
            None => {
                let names = self
                    .draft
                    .elements
                    .keys()
                    .map(String::as_str)
                    .chain(cloakroom_tokens::SCHEMES.iter().map(|(name, _)| *name));
                let names: Vec<&str> = names.collect::<std::collections::BTreeSet<_>>().into_iter().collect();
                refuse!("{treatment:?} is no element or scheme; choose clear, drop, or one of {}", names.join(", "))
            }
        };
        match self.draft.elements.get(&name) {
            Some(existing) if existing.scheme.name() != scheme => {
                refuse!("the element {name} has the scheme {}, not {scheme}", existing.scheme.name())
            }
            Some(_) => {}
            None => {
                let scheme = Scheme::fitted(scheme, leaf.field.data_type())?;
                self.changes.extend(self.draft.define(&name, scheme, None)?);
            }
        }
        Ok(name)
    }

    /// The column's name, with the scheme's after it where that name means something else.
    fn named_after(&self, leaf: &Leaf, scheme: &str) -> String {
        let name = element_name(&leaf.name());
        let taken = self
            .draft
            .elements
            .get(&name)
            .map_or(is_reserved(&name) || name.is_empty(), |existing| existing.scheme.name() != scheme);
        if taken { format!("{name}_{scheme}") } else { name }
    }

    fn settle_schema(&mut self) -> Result<()> {
        let protections: HashMap<&[String], &Protection> =
            self.layout.protections.iter().map(|protection| (&protection.path[..], protection)).collect();
        // Digits that happen to read as a number today may start with 0 tomorrow. A float is what
        // pandas makes of whole numbers with gaps, and its `.0` is no digit of theirs.
        let settle = |field: &Field| match protections.get(std::slice::from_ref(field.name())) {
            Some(protection)
                if protection.scheme.keeps_shape() && was_inferred(field) && !field.data_type().is_floating() =>
            {
                Field::new(field.name(), DataType::Utf8, true)
            }
            _ => field.clone(),
        };
        let kept: Vec<Field> = self
            .layout
            .schema
            .fields()
            .iter()
            .filter(|field| !self.dropped.contains(field.name()))
            .map(|field| settle(field))
            .collect();
        if kept.is_empty() {
            refuse!("every column is dropped");
        }
        self.layout.schema = Arc::new(Schema::new(kept));
        Ok(())
    }
}

pub fn element_name(column: &str) -> String {
    column.to_lowercase().chars().map(|letter| if letter.is_alphanumeric() { letter } else { '_' }).collect()
}

pub fn describe(element: &str, scheme: &Scheme) -> String {
    if element == scheme.name() { element.to_owned() } else { format!("{element} ({})", scheme.name()) }
}

/// The decisions that a layout stands for.
pub fn decisions_of(layout: &Layout, reason: &str) -> Vec<Decision> {
    let decision = |protection: &Protection| Decision {
        column: protection.path.join("."),
        treatment: describe(&protection.element, &protection.scheme),
        reason: reason.to_owned(),
    };
    layout.protections.iter().map(decision).collect()
}

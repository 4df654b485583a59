//! Finds the keys that join files, so that both sides get one element and still join as tokens.

use std::collections::{HashMap, HashSet};

use cloakroom_tokens::detect::{Finding, Sample};

use super::rules::element_name;
use super::scan::Scanned;
use crate::names::is_reserved;

/// A file's place, and a column's.
type ColumnId = (usize, usize);

/// A treatment and a reason for each column that holds a key of people.
pub fn propose(files: &[Scanned]) -> HashMap<ColumnId, (String, String)> {
    let columns = || {
        files.iter().enumerate().flat_map(|(file, scanned)| {
            scanned.columns.iter().enumerate().map(move |(at, column)| ((file, at), column))
        })
    };
    let mut proposals = HashMap::new();
    for (id, (key, finding)) in
        columns().filter(|(id, (sample, finding))| is_about_people(&files[id.0]) && is_key(sample, finding))
    {
        let owner = &files[id.0];
        let values: HashSet<&String> = key.values.iter().collect();
        let refers = |(other, (sample, _)): &(ColumnId, &(Sample, Option<Finding>))| {
            other.0 != id.0 && refers_to(sample, key, &values, owner)
        };
        let referrers: Vec<_> = columns().filter(refers).filter(|(other, _)| !proposals.contains_key(other)).collect();
        if referrers.is_empty() || proposals.contains_key(&id) {
            continue;
        }
        let all_whole =
            referrers.iter().map(|(_, (sample, _))| sample).chain([key]).all(|sample| sample.data_type.is_integer());
        let name =
            Some(element_name(&key.path.join("."))).filter(|name| name != "id" && name != "key" && !is_reserved(name));
        let name = name.unwrap_or_else(|| format!("{}_id", element_name(entity(owner))));
        let treatment = match finding.as_ref().map(|finding| finding.protection) {
            Some(built_in) if cloakroom_tokens::BUILT_IN_ELEMENTS.iter().any(|(element, _)| *element == built_in) => {
                built_in.to_owned()
            }
            _ => format!("{name}:{}", if all_whole { "integer" } else { "shape" }),
        };
        let place = |file: &Scanned, sample: &Sample| format!("{} in {}", sample.path.join("."), file.name);
        let (first, (sample, _)) = referrers[0];
        proposals
            .insert(id, (treatment.clone(), format!("a person's key: shared with {}", place(&files[first.0], sample))));
        for (other, _) in referrers {
            proposals.insert(
                other,
                (treatment.clone(), format!("a person's key: its values are those of {}", place(owner, key))),
            );
        }
    }
    proposals
}

fn is_about_people(file: &Scanned) -> bool {
    file.columns.iter().any(|(_, finding)| finding.as_ref().is_some_and(|finding| finding.kind.is_personal()))
}

fn is_key(sample: &Sample, finding: &Option<Finding>) -> bool {
    let words = sample.words();
    let named = ["id", "key", "no", "number", "mrn"].iter().any(|ending| words.ends_with(ending));
    let unique = sample.values.iter().collect::<HashSet<_>>().len() == sample.values.len();
    (named || finding.as_ref().is_some_and(|finding| finding.protection == "uuid")) && unique && sample.values.len() > 1
}

/// Small whole numbers overlap with everything, so those need a name that agrees too. And samples of large
/// files share few values, so an agreeing name needs only their ranges to meet.
fn refers_to(sample: &Sample, key: &Sample, key_values: &HashSet<&String>, owner: &Scanned) -> bool {
    let compact = |sample: &Sample| sample.words().replace(' ', "");
    let (name, key_name, entity) =
        (compact(sample), compact(key), entity(owner).to_lowercase().replace(['_', '-', ' '], ""));
    let is_bare = ["id", "key", "no", "number"].contains(&key_name.as_str());
    let agrees = (!is_bare && name == key_name)
        || name == entity
        || ["id", "key", "no"].iter().any(|ending| name.ends_with(&format!("{entity}{ending}")));
    let distinct: HashSet<&String> = sample.values.iter().collect();
    let shared = distinct.intersection(key_values).count();
    let range = |sample: &Sample| {
        let order = |value: &'_ &String| (value.len(), (*value).clone());
        Some((order(&sample.values.iter().min_by_key(order)?), order(&sample.values.iter().max_by_key(order)?)))
    };
    let ranges_meet =
        range(sample).zip(range(key)).is_some_and(|(ours, theirs)| ours.0 <= theirs.1 && theirs.0 <= ours.1);
    (agrees && ranges_meet) || (!key.data_type.is_numeric() && shared > 1 && 2 * shared >= distinct.len())
}

/// `customer` for `customers.csv`.
fn entity(file: &Scanned) -> &str {
    let stem = file.name.rsplit('/').next().and_then(|name| name.split('.').next()).unwrap_or_default();
    stem.strip_suffix('s').unwrap_or(stem)
}

//! Names match without regard to case, unless two differ only in case.

use std::collections::BTreeSet;

use arrow::datatypes::Schema;
use cloakroom_policies::PrincipalKind;
use cloakroom_tokens::{Scheme, leaves};

use crate::error::refuse;
use crate::{Error, Result};

/// The two treatments of a column that are no element.
pub const CLEAR: &str = "clear";
pub const DROP: &str = "drop";

const MOST_LISTED: usize = 30;

/// The position of `wanted` among `names`. The error says that it could be any of several.
pub fn find<'a>(names: impl Iterator<Item = &'a str> + Clone, wanted: &str) -> Result<Option<usize>> {
    let alone = |same: &dyn Fn(&str) -> bool| {
        let mut found = names.clone().enumerate().filter(|(_, name)| same(name));
        match (found.next(), found.next()) {
            (Some((_, first)), Some((_, second))) => refuse!("{wanted:?} could be {first:?} or {second:?}"),
            (found, _) => Ok(found.map(|(at, _)| at)),
        }
    };
    let small = wanted.to_lowercase();
    alone(&|name| name == wanted)?.map_or_else(|| alone(&|name| name.to_lowercase() == small), |at| Ok(Some(at)))
}

/// The paths of a schema's columns and of everything in them, as users write them: `contact.email`.
pub struct Paths(Vec<(String, Vec<String>)>);

impl Paths {
    pub fn of(schema: &Schema) -> Self {
        let mut seen = BTreeSet::new();
        let prefixes =
            leaves(schema).into_iter().flat_map(|leaf| (1..=leaf.path.len()).map(move |len| leaf.path[..len].to_vec()));
        Self(prefixes.filter(|path| seen.insert(path.clone())).map(|path| (path.join("."), path)).collect())
    }

    /// A column that is really named `a.b` comes before the member `b` of `a`, which is then `"a"."b"`.
    pub fn resolve(&self, written: &str) -> Result<Vec<String>> {
        if let Some(quoted) = written.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
            return self.resolve_parts(&quoted.split("\".\"").map(str::to_owned).collect::<Vec<_>>());
        }
        let among = |nested: bool| -> Result<Option<Vec<String>>> {
            let mut paths = self.0.iter().filter(move |(_, path)| nested == (path.len() > 1));
            Ok(find(paths.clone().map(|(name, _)| name.as_str()), written)?
                .and_then(|at| paths.nth(at))
                .map(|(_, path)| path.clone()))
        };
        among(false)?.map_or_else(|| among(true), |path| Ok(Some(path)))?.ok_or_else(|| self.missing(written))
    }

    pub fn resolve_parts(&self, parts: &[String]) -> Result<Vec<String>> {
        let mut resolved = Vec::new();
        for part in parts {
            let children =
                self.0.iter().filter_map(|(_, path)| path.split_last()).filter(|(_, parent)| *parent == resolved);
            let children: Vec<&str> = children.map(|(name, _)| name.as_str()).collect();
            let at = find(children.iter().copied(), part)?.ok_or_else(|| self.missing(&parts.join(".")))?;
            resolved.push(children[at].to_owned());
        }
        Ok(resolved)
    }

    /// A spelling that `resolve` takes back to `path`.
    pub fn spell(&self, path: &[String]) -> String {
        let plain = path.join(".");
        let shared = path.len() > 1 && self.0.iter().any(|(name, other)| *name == plain && other != path);
        if shared { format!("\"{}\"", path.join("\".\"")) } else { plain }
    }

    pub fn sorted(&self) -> BTreeSet<String> {
        self.0.iter().map(|(name, _)| name.clone()).collect()
    }

    fn missing(&self, written: &str) -> Error {
        let names: Vec<&str> = self.0.iter().map(|(name, _)| name.as_str()).take(MOST_LISTED).collect();
        let more = if self.0.len() > MOST_LISTED { ", …" } else { "" };
        Error::Invalid(format!("there is no column {written:?}; the columns are {}{more}", names.join(", ")))
    }
}

/// The stored form of a new table's, element's, user's or role's name.
pub fn new_name(what: &str, name: &str) -> Result<String> {
    if name.is_empty() || name.len() > 128 || name.contains(char::is_control) {
        refuse!("the name of {what} has 1 to 128 bytes, and no control characters");
    }
    Ok(name.to_lowercase())
}

pub fn new_element_name(name: &str) -> Result<String> {
    let name = new_name("an element", name)?;
    if is_reserved(&name) {
        refuse!("{name:?} cannot name an element, since it already means something in --column");
    }
    Ok(name)
}

pub fn is_reserved(element: &str) -> bool {
    Scheme::exists(element) || [CLEAR, DROP].contains(&element) || element.contains([':', '@'])
}

/// Words that GRANT reads as privileges, so no role may have them as its name.
pub const PRIVILEGE_WORDS: [&str; 18] = [
    "select",
    "reveal",
    "tokenize",
    "lookup",
    "admin",
    "insert",
    "update",
    "delete",
    "create",
    "alter",
    "drop",
    "all",
    "role",
    "deny",
    "use",
    "check",
    "submit",
    "administer",
];

pub const OPERATOR: &str = "operator";

pub fn new_principal_name(kind: PrincipalKind, name: &str) -> Result<String> {
    let name = new_name("a user or a role", name)?;
    if name == OPERATOR || (kind == PrincipalKind::Role && PRIVILEGE_WORDS.contains(&name.as_str())) {
        refuse!(
            "{name} is a reserved word, and cannot name a {}",
            if kind == PrincipalKind::Role { "role" } else { "user" }
        );
    }
    Ok(name)
}

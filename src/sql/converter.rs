//! Makes or reverses one element's tokens, for a caller who was found to be allowed.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use arrow::array::{Array, ArrayRef};
use cloakroom_policies::Privilege;
use cloakroom_tokens::Element;

use crate::caller::Caller;
use crate::catalog::{ElementDefinition, Table};
use crate::error::refuse;
use crate::subjects::{self, Fingerprints};
use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Direction {
    Tokenize,
    Detokenize,
}

pub struct Converter {
    caller: Arc<Caller>,
    /// In the version that was named, or else the current one.
    pub element: Arc<Element>,
    pub input: Input,
    direction: Direction,
    last_version: AtomicU32,
}

/// What is known of the tokens that are to be reversed.
pub enum Input {
    OfThisVersion,
    /// They are of any version since this one.
    OfAnyVersion(u32),
    Pseudonyms(Box<Element>),
}

impl Caller {
    /// `written` is an element's name, perhaps with `@` and a key version or a recipient.
    pub fn converter(self: &Arc<Self>, direction: Direction, written: &str) -> Result<Converter> {
        let written = written.to_lowercase();
        let (name, suffix) = written.split_once('@').map_or((&*written, None), |(name, suffix)| (name, Some(suffix)));
        self.authorize(direction, name)?;
        let ElementDefinition { key_version, first_version, scheme, .. } = self.state.definition(name)?;
        let mut element = self.state.element(name)?;
        let input = match suffix.map(|suffix| (suffix, suffix.parse::<u32>())) {
            None if direction == Direction::Detokenize && key_version > first_version => {
                Input::OfAnyVersion(*first_version)
            }
            None => Input::OfThisVersion,
            Some((_, Ok(version))) if (*first_version..=*key_version).contains(&version) => {
                element = self.state.ready(name, version, scheme).map_err(|error| Error::Invalid(error.to_string()))?;
                Input::OfThisVersion
            }
            Some((recipient, _))
                if direction == Direction::Detokenize && recipient.starts_with(char::is_alphabetic) =>
            {
                if !self.access.administers(name) {
                    return Err(Error::Denied(format!(
                        "{} needs ADMIN on the element {name} to map pseudonyms back",
                        self.name
                    )));
                }
                Input::Pseudonyms(subjects::pseudonyms(&self.state, &element, recipient)?.into())
            }
            Some(_) => refuse!("the key versions of {name} are {first_version} to {key_version}"),
        };
        if direction == Direction::Detokenize && !scheme.is_reversible() && !matches!(input, Input::Pseudonyms(_)) {
            return Err(Error::from(cloakroom_tokens::Error::OneWay).at(format!("the element {name}")));
        }
        Ok(Converter {
            caller: Arc::clone(self),
            last_version: element.key_version().into(),
            element,
            input,
            direction,
        })
    }

    fn authorize(&self, direction: Direction, element: &str) -> Result<()> {
        if self.state.elements.contains_key(element) {
            self.request.activity.note(|record| _ = record.elements.insert(element.to_owned()));
        }
        let (is_allowed, needs) = match direction {
            Direction::Tokenize => (self.access.tokenize(element).is_some(), "TOKENIZE"),
            Direction::Detokenize => {
                let uses = |table: &&Arc<Table>| table.layout.has(element);
                let tables: Vec<_> = self.state.tables.values().filter(uses).map(|table| table.facts()).collect();
                (self.access.detokenize(element, &tables).is_some(), "a clear REVEAL that no row filter limits")
            }
        };
        if is_allowed {
            Ok(())
        } else {
            Err(Error::Denied(format!("{} needs {needs} on the element {element:?}", self.name)))
        }
    }
}

impl Converter {
    pub async fn convert(&self, values: &ArrayRef) -> Result<ArrayRef> {
        self.count(values).await?;
        let converted = self.apply(values)?;
        self.audit(&converted).await.map(|()| converted)
    }

    /// For code that cannot await.
    pub fn convert_blocking(&self, values: &ArrayRef) -> Result<ArrayRef> {
        if values.is_empty() { self.apply(values) } else { self.caller.request.runner.block_on(self.convert(values)) }
    }

    /// Of the values that were converted last.
    pub fn key_version(&self) -> u32 {
        self.last_version.load(Ordering::Relaxed)
    }

    async fn count(&self, values: &ArrayRef) -> Result<()> {
        let count = (values.len() - values.logical_null_count()) as u64;
        match self.direction {
            Direction::Tokenize => self.caller.spend(Privilege::Tokenize, self.element.name(), count).await?,
            Direction::Detokenize => {
                self.caller.request.activity.note(|record| *record.detokenized.get_or_insert(0) += count)
            }
        }
        Ok(())
    }

    fn apply(&self, values: &ArrayRef) -> Result<ArrayRef> {
        let reveal = |element: &Element| {
            let tokens = element.read_typed(values)?;
            element.reveal(&tokens, &element.value_type(tokens.data_type()))
        };
        let (name, scheme, newest) = (self.element.name(), self.element.scheme(), self.element.key_version());
        Ok(match &self.input {
            _ if self.direction == Direction::Tokenize => self.element.protect(&self.element.read_typed(values)?)?,
            Input::Pseudonyms(pseudonyms) => reveal(pseudonyms)?,
            Input::OfAnyVersion(first) if scheme.is_authenticated() => reveal(&self.element).or_else(|error| {
                let mut older =
                    (*first..newest).rev().filter_map(|version| self.caller.state.ready(name, version, scheme).ok());
                let (values, version) =
                    older.find_map(|older| Some((reveal(&older).ok()?, older.key_version()))).ok_or(error)?;
                self.last_version.store(version, Ordering::Relaxed);
                Ok::<_, Error>(values)
            })?,
            Input::OfAnyVersion(first) if !values.is_empty() => refuse!(
                "{name} has been rotated, and a token does not show its key version; name one from {name}@{first} to {name}@{newest}"
            ),
            _ => reveal(&self.element)?,
        })
    }

    async fn audit(&self, converted: &ArrayRef) -> Result<()> {
        let Caller { state, request, .. } = &*self.caller;
        if self.direction == Direction::Detokenize && subjects::audits_values(state, &self.element) {
            request
                .activity
                .note_values(Fingerprints::new(state, &self.element)?.of_values(converted)?.into_iter().flatten());
            request.activity.announce_values().await?;
        }
        Ok(())
    }
}

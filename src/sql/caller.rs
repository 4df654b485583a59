use std::sync::Arc;

use arrow::array::ArrayRef;
use chrono::{DateTime, Utc};
use cloakroom_policies::{Access, TableAccess};
use cloakroom_tokens::{Element, Mask};

use crate::catalog::{State, Table};
use crate::{Converter, Error, Result};

pub const OPERATOR: &str = "operator";

/// Who runs a statement, and what they may do at that moment.
pub struct Caller {
    pub name: String,
    pub state: Arc<State>,
    pub access: Access<Mask>,
    pub now: DateTime<Utc>,
}

impl Caller {
    pub fn new(state: Arc<State>, user: Option<&str>) -> Result<Self> {
        let now = Utc::now();
        let access = match user {
            None => Access::operator(),
            Some(user) => state
                .policy
                .access(user, now.timestamp())
                .ok_or_else(|| Error::Denied(format!("there is no user {user:?}")))?,
        };
        Ok(Self { name: user.unwrap_or(OPERATOR).to_owned(), state, access, now })
    }

    /// A table that the caller may not read is not told apart from one that does not exist.
    pub fn table(&self, name: &str) -> Result<(Arc<Table>, TableAccess<Mask>)> {
        let table = self.state.tables.get(&name.to_lowercase());
        table
            .and_then(|table| Some((Arc::clone(table), self.access.table(&table.facts())?)))
            .ok_or_else(|| self.no_table(name))
    }

    pub fn no_table(&self, name: &str) -> Error {
        match self.access.operate() {
            Some(_) => Error::Invalid(format!("there is no table {name:?}; SHOW TABLES lists them")),
            None => Error::Denied(format!("there is no table {name:?} that {} may read", self.name)),
        }
    }

    pub fn attribute(&self, name: &str) -> Option<&String> {
        self.state.policy.principal(&self.name)?.attributes.get(&name.to_lowercase())
    }

    pub fn tokenizer(&self, element: &str) -> Result<Converter> {
        let (element, _proof) = self.element(element, "TOKENIZE", |name| self.access.tokenize(name))?;
        Ok(Box::new(move |values: &ArrayRef| Ok(element.protect(&element.read_typed(values)?)?)))
    }

    pub fn detokenizer(&self, element: &str) -> Result<Converter> {
        let tables: Vec<_> = self.state.tables.values().map(|table| table.facts()).collect();
        let needs = "a clear REVEAL that no row filter limits";
        let (element, _proof) = self.element(element, needs, |name| self.access.detokenize(name, &tables))?;
        if !element.scheme().is_reversible() {
            return Err(Error::from(cloakroom_tokens::Error::OneWay).at(format!("the element {}", element.name())));
        }
        Ok(Box::new(move |tokens: &ArrayRef| {
            let tokens = element.read_typed(tokens)?;
            Ok(element.reveal(&tokens, &element.value_type(tokens.data_type()))?)
        }))
    }

    fn element<Proof>(
        &self,
        name: &str,
        needs: &str,
        decide: impl FnOnce(&str) -> Option<Proof>,
    ) -> Result<(Arc<Element>, Proof)> {
        let denied = || Error::Denied(format!("{} needs {needs} on the element {name:?}", self.name));
        let proof = decide(&name.to_lowercase()).ok_or_else(denied)?;
        Ok((self.state.element(name)?, proof))
    }
}

//! Where a user's commands go: to the home, or to a running gateway.

use std::sync::Arc;

use arrow::array::{ArrayRef, StringArray};
use tokio::task::block_in_place;

use super::lines;
use crate::error::refuse;
use crate::{Client, Direction, Gateway, Outcome, Result, Session, Statement};

#[derive(Clone)]
pub enum Backend {
    Local(Gateway, Session),
    Remote(Client),
}

impl Backend {
    pub fn remote(client: Client, acting_as: Option<String>) -> Result<Self> {
        if acting_as.is_some() {
            refuse!("--as needs the root key; with CLOAKROOM_URL you are the user who logs in")
        } else {
            Ok(Self::Remote(client))
        }
    }

    pub fn in_queue(self, name: Option<String>) -> Self {
        match &self {
            Self::Local(_, session) => session.set_queue(name),
            Self::Remote(client) => client.set_queue(name),
        }
        self
    }

    pub fn parse(&self, sql: &str) -> Result<Vec<Statement>> {
        Statement::parse_all(sql)
            .or_else(|error| if let Self::Local(_, session) = self { session.refuse(error) } else { Err(error) })
    }

    pub async fn execute(&self, statement: &Statement) -> Result<Outcome> {
        match self {
            Self::Local(_, session) => session.execute(statement).await,
            Self::Remote(client) => client.execute(statement).await,
        }
    }

    pub async fn convert_lines(&self, direction: Direction, element: &str) -> Result<()> {
        match self {
            Self::Local(_, session) => {
                let conversion = session.begin_conversion(direction, element).await?;
                let converted = block_in_place(|| lines::convert(&|values| conversion.convert(values)));
                conversion.finish(converted)
            }
            Self::Remote(client) => {
                // A refusal comes before any input is waited for.
                client.convert(direction, element, &(Arc::new(StringArray::new_null(0)) as ArrayRef)).await?;
                let runtime = tokio::runtime::Handle::current();
                block_in_place(|| {
                    lines::convert(&|values| runtime.block_on(client.convert(direction, element, values)))
                })
            }
        }
    }
}

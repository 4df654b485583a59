//! The engine's messages quote values. These take the values out.

use arrow::error::ArrowError;
use cloakroom_formats::scrub;
use datafusion::error::DataFusionError;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};

use crate::{Error, Fault};

impl From<Error> for DataFusionError {
    fn from(error: Error) -> Self {
        Self::External(Box::new(error))
    }
}

/// Our own errors, which are safe as they are. They may be inside the engine's, Arrow's or an I/O error.
fn ours(error: &DataFusionError) -> Option<Error> {
    let mut chain = std::iter::successors(Some(error as &(dyn std::error::Error + 'static)), |error| {
        match error.downcast_ref::<std::io::Error>() {
            Some(io) => Some(io.get_ref()?),
            None => error.source(),
        }
    });
    chain.find_map(|error| error.downcast_ref::<Error>()).map(Error::copy)
}

/// Before any row is read, the only values that a message can hold are the statement's own literals.
pub fn while_planning(error: &DataFusionError, statement: &[TokenWithSpan]) -> Error {
    ours(error).unwrap_or_else(|| match error.find_root() {
        // These come from evaluating constants, whose results are values too.
        DataFusionError::ArrowError(..) | DataFusionError::Execution(_) => while_running(error, false),
        // These go on with a dump of the engine's own structures.
        DataFusionError::NotImplemented(what) => Error::Sql(format!(
            "the SQL engine does not support this: {}",
            scrub(what.split('(').next().unwrap_or_default())
        )),
        root => {
            let mut literals: Vec<&str> = statement.iter().filter_map(|token| literal(&token.token)).collect();
            literals.sort_by_key(|literal| std::cmp::Reverse(literal.len()));
            let hide = |message: String, literal: &&str| match literal.len() {
                ..4 => message.replace(&format!("'{literal}'"), "'…'").replace(&format!("(\"{literal}\")"), "(\"…\")"),
                _ => message.replace(*literal, "…"),
            };
            // Among functions that are equally far from a name, the engine suggests one at random.
            let message = root.message();
            let message = if message.starts_with("Invalid function") {
                message.lines().next().unwrap_or_default()
            } else {
                &message
            };
            Error::Sql(literals.iter().fold(message.to_owned(), hide))
        }
    })
}

fn literal(token: &Token) -> Option<&str> {
    match token {
        Token::SingleQuotedString(text)
        | Token::EscapedStringLiteral(text)
        | Token::NationalStringLiteral(text)
        | Token::UnicodeStringLiteral(text) => Some(text),
        Token::DollarQuotedString(text) => Some(&text.value),
        Token::Number(digits, _) if digits.len() > 4 => Some(digits),
        _ => None,
    }
}

/// Functions put values in their messages in every way there is. So once a statement `reveals` anything,
/// only the kind of error is told.
pub fn while_running(error: &DataFusionError, reveals: bool) -> Error {
    let kind = |root: &DataFusionError| match root {
        DataFusionError::ArrowError(arrow, _) => match &**arrow {
            ArrowError::DivideByZero => Some("division by zero".to_owned()),
            ArrowError::ArithmeticOverflow(_) => Some("a number is too large for its type".into()),
            ArrowError::CastError(message) => {
                let target = message
                    .strip_suffix(" type")
                    .and_then(|rest| rest.rsplit_once(" to value of "))
                    .map(|(_, target)| target);
                let target = target
                    .and_then(|target| target.parse::<arrow::datatypes::DataType>().ok())
                    .filter(|target| target.is_numeric() || target.primitive_width() == Some(4));
                Some(format!(
                    "a value cannot be cast to {}; TRY_CAST gives NULL for such values",
                    target.map_or("the type asked for".into(), |target| target.to_string())
                ))
            }
            _ => None,
        },
        _ => None,
    };
    let root = error.find_root();
    if matches!(root, DataFusionError::ResourcesExhausted(_)) {
        return Fault::TooLarge.error("the query needs more memory than is free; --memory sets the limit");
    }
    ours(error).or_else(|| kind(root).map(Error::Sql)).unwrap_or_else(|| match reveals {
        true => Error::Sql(
            "a function or an operator failed on a value. The details are withheld, since they could \
            hold a revealed value"
                .into(),
        ),
        false => Error::Sql(scrub(&root.message())),
    })
}

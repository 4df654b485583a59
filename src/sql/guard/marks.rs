use std::sync::Arc;

use arrow::datatypes::DataType;
use cloakroom_tokens::Element;
use datafusion::common::{Column, DFSchemaRef, DataFusionError, Result};
use datafusion::logical_expr::Expr;

use crate::Error;

/// The protected parts of a value. A value with none is an ordinary one.
pub type Marks = Vec<Mark>;

/// Says that a value, or the part of it at `path`, comes unchanged from a protected column.
#[derive(Clone)]
pub struct Mark {
    pub path: Vec<String>,
    pub element: Arc<Element>,
    pub seen: Seen,
    /// The type that its tokens reveal to, where that is known.
    pub source: Option<DataType>,
    /// Whether the caller has LOOKUP on the column.
    pub lookup: bool,
    /// Whether the column has a twin beside it, with its token.
    pub has_twin: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Seen {
    Token,
    /// A token that may be used as an ordinary value too: from `tokenize`, or `MASKED WITH token`.
    OpenToken,
    Clear,
    /// A mask that stands for one value, such as `last(4)`.
    Masked,
    /// A mask that stands for many, such as `year`. Its token would tell more than it does.
    Blurred,
}

impl Mark {
    pub fn is_of(&self, other: &Self) -> bool {
        self.path == other.path && Arc::ptr_eq(&self.element, &other.element)
    }
}

/// The mark on the value as a whole.
pub fn whole(marks: &Marks) -> Option<&Mark> {
    marks.first().filter(|mark| mark.path.is_empty())
}

pub fn token_in(marks: &Marks) -> Option<&Mark> {
    marks.iter().find(|mark| mark.seen == Seen::Token)
}

/// The marks of a value that is no longer the column itself.
pub fn without_twin(marks: Marks) -> Marks {
    marks.into_iter().map(|mark| Mark { has_twin: false, ..mark }).collect()
}

/// The marks of a struct's member, or of a map's keys or values.
pub fn member(marks: &Marks, name: &str) -> Marks {
    let inside = marks.iter().filter(|mark| mark.path.first().is_some_and(|first| first == name));
    inside.map(|mark| Mark { path: mark.path[1..].to_vec(), has_twin: false, ..mark.clone() }).collect()
}

/// The marks of a value that is any of several, as in UNION or CASE. Tokens mix with nothing else.
pub fn merge(alternatives: Vec<Marks>, what: &str) -> Result<Marks> {
    let mut merged = Marks::new();
    for (at, mark) in alternatives.iter().enumerate().flat_map(|(at, marks)| marks.iter().map(move |mark| (at, mark))) {
        let is_token = |mark: &Mark| matches!(mark.seen, Seen::Token | Seen::OpenToken);
        let partner = |marks: &'_ Marks| {
            marks
                .iter()
                .find(|other| other.is_of(mark) && (other.seen == mark.seen || (is_token(other) && is_token(mark))))
                .cloned()
        };
        match alternatives.iter().map(partner).collect::<Option<Vec<Mark>>>() {
            Some(all) if at == 0 => {
                let seen = if token_in(&all).is_some() { Seen::Token } else { mark.seen };
                let source = mark.source.clone().filter(|_| all.iter().all(|other| other.source == mark.source));
                merged.push(Mark {
                    seen,
                    source,
                    lookup: all.iter().all(|mark| mark.lookup),
                    has_twin: false,
                    ..mark.clone()
                });
            }
            None if mark.seen == Seen::Token => {
                return Err(misuse(mark, &format!("{what} would mix them with other values")));
            }
            _ => {}
        }
    }
    Ok(merged)
}

/// For anything that sees values as equal or not, such as GROUP BY.
pub fn require_comparable(marks: &Marks, what: &str) -> Result<()> {
    match marks.iter().find(|mark| mark.seen == Seen::Token && !mark.element.scheme().is_deterministic()) {
        Some(mark) => Err(refusal(format!(
            "the tokens of {} are randomized, so {what} would see equal values as different",
            mark.element.name()
        ))),
        None => Ok(()),
    }
}

pub fn misuse(mark: &Mark, why: &str) -> DataFusionError {
    refusal(format!(
        "you see tokens of {} here, and {why}. Use token(column) for the token as an ordinary value, or column = \
         lookup('…') to find a value",
        mark.element.name()
    ))
}

pub fn refusal(message: String) -> DataFusionError {
    Error::Sql(message).into()
}

/// The columns that an expression can refer to: those of one or two inputs.
#[derive(Clone, Default)]
pub struct Scope(pub Vec<(DFSchemaRef, Vec<Marks>)>);

impl Scope {
    pub fn of(schema: &DFSchemaRef, marks: Vec<Marks>) -> Self {
        Self(vec![(Arc::clone(schema), marks)])
    }

    pub fn find(&self, column: &Column) -> Option<Marks> {
        self.0.iter().find_map(|(schema, marks)| schema.maybe_index_of_column(column).map(|at| marks[at].clone()))
    }

    pub fn field(&self, column: &Column) -> Option<arrow::datatypes::FieldRef> {
        self.0
            .iter()
            .find_map(|(schema, _)| schema.maybe_index_of_column(column).map(|at| Arc::clone(&schema.fields()[at])))
    }
}

pub fn is_null_literal(expr: &Expr) -> bool {
    matches!(expr, Expr::Literal(value, _) if value.is_null())
}

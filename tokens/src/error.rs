use arrow::datatypes::DataType;
use arrow::error::ArrowError;

pub type Result<T> = std::result::Result<T, Error>;

/// No variant holds a value from the data.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// `row` counts from 0, and is shown counted from 1.
    #[error("row {}: {cause}", row + 1)]
    Unfit { row: usize, cause: String },
    #[error("column {column:?}: {cause}")]
    InColumn { column: String, cause: Box<Error> },
    #[error("{what} does not take values of type {found}")]
    WrongType { what: String, found: DataType },
    #[error("{0}")]
    Options(String),
    #[error("its scheme is one-way, so its tokens cannot be reversed")]
    OneWay,
    #[error("one batch of a column holds over 2 GiB of text")]
    BatchTooLarge,
    #[error("the values could not be converted from one Arrow type to another")]
    Conversion,
    #[error(transparent)]
    Keys(#[from] cloakroom_keys::Error),
}

impl Error {
    pub(crate) fn unfit(row: usize, cause: impl Into<String>) -> Self {
        Self::Unfit { row, cause: cause.into() }
    }

    pub(crate) fn not_a_token(row: usize) -> Self {
        Self::unfit(row, "this is not a token of the element: it was cut or altered, or made with another key")
    }

    pub fn in_column(self, column: impl Into<String>) -> Self {
        Self::InColumn { column: column.into(), cause: Box::new(self) }
    }

    /// Counts the row anew, for instance from the start of a file rather than of a batch.
    pub fn renumber(self, new_row: impl FnOnce(usize) -> usize) -> Self {
        match self {
            Self::Unfit { row, cause } => Self::Unfit { row: new_row(row), cause },
            Self::InColumn { column, cause } => cause.renumber(new_row).in_column(column),
            other => other,
        }
    }
}

/// Arrow's messages quote values, so they are dropped.
impl From<ArrowError> for Error {
    fn from(_: ArrowError) -> Self {
        Self::Conversion
    }
}

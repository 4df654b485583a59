use std::path::Path;

use cloakroom_formats as formats;

pub type Result<T> = std::result::Result<T, Error>;

/// An error names the cause and the place. It never holds a value from the data, or a key.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Invalid(String),
    #[error("permission denied: {0}")]
    Denied(String),
    /// Another writer got there first, and nothing was changed.
    #[error("{0} changed while this ran; nothing was written, so run it again")]
    Conflict(String),
    #[error("{0} was changed outside Cloakroom, and is not trusted")]
    Tampered(String),
    #[error("{0}")]
    Sql(String),
    #[error("{place}: {cause}")]
    At { place: String, cause: Box<Error> },
    #[error("the catalog: {0}")]
    Database(#[from] sqlx::Error),
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error(transparent)]
    Formats(formats::Error),
    #[error(transparent)]
    Tokens(#[from] cloakroom_tokens::Error),
    #[error(transparent)]
    Keys(#[from] cloakroom_keys::Error),
}

impl Error {
    pub(crate) fn at(self, place: impl Into<String>) -> Self {
        Self::At { place: place.into(), cause: Box::new(self) }
    }

    pub(crate) fn at_path(path: &Path) -> impl FnOnce(std::io::Error) -> Self {
        move |cause| Self::from(cause).at(path.display().to_string())
    }

    /// The innermost error, without the places around it.
    pub fn cause(&self) -> &Self {
        match self {
            Self::At { cause, .. } => cause.cause(),
            other => other,
        }
    }
}

/// Returns an `Error::Invalid` with a formatted message.
macro_rules! refuse {
    ($($message:tt)*) => {
        return Err($crate::Error::Invalid(format!($($message)*)))
    };
}
pub(crate) use refuse;

impl From<formats::Error> for Error {
    fn from(error: formats::Error) -> Self {
        match error {
            formats::Error::Caller(ours) => {
                ours.downcast().map_or_else(|other| Self::Formats(formats::Error::Caller(other)), |ours| *ours)
            }
            other => Self::Formats(other),
        }
    }
}

impl From<Error> for formats::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Formats(theirs) => theirs,
            ours => Self::Caller(Box::new(ours)),
        }
    }
}

impl From<arrow::error::ArrowError> for Error {
    fn from(error: arrow::error::ArrowError) -> Self {
        match error {
            arrow::error::ArrowError::IoError(_, cause) => Self::Io(cause),
            other => Self::Formats(other.into()),
        }
    }
}

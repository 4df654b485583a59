pub mod engine_errors;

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
    /// Of a kind that has no variant of its own, or from another process.
    #[error("{1}")]
    Of(Fault, String),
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

/// The kind of an error, which each protocol has its own code for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Invalid,
    Unauthenticated,
    Denied,
    Conflict,
    TooLarge,
    Throttled {
        wait_seconds: u64,
    },
    TimedOut,
    Cancelled,
    /// No fault of the request: the catalog or the storage failed.
    Unavailable,
}

impl Fault {
    pub(crate) fn error(self, message: impl Into<String>) -> Error {
        Error::Of(self, message.into())
    }
}

impl Error {
    pub fn fault(&self) -> Fault {
        match self {
            Self::At { cause, .. } => cause.fault(),
            Self::Of(fault, _) => *fault,
            Self::Denied(_) => Fault::Denied,
            Self::Conflict(_) => Fault::Conflict,
            Self::Tampered(_) | Self::Database(_) | Self::Io(_) | Self::Keys(_) => Fault::Unavailable,
            Self::Formats(cause) if cause.is_io() => Fault::Unavailable,
            Self::Invalid(_) | Self::Sql(_) | Self::Formats(_) | Self::Tokens(_) => Fault::Invalid,
        }
    }

    /// The message for someone who does not hold the root key. A failure of the storage names paths and hosts, so
    /// that goes to standard error.
    pub(crate) fn for_client(&self) -> String {
        if self.fault() != Fault::Unavailable || matches!(self.cause(), Self::Of(..) | Self::Tampered(_)) {
            return self.to_string();
        }
        self.report();
        "the catalog, the audit log or a table's storage is out of reach; the gateway's own output has the details"
            .into()
    }

    /// For a server's failure that no caller gets in full.
    pub(crate) fn report(&self) {
        let _ = std::io::Write::write_all(&mut std::io::stderr(), format!("error: {self}\n").as_bytes());
    }

    /// The same kind and message, for an error that is shared.
    pub(crate) fn copy(&self) -> Self {
        match self.cause() {
            Self::Database(_) | Self::Io(_) => Self::Io(std::io::Error::other(self.to_string())),
            _ => self.fault().error(self.to_string()),
        }
    }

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

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Self::Invalid(format!(
            "the JSON is not as expected at line {}, column {} ({})",
            error.line(),
            error.column(),
            json_cause(&error)
        ))
    }
}

/// Serde quotes what it found. What it expected, and the name of a missing field, are our own words.
fn json_cause(error: &serde_json::Error) -> String {
    let message = error.to_string();
    let message = message.rsplit_once(" at line ").map_or(message.as_str(), |(cause, _)| cause);
    match message.rsplit_once(", expected ") {
        Some((_, expected)) => format!("expected {expected}"),
        None if message.starts_with("missing field") || !error.is_data() => message.to_owned(),
        None => formats::scrub(message),
    }
}

/// A poisoned lock is still usable here: no update spans a point that can panic.
pub(crate) fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

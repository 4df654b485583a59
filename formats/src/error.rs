use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};

use arrow::error::ArrowError;

pub type Result<T> = std::result::Result<T, Error>;

/// No variant holds a value from the data.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{file}: {cause}")]
    InFile { file: String, cause: Box<Error> },
    #[error("line {line}: {cause}")]
    AtLine { line: u64, cause: String },
    /// A row that contradicts what a sample suggested. Opening with `ReadOptions::thorough` prevents it.
    #[error("line {line}: the column {column:?} does not fit what the other rows suggested")]
    WrongGuess { line: u64, column: String },
    #[error("the file is damaged, cut short, or uses a feature that cannot be read ({0})")]
    Unreadable(String),
    #[error("the file was changed or cut short after it was written")]
    Tampered,
    #[error("column {column:?}: {cause}")]
    Column { column: String, cause: String },
    #[error("{0}")]
    Invalid(String),
    #[error(transparent)]
    Io(std::io::Error),
    #[error(transparent)]
    Keys(#[from] cloakroom_keys::Error),
    /// From the caller's own code, such as a [`Part`](crate::Part).
    #[error(transparent)]
    Caller(Box<dyn std::error::Error + Send + Sync>),
}

impl Error {
    pub fn in_file(self, file: &str) -> Self {
        match self {
            Self::InFile { .. } | Self::Caller(_) => self,
            _ => Self::InFile { file: file.to_owned(), cause: Box::new(self) },
        }
    }

    pub fn is_wrong_guess(&self) -> bool {
        match self {
            Self::InFile { cause, .. } => cause.is_wrong_guess(),
            other => matches!(other, Self::WrongGuess { .. }),
        }
    }

    /// Whether the storage failed, as opposed to what it holds.
    pub fn is_io(&self) -> bool {
        match self {
            Self::InFile { cause, .. } => cause.is_io(),
            other => matches!(other, Self::Io(_)),
        }
    }

    pub(crate) fn unreadable(cause: impl Display) -> Self {
        Self::Unreadable(scrub(&cause.to_string()))
    }

    pub(crate) fn unwritable(cause: impl Display) -> Self {
        Self::Invalid(format!("the file could not be written ({})", scrub(&cause.to_string())))
    }
}

impl From<ArrowError> for Error {
    fn from(error: ArrowError) -> Self {
        Self::Invalid(scrub(&error.to_string()))
    }
}

/// Our errors cross `Read` and `Write` inside an I/O error, and come out again here.
impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        error.downcast().unwrap_or_else(Self::Io)
    }
}

impl From<Error> for std::io::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Io(error) => error,
            other => Self::other(other),
        }
    }
}

/// Cuts a library's message where it starts to quote data: at a quotation mark, a list or a long number.
pub fn scrub(message: &str) -> String {
    let bytes = message.as_bytes();
    let quotes = |at: usize| match bytes[at] {
        b'\'' => at == 0 || !bytes[at - 1].is_ascii_alphabetic(),
        b'"' | b'`' | b'[' | b'{' | b'\n' => true,
        _ => {
            bytes[at..].iter().take(3).filter(|byte| byte.is_ascii_digit()).count() == 3
                && (at == 0 || !bytes[at - 1].is_ascii_alphanumeric())
        }
    };
    match (0..bytes.len()).find(|&at| quotes(at)) {
        Some(at) => format!("{}…", &message[..at]),
        None => message.to_owned(),
    }
}

/// The format libraries panic on some damaged files.
pub(crate) fn without_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err(Error::Unreadable("its library gave up".into())))
}

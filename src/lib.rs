//! Cloakroom keeps sensitive columns tokenized inside encrypted files, and shows each user only what their
//! policy allows.
//!
//! Open a [`Gateway`] on a [`Home`], and do everything through a [`Session`].

mod catalog;
pub mod cli;
mod error;
mod files;
mod gateway;
mod names;
mod protect;
mod session;
mod sql;

pub use catalog::{Creation, Home};
pub use cloakroom_formats as formats;
pub use error::{Error, Result};
pub use files::{Input, TextSettings};
pub use gateway::Gateway;
pub use protect::{Decision, Destination, Output, Progress, Report, Rules, ScanReport, Target, scan};
pub use session::{Converter, Session};
pub use sql::{Outcome, Rows, Statement};

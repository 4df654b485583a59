//! Cloakroom keeps sensitive columns tokenized inside encrypted files, and shows each user only what their
//! policy allows.
//!
//! With the root key, open a [`Gateway`] on a [`Home`], and do everything through a [`Session`]. Without it, use a
//! [`Client`] of a running gateway, which also plugs into DataFusion.

mod audit;
mod caller;
mod catalog;
pub mod cli;
mod client;
mod error;
mod files;
mod identity;
mod jobs;
mod names;
mod operations;
mod protect;
mod server;
mod session;
mod sql;
mod subjects;
mod sync;
mod tables;
mod wire;

pub use catalog::{Creation, Home, Verified};
pub use client::{Client, Login};
pub use cloakroom_formats as formats;
pub use cloakroom_keys as keys;
pub use error::{Error, Fault, Result};
#[doc(hidden)]
pub use files::Descriptor;
pub use files::{Destination, Input, Output, Progress, TextSettings};
pub use jobs::Limits;
pub use operations::{Erasure, Findings, Rotation};
pub use protect::{Decision, Report, Rules, ScanReport, Target, scan};
pub use server::{Server, ServerOptions};
pub use session::{Conversion, Converted, Gateway, Plan, Session};
pub use sql::{Direction, Done, Outcome, Parameter, QueryOptions, Rows, Script, Statement};

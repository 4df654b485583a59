//! The audit log: what a record holds, how records get to disk, and the table that shows them.

mod activity;
mod log;
mod metrics;
mod rows;
mod shown;

pub use activity::{Action, Activity, Record, Recording};
pub use log::Log;
pub use rows::AuditRows;
pub use shown::records_with;

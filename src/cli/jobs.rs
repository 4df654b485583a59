//! `queue` and `job`: thin wrappers over SQL.

use super::arguments::{JobCommand, QueueCommand, Rendering};
use super::backend::Backend;
use super::{note, sql};
use crate::Result;
use crate::error::refuse;
use crate::sql::quoted_name;

const LOCAL: &str = "jobs belong to the gateway that runs them; set CLOAKROOM_URL";

pub async fn queue(backend: &Backend, command: QueueCommand) -> Result<()> {
    if matches!(backend, Backend::Local(..)) {
        note!("No job is counted here: {LOCAL}.");
    }
    match command {
        QueueCommand::List(list) => sql::script(backend, "SHOW QUEUES", list.output).await,
        QueueCommand::Info { name, jobs, listing } => {
            sql::script(
                backend,
                &format!("SHOW {} {}", if jobs { "JOBS IN" } else { "QUEUE" }, quoted_name(&name)),
                listing.output,
            )
            .await
        }
    }
}

pub async fn job(backend: &Backend, command: JobCommand) -> Result<()> {
    let statement = match command {
        _ if matches!(backend, Backend::Local(..)) => refuse!("{LOCAL}"),
        JobCommand::Kill { job } => format!("KILL JOB {job}"),
        JobCommand::Priority { job, priority } => format!("ALTER JOB {job} PRIORITY {priority}"),
    };
    sql::script(backend, &statement, Rendering::Table).await
}

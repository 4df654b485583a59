//! `policy`: thin wrappers over SQL.

use std::io::{self, Write};
use std::path::Path;

use arrow::array::{AsArray, RecordBatch};
use cloakroom_policies::xacml::{Document, Request};
use futures::{StreamExt, TryStreamExt};

use super::arguments::PolicyCommand;
use super::backend::Backend;
use super::{note, render};
use crate::error::refuse;
use crate::{Error, Outcome, Parameter, Result, Rows, Script};

pub async fn run(backend: &Backend, command: PolicyCommand) -> Result<()> {
    let (sql, argument) = match &command {
        PolicyCommand::Export { xacml: false, .. } => ("SHOW POLICY", None),
        PolicyCommand::Export { tables_only, .. } => {
            (if *tables_only { "SHOW POLICY AS XACML TABLES ONLY" } else { "SHOW POLICY AS XACML" }, None)
        }
        PolicyCommand::Apply { file, dry_run, .. } => {
            (if *dry_run { "APPLY POLICY ? DRY RUN" } else { "APPLY POLICY ?" }, Some(read(file)?))
        }
        PolicyCommand::Check { .. } => ("CHECK POLICY", None),
        PolicyCommand::Import { file } => ("IMPORT XACML ?", Some(read(file)?)),
        PolicyCommand::Detach { id } => ("DROP XACML ?", Some(id.clone())),
        PolicyCommand::Decide { policy, request } => return decide(policy, request),
    };
    let Rows { schema, batches } =
        match backend.execute(&Script::split(sql)?.bind(&Vec::from_iter(argument.map(Parameter::Text)))?[0]).await? {
            Outcome::Rows(rows) => rows,
            Outcome::Done(done) => {
                note!("{}", done.message);
                return Ok(());
            }
        };
    let batches: Vec<RecordBatch> = batches.try_collect().await?;
    let (PolicyCommand::Apply { output, .. } | PolicyCommand::Check { output }) = command else {
        let mut lines = batches.iter().filter_map(|batch| batch.column(0).as_string_opt::<i32>()).flatten().flatten();
        return Ok(lines.try_for_each(|line| writeln!(io::stdout(), "{line}"))?);
    };
    let count: usize = batches.iter().map(RecordBatch::num_rows).sum();
    render::rows(Rows { schema, batches: futures::stream::iter(batches).map(Ok).boxed() }, output).await?;
    match command {
        PolicyCommand::Check { .. } if count > 0 => refuse!("{count} of the policy's rules match nothing"),
        PolicyCommand::Apply { dry_run, .. } => {
            note!("{}", if dry_run { "This was a dry run: nothing has changed." } else { "The policy is applied." })
        }
        _ => {}
    }
    Ok(())
}

pub fn decide(policy: &Path, request: &Path) -> Result<()> {
    let refusal = |path: &Path, cause| Error::Invalid(cause).at(path.display().to_string());
    let document = Document::try_from(read(policy)?).map_err(|cause| refusal(policy, cause))?;
    let request =
        Request::from_xml(&read(request)?, chrono::Utc::now().timestamp()).map_err(|cause| refusal(request, cause))?;
    Ok(writeln!(io::stdout(), "{}", document.decide(&request))?)
}

fn read(path: &Path) -> Result<String> {
    if path == Path::new("-") { io::read_to_string(io::stdin()) } else { std::fs::read_to_string(path) }
        .map_err(Error::at_path(path))
}

//! `sql`: statements from the argument, from standard input, or from a shell.

use std::io::{self, IsTerminal, Read};

use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;
use zeroize::Zeroizing;

use super::arguments::Rendering;
use super::backend::Backend;
use super::{note, render};
use crate::error::refuse;
use crate::{Error, Outcome, Result, Statement};

const LONGEST_SCRIPT: u64 = 64 << 20;

pub async fn run(backend: &Backend, sql: Option<String>, rendering: Rendering) -> Result<()> {
    match sql.filter(|sql| sql != "-") {
        Some(sql) => script(backend, &sql, rendering).await,
        None if io::stdin().is_terminal() => shell(backend, rendering).await,
        None => {
            let mut sql = Zeroizing::new(String::new());
            if io::stdin()
                .take(LONGEST_SCRIPT + 1)
                .read_to_string(&mut sql)
                .map_err(|error| Error::from(error).at("standard input"))? as u64
                > LONGEST_SCRIPT
            {
                refuse!("the script is over 64 MiB");
            }
            script(backend, &sql, rendering).await
        }
    }
}

/// Stops at the first error. Each statement commits on its own.
pub async fn script(backend: &Backend, sql: &str, rendering: Rendering) -> Result<()> {
    let statements = backend.parse(sql)?;
    for (statement, number) in statements.iter().zip(1..) {
        let run = async {
            match backend.execute(statement).await? {
                Outcome::Rows(rows) => render::rows(rows, rendering).await?,
                Outcome::Done(done) => note!("{}", done.message),
            }
            Ok(())
        };
        run.await.map_err(|error: Error| {
            if statements.len() > 1 && !matches!(error, Error::Io(_)) {
                error.at(format!("statement {number}"))
            } else {
                error
            }
        })?;
    }
    Ok(())
}

/// History stays in memory, since statements hold passwords and clear values.
async fn shell(backend: &Backend, rendering: Rendering) -> Result<()> {
    let mut editor = DefaultEditor::new().map_err(io::Error::other)?;
    note!("End each statement with ; and leave with Ctrl-D.");
    let mut sql = String::new();
    loop {
        match editor.readline(if sql.is_empty() { "cloakroom> " } else { "         > " }) {
            Ok(line) if sql.is_empty() && ["exit", "quit", "\\q"].contains(&line.trim().trim_end_matches(';')) => {
                return Ok(());
            }
            Ok(line) if sql.is_empty() && line.trim().is_empty() => {}
            Ok(line) => sql = sql + &line + "\n",
            Err(ReadlineError::Interrupted) => sql.clear(),
            Err(ReadlineError::Eof) => return Ok(()),
            Err(error) => return Err(io::Error::other(error).into()),
        }
        if Statement::is_complete(&sql) {
            editor.add_history_entry(sql.trim()).map_err(io::Error::other)?;
            if let Err(error) = script(backend, &std::mem::take(&mut sql), rendering).await {
                note!("error: {error}");
            }
        }
    }
}

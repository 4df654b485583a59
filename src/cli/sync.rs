//! `sync`, apart from its list.

use zeroize::Zeroizing;

use super::arguments::SyncCommand;
use super::note;
use crate::error::refuse;
use crate::{Error, Gateway, Result};

pub async fn run(command: Option<SyncCommand>, gateway: &Gateway) -> Result<()> {
    let session = gateway.operator();
    let (only, allows_removals) = match command {
        Some(SyncCommand::Add { name, file }) => {
            let settings = if file.as_os_str() == "-" {
                std::io::read_to_string(std::io::stdin())
            } else {
                std::fs::read_to_string(&file)
            };
            session.add_source(&name, &Zeroizing::new(settings.map_err(Error::at_path(&file))?)).await?;
            note!("Added the source {name}. A running gateway follows it now, and `cloakroom sync` reads it once.");
            return Ok(());
        }
        Some(SyncCommand::Remove { name }) => {
            return session.remove_source(&name).await.map(|()| note!("Removed the source {name}."));
        }
        Some(SyncCommand::Run { name, allow_removals }) => (name, allow_removals),
        _ => (None, false),
    };
    let (outcomes, mut failures) = (session.sync(only.as_deref(), allows_removals).await?, 0);
    for (name, outcome) in &outcomes {
        match outcome {
            Ok(None) => note!("{name} is current."),
            Ok(Some(problem)) => note!("{name} is current, except that {problem}."),
            Err(error) => note!("{name} failed: {error}"),
        }
        failures += usize::from(outcome.is_err());
    }
    match (outcomes.len(), failures) {
        (0, _) => refuse!("there is no source; add one with `cloakroom sync add`"),
        (_, 0) => Ok(()),
        (all, _) => refuse!("{failures} of {all} sources failed"),
    }
}

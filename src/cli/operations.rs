//! `keys`, `backup`, `restore`, `verify`, `erase` and `export`.

use std::io::{self, Write};
use std::path::Path;

use cloakroom_formats::Formats;
use cloakroom_keys::Place;

use super::arguments::{Export, Rotate};
use super::bulk::{count, output, shown};
use super::render::printable;
use super::{lines, note};
use crate::error::refuse;
use crate::{Erasure, Findings, Gateway, Home, Result, Rotation, Session, Statement};

pub async fn rotate(Rotate { root, to, token_key_to, element, .. }: Rotate, session: Session) -> Result<()> {
    let root_key = to.as_deref().map(Place::parse).transpose()?;
    let token_key =
        token_key_to.map(|place| (place != "none").then(|| Place::parse(&place)).transpose()).transpose()?;
    let rotation = match element {
        Some(name) => Rotation::Element(name),
        None if !root => Rotation::Files,
        None if root_key.is_none() && token_key.is_none() => Rotation::Roots,
        None => Rotation::Move { root_key, token_key },
    };
    match (session.rotate(&rotation).await?.unwrap_or_default(), rotation) {
        (_, Rotation::Roots) => {
            note!("The keyring is wrapped under a new version of the root key. Back that key up again.")
        }
        (version, Rotation::Files) => {
            note!("Every stored file is now under version {version} of the key of files. Make a new backup.")
        }
        (version, Rotation::Element(name)) => {
            note!("Every table now has tokens of {name}@{version}. Make a new backup.")
        }
        (_, Rotation::Move { root_key, token_key }) => {
            root_key.inspect(|place| note!("Set CLOAKROOM_ROOT_KEY to {place}."));
            match token_key {
                Some(Some(place)) => note!("Set CLOAKROOM_TOKEN_KEY to {place}."),
                Some(None) => note!("Unset CLOAKROOM_TOKEN_KEY."),
                None => {}
            }
            note!("Then restart the gateways. Earlier backups still need the old key.");
        }
    }
    Ok(())
}

/// A backup that is not known to be whole is worth little, so it is verified too.
pub async fn back_up(gateway: &Gateway, folder: &Path) -> Result<()> {
    for table in gateway.operator().back_up(folder).await? {
        note!("The table {table} is attached, so its files are not in the backup.");
    }
    let formats = gateway.0.services.tables.formats.clone();
    report(
        Gateway::verify_backup(gateway.home(), folder, formats).await?,
        &format!("The backup in {} is whole", folder.display()),
    )
}

pub async fn restore(folder: &Path, formats: Formats) -> Result<()> {
    let home = Home::from_environment()?;
    let done = format!("Restored into {}", home.name());
    report(Gateway::restore(home, folder, formats).await?, &done).map_err(|error| error.at("nothing was restored"))
}

pub fn report(Findings { damage, unfinished, tables, rows, audit_records }: Findings, if_whole: &str) -> Result<()> {
    unfinished
        .iter()
        .for_each(|command| note!("`cloakroom {command}` has not ended. If it was stopped, run it again."));
    damage.iter().try_for_each(|line| print(line))?;
    if !damage.is_empty() {
        refuse!("{} damaged", count(damage.len() as u64, "thing") + if damage.len() == 1 { " is" } else { " are" });
    }
    print(&format!(
        "{if_whole}: {}, {}, {}.",
        count(tables as u64, "table"),
        count(rows, "row"),
        count(audit_records, "audit record")
    ))
}

pub async fn erase(session: Session, element: &str, is_dry_run: bool, readmits: bool) -> Result<()> {
    let values = lines::read_all()?;
    if readmits {
        return print(&format!("Readmitted {}.", count(session.readmit(element, &values).await? as u64, "value")));
    }
    let Erasure { rows, still_read, out_of_reach } = session.erase(element, &values, is_dry_run).await?;
    let verb = if is_dry_run { "would be erased" } else { "erased" };
    rows.into_iter().try_for_each(|(table, rows)| print(&format!("{table}: {} {verb}", count(rows, "row"))))?;
    still_read.iter().try_for_each(|table| {
        print(&format!("Someone is still reading old files of {table}, which go when that ends."))
    })?;
    out_of_reach.iter().try_for_each(|place| print(&format!("Not reached: {place}")))
}

pub async fn export(Export { sql, recipient, out, writing }: Export, session: Session) -> Result<()> {
    let [statement] = &Statement::parse_all(&sql)?[..] else { refuse!("an export is of one query") };
    let rows = session.export(statement, &recipient, &output(&out, writing)).await?;
    note!("Wrote {} to {}, with the pseudonyms of {recipient}.", count(rows, "row"), shown(&out));
    Ok(())
}

fn print(line: &str) -> Result<()> {
    Ok(writeln!(io::stdout(), "{}", printable(line, false))?)
}

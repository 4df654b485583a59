//! What opens a root key, from the environment or a terminal.

use std::path::Path;

use cloakroom_keys::{Credentials, VaultSettings};
use zeroize::Zeroizing;

use crate::error::refuse;
use crate::{Error, Result};

pub fn from_environment() -> Result<Credentials> {
    let given = |variable: &str| std::env::var(variable).ok().filter(|value| !value.is_empty());
    let read = |path: String| {
        let text = Zeroizing::new(std::fs::read_to_string(&path).map_err(Error::at_path(path.as_ref()))?);
        match text.lines().next().filter(|line| !line.is_empty()) {
            Some(line) => Ok(line.to_owned()),
            None => refuse!("{path} has no passphrase on its first line"),
        }
    };
    let passphrase = given("CLOAKROOM_PASSPHRASE").map(Ok).or_else(|| given("CLOAKROOM_PASSPHRASE_FILE").map(read));
    let vault = VaultSettings {
        token: given("VAULT_TOKEN").map(Zeroizing::new),
        app_role: given("VAULT_ROLE_ID").zip(given("VAULT_SECRET_ID").map(Zeroizing::new)),
        app_role_mount: given("VAULT_APPROLE_MOUNT"),
        namespace: given("VAULT_NAMESPACE"),
        ca_certificate: given("VAULT_CACERT").map(Into::into),
    };
    Ok(Credentials { passphrase: passphrase.transpose()?.map(Zeroizing::new), ask, vault })
}

fn ask(key: &Path) -> Option<Zeroizing<String>> {
    let terminal = Some(console::Term::stderr()).filter(console::Term::is_term)?;
    terminal.write_str(&format!("Passphrase for {}: ", key.display())).ok()?;
    terminal.read_secure_line().ok().map(Zeroizing::new)
}

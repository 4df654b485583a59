use argon2::{Argon2, PasswordHasher, PasswordVerifier};
use cloakroom_policies::Password;
use pgwire::api::auth::sasl::scram::{ScramSecret, gen_salted_password};

use crate::catalog::State;
use crate::error::refuse;
use crate::{Error, Result};

/// PostgreSQL's default. The verifier is kept only in the encrypted catalog.
const SCRAM_ITERATIONS: usize = 4096;
pub const LONGEST_PASSWORD: usize = 1024;

pub fn hash_password(password: &str) -> Result<Password> {
    if password.is_empty() || password.len() > LONGEST_PASSWORD {
        refuse!("a password cannot be empty, or over {LONGEST_PASSWORD} bytes");
    }
    let (failed, mut salt) = (|| Error::Invalid("the password could not be hashed".into()), [0; 16]);
    cloakroom_keys::fill_random(&mut salt)?;
    let hash = Argon2::default().hash_password(password.as_bytes()).map_err(|_| failed())?.to_string();
    let salted = gen_salted_password(password, &salt, SCRAM_ITERATIONS).map_err(|_| failed())?;
    match ScramSecret::verifier_from_salted_password(salt.into(), salted, SCRAM_ITERATIONS) {
        ScramSecret::Verifier { iterations, stored_key, server_key, .. } => {
            Ok(Password { hash, salt, iterations, stored_key, server_key })
        }
        _ => Err(failed()),
    }
}

/// With nothing stored it takes as long, and is false.
pub fn verify(stored: Option<&Password>, password: &str) -> bool {
    match stored {
        Some(stored) => Argon2::default().verify_password(password.as_bytes(), stored.hash.as_str()).is_ok(),
        None => std::hint::black_box(Argon2::default().hash_password(password.as_bytes())).is_ok_and(|_| false),
    }
}

/// For a name with no password, a verifier that nothing matches, whose salt is as steady as a real one.
pub fn scram_secret(stored: Option<&Password>, name: &str, state: &State) -> ScramSecret {
    let decoy = |purpose| state.subkey(purpose).sign(name.as_bytes()).to_vec();
    let (salt, stored_key) = (decoy("decoy salts")[..16].to_vec(), decoy("decoy verifiers"));
    match stored.cloned() {
        Some(Password { salt, iterations, stored_key, server_key, .. }) => {
            ScramSecret::Verifier { salt: salt.into(), iterations, stored_key, server_key }
        }
        None => {
            ScramSecret::Verifier { salt, iterations: SCRAM_ITERATIONS, server_key: stored_key.clone(), stored_key }
        }
    }
}

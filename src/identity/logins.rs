//! Turns credentials into identities, for every protocol.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use cloakroom_keys::Key;
use cloakroom_policies::{Password, PrincipalKind};
use pgwire::api::auth::sasl::scram::ScramSecret;
use tokio::sync::Semaphore;
use zeroize::Zeroizing;

use super::throttle::Throttle;
use super::{Credential, Identity, Sealer, api_keys, passwords};
use crate::audit::{Action, Log, Record, Recording};
use crate::catalog::{ApiKey, Catalog, NodeKey, Source, State};
use crate::error::lock;
use crate::sync::{self, Syncer, Verifier};
use crate::{Error, Fault, Result};

/// HTTP Basic sends the password with each call, and Argon2 takes tens of milliseconds.
const REMEMBERED: Duration = Duration::from_secs(300);

const BIND_REMEMBERED: Duration = Duration::from_secs(60);
const MOST_BINDS: usize = 2;

/// How a user's password is checked.
enum Proof<'a> {
    Stored(&'a Password),
    Bind { source: &'a Source, id: &'a str, name: &'a str },
}

/// What a bearer token is good for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TokenScope {
    Everything,
    /// Tokenizing and detokenizing only, for a token that is sent to another engine's workers.
    Conversions,
}

impl TokenScope {
    fn kind(self) -> &'static str {
        if self == Self::Everything { "bearer token" } else { "bearer token for tokenizing" }
    }
}

pub struct Logins {
    sealer: Sealer,
    oidc: Verifier,
    catalog: Arc<Catalog>,
    log: Arc<Log>,
    throttle: Mutex<Throttle>,
    /// Until when, by a MAC of the identity and the password. The identity has the stored salt, so a new password ends it.
    verified: Mutex<HashMap<[u8; 32], Instant>>,
    verified_key: Key,
    /// Each hash takes a core and 19 MiB.
    hashing: Semaphore,
    /// Apart from `hashing`, so that a directory that hangs holds up no other login.
    binding: Semaphore,
    private: OnceLock<(ApiKey, Identity, Sealer)>,
}

/// The other end of a connection.
#[derive(Clone)]
pub struct Peer {
    pub address: IpAddr,
    /// As the audit log names it.
    pub client: Arc<str>,
}

/// A SCRAM exchange between its two steps.
pub struct Challenge {
    name: String,
    stored: Option<Password>,
}

impl Logins {
    pub fn new(catalog: Arc<Catalog>, log: Arc<Log>) -> Result<Self> {
        let (throttle, verified, private) = Default::default();
        let hashing = Semaphore::new(std::thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(2)));
        let (sealer, verified_key) = (Sealer::new(&catalog.last_seen()), Key::random()?);
        let oidc = Verifier::new(Syncer { catalog: Arc::clone(&catalog), log: Arc::clone(&log) });
        Ok(Self {
            sealer,
            oidc,
            catalog,
            log,
            throttle,
            verified,
            verified_key,
            hashing,
            binding: Semaphore::new(MOST_BINDS),
            private,
        })
    }

    pub async fn by_password(&self, name: &str, password: &str, peer: &Peer) -> Result<Identity> {
        let name = name.to_lowercase();
        // The throttle comes first even for a remembered password, or guessing would go on at full speed.
        let remembered = |state: &State| {
            lock(&self.throttle).check(Some(&name), peer.address, Instant::now())?;
            let is_recent = |identity: &Identity| {
                lock(&self.verified).get(&self.mac(identity, password)).is_some_and(|until| Instant::now() < *until)
            };
            Ok::<_, Error>(Proof::of(state, &name).map(|proof| proof.identity(&name)).filter(is_recent))
        };
        if let Some(identity) = remembered(&*self.catalog.state().await?)? {
            return Ok(identity);
        }
        // The turn lasts until a failure is counted, so that guesses sent together cannot all pass the throttle.
        let mut turn = self.hashing.acquire().await.map_err(std::io::Error::other)?;
        let state = self.catalog.state().await?;
        if let Some(identity) = remembered(&state)? {
            return Ok(identity);
        }
        let proof = Proof::of(&state, &name).filter(|_| password.len() <= passwords::LONGEST_PASSWORD);
        // A hash is computed for everyone, so that the time does not tell who exists.
        let is_stored = tokio::task::block_in_place(|| passwords::verify(stored_password(&state, &name), password));
        let (is_right, remembered_for) = match &proof {
            Some(Proof::Bind { source, name, .. }) => {
                drop(turn);
                turn = self.binding.acquire().await.map_err(std::io::Error::other)?;
                if let Some(identity) = remembered(&state)? {
                    return Ok(identity);
                }
                let unavailable = |error: Error| {
                    error.report();
                    Fault::Unavailable.error("the directory that checks passwords is out of reach")
                };
                (sync::check_password(source, name, password).await.map_err(unavailable)?, BIND_REMEMBERED)
            }
            _ => (is_stored, REMEMBERED),
        };
        let identity = proof.filter(|_| is_right).map(|proof| proof.identity(&name));
        if let Some(identity) = &identity {
            let mut verified = lock(&self.verified);
            verified.retain(|_, until| Instant::now() < *until);
            verified.insert(self.mac(identity, password), Instant::now() + remembered_for);
        }
        let identity = self.conclude(&name, identity, &mut lock(&self.throttle), peer);
        drop(turn);
        identity
    }

    /// Whether some users' passwords are a directory's, which SCRAM cannot check.
    pub async fn needs_passwords_themselves(&self) -> Result<bool> {
        Ok(self.catalog.state().await?.sources.values().any(|source| source.kind == "ldap"))
    }

    pub async fn begin_scram(&self, name: &str) -> Result<(Challenge, ScramSecret)> {
        let (state, name) = (self.catalog.state().await?, name.to_lowercase());
        let stored = stored_password(&state, &name);
        Ok((Challenge { stored: stored.cloned(), name: name.clone() }, passwords::scram_secret(stored, &name, &state)))
    }

    pub fn finish_scram(&self, challenge: &Challenge, is_proven: bool, peer: &Peer) -> Result<Identity> {
        let mut throttle = lock(&self.throttle);
        throttle.check(Some(&challenge.name), peer.address, Instant::now())?;
        self.conclude(
            &challenge.name,
            challenge
                .stored
                .as_ref()
                .filter(|_| is_proven)
                .map(|stored| Proof::Stored(stored).identity(&challenge.name)),
            &mut throttle,
            peer,
        )
    }

    /// Nothing that a private gateway seals outlives it.
    pub fn sealer(&self) -> &Sealer {
        self.private.get().map_or(&self.sealer, |(.., sealer)| sealer)
    }

    pub fn is_api_key(bearer: &str) -> bool {
        bearer.starts_with(api_keys::PREFIX)
    }

    /// An API key, or a token of ours or an OIDC provider's. None can be guessed, so a right one passes even while its address is throttled.
    pub async fn by_bearer(&self, bearer: &str, needed: TokenScope, peer: &Peer) -> Result<Identity> {
        let of_key = |state: &State| {
            let ApiKey { id, name, user, .. } = api_keys::find(state, bearer)?.clone();
            Some(Identity::User { name: user, credential: Credential::ApiKey { id, name } })
        };
        // Only a directory renames users, so other names can be taken from the catalog as last seen.
        let of_local_key = |state: &State| {
            of_key(state).filter(|found| state.policy.principal(found.name()).is_some_and(|user| user.origin.is_none()))
        };
        let found = match (Self::is_api_key(bearer), self.private.get()) {
            _ if Verifier::takes(bearer) => self.oidc.verify(bearer).await.map(|bearer| Identity::User {
                name: bearer.user,
                credential: Credential::Directory {
                    source: bearer.source,
                    id: bearer.id,
                    expires: Some(bearer.expires),
                },
            }),
            (false, _) => self
                .sealer()
                .open(TokenScope::Everything.kind(), bearer)
                .or_else(|refusal| self.sealer().open(needed.kind(), bearer).or(Err(refusal))),
            (true, Some((key, identity, _))) if api_keys::matches(key, bearer) => Ok(identity.clone()),
            (true, _) => match of_local_key(&self.catalog.last_seen()) {
                Some(identity) => Ok(identity),
                None => of_key(&*self.catalog.state().await?)
                    .ok_or_else(|| Fault::Unauthenticated.error("the API key is not valid")),
            },
        };
        found.map_err(|refusal| self.refuse_unnamed(refusal, peer))
    }

    /// Opens something sealed that serves as a credential.
    pub fn open<T: serde::de::DeserializeOwned>(&self, kind: &str, sealed: &str, peer: &Peer) -> Result<T> {
        self.sealer().open(kind, sealed).map_err(|refusal| self.refuse_unnamed(refusal, peer))
    }

    /// Counts and records a failure that names no user.
    fn refuse_unnamed(&self, refusal: Error, peer: &Peer) -> Error {
        let mut throttle = lock(&self.throttle);
        if let Err(throttled) = throttle.check(None, peer.address, Instant::now()) {
            return throttled;
        }
        throttle.add_failure(None, peer.address, Instant::now());
        let Err(refusal) = self.recording(None, None, peer).finish(Err::<std::convert::Infallible, _>(refusal));
        refusal
    }

    pub fn bearer_token(&self, identity: &Identity, scope: TokenScope, lifetime: Duration) -> Result<String> {
        self.sealer().seal(scope.kind(), identity, Sealer::expiry(lifetime))
    }

    /// A key that only this process knows. There is at most one.
    pub fn private_key(&self, identity: Identity) -> Result<Zeroizing<String>> {
        let (stored, key) = api_keys::new_api_key("", identity.name(), None)?;
        self.private
            .set((stored, identity, Sealer::of_this_process()?))
            .map_err(|_| Error::Invalid("there is a private key already".into()))?;
        Ok(key)
    }

    /// `proven` is there if the client showed that it knows the password.
    fn conclude(&self, name: &str, proven: Option<Identity>, throttle: &mut Throttle, peer: &Peer) -> Result<Identity> {
        self.log.check()?;
        if proven.is_none() {
            throttle.add_failure(Some(name), peer.address, Instant::now());
        }
        let exists =
            self.catalog.last_seen().policy.principal(name).is_some_and(|user| user.kind == PrincipalKind::User);
        let identity = proven.ok_or_else(|| Fault::Unauthenticated.error("the user name or the password is wrong"));
        self.recording(exists.then_some(name), Some("password"), peer).finish(identity)
    }

    fn recording(&self, user: Option<&str>, credential: Option<&str>, peer: &Peer) -> Recording {
        let (user, credential, client) =
            (user.map(str::to_owned), credential.map(str::to_owned), Arc::clone(&peer.client));
        Recording::start(&self.log, Record { action: Action::Login, user, credential, client, ..Record::default() })
    }

    fn mac(&self, identity: &Identity, password: &str) -> [u8; 32] {
        self.verified_key
            .sign(&Zeroizing::new([&serde_json::to_vec(identity).unwrap_or_default(), password.as_bytes()].concat()))
    }
}

fn stored_password<'a>(state: &'a State, name: &str) -> Option<&'a Password> {
    state.policy.active_user(name, chrono::Utc::now().timestamp())?.password.as_ref()
}

impl<'a> Proof<'a> {
    fn of(state: &'a State, user: &str) -> Option<Self> {
        stored_password(state, user).map(Self::Stored).or_else(|| {
            let origin = state.policy.active_user(user, chrono::Utc::now().timestamp())?.origin.as_ref()?;
            let node =
                state.directory.get(&NodeKey::new(&origin.source.as_str().into(), PrincipalKind::User, &origin.id))?;
            Some(Self::Bind {
                source: state.sources.get(&origin.source)?,
                id: &origin.id,
                name: node.fact.as_ref()?.bind_name.as_ref()?,
            })
        })
    }

    fn identity(&self, user: &str) -> Identity {
        let credential = match self {
            Self::Stored(stored) => Credential::Password(stored.salt),
            Self::Bind { source, id, .. } => {
                Credential::Directory { source: source.name.clone(), id: (*id).to_owned(), expires: None }
            }
        };
        Identity::User { name: user.to_owned(), credential }
    }
}

//! Bearer tokens of an OIDC provider. Each one is also a reading of that source, about one user.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use cloakroom_policies::PrincipalKind::{Role, User};
use jsonwebtoken::jwk::{AlgorithmParameters, Jwk, PublicKeyUse};
use jsonwebtoken::{DecodingKey, Validation};
use serde_json::Value;
use url::Url;

use super::follow::{Follower, Syncer};
use super::network::{CONNECT_TIME, failed};
use super::settings::{Kind, Oidc, Settings, Shared};
use super::{Update, merge};
use crate::catalog::{Fact, NodeKey, Source, State};
use crate::error::{lock, refuse};
use crate::{Error, Fault, Result};

const KEYS_LIFE: Duration = Duration::from_secs(600);
const FETCH_PAUSE: Duration = Duration::from_secs(1);
const LEEWAY_SECONDS: u64 = 30;
const MOST_GROUPS: usize = 1000;

pub struct Verifier {
    syncer: Syncer,
    /// By the source's edition.
    keys: Mutex<HashMap<String, Arc<Keys>>>,
}

#[derive(Default)]
struct Keys {
    /// And when they were fetched.
    known: Mutex<Option<(Arc<[Jwk]>, Instant)>>,
    /// When a fetch last ended. It is held during one.
    tried: tokio::sync::Mutex<Option<Instant>>,
}

/// Whom a token names.
pub struct Bearer {
    pub user: String,
    /// What that user's own source knows them by.
    pub id: String,
    pub source: String,
    /// In seconds since 1970.
    pub expires: i64,
}

pub fn check(settings: &Oidc) -> Result<()> {
    if settings.audience.is_empty() {
        refuse!("an OIDC source needs an issuer and an audience");
    }
    std::iter::once(&settings.issuer).chain(&settings.jwks_url).try_for_each(|url| secure(url).map(drop))
}

fn secure(url: &str) -> Result<Url> {
    match Url::parse(url) {
        Ok(url) if url.scheme() == "https" || (url.scheme() == "http" && cloakroom_keys::is_loopback(&url)) => Ok(url),
        _ => refuse!("the issuer and jwks_url must start with https://, or with http:// for loopback"),
    }
}

/// Without secret keys, keys for encryption, and kinds that are not known.
pub async fn fetch_keys(settings: &Oidc, shared: &Shared) -> Result<Vec<Jwk>> {
    let get = async |url: &str| {
        let (url, mut client) = (
            secure(url)?,
            reqwest::Client::builder().timeout(CONNECT_TIME).redirect(reqwest::redirect::Policy::none()),
        );
        if cloakroom_keys::is_loopback(&url) {
            client = client.no_proxy();
        }
        if let Some(path) = &shared.ca_file {
            let certificates =
                reqwest::Certificate::from_pem_bundle(&std::fs::read(path).map_err(Error::at_path(path))?)
                    .map_err(failed)?;
            client = certificates.into_iter().fold(client, reqwest::ClientBuilder::add_root_certificate);
        }
        let answer =
            client.build().map_err(failed)?.get(url).send().await.and_then(reqwest::Response::error_for_status);
        answer.map_err(failed)?.json::<Value>().await.map_err(failed)
    };
    let url = match &settings.jwks_url {
        Some(url) => url.clone(),
        None => {
            let found =
                get(&format!("{}/.well-known/openid-configuration", settings.issuer.trim_end_matches('/'))).await?;
            let url = found["jwks_uri"].as_str().filter(|_| found["issuer"] == *settings.issuer);
            url.ok_or_else(|| failed("the provider's configuration names another issuer, or no jwks_uri"))?.to_owned()
        }
    };
    let set = get(&url).await?;
    let keys =
        set["keys"].as_array().into_iter().flatten().filter_map(|key| serde_json::from_value::<Jwk>(key.clone()).ok());
    let signs = |key: &Jwk| {
        !matches!(key.algorithm, AlgorithmParameters::OctetKey(_))
            && key.common.public_key_use != Some(PublicKeyUse::Encryption)
    };
    Ok(keys.filter(signs).collect())
}

impl Verifier {
    pub fn new(syncer: Syncer) -> Self {
        Self { syncer, keys: Mutex::default() }
    }

    pub fn takes(token: &str) -> bool {
        token.starts_with("ey") && token.matches('.').count() == 2
    }

    pub async fn verify(&self, token: &str) -> Result<Bearer> {
        let (state, mut refusal) = (self.syncer.catalog.state().await?, invalid());
        lock(&self.keys).retain(|edition, _| state.sources.values().any(|source| source.edition == *edition));
        for source in state.sources.values().filter(|source| source.kind == "oidc") {
            let Settings { shared, kind: Kind::Oidc(settings) } = Settings::parse(&source.settings)? else { continue };
            match self.claims(token, source, &settings, &shared).await {
                Ok(claims) => return self.user(&claims, &state, source, &settings, &shared).await,
                Err(error) if error.fault() == Fault::Unavailable => refusal = error,
                Err(_) => {}
            }
        }
        Err(refusal)
    }

    async fn claims(&self, token: &str, source: &Source, settings: &Oidc, shared: &Shared) -> Result<Value> {
        let header = jsonwebtoken::decode_header(token).map_err(|_| invalid())?;
        let mut rules = Validation::new(header.alg);
        rules.set_issuer(&[&settings.issuer]);
        rules.set_audience(&[&settings.audience]);
        rules.set_required_spec_claims(&["exp", "iss", "aud"]);
        (rules.validate_nbf, rules.leeway) = (true, LEEWAY_SECONDS);
        // First without the signature, so that another issuer's token makes no call to this one.
        let mut unsigned = rules.clone();
        unsigned.insecure_disable_signature_validation();
        jsonwebtoken::decode::<Value>(token, &DecodingKey::from_secret(&[]), &unsigned).map_err(|_| invalid())?;
        let keys = Arc::clone(lock(&self.keys).entry(source.edition.clone()).or_default());
        let is_named = |key: &&Jwk| header.kid.is_none() || key.common.key_id == header.kid;
        let known_within = |age| lock(&keys.known).clone().filter(|(_, at)| at.elapsed() < age).map(|(keys, _)| keys);
        let has_key = |age| known_within(age).is_some_and(|keys| keys.iter().any(|key| is_named(&key)));
        let oldest = shared.max_staleness.max(KEYS_LIFE);
        // A token whose key is known waits for nobody else's fetch.
        let turn = if has_key(oldest) { keys.tried.try_lock().ok() } else { Some(keys.tried.lock().await) };
        if let Some(mut tried) =
            turn.filter(|tried| !has_key(KEYS_LIFE) && tried.is_none_or(|at| at.elapsed() > FETCH_PAUSE))
        {
            match fetch_keys(settings, shared).await {
                Ok(fetched) => *lock(&keys.known) = Some((fetched.into(), Instant::now())),
                Err(error) => error.report(),
            }
            *tried = Some(Instant::now());
        }
        let known = known_within(oldest).ok_or_else(|| failed("the OIDC provider's keys cannot be fetched"))?;
        let signed = |key: &Jwk| jsonwebtoken::decode::<Value>(token, &DecodingKey::from_jwk(key).ok()?, &rules).ok();
        known.iter().filter(is_named).find_map(signed).map(|token| token.claims).ok_or_else(invalid)
    }

    async fn user(
        &self,
        claims: &Value,
        state: &State,
        source: &Source,
        settings: &Oidc,
        shared: &Shared,
    ) -> Result<Bearer> {
        let name = claims[&settings.user_claim].as_str().filter(|name| !name.trim().is_empty()).ok_or_else(invalid)?;
        let is_unverified = settings.user_claim == "email"
            && (claims["email_verified"] == false || claims["email_verified"] == "false");
        let is_early = claims["iat"].as_f64() > Some((jsonwebtoken::get_current_timestamp() + LEEWAY_SECONDS) as f64);
        let expires = claims["exp"].as_f64().filter(|_| !is_unverified && !is_early).ok_or_else(invalid)? as i64;
        let bearer = |user: &cloakroom_policies::Principal| {
            Some(Bearer {
                user: user.name.clone(),
                id: user.origin.as_ref()?.id.clone(),
                source: source.name.clone(),
                expires,
            })
        };
        if let Some(other) = &settings.users_from {
            let user = state.policy.principal(&format!("{}{name}", shared.prefix).to_lowercase());
            return user
                .filter(|user| user.origin.as_ref().is_some_and(|origin| origin.source == *other))
                .and_then(bearer)
                .ok_or_else(invalid);
        }
        let mut follower = Follower::new(&self.syncer, source)?;
        let key = NodeKey::new(&follower.name, User, claims["sub"].as_str().unwrap_or(name));
        let (node, version) =
            (state.directory.get(&key), claims["iat"].as_f64().map_or(expires, |issued| issued as i64));
        if node.is_none_or(|node| node.version <= Some(version)) {
            let groups = &claims[&settings.groups_claim];
            let groups: Vec<&str> = groups
                .as_array()
                .map_or(std::slice::from_ref(groups), Vec::as_slice)
                .iter()
                .filter_map(Value::as_str)
                .collect();
            if groups.len() > MOST_GROUPS {
                refuse!("a token has at most 1,000 groups");
            }
            let fact = |name: &str, attributes| {
                Some(Fact { name: name.to_owned(), is_valid: true, attributes, bind_name: None })
            };
            let text = |claim: &Value| {
                claim
                    .as_str()
                    .map(str::to_owned)
                    .or_else(|| (claim.is_number() || claim.is_boolean()).then(|| claim.to_string()))
            };
            let attributes = shared.attributes.iter().map(|name| (name.to_lowercase(), text(&claims[name]))).collect();
            let link = |role: &str, is_valid| Update::Link {
                id: None,
                ends: Some((key.clone(), role.into())),
                is_valid,
                version: None,
            };
            let mut updates =
                vec![Update::Entry { key: key.clone(), fact: fact(name, attributes), version: Some(version) }];
            updates.extend(node.iter().flat_map(|node| node.links.values()).map(|old| link(&old.role, None)));
            for group in groups {
                let role = NodeKey::new(&follower.name, Role, &group.to_lowercase());
                updates.extend([
                    link(&role.id, Some(true)),
                    Update::Entry { key: role, fact: fact(group, [].into()), version: None },
                ]);
            }
            let note = |source: &mut Source, refused: &[String]| {
                source.problem = refused.first().cloned().or(source.problem.take())
            };
            match follower.commit(&updates, Some(source.revision), note).await {
                // Another token came in between, perhaps a newer one of this user.
                Err(error) if error.fault() == Fault::Conflict => {
                    let state = self.syncer.catalog.state().await?;
                    return Box::pin(self.user(claims, &state, state.source(&source.name)?, settings, shared)).await;
                }
                committed => committed?,
            };
        }
        let state = self.syncer.catalog.last_seen();
        state.directory.get(&key).and_then(|node| merge::active(&state, node)).and_then(bearer).ok_or_else(invalid)
    }
}

fn invalid() -> Error {
    Fault::Unauthenticated.error("the token is not valid, or has expired")
}

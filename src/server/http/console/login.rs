//! A browser's login is in two halves: a cookie, which scripts cannot read, and a guard, which the page sends as a header.
//! Other sites, and servers on other ports of the same host, can get at most the cookie sent.

use std::time::Duration;

use axum::http::header::{self, HeaderValue};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use super::super::{Answer, Call, json};
use crate::identity::{Identity, Logins, Sealer, TokenScope};
use crate::session::Profile;
use crate::{Error, Fault, Gateway, Result, Session};

pub const GUARD_HEADER: &str = "cloakroom-console";
const LOGIN: &str = "login";
const LINK: &str = "link";
const LINK_LIFE: Duration = Duration::from_secs(3600);

/// Makes and checks the link for the first administrator. It ends with this process, and once anyone can log in.
pub struct Setup(tokio::sync::Mutex<Sealer>);

#[derive(Deserialize)]
#[serde(untagged)]
enum Credential {
    Password { user: String, password: Zeroizing<String> },
    Key { api_key: Zeroizing<String> },
}

impl Setup {
    pub fn new() -> Result<Self> {
        Ok(Self(Sealer::of_this_process()?.into()))
    }

    /// What follows the console's address, if the link is of use.
    pub async fn link(&self, gateway: &Gateway) -> Result<Option<String>> {
        let token = self.0.lock().await.seal(LINK, &(), Sealer::expiry(LINK_LIFE))?;
        Ok((!gateway.0.services.tables.catalog.state().await?.has_logins()).then(|| format!("/#setup={token}")))
    }
}

pub fn session(call: &Call, guard: &HeaderValue) -> Result<Session> {
    let cookies = call.headers(header::COOKIE).filter_map(|all| all.to_str().ok()).flat_map(|all| all.split(';'));
    let sealer = call.shared.gateway.0.logins.sealer();
    let logins = cookies.filter_map(|cookie| cookie.trim().strip_prefix(cookie_name(call))?.strip_prefix('='));
    let (identity, _) = logins
        .filter_map(|sealed| sealer.open::<(Identity, String)>(LOGIN, sealed).ok())
        .find(|(_, expected)| subtle::ConstantTimeEq::ct_eq(expected.as_bytes(), guard.as_bytes()).into())
        .ok_or_else(|| Fault::Unauthenticated.error("log in, or log in again"))?;
    Ok(call.shared.gateway.session(identity, call.peer.client.clone()))
}

pub async fn log_in(mut call: Call) -> Answer {
    let (credential, logins) = (call.parsed().await?, &call.shared.gateway.0.logins);
    let identity = match credential {
        Credential::Password { user, password } => logins.by_password(&user, &password, &call.peer).await?,
        Credential::Key { api_key } if Logins::is_api_key(&api_key) => {
            logins.by_bearer(&api_key, TokenScope::Everything, &call.peer).await?
        }
        Credential::Key { .. } => return Err(Fault::Unauthenticated.error("the API key is not valid").into()),
    };
    admit(&call, identity).await
}

pub async fn log_out(call: Call) -> Answer {
    with_cookie(&call, &serde_json::json!({}), "", Duration::ZERO)
}

pub async fn set_up(mut call: Call) -> Answer {
    #[derive(Deserialize)]
    struct Wanted {
        token: String,
        user: String,
        password: Zeroizing<String>,
    }
    let (Wanted { token, user, password }, gateway) = (call.parsed().await?, &call.shared.gateway);
    // Held to the end, so that two uses cannot both find the home without users.
    let sealer = call.shared.setup.0.lock().await;
    let void =
        |_| Error::Denied("the link is not valid, or has expired; start `cloakroom serve` again for a new one".into());
    sealer.open::<()>(LINK, &token).map_err(void)?;
    gateway.session(Identity::Operator, call.peer.client.clone()).create_first_administrator(&user, &password).await?;
    admit(&call, gateway.0.logins.by_password(&user, &password, &call.peer).await?).await
}

async fn admit(call: &Call, identity: Identity) -> Answer {
    #[derive(Serialize)]
    struct Welcome {
        guard: String,
        #[serde(flatten)]
        profile: Profile,
    }
    let (gateway, guard) = (&call.shared.gateway, cloakroom_keys::random_id().map_err(Error::from)?);
    let (session, life) = (gateway.session(identity, call.peer.client.clone()), gateway.runner().limits.token_lifetime);
    session.confirm_login().await?;
    let sealed = gateway.0.logins.sealer().seal(LOGIN, &(session.identity(), &guard), Sealer::expiry(life))?;
    with_cookie(call, &Welcome { guard, profile: session.profile().await? }, &sealed, life)
}

fn with_cookie(call: &Call, content: &impl Serialize, value: &str, life: Duration) -> Answer {
    if call.header(GUARD_HEADER).is_none() {
        return Err(Error::Denied("only the console's page logs in and out here".into()).into());
    }
    let secure = if call.shared.tls.is_some() { "; Secure" } else { "" };
    let cookie =
        format!("{}={value}; Path=/; Max-Age={}; HttpOnly; SameSite=Strict{secure}", cookie_name(call), life.as_secs());
    let mut response = json(content)?;
    response.headers_mut().extend(HeaderValue::try_from(cookie).map(|cookie| (header::SET_COOKIE, cookie)));
    Ok(response)
}

/// With the prefix, a browser lets no other host and no plain connection set it.
fn cookie_name(call: &Call) -> &'static str {
    if call.shared.tls.is_some() { "__Host-cloakroom" } else { "cloakroom" }
}

//! A root key in the transit engine of HashiCorp Vault or OpenBao.

use std::path::PathBuf;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use reqwest::{Certificate, Client, StatusCode};
use serde::Deserialize;
use serde_json::{Value, json};
use url::{Host, Url};
use zeroize::Zeroizing;

use crate::{Error, Result, RootKey};

const TRIES: u32 = 3;
const TRY_TIME: Duration = Duration::from_secs(5);
const PAUSE: Duration = Duration::from_millis(200);

#[derive(Clone, Default)]
pub struct VaultSettings {
    pub token: Option<Zeroizing<String>>,
    /// The role's id and secret.
    pub app_role: Option<(String, Zeroizing<String>)>,
    pub app_role_mount: Option<String>,
    pub namespace: Option<String>,
    pub ca_certificate: Option<PathBuf>,
}

pub struct VaultRootKey {
    connection: Arc<Connection>,
    /// The engine's path below `/v1/`, and the key's name.
    mount: String,
    name: String,
    _stops_renewal: Sender<()>,
}

struct Connection {
    url: Url,
    client: Client,
    settings: VaultSettings,
    token: Mutex<Option<Zeroizing<String>>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Answer {
    data: Option<Data>,
    auth: Option<Auth>,
    errors: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Data {
    ciphertext: String,
    plaintext: Zeroizing<String>,
}

#[derive(Deserialize)]
struct Auth {
    client_token: Zeroizing<String>,
    lease_duration: u64,
}

struct Failure {
    /// `None` if no answer came.
    status: Option<StatusCode>,
    cause: String,
}

impl VaultRootKey {
    pub(crate) fn check_url(url: &str) -> Result<()> {
        parse(url).map(drop)
    }

    pub fn open(written: &str, settings: &VaultSettings) -> Result<Self> {
        let ((url, mount, name), problem) = (parse(written)?, |cause: String| Error::root_key(written, cause));
        if settings.token.is_none() && settings.app_role.is_none() {
            return Err(problem("set VAULT_TOKEN, or VAULT_ROLE_ID and VAULT_SECRET_ID".into()));
        }
        // A redirect would carry the token to another host, and each call has a runtime of its own.
        let mut client =
            Client::builder().timeout(TRY_TIME).redirect(reqwest::redirect::Policy::none()).pool_max_idle_per_host(0);
        if is_loopback(&url) {
            client = client.no_proxy();
        }
        if let Some(path) = &settings.ca_certificate {
            let pem = std::fs::read(path).map_err(|cause| problem(format!("VAULT_CACERT: {cause}")))?;
            let certificates =
                Certificate::from_pem_bundle(&pem).map_err(|cause| problem(format!("VAULT_CACERT: {cause}")))?;
            client = certificates
                .into_iter()
                .fold(client.tls_built_in_root_certs(false), reqwest::ClientBuilder::add_root_certificate);
        }
        let client = client.build().map_err(|cause| problem(cause.to_string()))?;
        let connection =
            Arc::new(Connection { url, client, settings: settings.clone(), token: settings.token.clone().into() });
        let ((_stops_renewal, stopped), renewed) = (channel(), Arc::clone(&connection));
        std::thread::spawn(move || {
            // A command that is over by then has no use for it.
            let mut wait = Some(Duration::from_millis(500));
            while wait.is_some_and(|wait| stopped.recv_timeout(wait) == Err(RecvTimeoutError::Timeout)) {
                wait = renewed.renew();
            }
        });
        Ok(Self { connection, mount, name, _stops_renewal })
    }

    fn problem(&self, failure: Failure) -> Error {
        Error::root_key(&self.connection.url, failure.cause)
    }
}

impl RootKey for VaultRootKey {
    /// The context goes inside, since older servers ignore associated data without a word.
    fn wrap(&self, context: &[u8], secret: &[u8]) -> Result<Vec<u8>> {
        let plain = Zeroizing::new([&(context.len() as u64).to_be_bytes(), context, secret].concat());
        let answer = self
            .connection
            .call(&format!("{}/encrypt/{}", self.mount, self.name), &json!({"plaintext": STANDARD.encode(&plain)}));
        let wrapped = answer.map_err(|failure| self.problem(failure))?.data.unwrap_or_default().ciphertext.into_bytes();
        // A key that only encrypts, or a token that may only encrypt, would lock the keyring away.
        if *self.unwrap(context, &wrapped)? == secret { Ok(wrapped) } else { Err(Error::NotAuthentic) }
    }

    fn unwrap(&self, context: &[u8], wrapped: &[u8]) -> Result<Zeroizing<Vec<u8>>> {
        let wrong_key = || Error::WrongRootKey(self.connection.url.to_string());
        let ciphertext =
            str::from_utf8(wrapped).ok().filter(|text| text.starts_with("vault:")).ok_or_else(wrong_key)?;
        let answer =
            self.connection.call(&format!("{}/decrypt/{}", self.mount, self.name), &json!({"ciphertext": ciphertext}));
        let answer = answer.map_err(|failure| {
            if failure.cause.contains("authentication failed") { wrong_key() } else { self.problem(failure) }
        })?;
        let plain =
            Zeroizing::new(STANDARD.decode(&answer.data.unwrap_or_default().plaintext).map_err(|_| wrong_key())?);
        let secret =
            plain.strip_prefix(&(context.len() as u64).to_be_bytes()).and_then(|rest| rest.strip_prefix(context));
        secret.map(|secret| secret.to_vec().into()).ok_or_else(wrong_key)
    }

    fn rotate(&self) -> Result<()> {
        let answer = self.connection.call(&format!("{}/keys/{}/rotate", self.mount, self.name), &json!({}));
        answer.map(drop).map_err(|failure| self.problem(failure))
    }
}

impl Connection {
    fn call(&self, path: &str, body: &Value) -> std::result::Result<Answer, Failure> {
        let token = self.token.lock().unwrap_or_else(PoisonError::into_inner).clone();
        let tried = token.map(|token| self.post(path, body, Some(&token)));
        let Some((role_id, secret_id)) = &self.settings.app_role else {
            return tried.unwrap_or_else(|| Err(Failure { status: None, cause: "there is no token".into() }));
        };
        if let Some(tried) =
            tried.filter(|tried| !matches!(tried, Err(Failure { status: Some(StatusCode::FORBIDDEN), .. })))
        {
            return tried;
        }
        let mount = self.settings.app_role_mount.as_deref().unwrap_or("approle");
        let login =
            self.post(&format!("auth/{mount}/login"), &json!({"role_id": role_id, "secret_id": **secret_id}), None);
        let login = login
            .map_err(|failure| Failure { cause: format!("the AppRole login failed: {}", failure.cause), ..failure })?;
        let token = login.auth.map(|auth| auth.client_token).unwrap_or_default();
        *self.token.lock().unwrap_or_else(PoisonError::into_inner) = Some(token.clone());
        self.post(path, body, Some(&token))
    }

    /// Returns when to do it again, which is never for a token that cannot be renewed.
    fn renew(&self) -> Option<Duration> {
        match self.call("auth/token/renew-self", &json!({})) {
            Ok(answer) => answer.auth.map(|auth| (Duration::from_secs(auth.lease_duration) / 2).max(PAUSE)),
            Err(failure) => failure.may_pass().then_some(TRY_TIME),
        }
    }

    fn post(&self, path: &str, body: &Value, token: Option<&str>) -> std::result::Result<Answer, Failure> {
        for tried in 1..TRIES {
            match self.post_once(path, body, token) {
                Err(failure) if failure.may_pass() => std::thread::sleep(PAUSE * tried),
                done => return done,
            }
        }
        self.post_once(path, body, token)
    }

    fn post_once(&self, path: &str, body: &Value, token: Option<&str>) -> std::result::Result<Answer, Failure> {
        let mut request = self.client.post(format!("{}/v1/{path}", self.url.origin().ascii_serialization())).json(body);
        for (name, value) in [("X-Vault-Token", token), ("X-Vault-Namespace", self.settings.namespace.as_deref())] {
            request = value.into_iter().fold(request, |request, value| request.header(name, value));
        }
        let exchange = async {
            let response = request.send().await?;
            Ok::<_, reqwest::Error>((response.status(), response.bytes().await?))
        };
        let unanswered = |cause: String| Failure { status: None, cause };
        // On a thread of its own, since the caller's may belong to another runtime.
        let run = || {
            tokio::runtime::Builder::new_current_thread().enable_all().build().map(|runtime| runtime.block_on(exchange))
        };
        let Ok(Ok(exchanged)) = std::thread::scope(|scope| scope.spawn(run).join()) else {
            return Err(unanswered("no thread could be started to call Vault".into()));
        };
        let (status, content) = exchanged.map_err(|error| {
            let innermost =
                std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source()).last();
            unanswered(match innermost.filter(|_| !error.is_timeout()) {
                Some(cause) => format!("Vault cannot be reached: {cause}"),
                None => "Vault timed out".into(),
            })
        })?;
        let answer: Answer = serde_json::from_slice(&content).unwrap_or_default();
        let said = answer.errors.iter().flat_map(|error| error.split_whitespace()).collect::<Vec<_>>().join(" ");
        if status.is_success() {
            Ok(answer)
        } else {
            Err(Failure { status: Some(status), cause: format!("Vault answered {status}: {said}") })
        }
    }
}

impl Failure {
    fn may_pass(&self) -> bool {
        self.status.is_none_or(|status| status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS)
    }
}

/// The URL, the engine's mount and the key's name. One that is refused is not repeated, since it may hold a secret.
fn parse(written: &str) -> Result<(Url, String, String)> {
    let split = |url: Url| {
        let (mount, name) = url.path().strip_prefix("/v1/")?.rsplit_once("/keys/")?;
        let is_bare =
            url.username().is_empty() && url.password().is_none() && url.query().is_none() && url.fragment().is_none();
        (is_bare && !name.is_empty() && !name.contains('/')).then(|| (url.clone(), mount.to_owned(), name.to_owned()))
    };
    match Url::parse(written).ok().filter(|url| ["http", "https"].contains(&url.scheme())).and_then(split) {
        Some((url, ..)) if url.scheme() == "http" && !is_loopback(&url) => {
            Err(Error::root_key(url, "plain http:// is for loopback only; use https://"))
        }
        Some(parts) => Ok(parts),
        None => Err(Error::root_key("URL", "it must be a local path, or as in https://HOST:8200/v1/transit/keys/NAME")),
    }
}

/// Whether nothing that is sent there leaves this host.
pub fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        other => other == Some(Host::Domain("localhost")),
    }
}

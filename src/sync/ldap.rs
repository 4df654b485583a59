//! Reads users and groups from LDAP or Active Directory, and checks passwords by a bind.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use cloakroom_policies::PrincipalKind::{self, Role, User};
use ldap3::adapters::{Adapter, EntriesOnly, PagedResults};
use ldap3::{LdapConnAsync, LdapConnSettings, Scope, SearchEntry, StdStream};
use tokio_util::task::AbortOnDropHandle;
use url::Url;

use super::network::{self, CONNECT_TIME, failed, is_loopback, within};
use super::settings::{Kind, Ldap, Settings, Shared};
use super::{Reading, Update};
use crate::Result;
use crate::catalog::{Fact, NodeKey, Source};
use crate::error::refuse;

const PAGE_ENTRIES: i32 = 500;
const ANSWER_TIME: Duration = Duration::from_secs(60);
const IDS: [&str; 2] = ["entryuuid", "objectguid"];
const LOCKS: [&str; 4] = ["useraccountcontrol", "accountexpires", "nsaccountlock", "pwdaccountlockedtime"];
/// Any other time marks too many wrong passwords, and stays after that lock has run out.
const LOCKED_FOR_GOOD: &str = "000001010000Z";
const MEMBERS: [&str; 3] = ["member", "uniquemember", "memberuid"];
/// Active Directory counts tenths of a microsecond since 1601.
const SECONDS_FROM_1601_TO_1970: i64 = 11_644_473_600;

struct Connection {
    ldap: ldap3::Ldap,
    _driver: AbortOnDropHandle<()>,
}

/// Attributes by their names in small letters. Bytes are in hexadecimal.
struct Entry {
    dn: String,
    attributes: HashMap<String, Vec<String>>,
}

pub fn check(settings: &Ldap) -> Result<()> {
    if settings.base.is_empty() || settings.bind_dn.is_empty() != settings.password.is_empty() {
        refuse!("an LDAP source needs a base, and a password with its bind_dn");
    } else if [&settings.user_filter, &settings.group_filter].iter().any(|filter| ldap3::parse_filter(filter).is_err())
    {
        refuse!("user_filter or group_filter is not an LDAP filter");
    }
    address(settings).map(drop)
}

/// The host, the port, and whether it is TLS.
fn address(settings: &Ldap) -> Result<(String, u16, bool)> {
    let url = Url::parse(&settings.url).ok();
    match url.as_ref().and_then(|url| Some((url.scheme(), url.host_str()?, url.port()))) {
        Some(("ldaps", host, port)) => Ok((host.into(), port.unwrap_or(636), true)),
        Some(("ldap", host, port)) if is_loopback(host) => Ok((host.into(), port.unwrap_or(389), false)),
        _ => refuse!("the url must start with ldaps://, or with ldap:// for loopback"),
    }
}

/// An error means that the directory could not say.
pub async fn check_password(source: &Source, bind_name: &str, password: &str) -> Result<bool> {
    let Settings { shared, kind: Kind::Ldap(settings) } = Settings::parse(&source.settings)? else { return Ok(false) };
    // A bind with no password is an anonymous one, which many servers let pass.
    if password.is_empty() || password.contains('\0') {
        return Ok(false);
    }
    let bind = async {
        Connection::open(&settings, &shared).await?.ldap.simple_bind(bind_name, password).await.map_err(failed)
    };
    Ok(within(CONNECT_TIME, bind).await?.rc == 0)
}

pub async fn read(source: &Arc<str>, settings: &Ldap, shared: &Shared) -> Result<Reading> {
    let mut connection = Connection::open(settings, shared).await?;
    let bound = connection.ldap.with_timeout(CONNECT_TIME).simple_bind(&settings.bind_dn, &settings.password).await;
    bound.and_then(ldap3::LdapResult::success).map_err(|error| failed(error).at("the bind"))?;
    let with = |names: &[String], more: &[&str]| {
        [names, &shared.attributes]
            .concat()
            .into_iter()
            .chain(IDS.iter().chain(more).map(|name| name.to_string()))
            .collect()
    };
    let users = connection
        .search(
            &settings.base,
            Scope::Subtree,
            &settings.user_filter,
            with(&settings.user_names, &[&LOCKS[..], &["uid"]].concat()),
        )
        .await?;
    let mut groups = connection
        .search(&settings.base, Scope::Subtree, &settings.group_filter, with(&settings.group_names, &MEMBERS))
        .await?;
    for group in &mut groups {
        connection.fetch_other_members(group).await?;
    }
    let (mut reading, mut by_dn, mut by_uid) =
        (Reading { is_whole: true, ..Reading::default() }, HashMap::new(), HashMap::new());
    for (entry, kind) in users.iter().map(|user| (user, User)).chain(groups.iter().map(|group| (group, Role))) {
        let Some(name) = if kind == User { &settings.user_names } else { &settings.group_names }
            .iter()
            .find_map(|name| entry.first(name))
        else {
            reading.problems.push(format!("the entry {} has no name", entry.key(source, kind).id));
            continue;
        };
        let key = entry.key(source, kind);
        let attributes = shared
            .attributes
            .iter()
            .filter(|_| kind == User)
            .map(|name| (name.to_lowercase(), entry.first(name).cloned()));
        let fact = Fact {
            name: name.clone(),
            is_valid: !entry.is_locked(),
            attributes: attributes.collect(),
            bind_name: (kind == User).then(|| entry.dn.clone()),
        };
        by_dn.insert(plain_dn(&entry.dn), key.clone());
        by_uid.extend(entry.first("uid").filter(|_| kind == User).map(|uid| (uid.to_lowercase(), key.clone())));
        reading.updates.push(Update::Entry { key, fact: Some(fact), version: None });
    }
    for group in &groups {
        let role = group.key(source, Role).id;
        let by_name = group
            .all("member")
            .chain(group.all("uniquemember"))
            .filter_map(|dn| by_dn.get(&plain_dn(dn.split("#'").next()?)));
        let members = by_name.chain(group.all("memberuid").filter_map(|uid| by_uid.get(&uid.to_lowercase())));
        reading.updates.extend(members.map(|member| Update::Link {
            id: None,
            ends: Some((member.clone(), Arc::clone(&role))),
            is_valid: Some(true),
            version: None,
        }));
    }
    Ok(reading)
}

impl Connection {
    /// The library talks to one end of a socket pair, so that TLS is ours, as for every other connection.
    async fn open(settings: &Ldap, shared: &Shared) -> Result<Self> {
        let (host, port, uses_tls) = address(settings)?;
        let (mut server, (mut ours, theirs)) = (
            network::connect(&host, port, uses_tls, shared.ca_file.as_deref()).await?,
            tokio::net::UnixStream::pair()?,
        );
        let stream = LdapConnSettings::new().set_std_stream(StdStream::Unix(theirs.into_std()?));
        let (driver, ldap) = LdapConnAsync::with_settings(stream, "ldapi://pair").await.map_err(failed)?;
        let relay = async move { tokio::io::copy_bidirectional(&mut ours, &mut server).await };
        let _driver = AbortOnDropHandle::new(tokio::spawn(async move { _ = tokio::join!(driver.drive(), relay) }));
        Ok(Self { ldap, _driver })
    }

    /// An answer that the server cut short is an error.
    async fn search(&mut self, base: &str, scope: Scope, filter: &str, attributes: Vec<String>) -> Result<Vec<Entry>> {
        let adapters: Vec<Box<dyn Adapter<_, _>>> =
            vec![Box::new(EntriesOnly::new()), Box::new(PagedResults::new(PAGE_ENTRIES))];
        let search =
            self.ldap.with_timeout(ANSWER_TIME).streaming_search_with(adapters, base, scope, filter, attributes);
        let (mut found, mut entries) = (search.await.map_err(failed)?, Vec::new());
        while let Some(entry) = found.next().await.map_err(failed)? {
            let SearchEntry { dn, attrs, bin_attrs } = SearchEntry::construct(entry);
            let bytes = bin_attrs.into_iter().map(|(name, values)| (name, values.iter().map(hex::encode).collect()));
            entries.push(Entry {
                dn,
                attributes: attrs
                    .into_iter()
                    .chain(bytes)
                    .map(|(name, values)| (name.to_lowercase(), values))
                    .collect(),
            });
        }
        found.finish().await.success().map(|_| entries).map_err(|error| failed(error).at("the search"))
    }

    /// Active Directory gives a large group's members as `member;range=0-1499`, and the last of them as `…-*`.
    async fn fetch_other_members(&mut self, group: &mut Entry) -> Result<()> {
        let take_range =
            |entry: &mut Entry| entry.attributes.extract_if(|name, _| name.starts_with("member;range=")).next();
        let mut range = take_range(group);
        while let Some((name, members)) = range {
            group.attributes.entry("member".into()).or_default().extend(members);
            let Some(last) = name.rsplit_once('-').and_then(|(_, last)| last.parse::<u64>().ok()) else { break };
            let next = vec![format!("member;range={}-*", last + 1)];
            range = self
                .search(&group.dn, Scope::Base, "(objectClass=*)", next)
                .await?
                .first_mut()
                .and_then(take_range)
                .filter(|(next, _)| *next != name);
        }
        Ok(())
    }
}

impl Entry {
    fn all(&self, attribute: &str) -> impl Iterator<Item = &String> {
        self.attributes.get(&attribute.to_lowercase()).into_iter().flatten()
    }

    fn first(&self, attribute: &str) -> Option<&String> {
        self.all(attribute).next()
    }

    fn key(&self, source: &Arc<str>, kind: PrincipalKind) -> NodeKey {
        NodeKey::new(
            source,
            kind,
            &IDS.iter().find_map(|id| self.first(id).cloned()).unwrap_or_else(|| plain_dn(&self.dn)),
        )
    }

    fn is_locked(&self) -> bool {
        let [control, expires, lock, locked_at] = LOCKS.map(|name| self.first(name));
        let number = |text: Option<&String>| text.and_then(|text| text.parse::<i64>().ok()).unwrap_or(0);
        let has_expired = number(expires) > 0
            && number(expires) / 10_000_000 - SECONDS_FROM_1601_TO_1970 < chrono::Utc::now().timestamp();
        number(control) & 2 != 0
            || has_expired
            || lock.is_some_and(|lock| lock.eq_ignore_ascii_case("true"))
            || locked_at.is_some_and(|time| time == LOCKED_FOR_GOOD)
    }
}

/// Without the differences in case and spacing that servers ignore.
fn plain_dn(dn: &str) -> String {
    dn.to_lowercase()
        .replace("\\,", "\\2c")
        .split_inclusive([',', '='])
        .map(str::trim_start)
        .collect::<String>()
        .replace(" ,", ",")
        .replace(" =", "=")
}

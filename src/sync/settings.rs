//! A source's settings, as TOML.

use std::path::PathBuf;
use std::time::Duration;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use toml::de::DeTable;
use zeroize::Zeroizing;

use crate::error::refuse;
use crate::{Error, Result};

/// What every kind has. The rest of the table is the kind's own.
const SHARED: [&str; 6] = ["prefix", "max_staleness", "may_adopt", "may_administer", "ca_file", "attributes"];

pub struct Settings {
    pub shared: Shared,
    pub kind: Kind,
}

#[derive(Deserialize)]
#[serde(default)]
pub struct Shared {
    pub prefix: String,
    #[serde(deserialize_with = "duration")]
    pub max_staleness: Duration,
    pub may_adopt: bool,
    pub may_administer: bool,
    pub ca_file: Option<PathBuf>,
    pub attributes: Vec<String>,
}

pub enum Kind {
    Sql(Sql),
    Ldap(Ldap),
    Kafka(Kafka),
    Oidc(Oidc),
}

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Sql {
    pub url: Zeroizing<String>,
    pub parties: String,
    pub roles: String,
    pub links: String,
    #[serde(deserialize_with = "duration")]
    pub poll: Duration,
    #[serde(deserialize_with = "duration")]
    pub reconcile: Duration,
}

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Ldap {
    pub url: String,
    pub bind_dn: String,
    pub password: Zeroizing<String>,
    pub base: String,
    pub user_filter: String,
    pub group_filter: String,
    pub user_names: Vec<String>,
    pub group_names: Vec<String>,
    #[serde(deserialize_with = "duration")]
    pub poll: Duration,
}

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Kafka {
    pub brokers: Vec<String>,
    pub user: Option<String>,
    pub password: Zeroizing<String>,
    pub parties: String,
    pub roles: String,
    pub links: String,
    pub tls: Option<bool>,
}

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Oidc {
    pub issuer: String,
    pub audience: String,
    pub user_claim: String,
    pub groups_claim: String,
    pub jwks_url: Option<String>,
    pub users_from: Option<String>,
}

impl Settings {
    /// The parser's own message would quote the line, which may hold a password.
    pub fn parse(text: &str) -> Result<Self> {
        let text = text.trim_start_matches('\u{feff}');
        let invalid = |error: toml::de::Error| {
            let line = error.span().map(|span| format!(" at line {}", text[..span.start].matches('\n').count() + 1));
            let cause = error.message().split_once(", expected").map_or_else(
                || error.message().to_owned(),
                |(found, expected)| {
                    format!(
                        "{}, expected{expected}",
                        if found.starts_with("unknown") { found } else { "a value is of the wrong type" }
                    )
                },
            );
            Error::Invalid(format!("the settings are not valid{}: {cause}", line.unwrap_or_default()))
        };
        // Each part is read from the parsed text, whose values know their lines.
        let table = DeTable::parse(text).map_err(invalid)?;
        let fields = table.get_ref().clone().into_iter().filter(|(name, _)| name.get_ref() != "kind");
        let (shared, own): (DeTable, DeTable) = fields.partition(|(name, _)| SHARED.contains(&name.get_ref().as_ref()));
        let [shared, own] = [shared, own].map(|part| toml::Deserializer::from(toml::Spanned::new(table.span(), part)));
        let kind = match table.get_ref().get("kind").and_then(|kind| kind.get_ref().as_str()) {
            Some("sql") => Sql::deserialize(own).map(Kind::Sql),
            Some("ldap") => Ldap::deserialize(own).map(Kind::Ldap),
            Some("kafka") => Kafka::deserialize(own).map(Kind::Kafka),
            Some("oidc") => Oidc::deserialize(own).map(Kind::Oidc),
            _ => refuse!("the settings need a kind: \"sql\", \"ldap\", \"kafka\" or \"oidc\""),
        };
        Ok(Self { shared: Shared::deserialize(shared).map_err(invalid)?, kind: kind.map_err(invalid)? })
    }

    /// All that can be checked without reaching the source.
    pub fn check(&self) -> Result<()> {
        match &self.kind {
            Kind::Sql(sql) => super::sql::check(sql),
            Kind::Ldap(ldap) => super::ldap::check(ldap),
            Kind::Kafka(kafka) => super::kafka::check(kafka),
            Kind::Oidc(oidc) => super::oidc::check(oidc),
        }
    }

    pub fn kind_name(&self) -> &'static str {
        match self.kind {
            Kind::Sql(_) => "sql",
            Kind::Ldap(_) => "ldap",
            Kind::Kafka(_) => "kafka",
            Kind::Oidc(_) => "oidc",
        }
    }
}

fn duration<'de, D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Duration, D::Error> {
    let duration = humantime::parse_duration(&String::deserialize(deserializer)?).ok();
    let is_sane = |duration: &Duration| (Duration::from_millis(10)..Duration::from_secs(1 << 32)).contains(duration);
    duration.filter(is_sane).ok_or_else(|| D::Error::custom("a time is written as in \"30s\", and is at least 10ms"))
}

impl Default for Shared {
    fn default() -> Self {
        let (prefix, may_adopt, may_administer, ca_file, attributes) = Default::default();
        Self { prefix, max_staleness: Duration::from_secs(86_400), may_adopt, may_administer, ca_file, attributes }
    }
}

impl Default for Sql {
    fn default() -> Self {
        let [parties, roles, links] = ["party", "role", "party_role"].map(|table| format!("SELECT * FROM {table}"));
        Self {
            url: Zeroizing::default(),
            parties,
            roles,
            links,
            poll: Duration::from_millis(250),
            reconcile: Duration::from_secs(300),
        }
    }
}

impl Default for Ldap {
    fn default() -> Self {
        let (url, bind_dn, password, base) = Default::default();
        Self {
            url,
            bind_dn,
            password,
            base,
            // A server that knows no class `computer` takes its negation as undefined, which matches nothing.
            user_filter: "(|(objectClass=inetOrgPerson)(objectClass=posixAccount)(&(objectClass=person)(!(objectClass=computer))))".into(),
            group_filter: "(|(objectClass=group)(objectClass=groupOfNames)(objectClass=groupOfUniqueNames)(objectClass=posixGroup))".into(),
            user_names: vec!["sAMAccountName".into(), "uid".into()],
            group_names: vec!["cn".into()],
            poll: Duration::from_secs(30),
        }
    }
}

impl Default for Kafka {
    fn default() -> Self {
        let ((brokers, user, password, tls), [parties, roles, links]) =
            (Default::default(), ["party", "role", "party_role"].map(String::from));
        Self { brokers, user, password, parties, roles, links, tls }
    }
}

impl Default for Oidc {
    fn default() -> Self {
        let (issuer, audience, jwks_url, users_from) = Default::default();
        Self { issuer, audience, user_claim: "sub".into(), groups_claim: "groups".into(), jwks_url, users_from }
    }
}

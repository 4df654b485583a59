//! Reads sources and commits what they say: once, or for as long as a gateway runs.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use cloakroom_policies::PrincipalKind;
use tokio::task::block_in_place;
use tokio_util::task::AbortOnDropHandle;

use super::merge::{self, Merge, link_name};
use super::settings::{Kind, Settings};
use super::{Reading, Update, kafka, ldap, sql};
use crate::audit::{Action, Activity, Log, Record as Audited, Recording};
use crate::catalog::{Catalog, Change, NodeKey, Record, Source, State};
use crate::error::refuse;
use crate::{Error, Fault, Result};

const WATCHING: Duration = Duration::from_millis(250);
/// The pause after a failure starts at the first, and doubles up to the second.
const PAUSES: [Duration; 2] = [Duration::from_millis(125), Duration::from_secs(16)];
const MOST_CONFLICTS: usize = 20;
const HEARTBEAT_SECONDS: i64 = 30;
/// So that no commit holds up other writers for long.
const UPDATES_IN_A_COMMIT: usize = 2000;
/// Of fewer than this, the loss of half may well be meant.
const MANY: usize = 20;

#[derive(Clone)]
pub struct Syncer {
    pub catalog: Arc<Catalog>,
    pub log: Arc<Log>,
}

pub(super) struct Follower {
    syncer: Syncer,
    pub name: Arc<str>,
    edition: String,
    pub settings: Settings,
    connection: Option<Connection>,
}

enum Connection {
    Sql(Box<sql::Poller>),
    Kafka(kafka::Consumer),
}

/// Never ends. Sources that are added, replaced or removed are noticed.
pub async fn follow_all(syncer: Syncer) {
    let mut followers = BTreeMap::new();
    loop {
        if let Ok(state) = syncer.catalog.state().await {
            followers.retain(|edition, task: &mut AbortOnDropHandle<()>| {
                !task.is_finished() && state.sources.values().any(|source| source.edition == *edition)
            });
            for source in state.sources.values().filter(|source| source.max_staleness.is_some()) {
                if !followers.contains_key(&source.edition)
                    && let Ok(follower) = Follower::new(&syncer, source)
                {
                    followers.insert(source.edition.clone(), AbortOnDropHandle::new(tokio::spawn(follower.follow())));
                }
            }
        }
        tokio::time::sleep(WATCHING).await;
    }
}

impl Syncer {
    pub async fn add(&self, name: &str, text: &str, activity: &Activity) -> Result<()> {
        let (name, settings) = (crate::names::new_name("a source", name)?, Settings::parse(text)?);
        settings.check()?;
        if settings.shared.ca_file.as_ref().is_some_and(|path| !path.is_absolute()) {
            refuse!("ca_file must be an absolute path, since gateways read it too");
        }
        let decide = |state: &Arc<State>| {
            let old = state.sources.get(&name);
            if old.is_some_and(|old| old.kind != settings.kind_name()) {
                refuse!("there is a source {name} of another kind; remove it first");
            } else if let Kind::Oidc(oidc) = &settings.kind
                && let Some(other) = oidc.users_from.as_ref().filter(|other| !state.sources.contains_key(*other))
            {
                refuse!("users_from: there is no source {other}");
            }
            let source = Source {
                name: name.clone(),
                kind: settings.kind_name().into(),
                settings: text.to_owned(),
                edition: cloakroom_keys::random_id()?,
                may_administer: settings.shared.may_administer,
                max_staleness: (!matches!(settings.kind, Kind::Oidc(_)))
                    .then_some(settings.shared.max_staleness.as_secs() as i64),
                revision: 0,
                synced: old.and_then(|old| old.synced),
                failure: None,
                problem: None,
                offsets: BTreeMap::new(),
            };
            Ok((vec![Change::Put(Record::Source(Arc::new(source)))], ()))
        };
        activity.commit(decide).await
    }

    pub async fn remove(&self, name: &str, activity: &Activity) -> Result<()> {
        activity.commit(|state| Ok((merge::forget(state, &state.source(name)?.name), ()))).await
    }

    /// Until it is current. Returns what was left out, if anything.
    pub async fn run_once(&self, name: &str, allows_removals: bool) -> Result<Option<String>> {
        let mut follower = Follower::new(self, self.catalog.state().await?.source(name)?)?;
        let mut conflicts = 0;
        loop {
            match follower.step(allows_removals).await {
                Err(error) if error.fault() == Fault::Conflict && conflicts < MOST_CONFLICTS => conflicts += 1,
                Ok(true) => {}
                ended => break ended.map(drop)?,
            }
        }
        Ok(self.catalog.state().await?.source(name)?.problem.clone())
    }
}

impl Follower {
    pub fn new(syncer: &Syncer, source: &Source) -> Result<Self> {
        let (name, edition, settings) =
            (source.name.as_str().into(), source.edition.clone(), Settings::parse(&source.settings)?);
        Ok(Self { syncer: syncer.clone(), name, edition, settings, connection: None })
    }

    async fn follow(mut self) {
        let mut pause = PAUSES[0];
        loop {
            let began = tokio::time::Instant::now();
            let poll = match &self.settings.kind {
                Kind::Sql(sql) => sql.poll,
                Kind::Ldap(ldap) => ldap.poll,
                _ => Duration::from_millis(10),
            };
            let outcome = self.step(false).await;
            match outcome {
                Ok(true) => {}
                // The next read should end, not begin, one interval after this one began. A slow source gets a rest.
                Ok(false) => tokio::time::sleep(poll.saturating_sub(3 * began.elapsed()).max(poll / 4)).await,
                Err(_) => tokio::time::sleep(pause.max(poll)).await,
            }
            pause = if outcome.is_ok() { PAUSES[0] } else { PAUSES[1].min(2 * pause) };
        }
    }

    /// Whether there is more to do at once. A failure is kept in the catalog, for all to see.
    async fn step(&mut self, allows_removals: bool) -> Result<bool> {
        let (state, began) = (self.syncer.catalog.state().await?, chrono::Utc::now().timestamp());
        let source = Arc::clone(self.current(&state)?);
        let outcome = async {
            let reading = self.read(&source).await?;
            let is_behind = reading.is_behind;
            self.apply(reading, &source, began, allows_removals).await.map(|()| is_behind)
        };
        match outcome.await {
            // Another follower was faster. What this one read may be older, and the other has read it too.
            Err(error) if error.fault() == Fault::Conflict => {
                if let Some(Connection::Sql(poller)) = &mut self.connection {
                    poller.take_back();
                }
                Err(error)
            }
            Err(error) => {
                self.connection = None;
                self.commit(&[], None, |source, _| source.failure = Some(error.to_string())).await?;
                Err(error)
            }
            is_behind => is_behind,
        }
    }

    async fn read(&mut self, source: &Source) -> Result<Reading> {
        let Settings { shared, kind } = &self.settings;
        loop {
            self.connection = Some(match (kind, &mut self.connection) {
                (Kind::Sql(settings), Some(Connection::Sql(poller))) => {
                    return poller.read(&self.name, settings, shared).await;
                }
                (Kind::Kafka(settings), Some(Connection::Kafka(consumer))) => {
                    return consumer.read(&self.name, settings, shared, &source.offsets).await;
                }
                (Kind::Ldap(settings), _) => return ldap::read(&self.name, settings, shared).await,
                (Kind::Oidc(settings), _) => {
                    return super::oidc::fetch_keys(settings, shared).await.map(|_| Reading::default());
                }
                (Kind::Sql(settings), _) => Connection::Sql(sql::Poller::connect(settings, shared).await?.into()),
                (Kind::Kafka(settings), _) => Connection::Kafka(kafka::Consumer::connect(settings, shared).await?),
            });
        }
    }

    async fn apply(&mut self, mut reading: Reading, source: &Source, began: i64, allows_removals: bool) -> Result<()> {
        let mut held_back = Ok(());
        if reading.is_whole {
            let state = self.syncer.catalog.last_seen();
            held_back = block_in_place(|| removals(&state, &self.name, &reading.updates, allows_removals))
                .map(|gone| reading.updates.extend(gone));
        }
        // Offsets must go with their changes. Of a whole read, which can be repeated, they go last. Each member is kept whole, so that nobody comes without a role
        // that denies, and roles go first.
        let is_one_commit =
            (!reading.offsets.is_empty() && !reading.is_whole) || reading.updates.len() <= UPDATES_IN_A_COMMIT;
        if !is_one_commit {
            reading.updates.sort_by_cached_key(|update| {
                member_of(update).map(|key| (key.kind == PrincipalKind::User, Arc::clone(&key.id)))
            });
        }
        let (mut rest, mut revision, mut problems) = (&reading.updates[..], source.revision, reading.problems);
        loop {
            let is_cut = |&at: &usize| !is_one_commit && member_of(&rest[at]) != member_of(&rest[at - 1]);
            let (now, later) = rest.split_at((UPDATES_IN_A_COMMIT..rest.len()).find(is_cut).unwrap_or(rest.len()));
            let note = |source: &mut Source, refused: &[String]| {
                let heartbeat = source.max_staleness.map_or(0, |limit| HEARTBEAT_SECONDS.min(limit / 4));
                if later.is_empty() && held_back.is_ok() {
                    source.offsets.extend(reading.offsets.clone());
                    let is_due = source.failure.take().is_some()
                        || source.synced.is_none_or(|synced| began - synced >= heartbeat);
                    source.synced =
                        if is_due && !reading.is_behind { source.synced.max(Some(began)) } else { source.synced };
                }
                if later.is_empty() && (reading.is_whole || problems.len() + refused.len() > 0) {
                    source.problem = summary(&[&problems[..], refused].concat());
                }
            };
            let (new_revision, refused) = self.commit(now, Some(revision), note).await?;
            (rest, revision) = (later, new_revision);
            problems.extend(refused);
            if rest.is_empty() {
                return held_back;
            }
        }
    }

    /// Commits nothing if nothing changes. With a `revision`, it is a conflict if the source has another by now.
    /// Returns the source's revision, and what was refused.
    pub async fn commit(
        &mut self,
        updates: &[Update],
        revision: Option<u64>,
        note: impl Fn(&mut Source, &[String]),
    ) -> Result<(u64, Vec<String>)> {
        let (name, settings, edition) = (&self.name, &self.settings.shared, &self.edition);
        let decide = |state: &Arc<State>| {
            let old = current(state, name, edition)?;
            if revision.is_some_and(|revision| revision != old.revision) {
                return Err(Error::Conflict(format!("the source {name}")));
            }
            let (mut merge, mut new) = (Merge::new(state, name, settings), Source::clone(old));
            updates.iter().for_each(|update| merge.add(update));
            let mut changes = merge.finish()?;
            note(&mut new, &merge.problems);
            new.revision += u64::from(!changes.is_empty() || new.offsets != old.offsets);
            let outcome = (new.revision, merge.problems);
            changes.extend((new != **old).then(|| Change::Put(Record::Source(Arc::new(new)))));
            Ok((changes, outcome))
        };
        let state = self.syncer.catalog.state().await?;
        let (changes, outcome) = block_in_place(|| decide(&state))?;
        let principals =
            changes.iter().filter(|change| matches!(change, Change::Put(Record::Principal(_)))).count() as u64;
        let is_empty = changes.is_empty();
        let again =
            |now: &Arc<State>| if Arc::ptr_eq(now, &state) { Ok((changes, outcome.clone())) } else { decide(now) };
        match principals {
            _ if is_empty => Ok(outcome),
            0 => self.syncer.catalog.commit(again).await,
            _ => {
                let record = Audited {
                    action: Action::Sync,
                    client: format!("source {name}").into(),
                    rows: Some(principals),
                    ..Audited::default()
                };
                let recording = Recording::start(&self.syncer.log, record);
                let committed = recording.activity().commit(again).await;
                recording.finish_if_failed(Ok(committed))?
            }
        }
    }

    fn current<'s>(&self, state: &'s State) -> Result<&'s Arc<Source>> {
        current(state, &self.name, &self.edition)
    }
}

fn current<'s>(state: &'s State, name: &str, edition: &str) -> Result<&'s Arc<Source>> {
    state
        .sources
        .get(name)
        .filter(|source| source.edition == edition)
        .ok_or_else(|| Error::Invalid(format!("the source {name} was replaced or removed")))
}

fn member_of(update: &Update) -> Option<&NodeKey> {
    match update {
        Update::Entry { key, .. } => Some(key),
        Update::Link { ends, .. } => ends.as_ref().map(|(member, _)| member),
    }
}

/// Deletes what a full read lacks, unless that is so much that the source is more likely broken.
fn removals(state: &State, source: &str, updates: &[Update], is_allowed: bool) -> Result<Vec<Update>> {
    let name_of = |update: &Update| {
        if let Update::Link { id, ends, .. } = update { link_name(id.as_deref(), ends.as_ref()) } else { None }
    };
    let read: BTreeSet<_> = updates.iter().filter_map(|update| Some((member_of(update)?, name_of(update)))).collect();
    let (mut gone, mut counts) = (Vec::new(), BTreeMap::<&str, (usize, usize)>::new());
    for node in state.directory.of_source(source) {
        let entry =
            node.fact.iter().map(|_| (if node.key.kind == PrincipalKind::User { "users" } else { "roles" }, None));
        for (what, link) in entry.chain(node.links.iter().map(|link| ("memberships", Some(link)))) {
            let (is_gone, (all, lost)) =
                (!read.contains(&(&node.key, link.map(|(name, _)| name.clone()))), counts.entry(what).or_default());
            (*all, *lost) = (*all + 1, *lost + usize::from(is_gone));
            gone.extend(is_gone.then(|| match link {
                None => Update::Entry { key: node.key.clone(), fact: None, version: None },
                Some((name, link)) => {
                    let (id, ends) =
                        (name.strip_prefix('#').map(str::to_owned), Some((node.key.clone(), Arc::clone(&link.role))));
                    Update::Link { id, ends, is_valid: None, version: None }
                }
            }));
        }
    }
    // A link that has moved to another member is not gone.
    let ids: BTreeSet<&String> =
        read.iter().filter_map(|(_, name)| name.as_ref()).filter(|name| name.starts_with('#')).collect();
    gone.retain(|update| name_of(update).is_none_or(|name| !ids.contains(&name)));
    let has_any = |what: &str| {
        read.iter().any(|(key, link)| {
            what == if link.is_some() {
                "memberships"
            } else if key.kind == PrincipalKind::User {
                "users"
            } else {
                "roles"
            }
        })
    };
    match counts
        .into_iter()
        .find(|&(what, (all, lost))| !is_allowed && (!has_any(what) || (all >= MANY && 2 * lost > all)))
    {
        Some((what, (all, lost))) => {
            refuse!(
                "it lacks {lost} of its {all} {what}, so nothing was removed; if that is meant, run `cloakroom sync run {source} --allow-removals`"
            )
        }
        None => Ok(gone),
    }
}

fn summary(problems: &[String]) -> Option<String> {
    let more = (problems.len() > 3).then(|| format!("and {} more", problems.len() - 3));
    problems.iter().take(3).cloned().chain(more).reduce(|all, next| format!("{all}; {next}"))
}

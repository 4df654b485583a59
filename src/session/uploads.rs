//! Files from a browser. Until one becomes a table it lies in a nameless file, under a key that only memory holds.

use std::collections::{BTreeMap, HashMap};
use std::io::Read;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use arrow::datatypes::SchemaRef;
use cloakroom_formats::{Source, Spool};
use cloakroom_policies::Privilege;
use cloakroom_tokens::{SCHEMES, leaves};
use serde::Serialize;
use tokio_util::sync::CancellationToken;

use super::Session;
use crate::audit::Action;
use crate::caller::Caller;
use crate::error::{lock, refuse};
use crate::files::{Opener, examine};
use crate::names::{CLEAR, Paths};
use crate::sql::{self, Statement, quoted_name};
use crate::{Error, Fault, Result};

const LIFE: Duration = Duration::from_secs(3600);
const MOST_OF_A_USER: usize = 16;
/// Each holds a thread while it arrives, and a file until it is loaded.
const MOST: usize = 256;

#[derive(Default)]
pub struct Uploads {
    waiting: std::sync::Mutex<HashMap<String, Arc<Upload>>>,
    bytes: Arc<AtomicU64>,
}

struct Upload {
    user: String,
    arrived: Instant,
    source: Arc<dyn Source>,
    schema: SchemaRef,
    /// Columns with no values to judge. Left clear, they are judged again by each later load.
    blank: Vec<String>,
    _space: Space,
}

/// An upload's share of the disk, until it is dropped.
struct Space {
    own: u64,
    of_all: Arc<AtomicU64>,
}

/// What a scan of an upload proposes. It holds no values.
#[derive(Serialize)]
pub struct Review {
    upload: String,
    columns: Vec<Proposal>,
    /// What this user can protect a column with.
    elements: Vec<String>,
}

#[derive(Serialize)]
struct Proposal {
    name: String,
    r#type: String,
    treatment: String,
    reason: Option<String>,
}

impl Uploads {
    pub fn forget_old(&self) {
        lock(&self.waiting).retain(|_, upload| upload.arrived.elapsed() < LIFE);
    }
}

impl Session {
    /// `name` tells the format, where the content does not. Reading `content` may block.
    pub(crate) async fn upload(&self, name: &str, content: impl Read + Send + 'static) -> Result<Review> {
        let ((recording, mut request), uploads) = (self.begin(Action::Load)?, &self.gateway.0.uploads);
        request.activity.note(|record| record.statement = Some("an upload".into()));
        let receive = async {
            let caller = request.caller().await?;
            if !caller.access.may_create("")
                && !caller.access.grants().any(|grant| grant.key.privilege == Privilege::Insert)
            {
                return Err(Error::Denied(format!("{} needs CREATE or INSERT to upload a file", caller.name)));
            } else if Arc::strong_count(&uploads.bytes) > MOST {
                return Err(
                    Fault::Throttled { wait_seconds: 60 }.error(format!("the gateway holds {MOST} uploads already"))
                );
            }
            let (name, limit) =
                (name.rsplit(['/', '\\']).next().unwrap_or(name).to_owned(), request.runner.limits.spill_bytes);
            let space = Space { own: 0, of_all: Arc::clone(&uploads.bytes) };
            let (source, _space) = request.runner.finish_blocking(move |_| space.fill(&name, content, limit)).await?;
            let _job = self.admit(&mut request, false).await?;
            let services = Arc::clone(&request.services);
            let scan = move |_| {
                let dataset = Opener::of_source(&services.tables.formats, Arc::clone(&source)).open(false)?;
                Ok((examine(&dataset, |_| true)?, Arc::clone(&dataset.layout.schema), source))
            };
            let (examined, schema, source) = request.runner.finish_blocking(scan).await?;
            let (paths, mut blank, mut columns) = (Paths::of(&schema), Vec::new(), Vec::new());
            for (leaf, (sample, finding)) in leaves(&schema).into_iter().zip(examined) {
                let name = paths.spell(&leaf.path);
                blank.extend((sample.values.is_empty() && finding.is_none()).then(|| name.clone()));
                let treatment = finding.as_ref().map_or(CLEAR, |found| found.protection).to_owned();
                let reason = finding.map(|found| format!("{}: {}", found.kind, found.reason));
                columns.push(Proposal { name, r#type: leaf.field.data_type().to_string(), treatment, reason });
            }
            let (id, mut waiting) = (cloakroom_keys::random_id()?, lock(&uploads.waiting));
            let own = waiting.iter().filter(|(_, upload)| upload.user == caller.name);
            let oldest = own.clone().min_by_key(|(_, upload)| upload.arrived).map(|(id, _)| id.clone());
            if let Some(oldest) = oldest.filter(|_| own.count() >= MOST_OF_A_USER) {
                waiting.remove(&oldest);
            }
            let upload = Upload { user: caller.name.clone(), arrived: Instant::now(), source, schema, blank, _space };
            waiting.insert(id.clone(), Arc::new(upload));
            Ok(Review { upload: id, columns, elements: choices(&caller) })
        };
        recording.finish(receive.await)
    }

    /// Into a new table with these treatments, or onto one that exists. With `grants_tokenize`, an administrator first
    /// grants themselves what that takes. After a failure the upload can be tried again.
    pub(crate) async fn load_upload(
        &self,
        id: &str,
        table: &str,
        mut columns: BTreeMap<String, String>,
        grants_tokenize: bool,
    ) -> Result<u64> {
        let stop = CancellationToken::new();
        let (_on_drop, session) = (stop.clone().drop_guard(), self.clone().with_cancellation(stop));
        let (recording, mut request) = session.begin(Action::Load)?;
        request.activity.note(|record| record.statement = Some("the load of an upload".into()));
        let load = async {
            // Taken out meanwhile, so that a second click cannot add its rows twice.
            let upload = self.take_upload(id)?;
            columns.retain(|name, treatment| treatment != CLEAR || !upload.blank.contains(name));
            let load = async {
                let caller = request.caller().await?;
                if grants_tokenize && caller.access.is_administrator() {
                    for element in sql::elements_lacked(&caller, table, &upload.schema, &columns).await? {
                        let grant = format!(
                            "GRANT TOKENIZE ON ELEMENT {} TO {}",
                            quoted_name(&element),
                            quoted_name(&caller.name)
                        );
                        self.execute(&self.run_up_to_last(Statement::parse_all(&grant)?).await?).await?;
                    }
                }
                let _job = session.admit(&mut request, false).await?;
                let (job, table, source) = (request.clone(), table.to_owned(), Arc::clone(&upload.source));
                let write = move |_| sql::write_file(&job, &table, &columns, source);
                let (load, files) = request.runner.finish_blocking(write).await?;
                load.commit_own(&request.caller().await?, files).await
            };
            load.await
                .inspect_err(|_| _ = lock(&self.gateway.0.uploads.waiting).insert(id.to_owned(), Arc::clone(&upload)))
        };
        recording.finish(load.await)
    }

    pub(crate) fn discard_upload(&self, id: &str) -> Result<()> {
        self.take_upload(id).map(drop)
    }

    fn take_upload(&self, id: &str) -> Result<Arc<Upload>> {
        let mut waiting = lock(&self.gateway.0.uploads.waiting);
        let is_own = waiting.get(id).is_some_and(|upload| upload.user == self.identity.name());
        is_own
            .then(|| waiting.remove(id))
            .flatten()
            .map_or_else(|| refuse!("the upload is gone; send the file again"), Ok)
    }
}

fn choices(caller: &Caller) -> Vec<String> {
    let is_administrator = caller.access.is_administrator();
    let elements =
        caller.state.elements.keys().filter(|name| is_administrator || caller.access.tokenize(name).is_some());
    let schemes = SCHEMES
        .iter()
        .map(|(name, _)| *name)
        .filter(|name| is_administrator && !caller.state.elements.contains_key(*name));
    elements.cloned().chain(schemes.map(str::to_owned)).collect()
}

impl Space {
    fn fill(mut self, name: &str, mut content: impl Read, limit: u64) -> Result<(Arc<dyn Source>, Self)> {
        const STEP: u64 = 1 << 20;
        let mut is_full = false;
        let source = Spool::default().store(name, |spool| {
            while !is_full && let copied @ 1.. = std::io::copy(&mut content.by_ref().take(STEP), spool)? {
                self.own += copied;
                is_full = self.of_all.fetch_add(copied, Ordering::Relaxed) + copied > limit;
            }
            Ok(())
        })?;
        if is_full {
            Err(Fault::TooLarge.error("the uploads that wait are over the gateway's --spill"))
        } else {
            Ok((source, self))
        }
    }
}

impl Drop for Space {
    fn drop(&mut self) {
        self.of_all.fetch_sub(self.own, Ordering::Relaxed);
    }
}

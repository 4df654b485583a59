use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cloakroom_formats::Formats;
use tokio_util::task::AbortOnDropHandle;

use super::Uploads;
use crate::audit::Log;
use crate::caller::Services;
use crate::catalog::{Creation, Home, Verified};
use crate::identity::{Credential, Identity, Logins, Quotas};
use crate::jobs::{Jobs, Limits, Runner};
use crate::sync::Syncer;
use crate::tables::Tables;
use crate::{Result, Session};

const TENDING: Duration = Duration::from_secs(2);

/// An open home. Whoever has one holds the root key, so front ends hand their users a [`Session`] only.
/// It needs Tokio's multi-threaded runtime. [`close`](Self::close) it, or the last audit records are lost.
#[derive(Clone)]
pub struct Gateway(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub services: Arc<Services>,
    pub log: Arc<Log>,
    pub logins: Logins,
    /// By user, a handle that each of their running statements holds.
    pub running: Mutex<HashMap<String, Arc<()>>>,
    pub uploads: Arc<Uploads>,
    is_new: bool,
    _tender: AbortOnDropHandle<()>,
}

impl Gateway {
    pub async fn open(home: Home, creation: Creation, formats: Formats, limits: Limits) -> Result<Self> {
        let (catalog, is_new) = home.open(creation).await?;
        let catalog = Arc::new(catalog);
        let log = Arc::new(Log::start(Arc::clone(&catalog))?);
        let (logins, quotas) =
            (Logins::new(Arc::clone(&catalog), Arc::clone(&log))?, Quotas::new(Arc::clone(&catalog)));
        let services =
            Arc::new(Services { tables: Tables::new(catalog, home, formats)?, jobs: Jobs::new(limits)?, quotas });
        let uploads = Arc::default();
        let _tender = AbortOnDropHandle::new(tokio::spawn(tend(Arc::clone(&services), Arc::clone(&uploads))));
        Ok(Self(Arc::new(Shared { services, log, logins, running: Mutex::default(), uploads, is_new, _tender })))
    }

    /// Whether opening made the home.
    pub fn is_new(&self) -> bool {
        self.0.is_new
    }

    pub fn home(&self) -> &Home {
        &self.0.services.tables.home
    }

    /// The session of whoever holds the root key.
    pub fn operator(&self) -> Session {
        self.session(Identity::Operator, "cli".into())
    }

    /// The session of a user whom the operator acts for.
    pub fn session_of(&self, user: &str) -> Session {
        self.session(Identity::User { name: user.to_lowercase(), credential: Credential::Vouched }, "cli".into())
    }

    /// It writes nothing, so it works on a log that is too damaged to add to.
    pub async fn verify_audit(&self) -> Result<Verified> {
        self.0.services.tables.catalog.verify_lines().await
    }

    /// Writes the audit records that are waiting, and lets go of snapshots.
    pub async fn close(&self) -> Result<()> {
        self.0._tender.abort();
        let tables = &self.0.services.tables;
        self.0.log.flush().await?;
        // Both are tried again by the next process, and pins lapse by themselves.
        let _ = (tables.tend_pins(true).await, tables.sweep().await);
        tables.catalog.close().await
    }

    pub(crate) fn session(&self, identity: Identity, client: Arc<str>) -> Session {
        Session::new(self.clone(), identity, client)
    }

    pub(crate) fn syncer(&self) -> Syncer {
        Syncer { catalog: Arc::clone(&self.0.services.tables.catalog), log: Arc::clone(&self.0.log) }
    }

    pub(crate) fn runner(&self) -> &Runner {
        &self.0.services.jobs.runner
    }
}

/// A failure here is met again, and reported, by the next request.
async fn tend(services: Arc<Services>, uploads: Arc<Uploads>) {
    loop {
        tokio::time::sleep(TENDING).await;
        uploads.forget_old();
        let _ = (services.tables.tend_pins(false).await, services.tables.sweep().await);
    }
}

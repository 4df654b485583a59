//! The one way in. Policy, audit and limits are all behind it.

mod console;
mod conversions;
mod files;
mod gateway;
mod homes;
mod loads;
mod operations;
mod sources;
mod statements;
mod uploads;

use std::sync::{Arc, Mutex};

use cloakroom_policies::{Privilege, Scope};
pub(crate) use console::Profile;
pub use conversions::{Conversion, Converted};
pub use gateway::Gateway;
pub(crate) use loads::OpenLoad;
pub use statements::Plan;
use tokio_util::sync::CancellationToken;
pub(crate) use uploads::Uploads;

use crate::audit::{Action, Record, Recording};
use crate::caller::Request;
use crate::error::{lock, refuse};
use crate::files::Progress;
use crate::identity::{Identity, Sealer};
use crate::jobs::{Admitted, Job};
use crate::{Error, Result, sql};

/// Each call decides anew what its user may do, from the catalog as it is then, and leaves an audit record.
#[derive(Clone)]
pub struct Session {
    gateway: Gateway,
    identity: Identity,
    client: Arc<str>,
    progress: Option<Progress>,
    cancellation: Option<CancellationToken>,
    /// Shared with its clones, since `SET queue` holds for a connection.
    queue: Arc<Mutex<Option<String>>>,
}

impl Session {
    pub(crate) fn new(gateway: Gateway, identity: Identity, client: Arc<str>) -> Self {
        Self { gateway, identity, client, progress: None, cancellation: None, queue: Arc::default() }
    }

    pub fn with_progress(self, progress: Progress) -> Self {
        Self { progress: Some(progress), ..self }
    }

    /// A change that is cancelled this way stops before its commit, or not at all.
    pub(crate) fn with_cancellation(self, cancellation: CancellationToken) -> Self {
        Self { cancellation: Some(cancellation), ..self }
    }

    /// `None` is the user's usual queue.
    pub fn set_queue(&self, name: Option<String>) {
        *lock(&self.queue) = name.map(|name| name.to_lowercase());
    }

    /// Whether a user may use a resource. With no `user`, it is about this session's.
    pub async fn check(&self, user: Option<&str>, resource: &str) -> Result<bool> {
        let (recording, request) = self.begin(Action::Check)?;
        let check = async {
            let (caller, resource) = (request.caller().await?, resource.to_lowercase());
            let (user, on) =
                (user.map_or_else(|| caller.name.clone(), str::to_lowercase), Scope::Resource(resource.clone()));
            if user != caller.name && !caller.access.holds(Privilege::Check, &on, caller.access.is_administrator()) {
                return Err(Error::Denied(format!("{} needs CHECK on the resource to ask about others", caller.name)));
            } else if !caller.state.resources.contains(&resource) {
                refuse!("there is no resource {resource:?}");
            }
            let is_allowed = caller.state.policy.may_use(&user, &resource, caller.now.timestamp());
            let known = caller.state.policy.principal(&user).map_or("?", |user| &user.name);
            request.activity.note(|record| {
                record.statement = Some(format!("{known} may{} use {resource}", if is_allowed { "" } else { " not" }))
            });
            Ok(is_allowed)
        };
        recording.finish(check.await)
    }

    /// Waits for a job's turn. The request then runs on its queue's threads, and stops if the job is killed.
    async fn admit(&self, request: &mut Request, is_part: bool) -> Result<Admitted> {
        let (caller, mut statement) = (request.caller().await?, None);
        let queue = sql::choose_queue(&caller, self.queue().as_deref())?;
        request.activity.note(|record| statement.clone_from(&record.statement));
        let (user, statement) = (caller.name.clone(), statement.unwrap_or_else(|| "a part of a load".into()));
        let job = Job {
            id: 0,
            queue,
            user,
            statement,
            priority: 0,
            submitted: std::time::Instant::now(),
            is_waiting: true,
            is_part,
        };
        let killed = self.cancellation.as_ref().map(CancellationToken::child_token).unwrap_or_default();
        let admitted = request.services.jobs.submit(&caller.state.queues, job, killed.clone()).await?;
        (request.runner, request.cancellation) = (Arc::clone(&admitted.runner), Some(killed));
        Ok(admitted)
    }

    fn queue(&self) -> Option<String> {
        lock(&self.queue).clone()
    }

    pub(crate) fn identity(&self) -> &Identity {
        &self.identity
    }

    /// Checks that the login still holds, and records that it was used to get a token.
    pub(crate) async fn confirm_login(&self) -> Result<()> {
        let (recording, request) = self.begin(Action::Login)?;
        match request.caller().await {
            // The check of the password was recorded.
            Ok(_) if self.identity.has_password() => recording.finish_if_failed(Ok(())),
            checked => recording.finish(checked.map(drop)),
        }
    }

    fn begin(&self, action: Action) -> Result<(Recording, Request)> {
        let Self { gateway: Gateway(shared), identity, client, .. } = self;
        shared.log.check()?;
        let (user, credential) = (Some(identity.name().to_owned()), Some(identity.credential()));
        let recording = Recording::start(
            &shared.log,
            Record { action, user, credential, client: Arc::clone(client), ..Record::default() },
        );
        let request = Request {
            identity: identity.clone(),
            activity: recording.activity().clone(),
            services: Arc::clone(&shared.services),
            runner: Arc::clone(&shared.services.jobs.runner),
            cancellation: self.cancellation.clone(),
        };
        Ok((recording, request))
    }

    fn sealer(&self) -> &Sealer {
        self.gateway.0.logins.sealer()
    }

    fn expiry(&self) -> i64 {
        Sealer::expiry(self.gateway.runner().limits.token_lifetime)
    }
}

//! The one way in. Policy, audit and limits are all behind it.

mod conversions;
mod files;
mod loads;
mod operations;
mod statements;

use std::sync::Arc;

pub use conversions::{Conversion, Converted};
pub(crate) use loads::OpenLoad;
pub use statements::Plan;
use tokio_util::sync::CancellationToken;

use crate::audit::{Action, Record, Recording};
use crate::files::Progress;
use crate::identity::{Identity, Sealer};
use crate::sql::Request;
use crate::{Gateway, Result};

/// Each call decides anew what its user may do, from the catalog as it is then, and leaves an audit record.
#[derive(Clone)]
pub struct Session {
    gateway: Gateway,
    identity: Identity,
    client: Arc<str>,
    progress: Option<Progress>,
    cancellation: Option<CancellationToken>,
}

impl Session {
    pub(crate) fn new(gateway: Gateway, identity: Identity, client: Arc<str>) -> Self {
        Self { gateway, identity, client, progress: None, cancellation: None }
    }

    pub fn with_progress(self, progress: Progress) -> Self {
        Self { progress: Some(progress), ..self }
    }

    /// A change that is cancelled this way stops before its commit, or not at all.
    pub(crate) fn with_cancellation(self, cancellation: CancellationToken) -> Self {
        Self { cancellation: Some(cancellation), ..self }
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

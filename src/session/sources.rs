//! Sources of users.

use std::sync::Arc;

use super::Session;
use crate::Result;
use crate::audit::Action;
use crate::caller::Caller;

impl Session {
    /// A source makes gateways connect where it says, so only the operator sets one up.
    pub async fn add_source(&self, name: &str, settings: &str) -> Result<()> {
        let add =
            async |caller: Arc<Caller>, _| self.gateway.syncer().add(name, settings, &caller.request.activity).await;
        self.as_operator(Action::Change, &format!("sync add {name}"), add).await
    }

    pub async fn remove_source(&self, name: &str) -> Result<()> {
        let remove = async |caller: Arc<Caller>, _| self.gateway.syncer().remove(name, &caller.request.activity).await;
        self.as_operator(Action::Change, &format!("sync remove {name}"), remove).await
    }

    /// Reads one source, or all. For each, it gives what was left out, or why it failed.
    pub async fn sync(
        &self,
        only: Option<&str>,
        allows_removals: bool,
    ) -> Result<Vec<(String, Result<Option<String>>)>> {
        let sync = async |caller: Arc<Caller>, _| {
            let (only, mut outcomes) = (only.map(|name| caller.state.source(name)).transpose()?, Vec::new());
            for name in caller.state.sources.keys().filter(|name| only.is_none_or(|only| only.name == **name)) {
                outcomes.push((name.clone(), self.gateway.syncer().run_once(name, allows_removals).await));
            }
            Ok(outcomes)
        };
        self.as_operator(Action::Sync, if allows_removals { "sync run --allow-removals" } else { "sync run" }, sync)
            .await
    }
}

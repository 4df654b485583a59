//! Keeps users, roles and memberships as their sources have them.
//!
//! Each kind of source turns what it reads into `Update`s. `merge` works them into the catalog's copy of that source, and
//! from there into the policy; `follow` does that for as long as a gateway runs.

mod follow;
mod kafka;
mod kafka_client;
mod ldap;
mod merge;
mod network;
mod oidc;
mod rows;
mod settings;
mod sql;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use follow::{Syncer, follow_all};
pub use ldap::check_password;
pub use oidc::Verifier;

use crate::catalog::{Fact, NodeKey};

/// `version` is the source's time of the change. Without one, what comes last holds.
pub enum Update {
    /// With no fact, it is deleted.
    Entry { key: NodeKey, fact: Option<Fact>, version: Option<i64> },
    /// A link that is deleted may come with only its own id.
    Link { id: Option<String>, ends: Option<(NodeKey, Arc<str>)>, is_valid: Option<bool>, version: Option<i64> },
}

impl Update {
    fn version(&mut self) -> &mut Option<i64> {
        let (Self::Entry { version, .. } | Self::Link { version, .. }) = self;
        version
    }

    fn is_deletion(&self) -> bool {
        matches!(self, Self::Entry { fact: None, .. } | Self::Link { is_valid: None, .. })
    }
}

/// One read of a source.
#[derive(Default)]
pub struct Reading {
    pub updates: Vec<Update>,
    /// Whether what it leaves out is gone.
    pub is_whole: bool,
    /// Whether there is more to read at once.
    pub is_behind: bool,
    pub offsets: BTreeMap<String, i64>,
    /// What could not be read. They name places, never values.
    pub problems: Vec<String>,
}

use std::sync::Arc;

use cloakroom_formats::Formats;

use crate::catalog::{Catalog, Creation, Home};
use crate::{Result, Session};

/// An open home. Whoever has one holds the root key, so front ends hand their users a [`Session`] only.
/// It needs Tokio's multi-threaded runtime.
#[derive(Clone)]
pub struct Gateway {
    pub(crate) catalog: Arc<Catalog>,
    pub(crate) home: Arc<Home>,
    pub(crate) formats: Arc<Formats>,
    is_new: bool,
}

impl Gateway {
    pub async fn open(home: Home, creation: Creation, formats: Formats) -> Result<Self> {
        let (catalog, is_new) = home.open(creation).await?;
        Ok(Self { catalog: Arc::new(catalog), home: Arc::new(home), formats: Arc::new(formats), is_new })
    }

    /// Whether opening made the home.
    pub fn is_new(&self) -> bool {
        self.is_new
    }

    pub fn home(&self) -> &Home {
        &self.home
    }

    /// The session of whoever holds the root key.
    pub fn operator(&self) -> Session {
        Session::new(self.clone(), None)
    }

    /// The session of a user whom the caller has authenticated, or acts for.
    pub fn session_of(&self, user: &str) -> Session {
        Session::new(self.clone(), Some(user.to_lowercase()))
    }
}

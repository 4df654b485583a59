//! Tables' files over time: opening a snapshot, holding it while it is read, committing a new one, and deleting the
//! files that nobody needs any more.

mod commit;
mod keys;
mod load;
mod open;
mod overrides;
mod readers;
mod sweep;
mod tidy;
mod writer;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use cloakroom_formats::Formats;
pub use commit::{Isolation, TableChange, retrying};
pub use load::{Arrival, Load};
pub use open::Opened;
pub use overrides::{Overrides, RowRules, Visibility};
pub use readers::Hold;
pub use writer::{NewFiles, Writer};

use crate::catalog::{Catalog, Home};

pub struct Tables {
    pub catalog: Arc<Catalog>,
    pub home: Home,
    pub formats: Formats,
    /// By table id. Only reached after the caller was found to be allowed, since it holds decrypted footers.
    opened: Mutex<HashMap<String, open::Cached>>,
    readers: readers::Readers,
    /// By table id, what this process's writers take turns on, so that they need not conflict.
    turns: Mutex<HashMap<String, std::sync::Weak<tokio::sync::Mutex<()>>>>,
}

impl Tables {
    pub fn new(catalog: Arc<Catalog>, home: Home, formats: Formats) -> crate::Result<Self> {
        Ok(Self {
            catalog,
            home,
            formats,
            opened: Mutex::default(),
            turns: Mutex::default(),
            readers: readers::Readers::new()?,
        })
    }
}

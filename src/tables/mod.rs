//! Tables' files over time: opening a snapshot, holding it while it is read, committing a new one, and deleting the
//! files that nobody needs any more.

mod commit;
mod open;
mod readers;
mod sweep;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use cloakroom_formats::Formats;
pub use commit::{Removal, TableChange};
pub use open::Opened;
pub use readers::Hold;

use crate::catalog::{Catalog, Home};

pub struct Tables {
    pub catalog: Arc<Catalog>,
    pub home: Home,
    pub formats: Formats,
    /// By table id. Only reached after the caller was found to be allowed, since it holds decrypted footers.
    opened: Mutex<HashMap<String, open::Cached>>,
    readers: readers::Readers,
}

impl Tables {
    pub fn new(catalog: Arc<Catalog>, home: Home, formats: Formats) -> crate::Result<Self> {
        Ok(Self { catalog, home, formats, opened: Mutex::default(), readers: readers::Readers::new()? })
    }
}

//! Daily quotas on tokenizing and looking up. The count is in the catalog; a busy process draws on it in advance, so
//! that most calls need no commit.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use cloakroom_policies::{Principal, Privilege};

use crate::catalog::Catalog;
use crate::error::lock;
use crate::{Fault, Result};

const DAY: i64 = 24 * 3600;
/// At most this share of a quota is drawn in advance.
const ADVANCE_SHARE: u64 = 100;

fn default_quota(privilege: Privilege) -> u64 {
    if privilege == Privilege::Lookup { 10_000 } else { 100_000_000 }
}

pub struct Quotas {
    catalog: Arc<Catalog>,
    advances: Mutex<HashMap<Counter, Advance>>,
    drawing: tokio::sync::Mutex<()>,
}

/// A user, a privilege and an element.
type Counter = (String, Privilege, String);

#[derive(Clone, Copy, Default)]
struct Advance {
    day: i64,
    /// The quota that it was drawn under.
    quota: u64,
    left: u64,
    drawn: u64,
}

impl Quotas {
    pub fn new(catalog: Arc<Catalog>) -> Self {
        Self { catalog, advances: Mutex::default(), drawing: Default::default() }
    }

    /// Takes `values` from the user's quota, or nothing.
    pub async fn spend(&self, user: &Principal, privilege: Privilege, element: &str, values: u64) -> Result<()> {
        let quota = user.quotas.get(&privilege).copied().unwrap_or(default_quota(privilege));
        if quota == u64::MAX || values == 0 {
            return Ok(());
        }
        let (counter, now) = ((user.name.clone(), privilege, element.to_owned()), chrono::Utc::now().timestamp());
        let day = now / DAY;
        let take = || {
            let mut advances = lock(&self.advances);
            let advance = advances.get_mut(&counter).filter(|advance| (advance.day, advance.quota) == (day, quota))?;
            advance.left.checked_sub(values).map(|left| advance.left = left)
        };
        if take().is_some() {
            return Ok(());
        }
        let _drawing = self.drawing.lock().await;
        if take().is_some() {
            return Ok(());
        }
        let old = lock(&self.advances).remove(&counter).filter(|advance| advance.day == day).unwrap_or_default();
        // The advance grows with use, so that a command that runs once draws no more than it needs.
        let wanted = values + old.drawn.min(quota / ADVANCE_SHARE);
        let draw = |used: u64| {
            let used = used.saturating_sub(old.left);
            let granted = Some(wanted.min(quota.saturating_sub(used))).filter(|&granted| granted >= values);
            (used + granted.unwrap_or(0), granted)
        };
        let Some(granted) = self.catalog.update_usage(&serde_json::to_string(&counter)?, day, draw).await? else {
            let privilege = format!("{privilege:?}").to_uppercase();
            return Err(Fault::Throttled { wait_seconds: (DAY - now % DAY) as u64 }.error(format!(
                "this would pass {}'s {privilege} quota of {quota} values a day on the element {element}; an \
                 administrator can raise it with ALTER USER … QUOTA {privilege}",
                user.name
            )));
        };
        lock(&self.advances)
            .insert(counter, Advance { day, quota, left: granted - values, drawn: old.drawn + granted });
        Ok(())
    }
}

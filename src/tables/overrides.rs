//! What rows have of their own: who may see them, when they expire, and when they were inserted if that is not their
//! file's time. It is kept by position, in runs, so a scan needs no key and a default takes no space.
//!
//! The file is `CLOAKROW`, a version byte, and then sealed: the length of a JSON list of ACLs, that list, and for each
//! run five little-endian 64-bit numbers, as in [`Run`].

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{BooleanArray, BooleanBufferBuilder};
use bytes::{Buf, BufMut};

use crate::catalog::{OverridesFile, State, StoredFile};
use crate::{Error, Result};

const START: &[u8] = b"CLOAKROW\x01";
const NO_EXPIRY: i64 = i64::MIN;

pub type Acl = Arc<[String]>;

/// Of one row. Times are in microseconds since 1970.
#[derive(Clone, PartialEq)]
pub struct RowRules {
    pub acl: Option<Acl>,
    pub expires: Option<i64>,
    pub inserted: i64,
}

/// Of one file's rows.
pub struct Overrides {
    inserted: i64,
    acls: Vec<Acl>,
    /// In order, and apart.
    runs: Vec<Run>,
}

#[derive(Clone, Copy)]
struct Run {
    first: u64,
    end: u64,
    /// Counted from 1; 0 is none.
    acl: u64,
    expires: i64,
    inserted: i64,
}

/// Which rows one reader sees at one moment.
pub struct Visibility<'a> {
    pub now: i64,
    pub ttl: Option<i64>,
    pub admits: &'a dyn Fn(&[String]) -> bool,
}

impl RowRules {
    pub fn has_expired(&self, now: i64, ttl: Option<i64>) -> bool {
        has_expired(self.expires.unwrap_or(NO_EXPIRY), self.inserted, now, ttl)
    }
}

fn has_expired(expires: i64, inserted: i64, now: i64, ttl: Option<i64>) -> bool {
    if expires == NO_EXPIRY { ttl.is_some_and(|ttl| inserted.saturating_add(ttl) <= now) } else { expires <= now }
}

impl Overrides {
    pub fn none(file: &StoredFile) -> Self {
        Self { inserted: file.inserted, acls: Vec::new(), runs: Vec::new() }
    }

    pub fn of_rows(file: &StoredFile, rows: &[RowRules]) -> Self {
        let (mut overrides, mut numbers, mut first) = (Self::none(file), HashMap::new(), 0);
        for same in rows.chunk_by(|a, b| a == b) {
            let (RowRules { acl, expires, inserted }, end) = (&same[0], first + same.len() as u64);
            if acl.is_some() || expires.is_some() || *inserted != file.inserted {
                let number = |acl: &Acl| {
                    *numbers.entry(Arc::clone(acl)).or_insert_with(|| {
                        overrides.acls.push(Arc::clone(acl));
                        overrides.acls.len() as u64
                    })
                };
                let (acl, expires) =
                    (acl.as_ref().map_or(0, number), expires.map_or(NO_EXPIRY, |expires| expires.max(NO_EXPIRY + 1)));
                overrides.runs.push(Run { first, end, acl, expires, inserted: *inserted });
            }
            first = end;
        }
        overrides
    }

    pub fn rows(&self, rows: Range<u64>) -> Vec<RowRules> {
        let mut all =
            vec![RowRules { acl: None, expires: None, inserted: self.inserted }; (rows.end - rows.start) as usize];
        for (run, places) in self.overlapping(&rows) {
            let (acl, expires) = (self.acl(run).cloned(), Some(run.expires).filter(|&expires| expires != NO_EXPIRY));
            all[places].fill(RowRules { acl, expires, inserted: run.inserted });
        }
        all
    }

    /// `None` if all of these rows are visible.
    pub fn visible(&self, rows: Range<u64>, Visibility { now, ttl, admits }: &Visibility) -> Option<BooleanArray> {
        let (by_default, mut visible, mut hides) =
            (!has_expired(NO_EXPIRY, self.inserted, *now, *ttl), BooleanBufferBuilder::new(0), false);
        let mut last_asked = (0, true);
        visible.append_n((rows.end - rows.start) as usize, by_default);
        for (run, places) in self.overlapping(&rows) {
            if last_asked.0 != run.acl {
                last_asked = (run.acl, self.acl(run).is_none_or(|acl| admits(acl)));
            }
            let is_visible = last_asked.1 && !has_expired(run.expires, run.inserted, *now, *ttl);
            hides |= !is_visible;
            places.filter(|_| is_visible != by_default).for_each(|place| visible.set_bit(place, is_visible));
        }
        (hides || !by_default).then(|| visible.finish().into())
    }

    /// The file's content and its entry, unless every row has the defaults.
    pub fn seal(&self, path: String, state: &State) -> Result<Option<(Vec<u8>, OverridesFile)>> {
        let (acls, mut clear) = (serde_json::to_vec(&self.acls)?, Vec::new());
        clear.put_u64_le(acls.len() as u64);
        clear.extend(acls);
        for Run { first, end, acl, expires, inserted } in &self.runs {
            [*first, *end, *acl, *expires as u64, *inserted as u64]
                .into_iter()
                .for_each(|number| clear.put_u64_le(number));
        }
        let content = [START, &state.subkey("row overrides").seal(path.as_bytes(), &clear)?].concat();
        let has_rules = self.runs.iter().any(|run| run.acl > 0 || run.expires != NO_EXPIRY);
        let roles = self.acls.iter().flat_map(|acl| acl.iter().cloned()).collect();
        Ok((!self.runs.is_empty()).then_some((content, OverridesFile { path, has_rules, roles })))
    }

    /// Its name is authenticated, so no other file can stand in for it.
    pub fn open(file: &StoredFile, path: &str, content: Option<&[u8]>, state: &State) -> Result<Self> {
        let read = || {
            let clear = state.subkey("row overrides").open(path.as_bytes(), content?.strip_prefix(START)?).ok()?;
            let mut rest = &clear[..];
            let len = rest.try_get_u64_le().ok()?;
            let (acls, runs) = rest.split_at_checked(len as usize)?;
            let run = |mut run: &[u8]| Run {
                first: run.get_u64_le(),
                end: run.get_u64_le(),
                acl: run.get_u64_le(),
                expires: run.get_i64_le(),
                inserted: run.get_i64_le(),
            };
            Some(Self {
                inserted: file.inserted,
                acls: serde_json::from_slice(acls).ok()?,
                runs: runs.chunks_exact(40).map(run).collect(),
            })
        };
        read().ok_or_else(|| Error::Tampered(path.to_owned()))
    }

    /// Each run among `rows`, and its places there.
    fn overlapping(&self, rows: &Range<u64>) -> impl Iterator<Item = (&Run, Range<usize>)> {
        let Range { start, end } = *rows;
        let runs = self.runs[self.runs.partition_point(|run| run.end <= start)..]
            .iter()
            .take_while(move |run| run.first < end);
        runs.map(move |run| (run, (run.first.max(start) - start) as usize..(run.end.min(end) - start) as usize))
    }

    fn acl(&self, run: &Run) -> Option<&Acl> {
        self.acls.get((run.acl as usize).checked_sub(1)?)
    }
}

//! S3 through `object_store`, behind the blocking calls that the formats make.

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, Mutex, PoisonError};
use std::time::Duration;

use bytes::Bytes;
use cloakroom_keys::is_loopback;
use futures::TryStreamExt;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::path::Path as Key;
use object_store::{GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt, PutMode, RetryConfig, WriteMultipart};
use tokio::runtime::{Builder, Runtime};

use super::Listed;
use crate::source::checked_len;
use crate::{Error, Result, Source};

pub const SCHEME: &str = "s3://";

const SMALLEST_PART: u64 = 16 << 20;
/// S3 takes 10,000.
const MOST_PARTS: u64 = 9000;
const PARTS_IN_FLIGHT: usize = 4;

pub struct Object {
    store: Arc<dyn ObjectStore>,
    meta: ObjectMeta,
    path: PathBuf,
    name: String,
}

impl Object {
    pub fn open(path: &Path, name: String) -> Result<Self> {
        let (store, key) = place(path)?;
        Ok(Self { meta: wait(store.head(&key))?, store, path: path.to_owned(), name })
    }
}

impl Source for Object {
    fn name(&self) -> &str {
        &self.name
    }

    fn size(&self) -> u64 {
        self.meta.size
    }

    fn read(&self, range: Range<u64>) -> Result<Bytes> {
        Ok(self.read_ahead(&[range])?.pop().unwrap_or_default())
    }

    fn read_ahead(&self, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        ranges.iter().try_for_each(|range| checked_len(range, self.size()).map(drop))?;
        let get = |range: Range<u64>| async move {
            if range.is_empty() {
                return Ok(Bytes::new());
            }
            // Without the tag, an object that is replaced would give rows from both versions.
            let options = GetOptions::new().with_range(Some(range)).with_if_match(self.meta.e_tag.clone());
            self.store.get_opts(&self.meta.location, options).await?.bytes().await
        };
        wait(object_store::coalesce_ranges(ranges, get, 64 << 10))
    }

    fn read_beside(&self, prefix: &str, suffix: &str) -> Result<Option<Vec<u8>>> {
        crate::source::read_beside(&self.path, prefix, suffix)
    }

    fn stamp(&self) -> String {
        format!("{} {:?} {}", self.meta.size, self.meta.e_tag, self.meta.last_modified)
    }
}

pub fn read_whole(path: &Path) -> Result<Vec<u8>> {
    let (store, key) = place(path)?;
    Ok(wait(async { store.get(&key).await?.bytes().await })?.into())
}

pub fn list(folder: &Path) -> Result<Vec<Listed>> {
    let ((store, prefix), (bucket, _)) = (place(folder)?, split(folder)?);
    let objects: Vec<ObjectMeta> = wait(async { store.list(Some(&prefix)).try_collect().await })?;
    // An empty object is how some tools mark a folder.
    let listed = objects.into_iter().filter(|object| object.size > 0).map(|object| Listed {
        path: format!("{SCHEME}{bucket}/{}", object.location).into(),
        modified: object.last_modified.into(),
    });
    Ok(listed.collect())
}

pub fn remove(path: &Path) -> Result<()> {
    let (store, key) = place(path)?;
    wait(store.delete(&key))
}

/// The object appears whole, or not at all.
pub fn upload(content: &dyn Source, path: &Path, overwrite: bool) -> Result<()> {
    let ((store, key), size) = (place(path)?, content.size());
    if size <= SMALLEST_PART {
        let (mode, bytes) = (if overwrite { PutMode::Overwrite } else { PutMode::Create }, content.read(0..size)?);
        return wait(store.put_opts(&key, bytes.into(), mode.into())).map(drop);
    }
    let part = SMALLEST_PART.max(size.div_ceil(MOST_PARTS));
    let mut upload = WriteMultipart::new_with_chunk_size(wait(store.put_multipart(&key))?, part as usize);
    let mut send = |start: u64| {
        let bytes = content.read_some(start, part)?;
        wait(async { upload.wait_for_capacity(PARTS_IN_FLIGHT).await.map(|()| upload.put(bytes)) })
    };
    // The library cannot complete an upload on a condition, so this check leaves a moment open.
    let sent = (0..size).step_by(part as usize).try_for_each(&mut send).and_then(|()| {
        match !overwrite && super::exists(path)? {
            true => Err(io::Error::from(io::ErrorKind::AlreadyExists).into()),
            false => Ok(()),
        }
    });
    match sent {
        Ok(()) => wait(upload.finish()).map(drop),
        Err(error) => wait(upload.abort()).and(Err(error)),
    }
}

fn split(path: &Path) -> Result<(&str, &str)> {
    let rest = path.to_str().and_then(|path| path.strip_prefix(SCHEME)).filter(|rest| !rest.is_empty());
    let rest = rest.ok_or_else(|| Error::Invalid("an S3 location is s3://bucket/key".into()))?;
    Ok(rest.split_once('/').unwrap_or((rest, "")))
}

fn place(path: &Path) -> Result<(Arc<dyn ObjectStore>, Key)> {
    static BUCKETS: LazyLock<Mutex<HashMap<String, Arc<dyn ObjectStore>>>> = LazyLock::new(Mutex::default);
    let (bucket, key) = split(path)?;
    let key =
        Key::parse(key).map_err(|_| Error::Invalid("an S3 key has no empty part, `..` or control character".into()))?;
    let mut buckets = BUCKETS.lock().unwrap_or_else(PoisonError::into_inner);
    if !buckets.contains_key(bucket) {
        buckets.insert(bucket.to_owned(), connect(bucket)?);
    }
    Ok((Arc::clone(&buckets[bucket]), key))
}

fn connect(bucket: &str) -> Result<Arc<dyn ObjectStore>> {
    let retries = RetryConfig { max_retries: 5, retry_timeout: Duration::from_secs(60), ..RetryConfig::default() };
    let mut builder = AmazonS3Builder::from_env().with_bucket_name(bucket).with_retry(retries);
    // With no key, the library asks the cloud's metadata address, which should be a choice.
    let uses_role = std::env::var("CLOAKROOM_S3_ROLE").is_ok_and(|value| value == "true");
    if !uses_role && builder.get_config_value(&AmazonS3ConfigKey::AccessKeyId).is_none() {
        let advice =
            "S3 needs AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or CLOAKROOM_S3_ROLE=true for the machine's role";
        return Err(Error::Invalid(advice.into()));
    }
    let endpoint = builder.get_config_value(&AmazonS3ConfigKey::Endpoint);
    if endpoint.and_then(|endpoint| endpoint.parse().ok()).is_some_and(|endpoint| is_loopback(&endpoint)) {
        builder = builder.with_allow_http(true);
    }
    Ok(Arc::new(builder.build().map_err(failed)?))
}

/// Requests have a runtime of their own, so that they go on while every other thread is decoding.
fn wait<T>(request: impl Future<Output = object_store::Result<T>>) -> Result<T> {
    static RUNTIME: LazyLock<io::Result<Runtime>> = LazyLock::new(|| Builder::new_multi_thread().enable_all().build());
    let runtime = RUNTIME.as_ref().map_err(|error| io::Error::from(error.kind()))?;
    tokio::task::block_in_place(|| runtime.block_on(request)).map_err(failed)
}

/// The library's messages hold the key, and so perhaps a partition's value.
fn failed(error: object_store::Error) -> Error {
    use io::ErrorKind::*;
    use object_store::Error as S3;
    let (kind, message) = match &error {
        S3::NotFound { .. } => (NotFound, "S3 has no such object or bucket".to_owned()),
        S3::AlreadyExists { .. } => (AlreadyExists, "the object exists".into()),
        S3::Precondition { .. } => (Other, "the object changed while it was being read".into()),
        S3::PermissionDenied { .. } | S3::Unauthenticated { .. } => {
            (PermissionDenied, "S3 refused the credentials".into())
        }
        _ => {
            let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
            let root = causes.last().map(ToString::to_string).unwrap_or_default();
            let root = root.split(['<', '/']).next().unwrap_or_default().trim_end_matches([':', ' ']).to_owned();
            (Other, format!("S3 failed: {root}"))
        }
    };
    Error::Io(io::Error::new(kind, message))
}

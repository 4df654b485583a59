//! One request: its credential, its media types, and its body within limits.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use axum::body::{Body, BodyDataStream, HttpBody};
use axum::extract::{FromRequest, Query, Request};
use axum::http::header::{self, AsHeaderName};
use axum::http::request::Parts;
use axum::http::{HeaderValue, StatusCode, Version};
use bytes::Bytes;
use futures::StreamExt;
use serde::de::DeserializeOwned;
use tokio::time::timeout;
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::console::{self, GUARD_HEADER};
use super::{Answer, JSON};
use crate::identity::{Peer, TokenScope};
use crate::server::{BODY_BYTES, QUEUE_HEADER, Shared, in_queue};
use crate::wire::{ARROW, Encoding, Problem};
use crate::{Error, Fault, Session};

const ALL_BODIES_BYTES: usize = 2 << 30;
/// A larger body is worked on by the queries' threads, so that it holds up no other connection.
const LIGHT_BYTES: usize = 256 << 10;

pub struct Call {
    pub shared: Arc<Shared>,
    pub peer: Peer,
    head: Parts,
    /// In a mutex only to make the call `Sync`.
    body: std::sync::Mutex<Option<Body>>,
    counted_bytes: usize,
}

impl FromRequest<Arc<Shared>> for Call {
    type Rejection = Problem;

    async fn from_request(request: Request, shared: &Arc<Shared>) -> Answer<Self> {
        let (mut head, body) = request.into_parts();
        let peer = head.extensions.remove().ok_or_else(|| Fault::Unavailable.error("the connection has no address"))?;
        let call = Self { shared: Arc::clone(shared), peer, head, body: Some(body).into(), counted_bytes: 0 };
        // A browser adds a remembered password to any site's form, but asks first before it sends these types or a header.
        let is_foreign = call.header(header::ORIGIN).is_some() && call.header(GUARD_HEADER).is_none();
        if is_foreign && !matches!(call.media_type().as_str(), JSON | ARROW) {
            return Err(Error::Denied("a browser must send application/json".into()).into());
        }
        Ok(call)
    }
}

impl Call {
    pub fn header(&self, name: impl AsHeaderName) -> Option<&HeaderValue> {
        self.head.headers.get(name)
    }

    pub async fn session(&self, needed: TokenScope) -> Answer<Session> {
        let session = match self.header(GUARD_HEADER) {
            Some(guard) => console::session(self, guard)?,
            None => self.shared.authenticate(self.header(header::AUTHORIZATION), needed, &self.peer).await?,
        };
        Ok(in_queue(session, self.header(QUEUE_HEADER)))
    }

    pub fn headers(&self, name: impl AsHeaderName) -> impl Iterator<Item = &HeaderValue> {
        self.head.headers.get_all(name).into_iter()
    }

    pub async fn parsed<T: DeserializeOwned>(&mut self) -> Answer<T> {
        Ok(serde_json::from_slice(&self.json().await?).map_err(Error::from)?)
    }

    /// A body of any size, for a thread that may block. A body that is cut short is an error.
    pub fn blocking_body(&self) -> impl std::io::Read + use<> {
        let (body, stall_time) = (
            Unread(crate::error::lock(&self.body).take().map(Body::into_data_stream)),
            self.shared.gateway.runner().limits.stall_time,
        );
        let chunks = futures::stream::unfold(body, move |mut body| async move {
            let chunk = match timeout(stall_time, body.0.as_mut()?.next()).await {
                Ok(chunk) => chunk?.map_err(|_| std::io::Error::other("the body is cut short")),
                Err(_) => Err(std::io::Error::other("the body stopped arriving")),
            };
            Some((chunk, body))
        });
        SyncIoBridge::new(StreamReader::new(chunks.fuse().boxed()))
    }

    pub fn query<T: DeserializeOwned>(&self) -> Answer<T> {
        let unknown = |_| {
            Problem::new(
                StatusCode::BAD_REQUEST,
                "the query string has a name or a value that /openapi.json does not list",
            )
        };
        Query::try_from_uri(&self.head.uri).map(|Query(query)| query).map_err(unknown)
    }

    pub fn is_arrow(&self) -> bool {
        self.media_type() == ARROW
    }

    pub async fn json(&mut self) -> Answer<Bytes> {
        self.json_within(BODY_BYTES).await
    }

    /// `curl -d` calls anything a form.
    pub async fn json_within(&mut self, limit: usize) -> Answer<Bytes> {
        match self.media_type().as_str() {
            JSON | "" | "application/x-www-form-urlencoded" => self.bytes(limit).await,
            _ => Err(Problem::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "the body must be application/json")),
        }
    }

    pub async fn arrow(&mut self, limit: usize) -> Answer<Bytes> {
        match self.is_arrow() {
            true => self.bytes(limit).await,
            false => Err(Problem::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, format!("the body must be {ARROW}"))),
        }
    }

    /// Does the work on a body that has been read.
    pub async fn work<T: Send + 'static>(
        &self,
        work: impl Future<Output = crate::Result<T>> + Send + 'static,
    ) -> Answer<T> {
        Ok(if self.counted_bytes > LIGHT_BYTES {
            self.shared.gateway.runner().finish(work).await?
        } else {
            work.await?
        })
    }

    /// The encoding of rows that the client likes best.
    pub fn accepted(&self) -> Answer<Encoding> {
        let accept = self
            .header(header::ACCEPT)
            .and_then(|accept| accept.to_str().ok())
            .filter(|accept| !accept.trim().is_empty());
        let offer = |range: &str| {
            let mut parts = range.split(';').map(str::trim);
            let (encoding, is_named) = match parts.next()?.to_ascii_lowercase().as_str() {
                JSON => (Encoding::Json, true),
                "text/csv" => (Encoding::Csv, true),
                ARROW => (Encoding::Arrow, true),
                "*/*" | "application/*" => (Encoding::Json, false),
                "text/*" => (Encoding::Csv, false),
                _ => return None,
            };
            let quality = parts.find_map(|part| part.strip_prefix("q=")?.parse::<f32>().ok()).unwrap_or(1.0);
            (quality > 0.0).then_some((((quality * 1000.0) as u32, is_named), encoding))
        };
        let best = accept.unwrap_or(JSON).rsplit(',').filter_map(offer).max_by_key(|(rank, _)| *rank);
        best.map(|(_, encoding)| encoding).ok_or_else(|| {
            Problem::new(StatusCode::NOT_ACCEPTABLE, format!("rows come as {JSON}, text/csv or {ARROW}"))
        })
    }

    /// In HTTP/1.0 a body of unknown length ends where the connection does, even one that broke.
    pub fn can_tell_a_cut_body(&self) -> bool {
        self.head.version >= Version::HTTP_11
    }

    fn media_type(&self) -> String {
        let value = self.header(header::CONTENT_TYPE).and_then(|value| value.to_str().ok()).unwrap_or_default();
        value.split(';').next().unwrap_or_default().trim().to_ascii_lowercase()
    }

    async fn bytes(&mut self, limit: usize) -> Answer<Bytes> {
        if self.header(header::CONTENT_ENCODING).is_some_and(|encoding| encoding != "identity") {
            return Err(Problem::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "the body must not be compressed"));
        }
        let body = crate::error::lock(&self.body).take().unwrap_or_default();
        let promised = body.size_hint().lower();
        let mut chunks = body.into_data_stream();
        let read = self.collect(&mut chunks, promised, limit).await;
        if read.is_err() {
            drain(chunks);
        }
        Ok(read?)
    }

    async fn collect(&mut self, chunks: &mut BodyDataStream, promised: u64, limit: usize) -> crate::Result<Bytes> {
        let too_large = || Fault::TooLarge.error(format!("the body is over {} MiB", limit >> 20));
        let mut body =
            Vec::with_capacity(usize::try_from(promised).ok().filter(|&len| len <= limit).ok_or_else(too_large)?);
        let stalled = |_| Fault::TimedOut.error("the body stopped arriving");
        while let Some(chunk) =
            timeout(self.shared.gateway.runner().limits.stall_time, chunks.next()).await.map_err(stalled)?
        {
            let chunk = chunk.map_err(|_| Error::Invalid("the body is cut short".into()))?;
            self.counted_bytes += chunk.len();
            let in_all = self.shared.body_bytes.fetch_add(chunk.len(), Ordering::Relaxed);
            if self.counted_bytes > limit {
                return Err(too_large());
            } else if in_all > ALL_BODIES_BYTES && self.counted_bytes > LIGHT_BYTES {
                return Err(Fault::Throttled { wait_seconds: 1 }.error("the gateway holds 2 GiB of requests already"));
            }
            body.extend_from_slice(&chunk);
        }
        Ok(body.into())
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.shared.body_bytes.fetch_sub(self.counted_bytes, Ordering::Relaxed);
        // Reading would tell a client that waits for permission to send its body after all.
        let unread = crate::error::lock(&self.body)
            .take()
            .filter(|body| !body.is_end_stream() && self.header(header::EXPECT).is_none());
        unread.into_iter().for_each(|body| drain(body.into_data_stream()));
    }
}

/// Is drained when it is dropped.
struct Unread(Option<BodyDataStream>);

impl Drop for Unread {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(drain);
    }
}

/// A client that is still sending would get a reset instead of the refusal.
fn drain(chunks: BodyDataStream) {
    tokio::spawn(timeout(Duration::from_secs(5), chunks.take_while(|chunk| std::future::ready(chunk.is_ok())).count()));
}

//! Streams a result, so that one that fails on the way never looks whole.

use std::collections::HashMap;
use std::time::Duration;

use arrow::datatypes::Schema;
use axum::body::Body;
use axum::http::StatusCode;
use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt, TryStreamExt};

use super::{Answer, Call, JSON, answer};
use crate::wire::{ARROW, ERROR_MARK, Encoder, Encoding, MESSAGE_KEY, Problem, ROWS_KEY};
use crate::{Done, Outcome, Result, Rows};

/// Up to here nothing is sent, so that an error can still be the answer.
const HELD_BYTES: usize = 256 << 10;

pub async fn send(call: &Call, outcome: Outcome, encoding: Encoding) -> Answer {
    let media_type = match encoding {
        Encoding::Csv => "text/csv; charset=utf-8",
        Encoding::Arrow => ARROW,
        Encoding::Json | Encoding::JsonLines => JSON,
    };
    let (mut chunks, mut held) = (encode(outcome, encoding)?, Vec::new());
    while held.len() < HELD_BYTES {
        match chunks.try_next().await? {
            Some(chunk) => held.extend(chunk),
            None => return Ok(answer(media_type, held)),
        }
    }
    if encoding == Encoding::Csv && !call.can_tell_a_cut_body() {
        return Err(Problem::new(
            StatusCode::NOT_ACCEPTABLE,
            "over HTTP/1.0 a long CSV result that was cut short would look whole; use HTTP/1.1",
        ));
    }
    let rest = chunks.flat_map(move |chunk| match chunk {
        Ok(chunk) => stream::iter([Ok(Bytes::from(chunk))]).left_stream(),
        Err(error) => {
            let mark = Ok(failure_mark(&Problem::from(error), encoding).into());
            // The server drops what it has not sent yet when a body fails, so the mark gets a moment.
            let cut = tokio::time::sleep(Duration::from_millis(250))
                .map(|()| Err(std::io::Error::other("the statement failed")));
            stream::iter([mark]).chain(stream::once(cut)).right_stream()
        }
    });
    Ok(answer(media_type, Body::from_stream(stream::iter([Ok(Bytes::from(held))]).chain(rest))))
}

fn encode(outcome: Outcome, encoding: Encoding) -> Result<BoxStream<'static, Result<Vec<u8>>>> {
    let (Rows { schema, batches }, done) = match outcome {
        Outcome::Rows(rows) => (rows, None),
        Outcome::Done(done) => {
            let metadata =
                [(MESSAGE_KEY, Some(done.message.clone())), (ROWS_KEY, done.rows.map(|rows| rows.to_string()))];
            let metadata: HashMap<_, _> =
                metadata.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?))).collect();
            (
                Rows { schema: Schema::empty().with_metadata(metadata).into(), batches: stream::empty().boxed() },
                Some(done),
            )
        }
    };
    let ((encoder, mut start), mut end) = (Encoder::start(encoding, &schema)?, String::new());
    if encoding == Encoding::Json {
        start = format!("{{\"columns\":{},\"rows\":[", serde_json::to_string(encoder.names())?).into();
        end = match done {
            Some(Done { message, rows: Some(rows) }) => {
                format!("],\"message\":{},\"rows_written\":{rows}}}\n", serde_json::to_string(&message)?)
            }
            Some(Done { message, .. }) => format!("],\"message\":{}}}\n", serde_json::to_string(&message)?),
            None => "]}\n".into(),
        };
    }
    let chunks = stream::try_unfold(Some((encoder, batches, end)), |state| async move {
        let Some((mut encoder, mut batches, end)) = state else { return Ok(None) };
        Ok(Some(match batches.try_next().await? {
            Some(batch) => (encoder.rows(&batch)?, Some((encoder, batches, end))),
            None => ([encoder.end()?, end.into()].concat(), None),
        }))
    });
    Ok(stream::iter([Ok(start)]).chain(chunks).boxed())
}

/// Bytes that a parser of the format rejects, for clients and proxies that overlook a broken connection.
fn failure_mark(problem: &Problem, encoding: Encoding) -> Vec<u8> {
    let json = serde_json::to_vec(problem).unwrap_or_default();
    match encoding {
        Encoding::Json | Encoding::JsonLines => [b"],\"error\":", &json[..]].concat(),
        Encoding::Csv => format!("\"error: {}", problem.detail.replace('"', "'")).into(),
        Encoding::Arrow => {
            let promised = (ERROR_MARK.len() + json.len()).next_multiple_of(8) as u32 + 8;
            [&[0xff; 4], &promised.to_le_bytes(), ERROR_MARK, &json].concat()
        }
    }
}

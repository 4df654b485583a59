use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Error, Fault};

/// An error, as RFC 9457 describes it. It never holds a value from the data.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct Problem {
    #[serde(rename = "type")]
    pub kind: String,
    pub title: String,
    pub status: u16,
    pub detail: String,
    /// For status 429, the seconds to wait.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retry_after: Option<u64>,
}

/// None is 408, on which browsers send the request again.
const STATUSES: [(Fault, u16); 8] = [
    (Fault::Invalid, 400),
    (Fault::Unauthenticated, 401),
    (Fault::Denied, 403),
    (Fault::Conflict, 409),
    (Fault::Cancelled, 409),
    (Fault::TooLarge, 413),
    (Fault::Unavailable, 503),
    (Fault::TimedOut, 504),
];

impl Problem {
    pub fn new(status: StatusCode, detail: impl Into<String>) -> Self {
        let title = status.canonical_reason().unwrap_or_default().into();
        Self { kind: "about:blank".into(), title, status: status.as_u16(), detail: detail.into(), retry_after: None }
    }

    pub fn into_error(self) -> Error {
        let known =
            STATUSES.iter().find(|(_, status)| *status == self.status).map_or(Fault::Invalid, |(fault, _)| *fault);
        self.retry_after.map_or(known, |wait_seconds| Fault::Throttled { wait_seconds }).error(self.detail)
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        let status = STATUSES
            .iter()
            .find(|(fault, _)| *fault == error.fault())
            .and_then(|(_, status)| StatusCode::from_u16(*status).ok());
        let retry_after = if let Fault::Throttled { wait_seconds } = error.fault() { Some(wait_seconds) } else { None };
        Self { retry_after, ..Self::new(status.unwrap_or(StatusCode::TOO_MANY_REQUESTS), error.for_client()) }
    }
}

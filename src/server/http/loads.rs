//! The calls for loading a table in parallel.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Answer, Call, json};
use crate::identity::TokenScope;
use crate::session::OpenLoad;
use crate::sql::{LoadMode, LoadRequest};
use crate::wire::decode_stream;
use crate::{Error, Fault};

const PART_BYTES: usize = 256 << 20;

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NewLoad {
    table: String,
    #[serde(default)]
    mode: LoadMode,
    /// For creating the table if it is missing: an Arrow IPC stream in base64.
    schema: Option<String>,
    /// With `schema`: for each column, an element, `clear` or `drop`.
    columns: Option<BTreeMap<String, String>>,
}

#[derive(Serialize, ToSchema)]
struct Load {
    load: String,
}

#[derive(Serialize, ToSchema)]
struct Part {
    part: String,
    rows: u64,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Parts {
    parts: Vec<String>,
}

#[derive(Serialize, ToSchema)]
struct Committed {
    rows: u64,
}

/// Begin a load
#[utoipa::path(post, path = "/v1/loads", request_body = NewLoad, responses((status = 200, description = "The load", body = Load)))]
pub async fn begin(mut call: Call) -> Answer {
    let session = call.session(TokenScope::Everything).await?;
    let NewLoad { table, mode, schema, columns } = serde_json::from_slice(&call.json().await?).map_err(Error::from)?;
    let creation = match (schema, columns) {
        (Some(schema), Some(columns)) => {
            let stream = BASE64.decode(schema).map_err(|_| Error::Invalid("\"schema\" is not base64".into()))?;
            Some((decode_stream(stream.into())?.0, columns))
        }
        (None, Some(_)) => return Err(Error::Invalid("\"columns\" needs \"schema\"".into()).into()),
        (_, None) => None,
    };
    json(&Load { load: session.begin_load(&LoadRequest { table, mode, creation }).await? })
}

/// Protect rows into a file that is not yet part of the table. The load is the credential
#[utoipa::path(
    post, path = "/v1/loads/parts", params(("Cloakroom-Load" = String, Header)), security(()),
    request_body(content(("application/vnd.apache.arrow.stream"))),
    responses((status = 200, description = "The part's receipt", body = Part))
)]
pub async fn write_part(mut call: Call) -> Answer {
    let (load, body) = (open(&call)?, call.arrow(PART_BYTES).await?);
    let write = async move {
        let (schema, batches) = decode_stream(body)?;
        load.write_part(schema, &batches).await
    };
    let (part, rows) = call.work(write).await?;
    json(&Part { part, rows })
}

/// Add the named parts to the table, all or none. Repeating it does no harm
#[utoipa::path(
    post, path = "/v1/loads/commit", params(("Cloakroom-Load" = String, Header)), security(()), request_body = Parts,
    responses((status = 200, description = "The rows added", body = Committed))
)]
pub async fn commit(mut call: Call) -> Answer {
    let load = open(&call)?;
    let Parts { parts } = serde_json::from_slice(&call.json().await?).map_err(Error::from)?;
    json(&Committed { rows: load.commit(&parts).await? })
}

fn open(call: &Call) -> crate::Result<OpenLoad> {
    let sealed = call.header("cloakroom-load").and_then(|load| load.to_str().ok());
    OpenLoad::new(
        &call.shared.gateway,
        sealed.ok_or_else(|| Fault::Unauthenticated.error("the header Cloakroom-Load is missing"))?,
        &call.peer,
    )
}

//! `/v1/tokenize` and `/v1/detokenize`.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions};
use arrow::compute::concat_batches;
use arrow::datatypes::{Field, Schema};
use axum::http::{HeaderName, HeaderValue, StatusCode};
use axum::response::Response;
use bytes::Bytes;
use cloakroom_tokens::{change_leaf, leaves};
use serde::Deserialize;
use serde_json::value::RawValue;
use utoipa::{IntoParams, ToSchema};

use super::json_values::{Found, MOST_VALUES, too_many_values};
use super::{Answer, Call, JSON, answer};
use crate::error::{lock, refuse};
use crate::identity::TokenScope;
use crate::names::Paths;
use crate::server::BODY_BYTES;
use crate::sql::{ELEMENT_KEY, KEY_VERSION_KEY, SHOWN_AS_KEY, token_as_text};
use crate::wire::{ARROW, Problem, decode_stream, encode_stream};
use crate::{Direction, Error, Result, Session};

const KEY_VERSION: HeaderName = HeaderName::from_static("cloakroom-key-version");
const MOST_COLUMNS: usize = 1000;

/// Either `element` and `values`, or `columns` and `records`.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"element": "ssn", "values": ["900-12-3456", null]}))]
struct Conversion<'a> {
    element: Option<String>,
    /// Goes with `element`. By default tokenizing uses the current one, and detokenizing never guesses.
    key_version: Option<u32>,
    /// Strings, numbers or nulls.
    #[serde(borrow)]
    #[schema(value_type = Option<Vec<Value>>)]
    values: Option<&'a RawValue>,
    /// The element of each column. A nested member is `contact.email`.
    columns: Option<BTreeMap<String, String>>,
    #[serde(borrow)]
    #[schema(value_type = Option<Vec<Object>>)]
    records: Option<&'a RawValue>,
}

#[derive(ToSchema)]
#[expect(dead_code, reason = "it describes an answer that is spliced from the request's text")]
struct Converted {
    /// For one element.
    key_version: Option<u32>,
    values: Option<Vec<Option<String>>>,
    #[schema(value_type = Option<Vec<Object>>)]
    records: Option<()>,
}

/// These go with an Arrow body.
#[derive(Default, IntoParams)]
#[into_params(parameter_in = Query)]
struct ArrowOptions {
    /// The element of every column.
    element: Option<String>,
    /// `name=element`, once for each column.
    #[param(required = false)]
    column: Vec<String>,
    /// Whether number and date tokens come as text.
    tokens_as_text: Option<bool>,
}

/// Turn values into tokens
#[utoipa::path(
    post, path = "/v1/tokenize", params(ArrowOptions),
    request_body(content((Conversion = "application/json"), ("application/vnd.apache.arrow.stream"))),
    responses((status = 200, description = "The tokens, in order", content((Converted = "application/json"), ("application/vnd.apache.arrow.stream"))))
)]
pub async fn tokenize(call: Call) -> Answer {
    convert(call, Direction::Tokenize).await
}

/// Turn tokens into values
#[utoipa::path(
    post, path = "/v1/detokenize", params(ArrowOptions),
    request_body(content((Conversion = "application/json"), ("application/vnd.apache.arrow.stream"))),
    responses((status = 200, description = "The values, in order", content((Converted = "application/json"), ("application/vnd.apache.arrow.stream"))))
)]
pub async fn detokenize(call: Call) -> Answer {
    convert(call, Direction::Detokenize).await
}

async fn convert(mut call: Call, direction: Direction) -> Answer {
    let session = call.session(TokenScope::Conversions).await?;
    if !call.is_arrow() {
        let body = call.json().await?;
        return Ok(with_versions(
            JSON,
            call.work(async move { convert_json(&session, direction, &body).await }).await?,
        ));
    }
    let mut options = ArrowOptions::default();
    for (name, value) in call.query::<Vec<(String, String)>>()? {
        match (name.as_str(), value.parse()) {
            ("element", _) if options.element.is_none() => options.element = Some(value),
            ("column", _) => options.column.push(value),
            ("tokens_as_text", Ok(as_text)) => options.tokens_as_text = Some(as_text),
            _ => {
                return Err(Problem::new(
                    StatusCode::BAD_REQUEST,
                    "the query string takes element, column and tokens_as_text=true",
                ));
            }
        }
    }
    let body = call.arrow(BODY_BYTES).await?;
    Ok(with_versions(ARROW, call.work(async move { convert_arrow(&session, direction, &options, body).await }).await?))
}

/// A body, and what `versions_of` says of it.
type Versioned = (Vec<u8>, String);

fn versions_of(converted: &[crate::Converted]) -> String {
    let mut versions: Vec<String> = Vec::new();
    for version in converted.iter().map(|column| format!("{}={}", column.element, column.key_version)) {
        versions.extend((!versions.contains(&version)).then_some(version));
    }
    versions.join(", ")
}

fn with_versions(media_type: &'static str, (body, versions): Versioned) -> Response {
    let mut response = answer(media_type, body);
    response.headers_mut().extend(HeaderValue::try_from(versions).ok().map(|value| (KEY_VERSION, value)));
    response
}

async fn convert_json(session: &Session, direction: Direction, body: &[u8]) -> Result<Versioned> {
    let mut conversion: Conversion = serde_json::from_slice(body)?;
    if let Some(element) = &mut conversion.element
        && let Some(version) = conversion.key_version.take()
    {
        *element += &format!("@{version}");
    }
    let (mut found, names, elements): (_, Vec<&str>, Vec<&str>) = match &conversion {
        Conversion { element: Some(element), values: Some(values), columns: None, records: None, .. } => {
            (Found::in_values(values)?, Vec::new(), vec![element])
        }
        Conversion {
            element: None,
            values: None,
            columns: Some(columns),
            records: Some(records),
            key_version: None,
        } if (1..=MOST_COLUMNS).contains(&columns.len()) => {
            let (names, elements): (Vec<_>, _) =
                columns.iter().map(|(name, element)| (name.as_str(), element.as_str())).unzip();
            (Found::in_records(records, &names)?, names, elements)
        }
        _ => refuse!("give \"element\" and \"values\", or \"records\" and 1 to 1,000 \"columns\""),
    };
    let columns: Vec<_> = elements.into_iter().zip(found.take_columns()).collect();
    let place = |column: usize, error: Error| match (error, names.get(column)) {
        (Error::Tokens(cloakroom_tokens::Error::Unfit { row, cause }), name) => {
            let number = found.record_of(column, row);
            Error::Invalid(cause)
                .at(name.map_or(format!("value {number}"), |name| format!("record {number}, column {name:?}")))
        }
        (other, _) => other,
    };
    let converted = session.convert(direction, &columns, place).await?;
    let opening = if names.is_empty() {
        format!("{{\"key_version\":{},\"values\":", converted[0].key_version)
    } else {
        "{\"records\":".into()
    };
    Ok((found.answer(&opening, converted.iter().map(|column| &column.values))?, versions_of(&converted)))
}

async fn convert_arrow(
    session: &Session,
    direction: Direction,
    options: &ArrowOptions,
    body: Bytes,
) -> Result<Versioned> {
    let (schema, batches) = decode_stream(body)?;
    if batches.iter().map(RecordBatch::num_rows).sum::<usize>() > MOST_VALUES {
        return Err(too_many_values());
    }
    let (batch, chosen) = (concat_batches(&schema, &batches)?, choose_leaves(&schema, options)?);
    // The same walk first takes each leaf's values out, and then puts the converted ones in their place.
    let (mut fields, mut arrays, taken) =
        (schema.fields().to_vec(), batch.columns().to_vec(), std::sync::Mutex::new(Vec::new()));
    for (at, path, element) in &chosen {
        change_leaf(&fields[*at], &arrays[*at], path, &|leaf, values| {
            lock(&taken).push((*element, Arc::clone(values)));
            Ok((leaf.clone(), Arc::clone(values)))
        })?;
    }
    let columns: Vec<(&str, ArrayRef)> = std::mem::take(&mut lock(&taken));
    if columns.iter().map(|(_, values)| values.len()).sum::<usize>() > MOST_VALUES {
        return Err(too_many_values());
    }
    let place = |column: usize, error: Error| {
        if error.fault() == crate::Fault::Invalid {
            error.at(format!("column {:?}", schema.field(chosen[column].0).name()))
        } else {
            error
        }
    };
    let converted = session.convert(direction, &columns, place).await?;
    let versions = versions_of(&converted);
    for ((at, path, _), crate::Converted { values: mut converted, element, key_version }) in
        chosen.iter().zip(converted)
    {
        let shown_as = if direction == Direction::Tokenize { "token" } else { "clear" };
        if direction == Direction::Tokenize && options.tokens_as_text == Some(true) {
            converted = token_as_text(&converted)?;
        }
        let metadata =
            [(ELEMENT_KEY, element), (KEY_VERSION_KEY, key_version.to_string()), (SHOWN_AS_KEY, shown_as.into())]
                .map(|(key, value)| (key.to_owned(), value));
        let (field, array) = change_leaf(&fields[*at], &arrays[*at], path, &|leaf, _| {
            let field = Field::new(
                leaf.name(),
                converted.data_type().clone(),
                leaf.is_nullable() || leaf.data_type().is_null(),
            );
            Ok((field.with_metadata(metadata.clone().into()), Arc::clone(&converted)))
        })?;
        (fields[*at], arrays[*at]) = (field.into(), array);
    }
    let (schema, rows) =
        (Arc::new(Schema::new(fields)), RecordBatchOptions::new().with_row_count(Some(batch.num_rows())));
    Ok((encode_stream(&schema, &[RecordBatch::try_new_with_options(Arc::clone(&schema), arrays, &rows)?])?, versions))
}

/// Each chosen leaf's column, its path inside that, and its element.
fn choose_leaves<'a>(schema: &Schema, options: &'a ArrowOptions) -> Result<Vec<(usize, Vec<String>, &'a str)>> {
    let rule = |written: &'a String| match written.rsplit_once('=') {
        Some((column, element)) => Ok((Paths::of(schema).resolve(column)?, element)),
        None => refuse!("a column is given as name=element"),
    };
    let mut rules = match &options.element {
        _ if schema.fields().len() > MOST_COLUMNS || options.column.len() > MOST_COLUMNS => {
            refuse!("the stream has over 1,000 columns")
        }
        Some(element) if options.column.is_empty() && !schema.fields().is_empty() => {
            vec![(Vec::new(), element.as_str())]
        }
        None if !options.column.is_empty() => options.column.iter().map(rule).collect::<Result<_>>()?,
        _ => refuse!("give either ?element=… or ?column=name%3Delement, and at least one column"),
    };
    rules.sort_by_key(|(path, _)| std::cmp::Reverse(path.len()));
    let mut chosen = Vec::new();
    for (at, field) in schema.fields().iter().enumerate() {
        for leaf in leaves(&Schema::new([Arc::clone(field)])) {
            let rule = rules.iter().find(|(path, _)| leaf.path.starts_with(path));
            chosen.extend(rule.map(|(_, element)| (at, leaf.path[1..].to_vec(), *element)));
        }
    }
    Ok(chosen)
}

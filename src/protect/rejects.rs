//! Malformed rows, set aside in a protected file of their own. `unprotect` gives them back.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch, StringArray};
use cloakroom_formats::{Part, RejectedRow, Rejects, Sink, WriteSpec, write_file};
use cloakroom_tokens::Scheme;

use super::Context;
use crate::Result;
use crate::catalog::{Layout, Protection, State};
use crate::error::refuse;
use crate::files::{Destination, Input, Sealing, Written};

/// A row's fields could be anything, so its whole text is sealed.
const ELEMENT: &str = "rejected rows";

pub struct SetAside(Option<Arc<Rejects>>);

impl SetAside {
    pub fn prepare(context: Context) -> Result<Self> {
        Ok(Self(context.rejects.map(|output| output.prepare(context.formats).map(|_| Arc::default())).transpose()?))
    }

    /// The input, with its malformed rows coming here.
    pub fn watch(&self, input: &Input) -> Input {
        let mut input = input.clone();
        input.text.rejects.clone_from(&self.0);
        input
    }

    /// Writes the file if there are rows for it, and returns their number. Call it before the other rows are
    /// committed, so that none is ever in neither place.
    pub async fn save(&self, context: Context<'_>) -> Result<usize> {
        let rows = self.0.as_ref().map(|rejects| rejects.rows()).unwrap_or_default();
        let Some(output) = context.rejects.filter(|_| !rows.is_empty()) else { return Ok(0) };
        let Destination::File(path) = &output.destination else { refuse!("rejected rows go to a file") };
        let define = |state: &Arc<State>| match state.elements.contains_key(ELEMENT) {
            true => Ok((Vec::new(), ())),
            false => Ok((State::clone(state).define(ELEMENT, Scheme::new("gcm", [])?, None)?.into(), ())),
        };
        context.catalog.commit(define).await?;
        let state = context.catalog.state().await?;
        let text = |part: fn(&RejectedRow) -> &String| {
            Arc::new(rows.iter().map(|row| Some(part(row))).collect::<StringArray>()) as ArrayRef
        };
        let lines = Arc::new(Int64Array::from_iter_values(rows.iter().map(|row| row.line as i64)));
        let batch = RecordBatch::try_from_iter([
            ("file", text(|row| &row.file)),
            ("line", lines),
            ("cause", text(|row| &row.cause)),
            ("row", text(|row| &row.text)),
        ])?;
        let element = state.definition(ELEMENT)?.clone();
        let protection = Protection {
            path: vec!["row".into()],
            element: element.name,
            key_version: element.key_version,
            scheme: element.scheme,
        };
        let layout = Layout { schema: batch.schema(), protections: vec![protection] };
        let plan = state.plan(&layout)?;
        let tokens = plan.protect(&batch)?;
        let (format, codec) = output.prepare(context.formats)?;
        let fill = |spec: &WriteSpec, sink: Sink| {
            write_file(&*format, spec, std::iter::once(Box::new(|| Ok(vec![tokens.clone()])) as Part), sink)?;
            Ok(rows.len() as u64)
        };
        let sealing =
            Sealing { keyring: &state.keyring, layout, plan, encrypt: true, partition: Vec::new(), folder: None };
        Written::create(
            path,
            &*format,
            WriteSpec { codec, ..WriteSpec::plain(tokens.schema()) },
            Some(&sealing),
            &fill,
        )?
        .publish(output.overwrite)?;
        Ok(rows.len())
    }
}

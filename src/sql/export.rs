//! A query whose protected columns come out as one recipient's pseudonyms.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::{DataType, Field, Schema};
use cloakroom_policies::MayReveal;
use cloakroom_tokens::{Element, change_leaf};
use futures::StreamExt;

use super::guard::{Mark, Seen};
use super::lineage::{self, Origins};
use super::query::{QueryOptions, Resolved};
use super::text::statement::Kind;
use super::{Rows, Statement};
use crate::Result;
use crate::caller::Caller;
use crate::error::refuse;
use crate::subjects::{self, Fingerprints};

struct Leaf {
    mark: Mark,
    pseudonyms: Element,
    audited: Option<Fingerprints>,
}

/// Also gives the names of the elements that it has.
pub async fn pseudonymized(
    statement: &Statement,
    caller: Arc<Caller>,
    recipient: &str,
    _: MayReveal,
) -> Result<(Rows, Vec<String>)> {
    let Kind::Query(query @ super::text::statement::Query { explain: None, .. }) = &statement.kind else {
        refuse!("only a query can be exported")
    };
    let resolved = Resolved::new(query, Arc::clone(&caller), &QueryOptions::default())?;
    let (holds, planned, mut columns) = (resolved.hold().await?, resolved.plan()?, Vec::new());
    let described = planned.guarded.marks.iter().zip(lineage::origins(&planned.guarded.plan));
    for (field, (marks, origins)) in resolved.schema(&planned)?.fields().iter().zip(described) {
        let are_tokens =
            !marks.is_empty() && marks.iter().all(|mark| matches!(mark.seen, Seen::Token | Seen::OpenToken));
        if origins.clear || (origins != Origins::default() && !are_tokens) {
            refuse!(
                "the column {:?} is computed from tokens or from detokenize, so it could link exports; select the column itself",
                field.name()
            );
        }
        let leaf = |mark: &Mark| {
            let audited = subjects::audits_values(&caller.state, &mark.element)
                .then(|| Fingerprints::new(&caller.state, &mark.element));
            Ok(Leaf {
                mark: mark.clone(),
                pseudonyms: subjects::pseudonyms(&caller.state, &mark.element, recipient)?,
                audited: audited.transpose()?,
            })
        };
        columns.push(marks.iter().map(leaf).collect::<Result<Vec<_>>>()?);
    }
    let elements: Vec<String> = columns.iter().flatten().map(|leaf| leaf.mark.element.name().to_owned()).collect();
    caller.request.activity.note(|record| record.elements.extend(elements.clone()));
    let Rows { schema, batches } =
        caller.request.runner.stream(async move { resolved.start(planned, holds).await }).await?;
    let convert = move |batch: RecordBatch| {
        let column = |((field, values), leaves): ((&Arc<Field>, &ArrayRef), &Vec<Leaf>)| {
            leaves.iter().try_fold((Field::clone(field), Arc::clone(values)), |(field, values), leaf| {
                change_leaf(&field, &values, &leaf.mark.path, &|field, tokens| leaf.convert(field, tokens, &caller))
            })
        };
        let converted = batch.schema_ref().fields().iter().zip(batch.columns()).zip(&columns).map(column);
        let (fields, values): (Vec<_>, _) = converted.collect::<cloakroom_tokens::Result<_>>()?;
        Ok(RecordBatch::try_new(Arc::new(Schema::new(fields)), values)?)
    };
    let schema = convert(RecordBatch::new_empty(schema)).map(|batch: RecordBatch| batch.schema())?;
    Ok((Rows { schema, batches: batches.map(move |batch| convert(batch?)).boxed() }, elements))
}

impl Leaf {
    fn convert(
        &self,
        field: &Field,
        tokens: &ArrayRef,
        caller: &Caller,
    ) -> cloakroom_tokens::Result<(Field, ArrayRef)> {
        let Mark { element, source, .. } = &self.mark;
        let source = source
            .clone()
            .filter(|_| !element.scheme().keeps_shape())
            .unwrap_or_else(|| element.value_type(tokens.data_type()));
        if let Some(fingerprints) = &self.audited {
            caller.request.activity.note_values(fingerprints.of_tokens(tokens, &source)?.into_iter().flatten());
        }
        let values =
            if element.scheme().is_reversible() { element.reveal(tokens, &source)? } else { Arc::clone(tokens) };
        Ok((Field::new(field.name(), DataType::Utf8, field.is_nullable()), self.pseudonyms.protect(&values)?))
    }
}

//! `protect --out` and `unprotect`: from files to files.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::RecordBatch;
use cloakroom_formats::{Codec, DataKey, Sink, WriteSpec};
use cloakroom_keys::random_id;
use cloakroom_policies::MayReveal;
use tokio::task::block_in_place;

use super::rejects::SetAside;
use super::rules::{Resolved, decisions_of};
use super::{Context, Report, Rules};
use crate::catalog::{Change, Layout, State, key_name};
use crate::error::refuse;
use crate::files::{
    Copy, Dataset, Destination, Input, Opener, Output, Partition, PendingFolder, Sealing, Written, partition_folder,
    protect_once, write_to_stdout,
};
use crate::subjects::{Erased, Witness};
use crate::{Error, Result};

/// Output that is complete, and that nobody can see yet.
enum Staged {
    File(Box<Written>),
    Folder(PendingFolder),
    /// Standard output cannot wait.
    Sent,
}

#[derive(Clone, Copy)]
enum Direction {
    Protect { encrypt: bool },
    Reveal,
}

pub async fn protect_to_file(
    context: Context<'_>,
    input: &Input,
    rules: &Rules,
    output: &Output,
    encrypt: bool,
) -> Result<Report> {
    output.prepare(context.formats)?;
    let (state, set_aside) = (context.catalog.state().await?, SetAside::prepare(context)?);
    let streams = matches!(output.destination, Destination::Stdout);
    let opener = block_in_place(|| Opener::new(context.formats, Some(&state), &set_aside.watch(input)))?;
    let resolve = |dataset: Dataset| {
        let resolved = rules.resolve(&state, &dataset)?;
        if !encrypt && resolved.layout.protections.is_empty() && resolved.dropped.is_empty() {
            refuse!("nothing would be protected: no column was named or found, and --no-encrypt is given");
        }
        Ok((dataset.under(&resolved.layout, &resolved.dropped, None)?, resolved))
    };
    let write = |dataset: &Dataset, resolved: &Resolved| {
        context.erased_rows.store(0, std::sync::atomic::Ordering::Relaxed);
        stage(context, &resolved.draft, dataset, &resolved.layout, output, Direction::Protect { encrypt })
    };
    // Keys are durable before anyone can see data that depends on them. So a stream, which is seen at once,
    // is written after the commit, and a file before.
    let (dataset, resolved, staged) = block_in_place(|| {
        opener.with_dataset(!streams, |dataset| {
            let (dataset, resolved) = resolve(dataset)?;
            let staged = (!streams).then(|| write(&dataset, &resolved)).transpose()?;
            Ok((dataset, resolved, staged))
        })
    })?;
    context.catalog.commit(|current| Ok((mark_exported(current, &resolved, output)?, ()))).await?;
    let (staged, rows) = staged.map_or_else(|| block_in_place(|| write(&dataset, &resolved)), Ok)?;
    let rejected_rows = set_aside.save(context).await?;
    block_in_place(|| staged.publish(output))?;
    Ok(Report { rows, files: dataset.files.len(), decisions: resolved.decisions, rejected_rows, ..Report::default() })
}

/// The draft's changes, and a note of the keys that a file outside the home now depends on.
fn mark_exported(current: &State, resolved: &Resolved, output: &Output) -> Result<Vec<Change>> {
    let (mut changes, protections) = (resolved.changes_for(current)?, &resolved.layout.protections);
    if protections
        .iter()
        .any(|leaf| current.elements.get(&leaf.element).is_some_and(|now| now.last_erasure > resolved.draft.erasures()))
    {
        return Err(Error::Conflict("the list of erased people".into()));
    }
    let files_key = resolved.draft.keyring.newest_version(DataKey::WRAPPING_KEY)?;
    current.keyring.get(DataKey::WRAPPING_KEY, files_key)?;
    let keys = protections
        .iter()
        .map(|leaf| (key_name(&leaf.element), leaf.key_version))
        .chain([(DataKey::WRAPPING_KEY.into(), files_key)]);
    let elements = protections.iter().map(|leaf| leaf.element.clone()).collect();
    changes.push(current.note_copy(format!("the protected file {}", output.place()), elements, keys.collect()));
    Ok(changes)
}

pub async fn unprotect(context: Context<'_>, input: &Input, output: &Output, _: MayReveal) -> Result<Report> {
    output.prepare(context.formats)?;
    let state = context.catalog.state().await?;
    block_in_place(|| {
        let dataset = Opener::new(context.formats, Some(&state), input)?.open(false)?;
        if !dataset.is_protected {
            let sidecar = cloakroom_formats::Formats::SIDECAR;
            let cause = format!(
                "it has no descriptor, so it is not a protected file; an unencrypted text file needs its {sidecar} \
                 file beside it"
            );
            return Err(Error::Invalid(cause).at(&dataset.files[0].name));
        }
        check_folders_whole(input, &dataset)?;
        context.activity.note(|record| {
            record.revealed.extend(dataset.layout.protections.iter().map(|protection| protection.path.join(".")));
            record.elements.extend(dataset.layout.protections.iter().map(|protection| protection.element.clone()));
        });
        tokio::runtime::Handle::current().block_on(context.activity.announce_reveal())?;
        let (staged, rows) = stage(context, &state, &dataset, &dataset.layout, output, Direction::Reveal)?;
        let (name, elements) = (
            format!("the clear file {}", output.place()),
            dataset.layout.protections.iter().map(|leaf| leaf.element.clone()),
        );
        context.runner.block_on(
            context.catalog.commit(|current| Ok((vec![current.note_copy(name, elements.collect(), [].into())], ()))),
        )?;
        staged.publish(output)?;
        let mut decisions = decisions_of(&dataset.layout, "revealed");
        for (decision, _) in decisions
            .iter_mut()
            .zip(&dataset.layout.protections)
            .filter(|(_, protection)| !protection.scheme.is_reversible())
        {
            decision.reason = "one-way, so it stays tokens".into();
        }
        Ok(Report { rows, files: dataset.files.len(), decisions, ..Report::default() })
    })
}

/// A folder that is named as a whole must have every file that was written into it.
fn check_folders_whole(input: &Input, dataset: &Dataset) -> Result<()> {
    let [named] = &input.locations[..] else { return Ok(()) };
    let mut found: BTreeMap<&(String, usize), usize> = BTreeMap::new();
    for (file, descriptor) in dataset.files.iter().filter_map(|file| Some((file, file.descriptor.as_ref()?))) {
        let below = file.located.path.strip_prefix(named).ok().and_then(|below| below.parent());
        if let Some(folder) = descriptor
            .folder
            .as_ref()
            .filter(|_| below.is_some_and(|below| below.ends_with(partition_folder(&descriptor.partition))))
        {
            *found.entry(folder).or_default() += 1;
        }
    }
    match found.into_iter().find(|((_, written), found)| found != written) {
        Some(((_, written), found)) => refuse!(
            "{named} has {found} of the {written} files that were written into it; to read those all the same, name them with a glob"
        ),
        None => Ok(()),
    }
}

fn stage(
    context: Context,
    state: &State,
    dataset: &Dataset,
    layout: &Layout,
    output: &Output,
    direction: Direction,
) -> Result<(Staged, u64)> {
    let (format, codec) = output.prepare(context.formats)?;
    let (copy, partitions) = (Copy::new(dataset, context.progress), clear_partitions(dataset, layout));
    let folder = matches!(output.destination, Destination::Folder(_)).then_some((random_id()?, partitions.len()));
    let write = |files: &[usize],
                 partition: &Partition,
                 path: Option<&std::path::Path>|
     -> Result<(Option<Written>, u64)> {
        let kept =
            layout.schema.fields().iter().filter(|field| partition.iter().all(|(column, _)| column != field.name()));
        let layout = Layout {
            schema: Arc::new(arrow::datatypes::Schema::new(kept.cloned().collect::<Vec<_>>())),
            ..layout.clone()
        };
        let plan = state.plan(&layout)?;
        let (erased, witness) = (Erased::new(state, &plan)?, Witness::new(state, plan.steps(), context.activity)?);
        let transform = |batch: &RecordBatch, _| match direction {
            Direction::Protect { .. } => context.leave_out(&erased, protect_once(&plan, batch)?),
            Direction::Reveal => {
                batch
                    .schema_ref()
                    .fields()
                    .iter()
                    .zip(batch.columns())
                    .try_for_each(|(field, tokens)| witness.note(field, tokens))?;
                context.runner.block_on(context.activity.announce_values())?;
                Ok(plan.reveal(batch)?)
            }
        };
        let (schema, sealing) = match direction {
            Direction::Protect { encrypt } => {
                let sealing = Sealing {
                    keyring: &state.keyring,
                    layout,
                    plan: plan.clone(),
                    encrypt,
                    partition: partition.clone(),
                    folder: folder.clone(),
                };
                (Arc::clone(plan.protected_schema()), Some(sealing))
            }
            Direction::Reveal => {
                (plan.reveal(&RecordBatch::new_empty(Arc::clone(plan.protected_schema())))?.schema(), None)
            }
        };
        let spec = WriteSpec { codec, ..WriteSpec::plain(schema) };
        let fill = |spec: &WriteSpec, sink: Sink| copy.write(files, &transform, &*format, spec, sink);
        match path {
            Some(path) => Written::create(path, &*format, spec, sealing.as_ref(), &fill)
                .map(|written| (written.rows, written))
                .map(|(rows, written)| (Some(written), rows)),
            None => Ok((None, write_to_stdout(spec, sealing.as_ref(), &fill)?)),
        }
    };
    let all: Vec<usize> = (0..dataset.files.len()).collect();
    let (written, rows) = match &output.destination {
        Destination::File(path) => write(&all, &Partition::new(), Some(path))?,
        Destination::Stdout => write(&all, &Partition::new(), None)?,
        Destination::Folder(path) => {
            let (mut folder, mut rows) = (PendingFolder::create(path)?, 0);
            let packed = codec.filter(|_| !format.holds_descriptor());
            let ending = [(Some(Codec::Gzip), ".gz"), (Some(Codec::Zstd), ".zst")]
                .iter()
                .find(|(codec, _)| *codec == packed)
                .map_or("", |(_, ending)| ending);
            for (partition, files) in partitions {
                let (written, own_rows) = write(
                    &files,
                    &partition,
                    Some(&folder.place(&partition, &format!("part-0.{}{ending}", format.extensions()[0]))?),
                )?;
                written.map_or(Ok(()), |written| folder.add(written))?;
                rows += own_rows;
            }
            return Ok((Staged::Folder(folder), rows));
        }
    };
    Ok((written.map_or(Staged::Sent, |written| Staged::File(Box::new(written))), rows))
}

/// The files, grouped by their partition values. A protected column leaves the path and goes into the files.
fn clear_partitions(dataset: &Dataset, layout: &Layout) -> BTreeMap<Partition, Vec<usize>> {
    let is_clear = |column: &String| {
        layout.schema.column_with_name(column).is_some()
            && layout.protections.iter().all(|protection| protection.path[0] != *column)
    };
    let mut groups: BTreeMap<Partition, Vec<usize>> = BTreeMap::new();
    for (at, file) in dataset.files.iter().enumerate() {
        groups
            .entry(file.partition().iter().filter(|(column, _)| is_clear(column)).cloned().collect())
            .or_default()
            .push(at);
    }
    groups
}

impl Staged {
    fn publish(self, output: &Output) -> Result<()> {
        match self {
            Self::File(written) => written.publish(output.overwrite),
            Self::Folder(folder) => folder.publish(),
            Self::Sent => Ok(()),
        }
    }
}

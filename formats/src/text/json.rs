use std::convert::Infallible;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef};

use super::cells;
use super::content::{self, Content, Text};
use super::json_tree::{Entries, Node, Shape};
use super::options::is_declared;
use crate::input::batch_of;
use crate::*;

const ROWS_AT_ONCE: usize = 4096;

/// One JSON object on each line.
pub struct JsonLines;

pub(super) const EXTENSIONS: &[&str] = &["jsonl", "ndjson", "json"];

impl InputFormat for JsonLines {
    fn extensions(&self) -> &'static [&'static str] {
        EXTENSIONS
    }

    fn open(&self, source: Arc<dyn Source>, options: &ReadOptions) -> Result<Arc<dyn InputFile>> {
        Ok(self.open_all(&[source], options)?.swap_remove(0))
    }

    fn open_all(&self, sources: &[Arc<dyn Source>], options: &ReadOptions) -> Result<Vec<Arc<dyn InputFile>>> {
        let cut = |(number, source): (usize, &Arc<dyn Source>)| {
            cut(source, number, options).map_err(|error| error.in_file(source.name()))
        };
        let contents: Vec<Arc<Content>> = sources.iter().enumerate().map(cut).collect::<Result<_>>()?;
        let (fields, guessed): (Vec<Field>, Vec<bool>) = match &options.written_from {
            Some(schema) => schema.fields().iter().map(|field| Ok((readable(field)?, false))).collect::<Result<_>>()?,
            None => infer(&contents, options).map_err(|error| error.in_file(sources[0].name()))?,
        };
        let schema = Arc::new(Schema::new(fields));
        let file = |content| Arc::new(JsonFile { content, schema: Arc::clone(&schema), guessed: guessed.clone() }) as _;
        Ok(contents.into_iter().map(file).collect())
    }
}

fn cut(source: &Arc<dyn Source>, number: usize, options: &ReadOptions) -> Result<Arc<Content>> {
    let (source, start) = content::decode(source, options)?;
    if source.read_some(start, 256)?.trim_ascii_start().starts_with(b"[") {
        return Err(Error::Invalid(
            "it is one JSON array, not JSON Lines; `jq -c '.[]'` gives an object on each line".into(),
        ));
    }
    let whole_lines = |bytes: &[u8]| memchr::memrchr(b'\n', bytes).map_or(0, |at| at + 1);
    Content::cut(source, (start, 1), b'\n', whole_lines, number, options).map(Arc::new)
}

/// A known field in the shape that JSON gives it, with the leaves' own types.
fn readable(field: &Field) -> Result<Field> {
    let mut leaves = Vec::new();
    let Ok(_) = map_leaves::<Infallible>(field, &mut |leaf| {
        leaves.push(types::simplest(leaf.data_type()));
        Ok(leaf.clone())
    });
    let mut leaves = leaves.into_iter();
    let stored = JsonLines.stored_schema(&Schema::new([Arc::new(field.clone())]))?;
    map_leaves(stored.field(0), &mut |leaf| Ok(leaf.clone().with_data_type(leaves.next().unwrap_or(DataType::Utf8))))
}

/// The fields, and whether each is a guess.
fn infer(contents: &[Arc<Content>], options: &ReadOptions) -> Result<(Vec<Field>, Vec<bool>)> {
    let known = |name: &str| options.text.known_field(name);
    let mut shape = survey(contents, options.thorough)?;
    if !options.thorough && shape.members().iter().any(|(name, member)| member.is_unsettled() && known(name).is_none())
    {
        shape = survey(contents, true)?;
    }
    if shape.has_data_for_keys() || matches!(shape, Shape::Mixed) {
        return Err(Error::Invalid(
            "its rows' keys look like data, and keys are never tokenized; make them values".into(),
        ));
    }
    let field = |(name, member): &(String, Shape)| match known(name) {
        Some(known) => Ok((readable(&known)?, false)),
        None => Ok((member.field(name)?, true)),
    };
    let (mut fields, mut guessed): (Vec<Field>, Vec<bool>) =
        shape.members().iter().map(field).collect::<Result<_>>()?;
    // JSON leaves out what is NULL, so a table's column may be in no row.
    let seen: std::collections::HashSet<String> = fields.iter().map(|field| field.name().to_lowercase()).collect();
    for absent in options
        .text
        .known_fields
        .iter()
        .filter(|known| !is_declared(known) && !seen.contains(&known.name().to_lowercase()))
    {
        fields.push(readable(absent)?);
        guessed.push(false);
    }
    Ok((fields, guessed))
}

fn survey(contents: &[Arc<Content>], thorough: bool) -> Result<Shape> {
    let look = |_, text: &Text, most_rows: usize| {
        let (mut shape, mut next, mut count) = (Shape::Unseen, 0, 0);
        while count < most_rows
            && let Some((rows, starts)) = next_rows(text, &mut next, most_rows)?
        {
            count += starts.len();
            shape.merge(rows.shape());
        }
        Ok(shape)
    };
    let mut shape = Shape::Unseen;
    content::survey(&contents.iter().collect::<Vec<_>>(), thorough, look, |_, seen| shape.merge(seen))?;
    Ok(shape)
}

/// The next batch of rows from `next`, and the offset of each.
fn next_rows<'a>(text: &'a Text, next: &mut usize, most: usize) -> Result<Option<(Node<'a>, Vec<usize>)>> {
    let (mut rows, mut starts) = (Node::default(), Vec::new());
    for line in text.text[*next..].split_inclusive('\n') {
        let place = *next..*next + line.len();
        *next = place.end;
        match Entries::parse(line) {
            Some(entries) => {
                rows.push_row(line, entries)
                    .map_err(|cause| Error::AtLine { line: text.line_at(place.start), cause })?;
                starts.push(place.start);
            }
            None if line.trim().is_empty() => {}
            None => text.reject(place, "the line is not one whole JSON object".into())?,
        }
        if starts.len() == most.min(ROWS_AT_ONCE) {
            break;
        }
    }
    Ok((!starts.is_empty()).then_some((rows, starts)))
}

struct JsonFile {
    content: Arc<Content>,
    schema: SchemaRef,
    guessed: Vec<bool>,
}

impl InputFile for JsonFile {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn splits(&self) -> &[Split] {
        &self.content.splits
    }

    fn read(&self, split: &Split, selection: &Selection) -> Result<Batches> {
        let (text, all, mut next) = (self.content.load(split)?, self.schema(), 0);
        let schema = cells::as_wanted(&all, selection);
        let guessed: Vec<bool> = selection.columns.iter().map(|&column| self.guessed[column]).collect();
        let mut next_batch = move || -> Result<Option<RecordBatch>> {
            let Some((rows, starts)) = next_rows(&text, &mut next, usize::MAX)? else { return Ok(None) };
            if let Some((name, row)) = rows.unknown_member(all.fields()) {
                return Err(Error::WrongGuess { line: text.line_at(starts[row]), column: name.into() });
            }
            let build = |(field, &guessed): (&FieldRef, &bool)| {
                rows.build_member(field, starts.len(), guessed)
                    .map_err(|row| cells::misfit(field, guessed, text.line_at(starts[row])))
            };
            let columns = schema.fields().iter().zip(&guessed).map(build).collect::<Result<_>>()?;
            batch_of(Arc::clone(&schema), columns, starts.len()).map(Some)
        };
        Ok(Box::new(std::iter::from_fn(move || next_batch().transpose())))
    }
}

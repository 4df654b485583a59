use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::{Arc, OnceLock};

use arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions, StringArray, UInt32Array, new_null_array};
use arrow::compute::{cast, concat};
use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef};
use cloakroom_formats::{self as formats, ColumnStats, InputFile, Pace, Selection, Split, conform, read_split};
use cloakroom_tokens::{ColumnPlan, cast_exactly, is_text, leaves, plain_type};

use super::{Descriptor, Located, Partition};
use crate::catalog::{Layout, Protection, State};
use crate::error::refuse;
use crate::{Error, Result, names};

/// Files that are all clear or all protected alike, read under one schema. Columns match by name.
pub struct Dataset {
    /// The clear schema, and the protections that the files already have.
    pub layout: Layout,
    pub is_protected: bool,
    pub files: Vec<DataFile>,
    /// What `read` gives: tokens where the files are protected.
    schema: SchemaRef,
    /// By column, as they are first needed.
    stats: OnceLock<Vec<OnceLock<Option<ColumnStats>>>>,
}

pub struct DataFile {
    pub located: Located,
    pub name: String,
    pub file: Arc<dyn InputFile>,
    pub descriptor: Option<Descriptor>,
    /// What reading the file gives, without its partition columns.
    own: SchemaRef,
    /// For each of the data set's columns.
    places: Vec<Place>,
    /// If its tokens are of other key versions than the data set's: its plan, and the data set's.
    retokenizing: Option<Arc<(ColumnPlan, ColumnPlan)>>,
}

#[derive(Clone)]
enum Place {
    InFile(usize),
    /// One value: from a partition folder, or NULL for a column that is newer than the file.
    InPath(ArrayRef),
}

impl DataFile {
    pub fn new(
        mut located: Located,
        name: &str,
        file: Arc<dyn InputFile>,
        descriptor: Option<Descriptor>,
    ) -> Result<Self> {
        // Row filters may rest on a partition's value, so moving a protected file must not change it.
        for (column, value) in descriptor.iter().flat_map(|descriptor| &descriptor.partition) {
            match located.partition.iter().find(|(name, _)| name == column) {
                Some((_, in_path)) if in_path != value => return Err(Error::Tampered(format!("the folder of {name}"))),
                Some(_) => {}
                None => located.partition.push((column.clone(), value.clone())),
            }
        }
        let own = descriptor.as_ref().map_or_else(|| file.schema(), |descriptor| Arc::clone(&descriptor.layout.schema));
        located.partition.retain(|(column, _)| own.column_with_name(column).is_none());
        Ok(Self { located, name: name.to_owned(), file, descriptor, own, places: Vec::new(), retokenizing: None })
    }

    pub fn partition(&self) -> &Partition {
        &self.located.partition
    }

    /// The number of a split's first row. Only for formats that know their splits' rows.
    pub fn first_row(&self, split: &Split) -> u64 {
        self.file.splits()[..split.index].iter().filter_map(|earlier| earlier.rows).sum()
    }

    /// A column's statistics, if the file has them in the type that the column is read in.
    pub fn column_stats(&self, column: usize) -> Option<ColumnStats> {
        match &self.places[column] {
            _ if self.retokenizing.is_some() => None,
            Place::InFile(at)
                if plain_type(self.file.schema().field(*at).data_type())
                    == plain_type(self.own.field(*at).data_type()) =>
            {
                self.file.column_stats(*at)
            }
            Place::InFile(_) => None,
            Place::InPath(value) => {
                let bound = repeat(value, self.file.splits().len()).ok()?;
                let nulls = arrow::array::UInt64Array::from(vec![value.is_valid(0).then_some(0); bound.len()]);
                Some(ColumnStats { min: Arc::clone(&bound), max: bound, nulls: Arc::new(nulls) })
            }
        }
    }

    /// Finds each of `schema`'s columns. Any other column is an error, since it could be a sensitive one.
    fn align(&mut self, schema: &Schema, ignored: &[String]) -> Result<()> {
        let partition = &self.located.partition;
        let own: Vec<&str> = self
            .own
            .fields()
            .iter()
            .map(|field| field.name().as_str())
            .chain(partition.iter().map(|(name, _)| name.as_str()))
            .collect();
        let exact: HashMap<&str, usize> = own.iter().copied().zip(0..).collect();
        let (mut unused, mut places) = ((0..own.len()).collect::<HashSet<_>>(), Vec::new());
        for field in schema.fields() {
            let found = exact
                .get(field.name().as_str())
                .map_or_else(|| names::find(own.iter().copied(), field.name()), |&at| Ok(Some(at)))?;
            let Some(at) = found.filter(|at| unused.remove(at)) else {
                refuse!("it lacks the column {:?}", field.name())
            };
            places.push(match self.own.fields().get(at) {
                Some(found) => check_alike(found, field).map(|()| Place::InFile(at))?,
                None => {
                    let value: ArrayRef =
                        Arc::new(StringArray::from(vec![partition[at - self.own.fields().len()].1.clone()]));
                    Place::InPath(
                        cast_exactly(&value, field.data_type()).map_err(|error| error.in_column(field.name()))?,
                    )
                }
            });
        }
        let is_ignored = |name: &str| ignored.iter().any(|ignored| ignored.to_lowercase() == name.to_lowercase());
        if let Some(extra) = unused.into_iter().filter(|&at| !is_ignored(own[at])).min() {
            refuse!("it has a column {:?} that the others do not, and that no rule covers", own[extra]);
        }
        self.places = places;
        Ok(())
    }
}

/// Nested columns must have the same members in the same order, or a value could land in an unprotected one.
fn check_alike(found: &FieldRef, wanted: &FieldRef) -> Result<()> {
    if found.data_type() == wanted.data_type() {
        return Ok(());
    }
    let leaves_of = |field: &FieldRef| leaves(&Schema::new([Arc::clone(field)]));
    let (ours, theirs) = (leaves_of(wanted), leaves_of(found));
    let alike = ours.len() == theirs.len()
        && ours.iter().zip(&theirs).all(|(ours, theirs)| {
            let (a, b) = (plain_type(ours.field.data_type()), plain_type(theirs.field.data_type()));
            let kinds_meet =
                a.is_temporal() == b.is_temporal() && (a == &DataType::Boolean) == (b == &DataType::Boolean);
            ours.path[1..] == theirs.path[1..]
                && ours.repeated == theirs.repeated
                && (kinds_meet || is_text(a) || is_text(b) || b.is_null())
        });
    if alike || found.data_type().is_null() {
        return Ok(());
    }
    refuse!(
        "its column {:?} has the type {}, where {} is expected",
        found.name(),
        found.data_type(),
        wanted.data_type()
    )
}

impl Dataset {
    /// Clear rows that are no file on any disk.
    pub fn of_rows(name: &str, rows: Arc<dyn InputFile>) -> Result<Self> {
        Self::new(vec![DataFile::new(Located { path: name.into(), partition: Vec::new() }, name, rows, None)?], None)
    }

    /// A stored table's files. Their columns are the table's first ones, whatever those are called now: adding and
    /// renaming rewrite no file, and every other change rewrites all.
    pub fn of_table(files: Vec<(String, Arc<dyn InputFile>)>, layout: &Layout, state: &State) -> Result<Self> {
        let schema = Arc::clone(state.plan(layout)?.protected_schema());
        let file = |(name, file): (String, Arc<dyn InputFile>)| {
            let width = file.schema().fields().len();
            let place = |(at, field): (usize, &FieldRef)| {
                if at < width { Place::InFile(at) } else { Place::InPath(new_null_array(field.data_type(), 1)) }
            };
            let (located, places) = (
                Located { path: name.clone().into(), partition: Vec::new() },
                schema.fields().iter().enumerate().map(place).collect(),
            );
            DataFile { located, name, file, descriptor: None, own: Arc::clone(&schema), places, retokenizing: None }
        };
        Ok(Self {
            layout: layout.clone(),
            is_protected: true,
            files: files.into_iter().map(file).collect(),
            schema,
            stats: OnceLock::new(),
        })
    }

    pub(super) fn new(mut files: Vec<DataFile>, state: Option<&State>) -> Result<Self> {
        let protections =
            |file: &DataFile| file.descriptor.as_ref().map(|descriptor| sorted(&descriptor.layout.protections));
        let (first, mut ids) = (protections(&files[0]), HashSet::new());
        for file in &files {
            if protections(file) != first {
                refuse!("{} and {} are not protected in the same way", files[0].name, file.name);
            } else if file.descriptor.as_ref().is_some_and(|descriptor| !ids.insert(&descriptor.file_id)) {
                refuse!("{} is a copy of another of the files", file.name);
            }
        }
        let layout = Layout {
            schema: common_schema(&files)?,
            protections: files[0]
                .descriptor
                .iter()
                .flat_map(|descriptor| descriptor.layout.protections.clone())
                .collect(),
        };
        for file in &mut files {
            if let Some((descriptor, state)) = file.descriptor.as_ref().zip(state) {
                file.own = Arc::clone(state.plan(&descriptor.layout)?.protected_schema());
            }
        }
        Self {
            schema: Arc::clone(&layout.schema),
            layout: layout.clone(),
            is_protected: first.is_some(),
            files,
            stats: OnceLock::new(),
        }
        .under(&layout, &[], state)
    }

    /// The same files under another schema, such as a table's. They may also have the `ignored` columns.
    pub fn under(mut self, layout: &Layout, ignored: &[String], state: Option<&State>) -> Result<Self> {
        self.layout.schema = Arc::clone(&layout.schema);
        self.schema = match state.filter(|_| self.is_protected) {
            Some(_) if sorted(&self.layout.protections) != sorted(&layout.protections) => {
                refuse!("{} is not protected in the way that the table is", self.files[0].name)
            }
            Some(state) => Arc::clone(state.plan(layout)?.protected_schema()),
            None => Arc::clone(&layout.schema),
        };
        if self.is_protected {
            self.layout.protections.clone_from(&layout.protections);
        }
        for file in &mut self.files {
            file.align(&self.schema, ignored).map_err(|error| error.at(&file.name))?;
            if let Some((descriptor, state)) = file.descriptor.as_ref().zip(state) {
                let version_of = |element: &str| {
                    Some(descriptor.layout.protections.iter().find(|leaf| leaf.element == element)?.key_version)
                };
                let own = layout.with_versions(version_of);
                file.retokenizing =
                    if own == *layout { None } else { Some(Arc::new((state.plan(&own)?, state.plan(layout)?))) };
            }
        }
        Ok(self)
    }

    pub fn require_clear(&self) -> Result<()> {
        match self.is_protected {
            true => refuse!(
                "{} is already protected, and tokens are never tokenized again; `attach` queries it as it is",
                self.files[0].name
            ),
            false => Ok(()),
        }
    }

    pub fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    /// Each split, after the place of its file.
    pub fn splits(&self) -> impl Iterator<Item = (usize, &Split)> + Clone {
        self.files.iter().enumerate().flat_map(|(at, file)| file.file.splits().iter().map(move |split| (at, split)))
    }

    /// For each of `splits`. They are NULL for a file that has none, or has them in a type that is ordered otherwise.
    pub fn column_stats(&self, column: usize) -> Option<&ColumnStats> {
        let data_type = plain_type(self.schema.field(column).data_type());
        let gather = || {
            let of_file = |file: &DataFile| {
                let is_alike = |bounds: &ArrayRef| {
                    let found = plain_type(bounds.data_type());
                    found == data_type
                        || (is_text(found) && is_text(data_type))
                        || (found.is_integer() && data_type.is_integer())
                };
                let known = file.column_stats(column).filter(|stats| is_alike(&stats.min)).and_then(|stats| {
                    Some([
                        cast(&stats.min, data_type).ok()?,
                        cast(&stats.max, data_type).ok()?,
                        cast(&stats.nulls, &DataType::UInt64).ok()?,
                    ])
                });
                known.unwrap_or_else(|| {
                    [data_type, data_type, &DataType::UInt64].map(|kind| new_null_array(kind, file.file.splits().len()))
                })
            };
            let all: Vec<_> = self.files.iter().filter(|_| !data_type.is_nested()).map(of_file).collect();
            let [min, max, nulls] =
                [0, 1, 2].map(|kind| concat(&all.iter().map(|stats| &*stats[kind]).collect::<Vec<_>>()).ok());
            Some(ColumnStats { min: min?, max: max?, nulls: nulls? })
        };
        self.stats.get_or_init(|| self.schema.fields().iter().map(|_| OnceLock::new()).collect())[column]
            .get_or_init(gather)
            .as_ref()
    }

    /// For reading the splits in order. A reader can finish a usual split while an earlier one is being used.
    /// In a huge one it would only wait, holding the whole stripe or block in memory, so those get one reader.
    pub fn pace(&self) -> Pace {
        let is_huge = self.splits().any(|(_, split)| split.bytes.end.saturating_sub(split.bytes.start) > 40 << 20);
        Pace { threads: if is_huge { 1 } else { Pace::default().threads }, ahead: 16 }
    }

    pub fn file_ids(&self) -> Option<BTreeMap<String, String>> {
        let id = |file: &DataFile| {
            Some((file.located.path.to_string_lossy().into_owned(), file.descriptor.as_ref()?.file_id.clone()))
        };
        self.files.iter().map(id).collect()
    }

    /// Reads the selected columns of `schema()`, in any order. A value that does not fit exactly is an error.
    pub fn read(
        &self,
        file: usize,
        split: &Split,
        selection: &Selection,
    ) -> Result<impl Iterator<Item = Result<RecordBatch>> + Send + use<>> {
        let DataFile { name, file, own, places, retokenizing, .. } = &self.files[file];
        let places: Vec<Place> = selection.columns.iter().map(|&column| places[column].clone()).collect();
        let mut asked = BTreeMap::new();
        for (place, wanted) in places.iter().zip(selection.schema.fields()) {
            if let Place::InFile(at) = *place {
                // Text is asked for as such. Other types are converted here, where the result is checked.
                let found = own.field(at);
                let direct =
                    is_text(wanted.data_type()) && (is_text(found.data_type()) || formats::was_inferred(found));
                asked.insert(
                    at,
                    if direct { found.clone().with_data_type(wanted.data_type().clone()) } else { found.clone() },
                );
            }
        }
        let in_file = Selection {
            columns: asked.keys().copied().collect(),
            schema: Arc::new(Schema::new(asked.into_values().collect::<Vec<_>>())),
        };
        let batches = read_split(&**file, split, &in_file).map_err(|error| error.in_file(name))?;
        let (name, schema, retokenizing) = (name.clone(), Arc::clone(&selection.schema), retokenizing.clone());
        Ok(batches.map(move |batch| {
            let batch = batch.map_err(|error| error.in_file(&name))?;
            let column = |(place, field): (&Place, &FieldRef)| match place {
                Place::InFile(at) => fit(batch.column(in_file.columns.partition_point(|column| column < at)), field),
                Place::InPath(value) => fit(&repeat(value, batch.num_rows())?, field),
            };
            let columns = places
                .iter()
                .zip(schema.fields())
                .map(column)
                .collect::<Result<_>>()
                .map_err(|error| error.at(&name))?;
            let rows = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
            let batch = RecordBatch::try_new_with_options(Arc::clone(&schema), columns, &rows)
                .map_err(|error| Error::from(error).at(&name))?;
            match retokenizing.as_deref() {
                Some((own, wanted)) => Ok(conform(
                    &wanted.retokenize(own, &batch).map_err(|error| Error::from(error).at(&name))?,
                    &schema,
                )?),
                None => Ok(batch),
            }
        }))
    }
}

fn fit(values: &ArrayRef, field: &FieldRef) -> Result<ArrayRef> {
    if values.data_type() == field.data_type() {
        return Ok(Arc::clone(values));
    }
    if values.data_type().equals_datatype(field.data_type())
        || matches!(field.data_type(), DataType::Union(..))
        || (is_text(values.data_type()) && is_text(field.data_type()))
    {
        let batch = RecordBatch::try_from_iter([(field.name(), Arc::clone(values))])?;
        return Ok(Arc::clone(conform(&batch, &Arc::new(Schema::new([Arc::clone(field)])))?.column(0)));
    }
    cast_exactly(values, field.data_type()).map_err(|error| match error {
        cloakroom_tokens::Error::Unfit { .. } => Error::Invalid(format!(
            "column {:?}: a value of type {} is not exactly one of type {}",
            field.name(),
            values.data_type(),
            field.data_type()
        )),
        other => other.in_column(field.name()).into(),
    })
}

fn repeat(value: &ArrayRef, times: usize) -> Result<ArrayRef> {
    Ok(arrow::compute::take(value, &UInt32Array::from(vec![0; times]), None)?)
}

/// Without their key versions, which may differ among files.
fn sorted(protections: &[Protection]) -> Vec<Protection> {
    let mut protections: Vec<_> =
        protections.iter().map(|leaf| Protection { key_version: 0, ..leaf.clone() }).collect();
    protections.sort_by(|a, b| a.path.cmp(&b.path));
    protections
}

/// The first file's columns, then its partition columns. Those are numbers where that loses nothing.
fn common_schema(files: &[DataFile]) -> Result<SchemaRef> {
    let mut fields: Vec<Field> = files[0].own.fields().iter().map(|field| field.as_ref().clone()).collect();
    let mut names = HashSet::new();
    if let Some(twin) = fields.iter().find(|field| !names.insert(field.name())) {
        refuse!("{}: two columns are named {:?}", files[0].name, twin.name());
    }
    for file in files.iter().filter(|file| file.own != files[0].own) {
        for field in &mut fields {
            if let Some((_, other)) = file.own.column_with_name(field.name()) {
                let nullable = field.is_nullable() || other.is_nullable();
                *field =
                    if field.data_type().is_null() { other.clone() } else { field.clone() }.with_nullable(nullable);
            }
        }
    }
    for (name, _) in files[0].partition() {
        let mut values = files
            .iter()
            .flat_map(DataFile::partition)
            .filter(|(column, _)| column == name)
            .filter_map(|(_, value)| value.as_ref());
        let whole = values.all(|value| value.parse::<i64>().is_ok_and(|number| number.to_string() == *value));
        fields.push(Field::new(name, if whole { DataType::Int64 } else { DataType::Utf8 }, true));
    }
    if fields.is_empty() {
        refuse!("{}: it has no columns", files[0].name);
    }
    Ok(Arc::new(Schema::new(fields)))
}

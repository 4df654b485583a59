//! The catalog's tables, with only what the caller may select.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field, Schema};
use datafusion::catalog::TableProvider;
use datafusion::datasource::MemTable;
use serde_json::{Map, Value, json};

use super::types::{TYPES, postgres_type, precision_and_scale, spell};
use crate::Result;
use crate::caller::Caller;
use crate::catalog::{Storage, Table};
use crate::sql::engine::{CATALOG, SCHEMA};
use crate::sql::source::shown_schema;

const PUBLIC: i64 = 2200;
const PG_CATALOG: i64 = 11;
const OWNER: i64 = 10;
/// Where the ids of users' objects start.
const FIRST_ID: i64 = 16384;

/// Each table's columns. `name=value` has that value unless a row gives another, `name#` is a number, and `name` is text.
const COLUMNS: [(&str, &str); 13] = [
    ("pg_namespace", "oid# nspname nspowner=10 nspacl"),
    (
        "pg_class",
        "oid# relname relnamespace=2200 relkind reltype=0 reloftype=0 relowner=10 relam=0 reltablespace=0 reltoastrelid=0 \
         relpages=0 reltuples=-1 relhasindex=false relisshared=false relpersistence=\"p\" relnatts# relchecks=0 \
         relhasrules=false relhastriggers=false relhassubclass=false relrowsecurity=false relforcerowsecurity=false \
         relispopulated=true relreplident=\"d\" relispartition=false relacl reloptions relpartbound",
    ),
    (
        "pg_attribute",
        "attrelid# attname atttypid# attnum# atttypmod# attlen=-1 attndims=0 attstattarget=-1 attstorage=\"x\" \
         attcompression=\"\" attnotnull=false atthasdef=false attidentity=\"\" attgenerated=\"\" attisdropped=false \
         attislocal=true attinhcount=0 attcollation=0 attacl attoptions attfdwoptions",
    ),
    (
        "pg_type",
        "oid# typname typnamespace=11 typowner=10 typlen=-1 typtype=\"b\" typcategory typdelim=\",\" typrelid=0 typelem=0 \
         typarray=0 typinput typnotnull=false typbasetype=0 typtypmod=-1 typndims=0 typcollation=0 typdefault",
    ),
    (
        "pg_database",
        "oid=1 datname datdba=10 encoding=6 datcollate=\"C\" datctype=\"C\" datlocprovider=\"c\" daticulocale datlocale \
         daticurules datistemplate=false datallowconn=true datconnlimit=-1 dattablespace=0 datacl",
    ),
    (
        "pg_roles",
        "oid=10 rolname rolsuper=false rolinherit=true rolcreaterole=false rolcreatedb=false rolcanlogin=true \
         rolconnlimit=-1 rolvaliduntil rolreplication=false rolbypassrls=false",
    ),
    (
        "pg_tables",
        "schemaname tablename tableowner tablespace hasindexes=false hasrules=false hastriggers=false rowsecurity=false",
    ),
    ("pg_tablespace", "oid=0 spcname spcowner=10"),
    ("pg_views", "schemaname viewname viewowner definition"),
    ("information_schema.schemata", "catalog_name schema_name schema_owner"),
    ("information_schema.tables", "table_catalog table_schema table_name table_type"),
    ("information_schema.views", "table_catalog table_schema table_name view_definition"),
    (
        "information_schema.columns",
        "table_catalog table_schema table_name column_name ordinal_position# column_default is_nullable=\"YES\" data_type \
         character_maximum_length# numeric_precision# numeric_scale# datetime_precision# udt_name",
    ),
];

/// What Cloakroom has none of.
const ALWAYS_EMPTY: &str = "\
    pg_am pg_attrdef pg_auth_members pg_collation pg_constraint pg_depend pg_description pg_enum pg_extension \
    pg_foreign_server pg_foreign_table pg_index pg_indexes pg_inherits pg_matviews pg_opclass pg_partitioned_table pg_policy \
    pg_proc pg_publication pg_publication_namespace pg_publication_rel pg_range pg_rewrite pg_sequence pg_sequences \
    pg_shdescription pg_statistic_ext pg_trigger information_schema.constraint_column_usage \
    information_schema.key_column_usage information_schema.referential_constraints information_schema.routines \
    information_schema.table_constraints";

pub fn exists(name: &str) -> bool {
    COLUMNS.iter().any(|(table, _)| *table == name)
}

pub fn is_always_empty(name: &str) -> bool {
    ALWAYS_EMPTY.split_whitespace().any(|empty| empty == name)
}

/// Each table that the caller may select, with its columns as they see them.
pub fn visible_tables(caller: &Arc<Caller>) -> Result<Vec<(Arc<Table>, Schema)>> {
    let listed = caller.state.tables.values().filter(|table| caller.lists(table));
    listed.map(|table| Ok((Arc::clone(table), listed_columns(caller, table)?))).collect()
}

/// A view that this caller cannot use has no columns, and does not spoil the list.
fn listed_columns(caller: &Arc<Caller>, table: &Table) -> Result<Schema> {
    shown_schema(caller, &table.name)
        .or_else(|error| if table.definition.is_some() { Ok(Schema::empty()) } else { Err(error) })
}

pub struct Catalog<'a> {
    caller: &'a Arc<Caller>,
    /// By id, which comes from the table's own, so that it is the same in a client's next query.
    tables: BTreeMap<i64, &'a Table>,
}

impl<'a> Catalog<'a> {
    pub fn new(caller: &'a Arc<Caller>) -> Self {
        let mut tables = BTreeMap::new();
        for table in caller.state.tables.values().filter(|table| caller.lists(table)) {
            let wanted =
                FIRST_ID + table.id.get(..7).and_then(|digits| i64::from_str_radix(digits, 16).ok()).unwrap_or(0);
            tables.insert((wanted..).find(|id| !tables.contains_key(id)).unwrap_or(wanted), &**table);
        }
        Self { caller, tables }
    }

    pub fn id_of(&self, name: &str) -> Option<i64> {
        let name = name.strip_prefix("public.").unwrap_or(name).trim_matches('"').to_lowercase();
        self.tables.iter().find(|(_, table)| table.name == name).map(|(id, _)| *id)
    }

    pub fn table(&self, name: &str) -> Option<Result<Arc<dyn TableProvider>>> {
        let (_, columns) = COLUMNS.iter().find(|(table, _)| *table == name)?;
        Some(self.rows(name).and_then(|rows| build(columns, rows)))
    }

    fn rows(&self, name: &str) -> Result<Vec<Value>> {
        let each_table =
            |row: &dyn Fn(i64, &Table) -> Value| self.tables.iter().map(|(id, table)| row(*id, table)).collect();
        let schemas = [(PG_CATALOG, "pg_catalog"), (PUBLIC, SCHEMA), (13000, "information_schema")];
        Ok(match name {
            "pg_namespace" => schemas.map(|(id, name)| json!({"oid": id, "nspname": name})).into(),
            "information_schema.schemata" => schemas.map(|(_, name)| json!({"catalog_name": CATALOG, "schema_name": name})).into(),
            "pg_tablespace" => vec![json!({"spcname": "pg_default"})],
            "pg_database" => vec![json!({"datname": CATALOG})],
            "pg_roles" => vec![json!({"oid": OWNER, "rolname": self.caller.name})],
            "pg_class" => each_table(&|id, table| json!({"oid": id, "relname": table.name, "relkind": if table.definition.is_none() { "r" } else if is_view(table) { "v" } else { "m" }})),
            "pg_tables" => self.tables.values().filter(|table| !is_view(table)).map(|table| json!({"schemaname": SCHEMA, "tablename": table.name, "tableowner": CATALOG})).collect(),
            "information_schema.tables" => each_table(&|_, table| {
                json!({"table_catalog": CATALOG, "table_schema": SCHEMA, "table_name": table.name, "table_type": if is_view(table) { "VIEW" } else { "BASE TABLE" }})
            }),
            "pg_views" | "information_schema.views" => self.tables.values().filter(|table| is_view(table)).map(|view| {
                json!({"schemaname": SCHEMA, "viewname": view.name, "table_catalog": CATALOG, "table_schema": SCHEMA, "table_name": view.name})
            }).collect(),
            "pg_type" => TYPES.iter().flat_map(|(plain, array, _)| [
                json!({"oid": plain.oid(), "typname": plain.name(), "typarray": array.oid(), "typcategory": "U"}),
                json!({"oid": array.oid(), "typname": array.name(), "typelem": plain.oid(), "typcategory": "A", "typinput": "array_in"}),
            ]).collect(),
            "pg_attribute" | "information_schema.columns" => self.columns()?,
            _ => Vec::new(),
        })
    }

    /// With the members of both tables that list columns. Hidden columns leave no gap in the numbers.
    fn columns(&self) -> Result<Vec<Value>> {
        let mut rows = Vec::new();
        for (id, table) in &self.tables {
            for (field, number) in listed_columns(self.caller, table)?.fields().iter().zip(1..) {
                let (kind, modifier) = postgres_type(field.data_type());
                let (precision, scale) = precision_and_scale(modifier.into()).unzip();
                let data_type =
                    spell(kind.oid().into(), -1).map(|name| if name.ends_with("[]") { "ARRAY".into() } else { name });
                rows.push(json!({
                    "attrelid": id, "attname": field.name(), "attnum": number, "atttypid": kind.oid(), "atttypmod": modifier,
                    "table_catalog": CATALOG, "table_schema": SCHEMA, "table_name": table.name, "column_name": field.name(),
                    "ordinal_position": number, "data_type": data_type, "udt_name": kind.name(),
                    "numeric_precision": precision, "numeric_scale": scale,
                }));
            }
        }
        Ok(rows)
    }
}

fn is_view(table: &Table) -> bool {
    matches!(table.storage, Storage::View)
}

fn build(columns: &str, mut rows: Vec<Value>) -> Result<Arc<dyn TableProvider>> {
    let (mut fields, mut defaults) = (Vec::new(), Map::new());
    for column in columns.split_whitespace() {
        let (name, default) = column.split_once('=').unwrap_or((column, "null"));
        let default: Value = serde_json::from_str(default)?;
        let data_type = match () {
            _ if default.is_boolean() => DataType::Boolean,
            _ if default.is_number() || name.ends_with('#') => DataType::Int64,
            _ => DataType::Utf8,
        };
        fields.push(Field::new(name.trim_end_matches('#'), data_type, true));
        defaults.extend((!default.is_null()).then(|| (name.to_owned(), default)));
    }
    for row in rows.iter_mut().filter_map(Value::as_object_mut) {
        defaults.iter().for_each(|(name, default)| _ = row.entry(name).or_insert_with(|| default.clone()));
    }
    let schema = Arc::new(Schema::new(fields));
    let mut decoder =
        arrow::json::ReaderBuilder::new(Arc::clone(&schema)).with_batch_size(rows.len().max(1)).build_decoder()?;
    decoder.serialize(&rows)?;
    let batch = decoder.flush()?.unwrap_or_else(|| RecordBatch::new_empty(Arc::clone(&schema)));
    Ok(Arc::new(MemTable::try_new(schema, vec![vec![batch]]).map_err(std::io::Error::other)?))
}

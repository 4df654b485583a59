//! `_acl` and `_expires` as columns.

use std::convert::Infallible;
use std::ops::ControlFlow;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, ListBuilder, StringBuilder, TimestampMicrosecondArray};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, Field, TimeUnit, TimestampMicrosecondType};
use datafusion::sql::sqlparser::ast::*;

use crate::error::refuse;
use crate::tables::RowRules;
use crate::{Error, Result};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SystemColumn {
    Acl,
    Expires,
}

impl SystemColumn {
    pub const ALL: [Self; 2] = [Self::Acl, Self::Expires];

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|column| column.name().eq_ignore_ascii_case(name))
    }

    pub fn name(self) -> &'static str {
        if self == Self::Acl { "_acl" } else { "_expires" }
    }

    pub fn field(self) -> Field {
        let data_type = if self == Self::Acl {
            DataType::new_list(DataType::Utf8, true)
        } else {
            DataType::Timestamp(TimeUnit::Microsecond, Some("+00:00".into()))
        };
        Field::new(self.name(), data_type, true)
    }

    pub fn read(self, rows: &[RowRules]) -> ArrayRef {
        if self == Self::Expires {
            return Arc::new(
                rows.iter().map(|row| row.expires).collect::<TimestampMicrosecondArray>().with_timezone_utc(),
            );
        }
        let mut lists = ListBuilder::new(StringBuilder::new());
        lists.extend(rows.iter().map(|row| row.acl.as_ref().map(|acl| acl.iter().map(Some))));
        Arc::new(lists.finish())
    }

    /// Sets it in each of `rows` from the value at the same place.
    pub fn write<'a>(self, values: &ArrayRef, rows: impl Iterator<Item = &'a mut RowRules>) -> Result<()> {
        let expected = if self == Self::Acl { "a list of roles" } else { "a date or a time" };
        let is_fit = values.data_type().is_null()
            || if self == Self::Acl { values.data_type().is_nested() } else { !values.data_type().is_numeric() };
        let values =
            cast_with_options(values, self.field().data_type(), &CastOptions { safe: false, ..Default::default() })
                .ok()
                .filter(|_| is_fit);
        let values = values.ok_or_else(|| Error::Invalid(format!("{} takes {expected}, or NULL", self.name())))?;
        for (at, row) in rows.enumerate() {
            match self {
                Self::Expires => {
                    row.expires =
                        values.is_valid(at).then(|| values.as_primitive::<TimestampMicrosecondType>().value(at))
                }
                Self::Acl if values.is_null(at) => row.acl = None,
                Self::Acl => match values
                    .as_list::<i32>()
                    .value(at)
                    .as_string::<i32>()
                    .iter()
                    .map(|role| role.map(str::to_lowercase))
                    .collect()
                {
                    Some(roles) => row.acl = Some(roles),
                    None => refuse!("an _acl cannot have NULL as a role"),
                },
            }
        }
        Ok(())
    }
}

/// Keeps the system columns of the tables that have them out of `*`.
pub fn exclude_from_stars(query: &mut Query, has_them: impl Fn(&str) -> bool) {
    struct Stars<F>(F);
    impl<F: Fn(&str) -> bool> VisitorMut for Stars<F> {
        type Break = Infallible;

        fn pre_visit_select(&mut self, select: &mut Select) -> ControlFlow<Infallible> {
            let last = |name: &ObjectName| Some(name.0.last()?.as_ident()?.clone());
            let shown_name = |table: &TableFactor| match table {
                TableFactor::Table { name, alias, .. } => last(name)
                    .filter(|name| self.0(&name.value.to_lowercase()))
                    .map(|name| alias.as_ref().map_or(name, |alias| alias.name.clone())),
                _ => None,
            };
            let tables = select
                .from
                .iter()
                .flat_map(|from| std::iter::once(&from.relation).chain(from.joins.iter().map(|join| &join.relation)));
            let keyed: Vec<Ident> = tables.filter_map(shown_name).collect();
            for item in &mut select.projection {
                let options = match item {
                    SelectItem::Wildcard(options) if !keyed.is_empty() => options,
                    SelectItem::QualifiedWildcard(SelectItemQualifiedWildcardKind::ObjectName(name), options)
                        if last(name).is_some_and(|name| keyed.iter().any(|table| table.value == name.value)) =>
                    {
                        options
                    }
                    _ => continue,
                };
                let mut excluded = match options.opt_exclude.take() {
                    Some(ExcludeSelectItem::Single(name)) => vec![name],
                    Some(ExcludeSelectItem::Multiple(names)) => names,
                    None => Vec::new(),
                };
                excluded.extend(SystemColumn::ALL.map(|column| ObjectName::from(vec![Ident::new(column.name())])));
                options.opt_exclude = Some(ExcludeSelectItem::Multiple(excluded));
            }
            ControlFlow::Continue(())
        }
    }
    let ControlFlow::Continue(()) = VisitMut::visit(query, &mut Stars(has_them));
}

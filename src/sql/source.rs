//! What a name in FROM stands for: a table as the caller sees it, or a view and all that is below it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use arrow::datatypes::Schema;
use cloakroom_policies::TableAccess;
use cloakroom_tokens::Mask;
use datafusion::catalog::TableProvider;

use super::Part;
use super::query::{QueryOptions, Resolved};
use super::scan::view_barrier::ViewBarrier;
use super::text::spelling::Spellings;
use super::text::statement::{Query, tokenize};
use super::view::TableView;
use crate::caller::Caller;
use crate::catalog::{Storage, Table};
use crate::error::refuse;
use crate::{Error, Fault, Result};

const DEEPEST_VIEWS: usize = 16;
const MOST_VIEWS: usize = 1000;

pub enum Source {
    Table(TableView),
    View(Arc<Table>, Box<Resolved>),
}

/// The way from a statement down to one of the queries in it.
#[derive(Clone, Default)]
pub struct Way {
    /// Of the views on it, the innermost last.
    pub owners: Vec<Arc<Caller>>,
    /// How often the statement has used a view. Each level can multiply that.
    uses: Arc<AtomicUsize>,
}

impl Way {
    /// Into a view of this owner's.
    pub fn through_view(&self, owner: Arc<Caller>) -> Result<Self> {
        let way = Self { owners: [&self.owners[..], &[owner]].concat(), ..self.clone() };
        way.count_use().map(|()| way)
    }

    pub fn count_use(&self) -> Result<()> {
        if self.uses.fetch_add(1, Ordering::Relaxed) >= 2 * MOST_VIEWS || self.owners.len() > DEEPEST_VIEWS {
            refuse!("views are nested at most {DEEPEST_VIEWS} deep, and a statement uses them at most 1,000 times");
        }
        Ok(())
    }
}

/// A table, and how the caller and each owner see it. The last of them needs SELECT; for the others it is enough that
/// nothing denies it.
pub fn reach(caller: &Caller, owners: &[Arc<Caller>], name: &str) -> Result<(Arc<Table>, Vec<TableAccess<Mask>>)> {
    let Some((innermost, outer)) = owners.split_last() else {
        return caller.table(name).map(|(table, access)| (table, vec![access]));
    };
    let (table, last) = innermost.table(name)?;
    let readers = std::iter::once(caller).chain(outer.iter().map(|owner| &**owner));
    let accesses =
        readers.map(|reader| reader.access.through_view(&table.facts())).chain([Some(last)]).collect::<Option<_>>();
    Ok((Arc::clone(&table), accesses.ok_or_else(|| caller.no_table(name))?))
}

/// The columns of a table or a view, as the caller sees them.
pub fn shown_schema(caller: &Arc<Caller>, name: &str) -> Result<Schema> {
    match Source::new(caller, &Way::default(), name)? {
        Source::Table(table) => table.shown_schema(),
        Source::View(view, resolved) => {
            ViewBarrier::new(&view, &resolved, &Spellings::new([&*view.layout.schema].into_iter(), &[]))?.shown_schema()
        }
    }
}

impl Source {
    pub fn new(caller: &Arc<Caller>, way: &Way, name: &str) -> Result<Self> {
        let (table, _) = reach(caller, &way.owners, name)?;
        let (Storage::View, Some(definition)) = (&table.storage, &table.definition) else {
            return TableView::through(caller, &way.owners, name).map(Self::Table);
        };
        let resolve = || {
            let way = way.through_view(caller.acting_for(table.owner.as_deref())?)?;
            Resolved::on_way(
                &Query::new(tokenize(&definition.sql)?)?,
                Arc::clone(caller),
                &QueryOptions::default(),
                way,
            )
        };
        Ok(Self::View(
            Arc::clone(&table),
            Box::new(resolve().map_err(|error| explain_view(&table, caller, error))?.limited_to(definition)),
        ))
    }

    pub fn table(&self) -> &Arc<Table> {
        match self {
            Self::Table(TableView { table, .. }) | Self::View(table, _) => table,
        }
    }

    /// With those below its views.
    pub fn tables(&self) -> Vec<&TableView> {
        match self {
            Self::Table(table) => vec![table],
            Self::View(_, resolved) => resolved.tables(),
        }
    }

    /// For settling the case of names.
    pub fn names(&self) -> Schema {
        if let Self::Table(table) = self { table.stored_schema() } else { Schema::clone(&self.table().layout.schema) }
    }

    pub fn provider(
        &self,
        caller: &Arc<Caller>,
        spellings: &Spellings,
        part: Option<&Part>,
    ) -> datafusion::common::Result<Arc<dyn TableProvider>> {
        match self {
            Self::Table(table) => table.provider(caller, spellings, part),
            Self::View(view, resolved) => Ok(Arc::new(ViewBarrier::new(view, resolved, spellings)?)),
        }
    }
}

/// An error from inside a view names its tables and columns, which are for its owner and for administrators.
pub fn explain_view(view: &Table, caller: &Caller, error: Error) -> Error {
    let message = error.to_string();
    let is_harmless =
        ["you see tokens of", "you see masks of", "views are nested"].iter().any(|start| message.contains(start));
    if is_harmless
        || caller.access.is_administrator()
        || view.owner.as_ref() == Some(&caller.name)
        || !matches!(error.fault(), Fault::Invalid | Fault::Denied)
    {
        return error.at(format!("the view {}", view.name));
    }
    Error::Denied(format!(
        "the view {} needs a table, a column or a privilege that {} or its owner lacks",
        view.name, caller.name
    ))
}

use std::collections::{BTreeMap, BTreeSet};

use crate::{Effect, Grant, Policy, Privilege, Scope};

/// What one user may do. Nothing is allowed unless it is granted, and a denial beats any grant.
pub struct Access<M> {
    /// Whoever holds the root key. They see every row, as tokens, and may reveal on request.
    operator: bool,
    now: i64,
    /// To the user and their roles, expired ones included.
    grants: Vec<Grant<M>>,
    /// For each grantee of a REVEAL, itself and the roles that it holds.
    circles: BTreeMap<String, BTreeSet<String>>,
}

/// What a decision needs to know of a table.
pub struct TableFacts<'a> {
    pub name: &'a str,
    pub protected: Vec<Protected<'a>>,
}

pub struct Protected<'a> {
    pub path: &'a [String],
    pub element: &'a str,
}

/// Proof that a policy decision allowed a table to be read, and how.
#[derive(Debug)]
#[non_exhaustive]
pub struct TableAccess<M> {
    pub rows: Rows,
    /// Columns that do not exist for this user.
    pub hidden: BTreeSet<String>,
    /// One for each of `TableFacts::protected`.
    pub columns: Vec<ColumnAccess<M>>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct ColumnAccess<M> {
    pub view: View<M>,
    pub lookup: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub enum View<M> {
    Token,
    /// Clear, or masked. On the user's rows that are not among `rows`, the column is NULL.
    Revealed {
        mask: Option<M>,
        rows: Rows,
        proof: MayReveal,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Rows {
    All,
    /// Those that pass any of these filters.
    Matching(BTreeSet<String>),
}

/// Proof that a policy decision allowed tokens to be reversed. Only this crate can make one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MayReveal(());

/// Proof that a policy decision allowed tokens to be made.
#[derive(Clone, Debug)]
pub struct MayTokenize(());

impl<M: Clone + Ord> Access<M> {
    pub fn operator() -> Self {
        Self { operator: true, now: 0, grants: Vec::new(), circles: BTreeMap::new() }
    }

    pub(crate) fn of_user(policy: &Policy<M>, user: &str, now: i64) -> Self {
        let grants: Vec<Grant<M>> =
            policy.held_by(user).into_iter().flat_map(|name| policy.grants_to(name)).cloned().collect();
        let revealers: BTreeSet<&String> = grants
            .iter()
            .filter(|grant| grant.key.privilege == Privilege::Reveal)
            .map(|grant| &grant.key.grantee)
            .collect();
        let circle = |name: &String| (name.clone(), policy.held_by(name).into_iter().map(str::to_owned).collect());
        Self { operator: false, now, circles: revealers.into_iter().map(circle).collect(), grants }
    }

    /// `None` if the user may not select from the table.
    pub fn table(&self, table: &TableFacts) -> Option<TableAccess<M>> {
        let whole =
            |scope: &Scope| matches!(scope, Scope::Table { name, path } if name == table.name && path.is_empty());
        if !self.allows(Privilege::Select, whole) {
            return None;
        }
        let rows = if self.operator { Rows::All } else { self.rows(table.name, |_| true)? };
        let column = |column: &Protected| ColumnAccess {
            view: self.view(table.name, column, &rows),
            lookup: self.allows(Privilege::Lookup, |scope| covers(scope, table.name, column)),
        };
        Some(TableAccess {
            hidden: self.hidden_columns(table.name),
            columns: table.protected.iter().map(column).collect(),
            rows,
        })
    }

    pub fn hidden_columns(&self, table: &str) -> BTreeSet<String> {
        let hidden = self.live(Effect::Deny, Privilege::Select).filter_map(|denial| match &denial.key.scope {
            Scope::Table { name, path } if name == table => path.first().cloned(),
            _ => None,
        });
        hidden.collect()
    }

    pub fn tokenize(&self, element: &str) -> Option<MayTokenize> {
        self.allows(Privilege::Tokenize, |scope| is_element(scope, element)).then_some(MayTokenize(()))
    }

    /// Reversing any token of an element gets round every limit on its columns. So it takes a clear REVEAL on
    /// the whole element that no row filter limits, and no denial on any column of `tables`.
    pub fn detokenize(&self, element: &str, tables: &[TableFacts]) -> Option<MayReveal> {
        let uses = || {
            tables.iter().flat_map(|table| {
                table.protected.iter().filter(|column| column.element == element).map(|column| (table.name, column))
            })
        };
        let denies =
            |scope: &Scope| is_element(scope, element) || uses().any(|(table, column)| covers(scope, table, column));
        let unlimited = |grant: &Grant<M>| {
            let rows = |table| self.rows_of_grantee(grant, table).or_else(|| self.rows(table, |_| true));
            grant.mask.is_none()
                && is_element(&grant.key.scope, element)
                && uses().all(|(table, _)| rows(table).is_none_or(|rows| rows == Rows::All))
        };
        let allowed =
            !self.denies(Privilege::Reveal, denies) && self.live(Effect::Grant, Privilege::Reveal).any(unlimited);
        (self.operator || allowed).then_some(MayReveal(()))
    }

    /// Proof for the work on files that takes the root key.
    pub fn operate(&self) -> Option<MayReveal> {
        self.operator.then_some(MayReveal(()))
    }

    /// An administrator may change the policy. That alone reveals nothing.
    pub fn is_administrator(&self) -> bool {
        self.allows(Privilege::Admin, |scope| *scope == Scope::Everything)
    }

    pub fn may_create(&self) -> bool {
        self.is_administrator() || self.allows(Privilege::Create, |scope| *scope == Scope::Everything)
    }

    /// For INSERT, UPDATE and DELETE.
    pub fn may_write(&self, privilege: Privilege, table: &str) -> bool {
        self.allows(privilege, |scope| scope.is_in_table(table))
    }

    pub fn administers(&self, element: &str) -> bool {
        self.allows(Privilege::Admin, |scope| *scope == Scope::Everything || is_element(scope, element))
    }

    /// The grants that are in force.
    pub fn grants(&self) -> impl Iterator<Item = &Grant<M>> {
        self.grants.iter().filter(|grant| grant.key.effect == Effect::Grant && self.is_live(grant))
    }

    /// Clear beats a mask, and a mask beats the token. Only the best view counts, on the rows that it covers.
    fn view(&self, table: &str, column: &Protected, user_rows: &Rows) -> View<M> {
        let applies = |scope: &Scope| covers(scope, table, column);
        if self.denies(Privilege::Reveal, applies) {
            return View::Token;
        }
        let grants = self.live(Effect::Grant, Privilege::Reveal).filter(|grant| applies(&grant.key.scope));
        let offers = grants.map(|grant| (&grant.mask, self.rows_of_grantee(grant, table).unwrap_or(Rows::All)));
        let offers: Vec<_> = offers.filter(|(_, rows)| *rows != Rows::none()).collect();
        let Some(best) = offers.iter().map(|(mask, _)| *mask).max_by_key(|mask| (mask.is_none(), *mask)) else {
            return View::Token;
        };
        let rows =
            offers.iter().filter(|(mask, _)| *mask == best).fold(Rows::none(), |all, (_, rows)| all.or(rows.clone()));
        View::Revealed {
            mask: best.clone(),
            rows: if rows == *user_rows { Rows::All } else { rows },
            proof: MayReveal(()),
        }
    }

    fn rows_of_grantee(&self, grant: &Grant<M>, table: &str) -> Option<Rows> {
        self.rows(table, |grantee| self.circles.get(&grant.key.grantee).is_some_and(|circle| circle.contains(grantee)))
    }

    /// The rows that some grantees can select; `None` if they have no SELECT on the table. An expired one
    /// gives no rows but still counts, or its end would widen their REVEAL to all of the user's rows.
    fn rows(&self, table: &str, among: impl Fn(&str) -> bool) -> Option<Rows> {
        let selects = |grant: &&Grant<M>| {
            (grant.key.effect, grant.key.privilege) == (Effect::Grant, Privilege::Select)
                && grant.key.scope.is_in_table(table)
                && among(&grant.key.grantee)
        };
        let rows = |grant: &Grant<M>| match &grant.key.row_filter {
            _ if !self.is_live(grant) => Rows::none(),
            Some(filter) => Rows::Matching([filter.clone()].into()),
            None => Rows::All,
        };
        self.grants.iter().filter(selects).map(rows).reduce(Rows::or)
    }

    fn allows(&self, privilege: Privilege, applies: impl Fn(&Scope) -> bool) -> bool {
        self.operator
            || (!self.denies(privilege, &applies)
                && self.live(Effect::Grant, privilege).any(|grant| applies(&grant.key.scope)))
    }

    fn denies(&self, privilege: Privilege, applies: impl Fn(&Scope) -> bool) -> bool {
        self.live(Effect::Deny, privilege).any(|denial| applies(&denial.key.scope))
    }

    fn live(&self, effect: Effect, privilege: Privilege) -> impl Iterator<Item = &Grant<M>> {
        self.grants
            .iter()
            .filter(move |grant| grant.key.effect == effect && grant.key.privilege == privilege && self.is_live(grant))
    }

    fn is_live(&self, grant: &Grant<M>) -> bool {
        grant.until.is_none_or(|until| self.now < until)
    }
}

impl Rows {
    fn none() -> Self {
        Self::Matching(BTreeSet::new())
    }

    fn or(self, other: Self) -> Self {
        match (self, other) {
            (Self::Matching(mut ours), Self::Matching(theirs)) => {
                ours.extend(theirs);
                Self::Matching(ours)
            }
            _ => Self::All,
        }
    }
}

fn is_element(scope: &Scope, element: &str) -> bool {
    matches!(scope, Scope::Element(name) if name == element)
}

fn covers(scope: &Scope, table: &str, column: &Protected) -> bool {
    is_element(scope, column.element)
        || matches!(scope, Scope::Table { name, path } if name == table && column.path.starts_with(path))
}

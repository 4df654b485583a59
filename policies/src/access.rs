use std::collections::{BTreeMap, BTreeSet};

use std::sync::Arc;

use crate::xacml::{ACTIONS, Document, Request};
use crate::{Effect, Grant, Policy, Principal, Privilege, Scope};

/// What one user may do. Nothing is allowed unless it is granted, and a denial beats any grant.
pub struct Access<M> {
    /// Whoever holds the root key. They see every row, as tokens, and may reveal on request.
    operator: bool,
    now: i64,
    /// To the user and their roles, expired ones included.
    grants: Vec<Grant<M>>,
    /// For each grantee of a REVEAL, itself and the roles that it holds.
    circles: BTreeMap<String, BTreeSet<String>>,
    user: String,
    /// The user and their roles.
    names: BTreeSet<String>,
    xacml: Vec<Arc<Document>>,
    subject: Request,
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
        let (grants, circles, user, names, xacml, subject) = Default::default();
        Self { operator: true, now: 0, grants, circles, user, names, xacml, subject }
    }

    pub(crate) fn of_user(policy: &Policy<M>, user: &Principal, now: i64) -> Self {
        let circle = |name: &String| policy.held_by(name).into_iter().map(str::to_owned).collect::<BTreeSet<_>>();
        let names = circle(&user.name);
        let mut grants: Vec<Grant<M>> = names.iter().flat_map(|name| policy.grants_to(name)).cloned().collect();
        let makes_administrator =
            |grant: &Grant<M>| (grant.key.effect, grant.key.privilege) == (Effect::Grant, Privilege::Admin);
        let in_trust = std::cell::LazyCell::new(|| policy.held_in_trust(&user.name));
        grants.retain(|grant| !makes_administrator(grant) || in_trust.contains(grant.key.grantee.as_str()));
        let revealers: BTreeSet<&String> = grants
            .iter()
            .filter(|grant| grant.key.privilege == Privilege::Reveal)
            .map(|grant| &grant.key.grantee)
            .collect();
        let circles = revealers.into_iter().map(|name| (name.clone(), circle(name))).collect();
        let xacml: Vec<_> = policy.xacml.values().cloned().collect();
        let subject = if xacml.is_empty() { Request::default() } else { Request::by(user, names.iter(), now) };
        Self { operator: false, now, circles, grants, user: user.name.clone(), names, xacml, subject }
    }

    /// `None` if the user may not select from the table.
    pub fn table(&self, table: &TableFacts) -> Option<TableAccess<M>> {
        self.may(Privilege::Select, table.name, false).then(|| self.through_view(table)).flatten()
    }

    /// How the user sees a table that someone else's view gives them. Their own row filters and denials still hold.
    pub fn through_view(&self, table: &TableFacts) -> Option<TableAccess<M>> {
        if !self.may(Privilege::Select, table.name, true) {
            return None;
        }
        let has_own_rows = !self.operator && self.may(Privilege::Select, table.name, false);
        let rows = if has_own_rows { self.rows(table.name, |_| true)? } else { Rows::All };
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

    /// Whether the user may create a table or a view of this name.
    pub fn may_create(&self, table: &str) -> bool {
        self.may(Privilege::Create, table, self.is_administrator())
    }

    /// For the privileges on a whole table. One that is `implied` needs no grant, but can still be denied.
    pub fn may(&self, privilege: Privilege, table: &str, implied: bool) -> bool {
        let whole = |scope: &Scope| {
            *scope == Scope::Everything
                || matches!(scope, Scope::Table { name, path } if name == table && path.is_empty())
        };
        let verdict = self.verdict(privilege, table);
        let is_granted =
            || implied || verdict.is_some() || self.live(Effect::Grant, privilege).any(|grant| whole(&grant.key.scope));
        self.operator || (verdict != Some(Effect::Deny) && !self.denies(privilege, whole) && is_granted())
    }

    /// Whether the user is, or holds, one of these.
    pub fn holds_any(&self, names: &[String]) -> bool {
        self.operator || names.iter().any(|name| self.names.contains(name))
    }

    /// What each XACML policy that applies comes to, by its id.
    pub fn verdicts(&self, privilege: Privilege, table: &str) -> Vec<(&str, Effect)> {
        let action = ACTIONS.iter().find(|(known, _)| *known == privilege).filter(|_| !self.xacml.is_empty());
        let Some(request) = action.map(|(_, action)| self.subject.about(table, action)) else { return Vec::new() };
        self.xacml
            .iter()
            .filter_map(|document| Some((document.id.as_str(), document.decide(&request).effect()?)))
            .collect()
    }

    /// The denials that are in force.
    pub fn denials(&self) -> impl Iterator<Item = &Grant<M>> {
        self.grants.iter().filter(|grant| grant.key.effect == Effect::Deny && self.is_live(grant))
    }

    pub fn administers(&self, element: &str) -> bool {
        self.allows(Privilege::Admin, |scope| *scope == Scope::Everything || is_element(scope, element))
    }

    /// For the privileges on a resource or a queue. One that is `implied` needs no grant, but can still be denied.
    pub fn holds(&self, privilege: Privilege, on: &Scope, implied: bool) -> bool {
        self.allows(privilege, |scope| scope == on) || (implied && !self.denies(privilege, |scope| scope == on))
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
        let is_permitted = among(&self.user) && self.verdict(Privilege::Select, table) == Some(Effect::Grant);
        self.grants.iter().filter(selects).map(rows).chain(is_permitted.then_some(Rows::All)).reduce(Rows::or)
    }

    fn verdict(&self, privilege: Privilege, table: &str) -> Option<Effect> {
        self.verdicts(privilege, table)
            .into_iter()
            .map(|(_, effect)| effect)
            .max_by_key(|effect| *effect == Effect::Deny)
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

/// Whether a scope reaches a protected column.
pub fn covers(scope: &Scope, table: &str, column: &Protected) -> bool {
    is_element(scope, column.element)
        || matches!(scope, Scope::Table { name, path } if name == table && column.path.starts_with(path))
}

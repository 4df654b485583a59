//! Limits on how deep and how large a statement's tree is, since planning it cannot be interrupted.

use std::collections::HashMap;
use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{self, Expr, Visit, Visitor};

use crate::{Error, Result};

const DEEPEST: usize = 1000;
const MOST_EXPANDED: usize = 10_000;

/// The parser limits parentheses, but builds a chain such as `1 + 1 + …` to any depth.
pub fn check_depth(tree: &impl Visit) -> Result<()> {
    struct Depth(usize);
    impl Visitor for Depth {
        type Break = ();

        fn pre_visit_expr(&mut self, _: &Expr) -> ControlFlow<()> {
            self.0 += 1;
            if self.0 > DEEPEST { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        }

        fn post_visit_expr(&mut self, _: &Expr) -> ControlFlow<()> {
            self.0 -= 1;
            ControlFlow::Continue(())
        }
    }
    tree.visit(&mut Depth(0))
        .continue_value()
        .ok_or_else(|| Error::Sql("an expression is over 1,000 operators deep; use IN for a long list".into()))
}

/// The engine plans a WITH query anew wherever it is named, so a chain that names each one twice doubles at each step.
pub fn check_expansion(query: &ast::Query) -> Result<()> {
    #[derive(Default)]
    struct Sizes {
        by_name: HashMap<String, usize>,
        /// The tables named so far in each query that is open, and the name that it has in a WITH.
        open: Vec<(usize, Option<String>)>,
        names: HashMap<*const ast::Query, String>,
    }
    impl Visitor for Sizes {
        type Break = ();

        fn pre_visit_query(&mut self, query: &ast::Query) -> ControlFlow<()> {
            let named = query.with.iter().flat_map(|with| &with.cte_tables);
            self.names
                .extend(named.map(|named| (std::ptr::from_ref(&*named.query), named.alias.name.value.to_lowercase())));
            self.open.push((1, self.names.remove(&std::ptr::from_ref(query))));
            ControlFlow::Continue(())
        }

        fn pre_visit_relation(&mut self, name: &ast::ObjectName) -> ControlFlow<()> {
            let name = name.0.last().and_then(|part| part.as_ident()).map(|part| part.value.to_lowercase());
            self.add(name.and_then(|name| self.by_name.get(&name).copied()).unwrap_or(1))
        }

        fn post_visit_query(&mut self, _: &ast::Query) -> ControlFlow<()> {
            match self.open.pop() {
                Some((size, Some(name))) => {
                    let known = self.by_name.entry(name).or_default();
                    *known = size.max(*known);
                    ControlFlow::Continue(())
                }
                other => self.add(other.map_or(0, |(size, _)| size)),
            }
        }
    }
    impl Sizes {
        fn add(&mut self, size: usize) -> ControlFlow<()> {
            let total = self.open.last_mut().map(|(total, _)| std::mem::replace(total, *total + size) + size);
            if total > Some(MOST_EXPANDED) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        }
    }
    let too_large =
        || Error::Sql("with each WITH query written out where it is used, this has over 10,000 tables".into());
    query.visit(&mut Sizes::default()).continue_value().ok_or_else(too_large)
}

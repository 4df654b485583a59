//! Limits on how deep and how large a statement's tree is, since planning it cannot be interrupted.

use std::collections::HashMap;
use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{self, Expr, Visit, Visitor};
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};

use crate::{Error, Result};

const DEEPEST: usize = 1000;
const MOST_EXPANDED: usize = 10_000;
pub const LONGEST_STATEMENT: usize = 200_000;
const MOST_TABLES: usize = 1000;
const DEEPEST_TYPE: usize = 64;
const MOST_GROUPING_SETS: usize = 4096;

/// The parser's own limit does not cover types, nor a run of INTERVALs, and it would overflow the stack on them.
pub fn check_tokens(tokens: &[TokenWithSpan]) -> Result<()> {
    use Keyword::*;
    let tokens: Vec<&Token> =
        tokens.iter().map(|token| &token.token).filter(|token| !matches!(token, Token::Whitespace(_))).collect();
    let is =
        |token: &Token, keywords: &[Keyword]| matches!(token, Token::Word(word) if keywords.contains(&word.keyword));
    let count = |keywords: &[Keyword]| tokens.iter().filter(|token| is(token, keywords)).count();
    if tokens.len() > LONGEST_STATEMENT
        || count(&[SELECT, JOIN]).max(count(&[UNION, EXCEPT, INTERSECT, MINUS])) > MOST_TABLES
    {
        return Err(too_many());
    }
    if tokens.iter().any(|token| {
        matches!(
            token,
            Token::SingleQuotedByteStringLiteral(_)
                | Token::SingleQuotedRawStringLiteral(_)
                | Token::DoubleQuotedByteStringLiteral(_)
                | Token::DoubleQuotedRawStringLiteral(_)
                | Token::TripleSingleQuotedByteStringLiteral(_)
                | Token::TripleSingleQuotedRawStringLiteral(_)
                | Token::TripleDoubleQuotedByteStringLiteral(_)
                | Token::TripleDoubleQuotedRawStringLiteral(_)
                | Token::TripleSingleQuotedString(_)
                | Token::TripleDoubleQuotedString(_)
                | Token::QuoteDelimitedStringLiteral(_)
                | Token::NationalQuoteDelimitedStringLiteral(_)
        )
    }) {
        return Err(Error::Sql("byte, raw and triple-quoted strings are not supported".into()));
    }
    let (mut open, mut angled, mut run) = (0_usize, 0, 0);
    for pair in tokens.windows(2) {
        match pair[0] {
            Token::LParen | Token::LBracket | Token::LBrace => open += 1,
            Token::RParen | Token::RBracket | Token::RBrace => open = open.saturating_sub(1),
            _ => {}
        }
        angled += usize::from(is(pair[0], &[ARRAY, STRUCT, MAP]) && *pair[1] == Token::Lt);
        run = match pair {
            [Token::RBracket, Token::LBracket] => run + 1,
            [first, _] if is(first, &[INTERVAL]) => run + 1,
            [Token::LBracket | Token::Number(..), Token::RBracket | Token::Number(..)] => run,
            _ => 0,
        };
        if open.max(angled).max(run) > DEEPEST_TYPE {
            return Err(Error::Sql("the statement is nested too deeply".into()));
        }
    }
    Ok(())
}

/// What is short to write and vast to plan.
pub fn check_breadth(tree: &impl Visit) -> Result<()> {
    struct Breadth(usize);
    impl Visitor for Breadth {
        type Break = Error;

        fn pre_visit_table_factor(&mut self, _: &ast::TableFactor) -> ControlFlow<Error> {
            self.0 += 1;
            if self.0 > MOST_TABLES { ControlFlow::Break(too_many()) } else { ControlFlow::Continue(()) }
        }

        fn pre_visit_select(&mut self, select: &ast::Select) -> ControlFlow<Error> {
            let ast::GroupByExpr::Expressions(keys, _) = &select.group_by else { return ControlFlow::Continue(()) };
            let sets = keys.iter().map(|key| match key {
                Expr::Cube(columns) => 1 << columns.iter().map(Vec::len).sum::<usize>().min(32),
                Expr::Rollup(sets) | Expr::GroupingSets(sets) => sets.len() + 1,
                _ => 1,
            });
            match sets.fold(1, usize::saturating_mul) <= MOST_GROUPING_SETS {
                true => ControlFlow::Continue(()),
                false => ControlFlow::Break(Error::Sql("a GROUP BY has at most 4,096 grouping sets".into())),
            }
        }

        fn pre_visit_expr(&mut self, expr: &Expr) -> ControlFlow<Error> {
            let Expr::Function(ast::Function { name, args: ast::FunctionArguments::List(list), .. }) = expr else {
                return ControlFlow::Continue(());
            };
            let is_shallow = |argument: &ast::FunctionArg| match argument {
                ast::FunctionArg::Unnamed(ast::FunctionArgExpr::Expr(Expr::Value(name))) => {
                    name.to_string().matches('(').count() <= DEEPEST_TYPE
                }
                _ => false,
            };
            let parses_a_type =
                ["arrow_cast", "arrow_try_cast"].iter().any(|cast| name.to_string().to_lowercase().contains(cast));
            match parses_a_type && !list.args.last().is_some_and(is_shallow) {
                true => ControlFlow::Break(Error::Sql(
                    "the type of arrow_cast is a literal, and is not nested too deeply".into(),
                )),
                false => ControlFlow::Continue(()),
            }
        }
    }
    tree.visit(&mut Breadth(0)).break_value().map_or(Ok(()), Err)
}

fn too_many() -> Error {
    Error::Sql("a statement has at most 200,000 words and signs, and 1,000 SELECTs and JOINs, or tables".into())
}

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

//! The grammar of writes. It is ours, so that no clause can be accepted and then ignored. Expressions, tables and
//! queries are read by the engine's parser, and kept as tokens.

use cloakroom_policies::Privilege;
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::Token;

use super::compose::{Clause, Draft, Drafted, When};
use super::{Action, Alter, NewColumn};
use crate::sql::text::words::{Parsed, Tokens, Words};

pub fn starts_statement(opening: &str) -> bool {
    let starts = "insert,update,delete,merge,vacuum,refresh,alter table,create table,create view,create materialized view,create or replace view";
    starts.split(',').any(|start| opening.strip_prefix(start).is_some_and(|rest| rest.starts_with(' ')))
}

impl Words<'_, '_> {
    pub fn write(&mut self) -> Parsed<Drafted> {
        let plain = |table, action| Ok(Drafted { table, draft: Draft::Ready(action) });
        match self.next_word()?.as_str() {
            "insert" => {
                let overwrites = self.take("overwrite");
                if !self.take("into") && !overwrites {
                    return self.expected("INTO or OVERWRITE");
                }
                let table = self.table()?;
                let starts_query = ["select", "with", "values"].contains(&self.word_at(1).unwrap_or_default().as_str());
                let columns = if starts_query { Vec::new() } else { self.names_in_parentheses()? };
                Ok(Drafted { table, draft: Draft::Insert { columns, query: self.query()?, overwrites } })
            }
            "update" => {
                let (table, alias) = self.target(&["set"])?;
                let values = self.expect("set").and_then(|()| self.assignments())?;
                let (others, condition) = (self.other_tables("from")?, self.condition("where")?);
                Ok(Drafted {
                    table,
                    draft: Draft::Change {
                        alias,
                        others,
                        clause: Clause { when: When::Matched, condition, privilege: Privilege::Update, values },
                    },
                })
            }
            "delete" => {
                let (table, alias) = self
                    .expect("from")
                    .and_then(|()| self.target(&["using", "where", "limit", "returning", "order"]))?;
                let (others, condition) = (self.other_tables("using")?, self.condition("where")?);
                Ok(Drafted {
                    table,
                    draft: Draft::Change {
                        alias,
                        others,
                        clause: Clause {
                            when: When::Matched,
                            condition,
                            privilege: Privilege::Delete,
                            values: Vec::new(),
                        },
                    },
                })
            }
            "merge" => self.merge(),
            "vacuum" if self.0.peek_token().token == Token::EOF => plain(String::new(), Action::Vacuum),
            "vacuum" => plain(self.table()?, Action::Vacuum),
            "refresh" => plain(self.expect("materialized view").and_then(|()| self.table())?, Action::Refresh),
            "alter" => plain(self.table()?, Action::Alter(self.alteration()?)),
            _ => self.definition(),
        }
    }

    fn merge(&mut self) -> Parsed<Drafted> {
        let (table, alias) = self.expect("into").and_then(|()| self.target(&["using"]))?;
        let source = self.expect("using").and_then(|()| self.span(Parser::parse_table_factor))?;
        let (on, mut clauses) = (self.expect("on").and_then(|()| self.span(Parser::parse_expr))?, Vec::new());
        while clauses.is_empty() || self.word_at(0).as_deref() == Some("when") {
            let when = match () {
                _ if self.take("when matched") => When::Matched,
                _ if self.take("when not matched by source") => When::OnlyInTarget,
                _ if self.take("when not matched by target") || self.take("when not matched") => When::OnlyInSource,
                _ => return self.expected("WHEN MATCHED or WHEN NOT MATCHED"),
            };
            let condition = self.condition("and")?;
            self.expect("then")?;
            let (privilege, values) = match when {
                _ if self.take("do nothing") => (Privilege::Select, Vec::new()),
                When::OnlyInSource => (Privilege::Insert, self.inserted_row()?),
                _ if self.take("delete") => (Privilege::Delete, Vec::new()),
                _ if self.take("update set") => (Privilege::Update, self.assignments()?),
                _ => return self.expected("UPDATE SET, DELETE or DO NOTHING"),
            };
            clauses.push(Clause { when, condition, privilege, values });
        }
        Ok(Drafted { table, draft: Draft::Merge { alias, source, on, clauses } })
    }

    /// With no list of columns, the names are empty.
    fn inserted_row(&mut self) -> Parsed<Vec<(String, Tokens)>> {
        let mut names = self.expect("insert").and_then(|()| self.names_in_parentheses())?;
        self.expect("values")?;
        self.0.expect_token(&Token::LParen)?;
        let values = self.list(|words| words.span(Parser::parse_expr))?;
        if !names.is_empty() && names.len() != values.len() {
            return self.expected("as many values as columns");
        }
        self.0.expect_token(&Token::RParen)?;
        names.resize(values.len(), String::new());
        Ok(names.into_iter().zip(values).collect())
    }

    fn definition(&mut self) -> Parsed<Drafted> {
        let (replaces, is_materialized) = (self.take("or replace"), self.take("materialized"));
        let (is_view, if_absent, table) = (self.next_word()? == "view", self.take("if not exists"), self.table()?);
        if is_view || self.word_at(0).as_deref() == Some("as") {
            let names = self.names_in_parentheses()?;
            let query = self.expect("as").and_then(|()| self.query())?;
            return Ok(Drafted {
                table,
                draft: Draft::From { names, query, is_view, is_materialized, if_absent, replaces },
            });
        }
        let (mut columns, mut key) = (Vec::new(), Vec::new());
        self.0.expect_token(&Token::LParen)?;
        self.list(|words| {
            if key.is_empty() && words.take("primary key") {
                key = words.names_in_parentheses()?
            } else {
                columns.push(words.new_column()?)
            }
            Ok(())
        })?;
        self.0.expect_token(&Token::RParen)?;
        if columns.iter().filter(|column| column.is_key).count() + usize::from(!key.is_empty()) > 1 {
            return self.expected("only one PRIMARY KEY; write a key of several columns as PRIMARY KEY (a, b)");
        }
        key.extend(columns.iter().filter(|column| column.is_key).map(|column| column.name.clone()));
        Ok(Drafted { table, draft: Draft::Ready(Action::CreateTable { columns, key, if_absent }) })
    }

    fn new_column(&mut self) -> Parsed<NewColumn> {
        let mut column = NewColumn {
            name: self.column()?,
            data_type: self.span(Parser::parse_data_type)?,
            element: None,
            is_required: false,
            is_key: false,
        };
        loop {
            match () {
                _ if column.element.is_none() && self.take("protected with") => column.element = Some(self.name()?),
                _ if self.take("not null") => column.is_required = true,
                _ if self.take("primary key") => column.is_key = true,
                _ if self.take("null") => {}
                _ if self.word_at(0).is_some() => return self.expected("PROTECTED WITH, NOT NULL or PRIMARY KEY"),
                _ => return Ok(column),
            }
        }
    }

    fn alteration(&mut self) -> Parsed<Alter> {
        let column = |words: &mut Self| {
            let _optional = words.take("column");
            words.column()
        };
        Ok(match () {
            _ if self.take("add primary key") => Alter::AddKey(self.names_in_parentheses()?),
            _ if self.take("add column") || self.take("add") => Alter::Add(self.new_column()?),
            _ if self.take("drop") => Alter::Drop(column(self)?),
            _ if self.opening().starts_with("rename to ") => {
                return self.expected("RENAME COLUMN, since a table keeps its name; see CREATE TABLE AS");
            }
            _ if self.take("rename") => Alter::Rename(column(self)?, self.expect("to").and_then(|()| self.column())?),
            _ if self.take("protect") => Alter::Protect(column(self)?, self.expect("with").and_then(|()| self.name())?),
            _ if self.take("alter") => {
                let (name, _optional) = (column(self)?, self.take("set"));
                Alter::Protect(name, self.expect("protected with").and_then(|()| self.name())?)
            }
            _ if self.take("set ttl null") || self.take("reset ttl") => Alter::Ttl(None),
            _ if self.take("set ttl") => {
                let (expected, place) = ("a time above zero in quotes, as in '90 days'", self.0.peek_token());
                let ttl = humantime::parse_duration(&self.text(expected)?.to_lowercase())
                    .ok()
                    .and_then(|ttl| i64::try_from(ttl.as_micros()).ok());
                Alter::Ttl(Some(ttl.filter(|&ttl| ttl > 0).map_or_else(|| self.0.expected(expected, place), Ok)?))
            }
            _ => return self.expected("ADD, DROP, RENAME or ALTER COLUMN, ADD PRIMARY KEY, or SET TTL"),
        })
    }

    /// A table and what it is called here. `next` are the words that may follow it.
    fn target(&mut self, next: &[&str]) -> Parsed<(String, String)> {
        let table = self.table()?;
        let has_alias = self.take("as")
            || (matches!(self.0.peek_token().token, Token::Word(_))
                && self.word_at(0).is_none_or(|word| !next.contains(&word.as_str())));
        Ok((table.clone(), if has_alias { self.name()? } else { table }))
    }

    fn assignments(&mut self) -> Parsed<Vec<(String, Tokens)>> {
        self.list(|words| {
            let column = words.column()?;
            words.0.expect_token(&Token::Eq)?;
            Ok((column, words.span(Parser::parse_expr)?))
        })
    }

    fn other_tables(&mut self, word: &str) -> Parsed<Option<Tokens>> {
        self.take(word)
            .then(|| self.span(|parser| parser.parse_comma_separated(Parser::parse_table_and_joins)))
            .transpose()
    }

    fn condition(&mut self, word: &str) -> Parsed<Option<Tokens>> {
        self.take(word).then(|| self.span(Parser::parse_expr)).transpose()
    }

    fn query(&mut self) -> Parsed<Tokens> {
        self.span(Parser::parse_query)
    }
}

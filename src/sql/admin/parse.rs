//! The grammar of the administrative statements.

use arrow::compute::kernels::cast_utils::string_to_datetime;
use cloakroom_policies::{Effect, PrincipalKind, Privilege};
use cloakroom_tokens::Mask;
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::Token;
use zeroize::Zeroizing;

use super::{Alteration, Control, Droppable, Object, Options, Settings, Show, Terms};
use crate::names::PRIVILEGE_WORDS;
use crate::sql::text::nesting::check_depth;
use crate::sql::text::script::spell;
use crate::sql::text::statement::Kind;
use crate::sql::text::words::{Parsed, Words};

const PRIVILEGES: [(&str, Privilege); 15] = [
    ("select", Privilege::Select),
    ("reveal", Privilege::Reveal),
    ("tokenize", Privilege::Tokenize),
    ("lookup", Privilege::Lookup),
    ("admin", Privilege::Admin),
    ("insert", Privilege::Insert),
    ("update", Privilege::Update),
    ("delete", Privilege::Delete),
    ("create", Privilege::Create),
    ("alter", Privilege::Alter),
    ("drop", Privilege::Drop),
    ("use", Privilege::Use),
    ("check", Privilege::Check),
    ("submit", Privilege::Submit),
    ("administer", Privilege::Administer),
];

/// Our keywords that may not be the parser's.
pub const WORDS: &str = "admin age api audit bucket disable element elements enable grants hash keys lookup masked quota redact \
                         reveal roles shift tokenize unlimited until users access dry protected run ttl xacml \
                         administer concurrency files job jobs memory priority queue queues resource resources rotate sources submit weight _acl _expires";

pub fn starts_statement(opening: &str) -> bool {
    let starts = "grant,deny,revoke,show,describe,desc,alter user,alter element,explain access,apply policy,check policy,import xacml,create user,\
                  create role,create element,create api,drop user,drop role,drop element,drop api,drop table,drop view,\
                  drop materialized view,drop xacml,create resource,drop resource,create queue,alter queue,drop queue,set queue,reset queue,\
                  kill job,alter job,rotate";
    starts.split(',').any(|start| opening.strip_prefix(start).is_some_and(|rest| rest.starts_with(' ')))
}

pub fn parse(parser: &mut Parser) -> Parsed<Kind> {
    let mut words = Words(parser);
    let alteration = match words.next_word()?.as_str() {
        "show" => return words.show().map(Kind::Show),
        "describe" | "desc" => return Ok(Kind::Show(Show::Columns(words.table()?))),
        "check" => return words.expect("policy").map(|()| Kind::Show(Show::Problems)),
        "explain" => {
            let table = words.expect("access to").and_then(|()| words.table())?;
            return Ok(Kind::Show(Show::Access { table, user: words.take("for").then(|| words.name()).transpose()? }));
        }
        "apply" => {
            let script = words.expect("policy").and_then(|()| words.text("a script in single quotes"))?;
            Alteration::ApplyPolicy { script, is_dry_run: words.take("dry run") }
        }
        "import" => Alteration::ImportXacml(
            words.expect("xacml").and_then(|()| words.text("XML in single quotes"))?.to_string(),
        ),
        "set" | "reset" | "kill" | "rotate" => {
            words.0.prev_token();
            return words.control().map(Kind::Control);
        }
        "alter" if words.take("job") => {
            let id = words.number("a job's number")?;
            let (_optional, _) = (words.take("set"), words.expect("priority")?);
            let (is_negative, expected) = (words.0.consume_token(&Token::Minus), "a priority from -100 to 100");
            let priority = Some(words.number::<i8>(expected)?)
                .filter(|size| *size <= 100)
                .map_or_else(|| words.expected(expected), Ok)?;
            return Ok(Kind::Control(Control::Priority(id, if is_negative { -priority } else { priority })));
        }
        "alter" if words.take("queue") => {
            let (name, _optional) = (words.name()?, words.take("set") || words.take("with"));
            Alteration::Queue { name, options: words.options()?, is_new: false, if_absent: false }
        }
        "create" => words.create()?,
        "alter" if words.take("element") => {
            let element = words.name()?;
            Alteration::AuditValues {
                element,
                is_on: words.expect("audit values").map(|()| words.take("on") || !words.take("off"))?,
            }
        }
        "alter" => words
            .expect("user")
            .and_then(|()| Ok(Alteration::AlterUser { name: words.name()?, settings: words.settings()? }))?,
        "drop" => words.drop()?,
        "grant" => words.privileges(Some(Effect::Grant))?,
        "deny" => words.privileges(Some(Effect::Deny))?,
        _ => words.privileges(None)?,
    };
    Ok(Kind::Change(Box::new(alteration)))
}

impl Words<'_, '_> {
    fn control(&mut self) -> Parsed<Control> {
        Ok(match () {
            _ if self.take("reset queue") => Control::SetQueue(None),
            _ if self.take("set queue") => {
                let _optional = self.0.consume_token(&Token::Eq) || self.take("to");
                Control::SetQueue(if self.take("default") { None } else { Some(self.name()?) })
            }
            _ if self.take("kill job") => Control::Kill(self.number("a job's number")?),
            _ if self.take("rotate element") => Control::Rotate(Some(self.name()?)),
            _ => self.expect("rotate files").map(|()| Control::Rotate(None))?,
        })
    }

    /// A table may have the name of one of the kinds.
    fn object(&mut self) -> Parsed<Object> {
        let is_kind = matches!(self.0.peek_nth_token(1).token, Token::Word(_))
            && !matches!(self.word_at(1).as_deref(), Some("to" | "from"));
        Ok(match () {
            _ if is_kind && self.take("element") => Object::Element(self.name()?),
            _ if is_kind && self.take("resource") => Object::Resource(self.name()?),
            _ if is_kind && self.take("queue") => Object::Queue(self.name()?),
            _ => Object::Table { name: self.table()?, columns: self.columns()? },
        })
    }

    fn show(&mut self) -> Parsed<Show> {
        Ok(match () {
            _ if self.take("tables") => Show::Tables,
            _ if self.take("elements") => Show::Elements,
            _ if self.take("policy as xacml") => Show::Xacml { tables_only: self.take("tables only") },
            _ if self.take("policy") => Show::Policy,
            _ if self.take("api keys") => Show::ApiKeys,
            _ if self.take("xacml") => Show::XacmlIds,
            _ if self.take("sources") => Show::Sources,
            _ if self.take("resources") => Show::Resources,
            _ if self.take("queues") => Show::Queues(None),
            _ if self.take("queue") => Show::Queues(Some(self.name()?)),
            _ if self.take("jobs") => Show::Jobs(self.take("in").then(|| self.name()).transpose()?),
            _ if self.take("access for") => Show::AccessFor(self.name()?),
            _ if self.take("access to") => Show::AccessTo(self.object()?),
            _ if self.take("keys") => Show::Keys,
            _ if self.take("users") => Show::Principals(PrincipalKind::User),
            _ if self.take("roles") => Show::Principals(PrincipalKind::Role),
            _ if self.take("columns from") => Show::Columns(self.table()?),
            _ if self.take("grants") => Show::Grants { of: self.take("for").then(|| self.name()).transpose()? },
            _ => {
                return self.expected("TABLES, COLUMNS FROM, ELEMENTS, USERS, ROLES, KEYS, API KEYS, GRANTS, ACCESS, POLICY, XACML, RESOURCES, SOURCES, QUEUES or JOBS");
            }
        })
    }

    fn create(&mut self) -> Parsed<Alteration> {
        if self.take("api") {
            let name = self.expect("key").and_then(|()| self.name())?;
            let user = self.expect("for").and_then(|()| self.name())?;
            return Ok(Alteration::CreateKey {
                name,
                user,
                until: self.take("until").then(|| self.moment()).transpose()?,
            });
        }
        let (what, if_absent, name) = (self.next_word()?, self.take("if not exists"), self.name()?);
        Ok(match what.as_str() {
            "user" => Alteration::Create { kind: PrincipalKind::User, name, settings: self.settings()?, if_absent },
            "resource" => Alteration::CreateResource { name, if_absent },
            "queue" => {
                let has_options = self.take("with") || self.0.peek_token().token == Token::LParen;
                Alteration::Queue {
                    name,
                    options: if has_options { self.options()? } else { Options::new() },
                    is_new: true,
                    if_absent,
                }
            }
            "role" => Alteration::Create { kind: PrincipalKind::Role, name, settings: Settings::default(), if_absent },
            _ => {
                self.expect("as")?;
                let scheme = self.name()?;
                let has_options = self.take("with") || self.0.peek_token().token == Token::LParen;
                Alteration::CreateElement {
                    name,
                    scheme,
                    options: if has_options { self.options()? } else { Options::new() },
                    if_absent,
                    audits_values: self.take("audit values"),
                }
            }
        })
    }

    fn drop(&mut self) -> Parsed<Alteration> {
        let what = match self.next_word()?.as_str() {
            "user" => Droppable::Principal(PrincipalKind::User),
            "role" => Droppable::Principal(PrincipalKind::Role),
            "element" => Droppable::Element,
            "resource" => Droppable::Resource,
            "queue" => Droppable::Queue,
            "api" => self.expect("key").map(|()| Droppable::ApiKey)?,
            "xacml" => {
                return Ok(Alteration::Drop {
                    what: Droppable::Xacml,
                    if_present: self.take("if exists"),
                    name: self.text("the policy's id in single quotes")?.to_string(),
                });
            }
            "view" => Droppable::Table("view"),
            "materialized" => self.expect("view").map(|()| Droppable::Table("materialized view"))?,
            _ => Droppable::Table("table"),
        };
        Ok(Alteration::Drop {
            what,
            if_present: self.take("if exists"),
            name: if matches!(what, Droppable::Table(_)) { self.table()? } else { self.name()? },
        })
    }

    fn settings(&mut self) -> Parsed<Settings> {
        let mut settings = Settings::default();
        loop {
            let introduced = self.take("with") || self.take("set");
            if self.take("password") {
                let _optional = self.0.consume_token(&Token::Eq);
                settings.password = Some(self.text("a password in single quotes")?);
            } else if self.take("disable") {
                settings.disabled = Some(true);
            } else if self.take("enable") {
                settings.disabled = Some(false);
            } else if !introduced && self.take("quota") {
                settings.quotas.push(self.quota()?);
            } else if introduced {
                settings.attributes.extend(self.options()?);
            } else {
                return Ok(settings);
            }
        }
    }

    fn quota(&mut self) -> Parsed<(Privilege, Option<u64>)> {
        let privilege = match () {
            _ if self.take("tokenize") => Privilege::Tokenize,
            _ if self.take("lookup") => Privilege::Lookup,
            _ => return self.expected("TOKENIZE or LOOKUP"),
        };
        let values = match () {
            _ if self.take("default") => None,
            _ if self.take("unlimited") => Some(u64::MAX),
            _ => Some(self.number::<i64>("a number of values, UNLIMITED or DEFAULT")? as u64),
        };
        Ok((privilege, values))
    }

    /// In seconds since 1970.
    fn moment(&mut self) -> Parsed<i64> {
        let (expected, place) = ("a date or a time in quotes, as in '2030-01-01'", self.0.peek_token());
        let moment =
            string_to_datetime(&chrono::Utc, &self.text(expected)?).or_else(|_| self.0.expected(expected, place))?;
        Ok(moment.timestamp())
    }

    /// `(a = 1, b = 'x', c)`, where `c` is true. The parentheses may be left out.
    fn options(&mut self) -> Parsed<Options> {
        let enclosed = self.0.consume_token(&Token::LParen);
        let options = self.list(|words| {
            let name = words.name()?;
            let has_sign = words.0.consume_token(&Token::Eq) || words.0.consume_token(&Token::RArrow);
            if !has_sign && matches!(words.0.peek_token().token, Token::Comma | Token::RParen) {
                return Ok((name, Some("true".to_owned().into())));
            }
            let sign = if words.0.consume_token(&Token::Minus) { "-" } else { "" };
            let value = match words.0.peek_token().token {
                Token::Number(digits, _) => Some(format!("{sign}{digits}")),
                Token::SingleQuotedString(text) if sign.is_empty() => Some(text),
                Token::Word(word) if sign.is_empty() => Some(word.value.to_lowercase()).filter(|word| word != "null"),
                _ => return words.expected("a value"),
            };
            words.0.next_token();
            Ok((name, value.map(Zeroizing::new)))
        })?;
        enclosed.then(|| self.0.expect_token(&Token::RParen)).transpose()?;
        Ok(options)
    }

    fn privileges(&mut self, effect: Option<Effect>) -> Parsed<Alteration> {
        let preposition = if effect.is_some() { "to" } else { "from" };
        let lifts_denial = effect.is_none() && self.take("deny");
        let is_role = self.take("role") || self.word_at(0).is_none_or(|word| !PRIVILEGE_WORDS.contains(&word.as_str()));
        if is_role && !lifts_denial && effect != Some(Effect::Deny) {
            let roles = self.list(Self::name)?;
            self.expect(preposition)?;
            return Ok(Alteration::Roles { roles, members: self.list(Self::name)?, give: effect.is_some() });
        }
        let privileges = self.list(|words| match PRIVILEGES.iter().find(|(word, _)| words.take(word)) {
            Some((_, privilege)) => Ok(*privilege),
            None => {
                words.expected("SELECT, REVEAL, TOKENIZE, LOOKUP, INSERT, UPDATE, DELETE, ALTER, DROP, CREATE, ADMIN, USE, CHECK, SUBMIT or ADMINISTER")
            }
        })?;
        let on = if self.take("on") { self.object()? } else { Object::Everything };
        self.expect(preposition)?;
        let grantees = self.list(Self::name)?;
        Ok(Alteration::Privileges { effect, privileges, on, grantees, terms: Terms { lifts_denial, ..self.terms()? } })
    }

    fn columns(&mut self) -> Parsed<Vec<Vec<String>>> {
        if !self.0.consume_token(&Token::LParen) {
            return Ok(Vec::new());
        }
        let columns = self.list(|words| {
            let mut path = vec![words.0.parse_identifier()?.value];
            while words.0.consume_token(&Token::Period) {
                path.push(words.0.parse_identifier()?.value);
            }
            Ok(path)
        })?;
        self.0.expect_token(&Token::RParen).map(|_| columns)
    }

    fn terms(&mut self) -> Parsed<Terms> {
        let mut terms = Terms::default();
        loop {
            if terms.row_filter.is_none() && self.take("where") {
                let filter = self.span(|parser| {
                    check_depth(&parser.parse_expr()?).map_err(|_| ParserError::RecursionLimitExceeded)
                })?;
                terms.row_filter = Some(spell(&filter));
            } else if terms.mask.is_none() && self.take("masked with") {
                terms.mask = Some(self.mask()?);
            } else if terms.until.is_none() && self.take("until") {
                terms.until = Some(self.moment()?);
            } else {
                return Ok(terms);
            }
        }
    }

    fn mask(&mut self) -> Parsed<Mask> {
        let simple = [Mask::Redact, Mask::Null, Mask::Hash, Mask::Token, Mask::Year, Mask::Age];
        if let Some(mask) = simple.into_iter().find(|mask| self.take(&mask.to_string())) {
            let _optional = self.0.consume_tokens(&[Token::LParen, Token::RParen]);
            return Ok(mask);
        }
        let Some(name) = ["first", "last", "bucket", "shift"].into_iter().find(|name| self.take(name)) else {
            return self.expected(
                "a mask: first(n), last(n), redact, null, hash, token, year, age, bucket(n) or shift(days, BY column)",
            );
        };
        self.0.expect_token(&Token::LParen)?;
        let mask = match name {
            "first" => Mask::First(self.number("a number from 1 to 255")?),
            "last" => Mask::Last(self.number("a number from 1 to 255")?),
            "bucket" => Mask::Bucket(self.number("a whole number above 0")?),
            _ => {
                let days = self.number::<std::num::NonZeroU16>("a number of days from 1 to 65535")?.into();
                let _optional = self.0.consume_token(&Token::Comma);
                self.expect("by")?;
                Mask::Shift { days, by: self.0.parse_identifier()?.value }
            }
        };
        self.0.expect_token(&Token::RParen).map(|_| mask)
    }
}

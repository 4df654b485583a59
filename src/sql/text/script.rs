//! SQL text as statements whose placeholders are still open. A parameter becomes tokens, never text, so it cannot
//! change what the statement means.

use std::fmt::Write;

use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan, Whitespace};

use super::nesting::LONGEST_STATEMENT;
use super::statement::{is_space, tokenize};
use crate::error::refuse;
use crate::sql::{Parameter, Statement};
use crate::{Fault, Result};

const MOST_PARAMETERS: usize = 65_535;
/// A parameter is copied to each place that names it.
const MOST_BOUND_BYTES: usize = 64 << 20;

/// It has no `Debug`, since it may hold a password or a clear value.
#[derive(Clone)]
pub struct Script {
    statements: Vec<Vec<TokenWithSpan>>,
    parameters: usize,
}

impl Script {
    /// For SQL from the network.
    pub const LONGEST: usize = 1 << 20;

    pub fn split_limited(sql: &str) -> Result<Self> {
        if sql.len() > Self::LONGEST { Err(Fault::TooLarge.error("the SQL is over 1 MiB")) } else { Self::split(sql) }
    }

    pub fn split(sql: &str) -> Result<Self> {
        let mut tokens = tokenize(sql.trim_start_matches('\u{feff}'))?;
        tokens.dedup_by(|next, kept| is_space(next) && is_space(kept));
        let (mut counted, mut numbered) = (0, 0);
        for TokenWithSpan { token, .. } in &mut tokens {
            match token {
                Token::Whitespace(space) => *space = Whitespace::Space,
                Token::Placeholder(mark) if mark == "?" => {
                    counted += 1;
                    *mark = format!("${counted}");
                }
                Token::Placeholder(mark) => match number_of(mark) {
                    Some(number) => numbered = numbered.max(number),
                    None => refuse!("a placeholder is ?, or $1 to $65535"),
                },
                _ => {}
            }
        }
        if (counted > 0 && numbered > 0) || counted > MOST_PARAMETERS {
            refuse!("the placeholders are either all ? or all numbered, and at most 65,535");
        }
        let statements =
            tokens.split(|token| token.token == Token::SemiColon).filter(|tokens| !tokens.iter().all(is_space));
        Ok(Self { statements: statements.map(<[_]>::to_vec).collect(), parameters: counted + numbered })
    }

    pub fn parameters(&self) -> usize {
        self.parameters
    }

    pub fn statements(&self) -> usize {
        self.statements.len()
    }

    /// About what it takes in memory.
    pub fn bytes(&self) -> usize {
        self.statements.iter().flatten().map(|token| size_of_val(token) + token.token.to_string().len()).sum()
    }

    /// The numbers of the placeholders after LIMIT or OFFSET.
    pub(in crate::sql) fn row_counts(&self) -> Vec<usize> {
        let tokens: Vec<&Token> =
            self.statements.iter().flatten().filter(|token| !is_space(token)).map(|token| &token.token).collect();
        let count = |pair: &[&Token]| match pair {
            [Token::Word(word), Token::Placeholder(mark)]
                if matches!(word.keyword, Keyword::LIMIT | Keyword::OFFSET) =>
            {
                number_of(mark)
            }
            _ => None,
        };
        tokens.windows(2).filter_map(count).collect()
    }

    /// Each statement as a script of its own.
    pub fn each(self) -> impl Iterator<Item = Self> {
        self.statements.into_iter().map(move |tokens| Self { statements: vec![tokens], parameters: self.parameters })
    }

    /// The first statement's first words, strings and signs. Words are in small letters.
    pub fn opening(&self) -> Vec<String> {
        let tokens = self.statements.iter().take(1).flatten().filter(|token| !is_space(token)).take(16);
        let text = |token: &TokenWithSpan| match &token.token {
            Token::Word(word) => word.value.to_lowercase(),
            Token::SingleQuotedString(text) => text.clone(),
            other => other.to_string(),
        };
        tokens.map(text).collect()
    }

    pub fn bind(&self, parameters: &[Parameter]) -> Result<Vec<Statement>> {
        if parameters.len() != self.parameters {
            refuse!("the SQL has placeholders for {} parameters, and {} are given", self.parameters, parameters.len());
        }
        let written = parameters.iter().map(Parameter::tokens).collect::<Result<Vec<_>>>()?;
        let sizes: Vec<usize> =
            written.iter().map(|tokens| tokens.iter().map(|token| 64 + token.to_string().len()).sum()).collect();
        let mut bytes = 0;
        let mut bind = |tokens: &Vec<TokenWithSpan>| {
            let mut bound = Vec::with_capacity(tokens.len());
            for token in tokens {
                let Some(at) = (if let Token::Placeholder(mark) = &token.token {
                    number_of(mark).map(|number| number - 1)
                } else {
                    None
                }) else {
                    bound.push(token.clone());
                    continue;
                };
                bytes += sizes[at];
                if bytes > MOST_BOUND_BYTES || written[at].len() > LONGEST_STATEMENT {
                    return Err(
                        Fault::TooLarge.error("with its parameters, the SQL is over 64 MiB or 200,000 words and signs")
                    );
                }
                bound.extend(written[at].iter().map(|written| TokenWithSpan::new(written.clone(), token.span)));
            }
            Statement::new(bound)
        };
        self.statements.iter().map(&mut bind).collect()
    }

    /// The last statement with its placeholders left in, for finding their types, and the numbers of those that are
    /// lists. The engine cannot plan `= ANY ($1)` without a type, so that becomes `= ($1)`.
    pub(in crate::sql) fn unbound(&self) -> Result<(Statement, Vec<usize>)> {
        let (mut tokens, mut lists) = (
            Vec::from_iter(self.statements.last().into_iter().flatten().filter(|token| !is_space(token)).cloned()),
            Vec::new(),
        );
        for at in 0..tokens.len().saturating_sub(3) {
            if let [Token::Word(word), Token::LParen, Token::Placeholder(mark), Token::RParen] =
                [0, 1, 2, 3].map(|next| &tokens[at + next].token)
                && matches!(word.keyword, Keyword::ANY | Keyword::ALL)
            {
                lists.extend(number_of(mark));
                tokens[at].token = Token::Whitespace(Whitespace::Space);
            }
        }
        Ok((Statement::new(tokens)?, lists))
    }
}

fn number_of(mark: &str) -> Option<usize> {
    mark.strip_prefix('$')?.parse().ok().filter(|number| (1..=MOST_PARAMETERS).contains(number))
}

/// In double quotes, unless it is safe without.
pub fn quoted_name(name: &str) -> String {
    let is_plain = name.starts_with(|first: char| first.is_ascii_lowercase())
        && name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'));
    let is_keyword = matches!(Token::make_keyword(name), Token::Word(word) if word.keyword != Keyword::NoKeyword)
        || name == "element";
    if is_plain && !is_keyword { name.to_owned() } else { format!("\"{}\"", name.replace('"', "\"\"")) }
}

pub fn quoted_text(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

/// Text that gives these tokens again. The parser's own printing leaves some quotes in a string undoubled.
pub(in crate::sql) fn spell(tokens: &[TokenWithSpan]) -> String {
    let (mut text, mut was_spaced) = (String::new(), true);
    for TokenWithSpan { token, .. } in tokens {
        // A parameter's tokens have no space around them.
        let is_solid = matches!(
            token,
            Token::Word(_)
                | Token::Number(..)
                | Token::SingleQuotedString(_)
                | Token::HexStringLiteral(_)
                | Token::EscapedStringLiteral(_)
                | Token::NationalStringLiteral(_)
                | Token::UnicodeStringLiteral(_)
        );
        text.extend((is_solid && !was_spaced).then_some(' '));
        was_spaced = !is_solid;
        let _cannot_fail = match token {
            Token::SingleQuotedString(inner)
            | Token::EscapedStringLiteral(inner)
            | Token::NationalStringLiteral(inner)
            | Token::UnicodeStringLiteral(inner) => {
                write!(text, "{}", quoted_text(inner))
            }
            Token::HexStringLiteral(inner) => write!(text, "X{}", quoted_text(inner)),
            Token::Word(word) if word.quote_style.is_some() => write!(text, "\"{}\"", word.value.replace('"', "\"\"")),
            other => write!(text, "{other}"),
        };
    }
    text.trim().to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bound_statement_is_spelled_so_that_it_parses_to_the_same_tokens() {
        let (mut random, script) =
            (fastrand::Rng::with_seed(3), Script::split("SELECT?,1-?AS\"a\"\"b\"--c\nWHERE x=?OR ?").unwrap());
        let solid = |statement: &Statement| {
            statement
                .tokens
                .iter()
                .filter(|token| !is_space(token))
                .map(|token| token.token.clone())
                .collect::<Vec<_>>()
        };
        for _ in 0..500 {
            let mut text = || {
                Parameter::Text(
                    (0..random.usize(..6))
                        .map(|_| random.choice(['\'', '\\', '"', '-', ';', '$', 'é', '\n']).unwrap())
                        .collect(),
                )
            };
            let parameters = [
                text(),
                Parameter::Number("-5".into()),
                Parameter::List(vec![text(), Parameter::Null]),
                Parameter::Boolean(true),
            ];
            let bound = script.bind(&parameters).unwrap().remove(0);
            assert!(solid(&Statement::parse_all(&bound.text()).unwrap()[0]) == solid(&bound), "{}", bound.text());
        }
    }
}

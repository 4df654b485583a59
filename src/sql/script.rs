//! SQL text as statements whose placeholders are still open. A parameter becomes tokens, never text, so it cannot
//! change what the statement means.

use std::fmt::Write;

use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan, Whitespace};

use super::statement::{LONGEST_STATEMENT, is_space, tokenize};
use super::{Parameter, Statement};
use crate::error::refuse;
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

    /// With the placeholders left in, for finding their types.
    pub(super) fn unbound(&self) -> Result<Vec<Statement>> {
        self.statements.iter().cloned().map(Statement::new).collect()
    }
}

fn number_of(mark: &str) -> Option<usize> {
    mark.strip_prefix('$')?.parse().ok().filter(|number| (1..=MOST_PARAMETERS).contains(number))
}

/// Text that gives these tokens again. The parser's own printing leaves some quotes in a string undoubled.
pub(super) fn spell(tokens: &[TokenWithSpan]) -> String {
    let (mut text, mut was_spaced) = (String::new(), true);
    for TokenWithSpan { token, .. } in tokens {
        // A parameter's tokens have no space around them.
        let is_solid = matches!(
            token,
            Token::Word(_) | Token::Number(..) | Token::SingleQuotedString(_) | Token::HexStringLiteral(_)
        );
        text.extend((is_solid && !was_spaced).then_some(' '));
        was_spaced = !is_solid;
        let _cannot_fail = match token {
            Token::SingleQuotedString(inner)
            | Token::EscapedStringLiteral(inner)
            | Token::NationalStringLiteral(inner)
            | Token::UnicodeStringLiteral(inner) => {
                write!(text, "'{}'", inner.replace('\'', "''"))
            }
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

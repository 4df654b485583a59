//! Reads our own statements on the engine's parser. Most of our keywords are not its own, so they are matched as words.

use std::str::FromStr;

use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};
use zeroize::Zeroizing;

use crate::sql::engine::SCHEMA;

pub type Parsed<T> = Result<T, ParserError>;
pub type Tokens = Vec<TokenWithSpan>;

pub struct Words<'a, 'b>(pub &'a mut Parser<'b>);

impl<'b> Words<'_, 'b> {
    /// The next words in small letters, with a space after each, up to the first thing that is no bare word.
    pub fn opening(&self) -> String {
        (0..5).map_while(|at| self.word_at(at)).map(|word| word + " ").collect()
    }

    pub fn word_at(&self, at: usize) -> Option<String> {
        match self.0.peek_nth_token(at).token {
            Token::Word(word) if word.quote_style.is_none() => Some(word.value.to_lowercase()),
            _ => None,
        }
    }

    /// The tokens that `parse` takes.
    pub fn span<T>(&mut self, parse: impl FnOnce(&mut Parser<'b>) -> Parsed<T>) -> Parsed<Tokens> {
        let start = self.0.index();
        parse(self.0)?;
        Ok((start..self.0.index())
            .map(|at| self.0.token_at(at).clone())
            .filter(|token| token.token != Token::EOF)
            .collect())
    }

    /// `(a, b)`, or nothing.
    pub fn names_in_parentheses(&mut self) -> Parsed<Vec<String>> {
        if !self.0.consume_token(&Token::LParen) {
            return Ok(Vec::new());
        }
        let names = self.list(Self::column)?;
        self.0.expect_token(&Token::RParen).map(|_| names)
    }

    /// As it is written.
    pub fn column(&mut self) -> Parsed<String> {
        Ok(self.0.parse_identifier()?.value)
    }

    pub fn table(&mut self) -> Parsed<String> {
        let _optional = self.take("table");
        let name = self.name()?;
        if name == SCHEMA && self.0.consume_token(&Token::Period) { self.name() } else { Ok(name) }
    }

    pub fn name(&mut self) -> Parsed<String> {
        Ok(self.0.parse_identifier()?.value.to_lowercase())
    }

    pub fn number<T: FromStr>(&mut self, expected: &str) -> Parsed<T> {
        let token = self.0.next_token();
        let number = if let Token::Number(digits, _) = &token.token { digits.parse().ok() } else { None };
        number.map_or_else(|| self.0.expected(expected, token), Ok)
    }

    pub fn text(&mut self, expected: &str) -> Parsed<Zeroizing<String>> {
        let token = self.0.next_token();
        if let Token::SingleQuotedString(text) = token.token {
            Ok(text.into())
        } else {
            self.0.expected(expected, token)
        }
    }

    pub fn list<T>(&mut self, mut item: impl FnMut(&mut Self) -> Parsed<T>) -> Parsed<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.0.consume_token(&Token::Comma) {
            items.push(item(self)?);
        }
        Ok(items)
    }

    /// Takes all the words of `phrase`, or none.
    pub fn take(&mut self, phrase: &str) -> bool {
        let found = phrase.split(' ').enumerate().all(|(at, word)| self.word_at(at).as_deref() == Some(word));
        if found {
            phrase.split(' ').for_each(|_| self.0.advance_token());
        }
        found
    }

    pub fn expect(&mut self, phrase: &str) -> Parsed<()> {
        if self.take(phrase) { Ok(()) } else { self.expected(&phrase.to_uppercase()) }
    }

    pub fn next_word(&mut self) -> Parsed<String> {
        let word = self.word_at(0).map_or_else(|| self.expected("a keyword"), Ok)?;
        self.0.advance_token();
        Ok(word)
    }

    pub fn expected<T>(&self, what: &str) -> Parsed<T> {
        self.0.expected(what, self.0.peek_token())
    }
}

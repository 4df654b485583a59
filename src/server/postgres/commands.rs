//! The statements that drivers send about their connection. They never reach a session.

use std::time::Duration;

use crate::Script;
use crate::sql::setting;

/// Any value of these changes nothing here.
const IGNORED: [&str; 4] = ["application_name", "extra_float_digits", "client_min_messages", "lock_timeout"];

#[derive(Clone)]
pub enum Command {
    Begin {
        read_only: bool,
    },
    Commit,
    Rollback,
    Savepoint,
    RollbackToSavepoint,
    /// Zero is none.
    Timeout(Duration),
    /// One statement by name, or all.
    Deallocate(Option<String>),
    Discard,
    Show(&'static str, &'static str),
    /// It does nothing, and is answered with this tag.
    Nothing(&'static str),
}

/// `None` for anything else, which is then parsed, and perhaps refused, as any SQL is.
pub fn recognize(script: &Script) -> Option<Command> {
    let words = script.opening();
    let words: Vec<&str> = words.iter().map(String::as_str).collect();
    Some(match words[..] {
        // Each statement sees its own moment, so a stricter level would be a false promise.
        ["begin", ..] | ["start", "transaction", ..]
            if !words.contains(&"serializable") && !words.contains(&"repeatable") =>
        {
            Command::Begin { read_only: words.contains(&"only") }
        }
        ["commit" | "end"] | ["commit" | "end", "work" | "transaction"] => Command::Commit,
        ["rollback" | "abort"] | ["rollback" | "abort", "work" | "transaction"] => Command::Rollback,
        ["rollback", "to", ..] => Command::RollbackToSavepoint,
        ["savepoint", _] => Command::Savepoint,
        ["release", ..] => Command::Nothing("RELEASE"),
        ["deallocate", .., "all"] => Command::Deallocate(None),
        ["deallocate", .., name] => Command::Deallocate(Some(name.into())),
        ["discard", "all"] => Command::Discard,
        ["close", "all"] => Command::Nothing("CLOSE CURSOR ALL"),
        ["unlisten", _] => Command::Nothing("UNLISTEN"),
        ["reset", "all" | "statement_timeout"] => Command::Timeout(Duration::ZERO),
        ["reset", name] if setting(name).is_some() || IGNORED.contains(&name) => Command::Nothing("RESET"),
        ["show", "transaction", "isolation", "level"] => show("transaction_isolation")?,
        ["show", "time", "zone"] => show("timezone")?,
        ["show", name] => show(name)?,
        ["set", .., "transaction", "isolation", "level", "read", "committed"] => Command::Nothing("SET"),
        ["set", "session" | "local", ref rest @ ..] | ["set", ref rest @ ..] => set(rest)?,
        _ => return None,
    })
}

fn set(words: &[&str]) -> Option<Command> {
    let (name, value) = match words {
        ["time", "zone", value] => ("timezone", value.to_string()),
        [name, "=" | "to", value @ ..] => (*name, value.concat()),
        _ => return None,
    };
    if name == "statement_timeout" {
        let milliseconds = if value == "default" { Ok(0) } else { value.parse() };
        return milliseconds
            .map(Duration::from_millis)
            .ok()
            .or_else(|| humantime::parse_duration(&value).ok())
            .map(Command::Timeout);
    }
    let letters = |text: &str| text.chars().filter(char::is_ascii_alphanumeric).collect::<String>().to_lowercase();
    let is_same = |(_, fixed): (&str, &str)| {
        value == "default" || [fixed, fixed.split(',').next().unwrap_or(fixed)].map(letters).contains(&letters(&value))
    };
    (IGNORED.contains(&name) || setting(name).is_some_and(is_same)).then_some(Command::Nothing("SET"))
}

fn show(name: &str) -> Option<Command> {
    setting(name).map(|(name, value)| Command::Show(name, value))
}

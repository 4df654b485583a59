//! From SQL text to a statement: splitting, parameters, the allow-list, limits, and the case of names.

pub mod nesting;
pub mod parameter_types;
pub mod parameters;
pub mod redact;
pub mod script;
pub mod spelling;
pub mod statement;
pub mod words;

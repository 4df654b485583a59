//! What a PostgreSQL client is told of the server.

use super::POSTGRES_VERSION;

/// The settings that are sent after a login. None can be changed.
pub const REPORTED_SETTINGS: [(&str, &str); 9] = [
    ("server_version", POSTGRES_VERSION),
    ("server_encoding", "UTF8"),
    ("client_encoding", "UTF8"),
    ("DateStyle", "ISO, MDY"),
    ("IntervalStyle", "postgres"),
    ("TimeZone", "UTC"),
    ("integer_datetimes", "on"),
    ("standard_conforming_strings", "on"),
    ("is_superuser", "off"),
];

const OTHERS: [(&str, &str); 8] = [
    ("server_version_num", "150000"),
    ("search_path", "public"),
    ("transaction_isolation", "read committed"),
    ("default_transaction_isolation", "read committed"),
    ("transaction_read_only", "off"),
    ("max_identifier_length", "128"),
    ("default_table_access_method", "heap"),
    ("jit", "off"),
];

pub fn setting(name: &str) -> Option<(&'static str, &'static str)> {
    REPORTED_SETTINGS.into_iter().chain(OTHERS).find(|(known, _)| known.eq_ignore_ascii_case(name))
}

//! Any text parses or is refused, and a statement's own text parses to the same statement.
#![no_main]

use cloakroom::Statement;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let sql = String::from_utf8_lossy(input);
    Statement::is_complete(&sql);
    for statement in Statement::parse_all(&sql).unwrap_or_default() {
        let again = Statement::parse_all(&statement.text()).unwrap();
        assert_eq!(again.iter().map(traits).collect::<Vec<_>>(), [traits(&statement)]);
    }
});

fn traits(statement: &Statement) -> (String, String, bool, bool) {
    (statement.text(), statement.tag(None), statement.changes(), statement.has_rows())
}

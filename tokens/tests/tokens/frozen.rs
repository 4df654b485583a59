//! Stored tokens must never change. `frozen.tsv` has a key, a scheme, a value and its token on each line.
//! Lines are only ever added to it.

use cloakroom_tokens::SCHEMES;

use super::*;

#[test]
fn frozen_tokens_are_still_made_and_reversed() {
    let lines: Vec<Vec<&str>> = include_str!("frozen.tsv").lines().map(|line| line.split('\t').collect()).collect();
    for line in &lines {
        let (key, element, value, token) = (line[0], element(line[1]), text([line[2]]), text([line[3]]));
        assert_eq!(key, hex::encode(KEY));
        if element.scheme().is_deterministic() {
            assert_eq!(strings(&element.protect(&element.read_typed(&value).unwrap()).unwrap()), [line[3]], "{line:?}");
        }
        if element.scheme().is_reversible() {
            assert_eq!(
                &element.reveal(&element.read_typed(&token).unwrap(), &DataType::Utf8).unwrap(),
                &value,
                "{line:?}"
            );
        }
    }
    for (scheme, _) in SCHEMES {
        assert!(lines.iter().any(|line| line[1].split(' ').next() == Some(scheme)), "{scheme} has no frozen token");
    }
}

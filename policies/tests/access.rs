#![expect(clippy::unwrap_used, reason = "a test fails by panicking")]

use cloakroom_policies::Privilege::*;
use cloakroom_policies::*;

/// Masks are numbers here: the greater shows more.
type Mask = u8;
const NOW: i64 = 100;

fn table() -> Scope {
    Scope::Table { name: "t".into(), path: Vec::new() }
}

fn element() -> Scope {
    Scope::Element("ssn".into())
}

fn grant(grantee: &str, privilege: Privilege, scope: Scope) -> Grant<Mask> {
    Grant {
        key: GrantKey { grantee: grantee.into(), effect: Effect::Grant, privilege, scope, row_filter: None },
        mask: None,
        until: None,
    }
}

fn deny(grantee: &str, privilege: Privilege, scope: Scope) -> Grant<Mask> {
    let mut denial = grant(grantee, privilege, scope);
    denial.key.effect = Effect::Deny;
    denial
}

fn select_where(grantee: &str, filter: &str) -> Grant<Mask> {
    let mut select = grant(grantee, Select, table());
    select.key.row_filter = Some(filter.into());
    select
}

/// What the user sees of `t.ssn`, on which rows, and whether they may detokenize. The user holds the roles
/// `a` and `b`, and `b` holds `c`, which holds `b` again.
fn decide(grants: impl IntoIterator<Item = Grant<Mask>>) -> (String, bool) {
    let mut policy = Policy::default();
    for (name, roles) in [("user", &["a", "b"][..]), ("a", &[]), ("b", &["c"]), ("c", &["b"])] {
        let kind = if name == "user" { PrincipalKind::User } else { PrincipalKind::Role };
        policy.put_principal(Principal {
            roles: roles.iter().map(|role| role.to_string()).collect(),
            ..Principal::new(name, kind)
        });
    }
    grants.into_iter().for_each(|grant| policy.put_grant(grant));
    assert!(policy.access("a", NOW).is_none(), "a role is no user");
    let (access, path) = (policy.access("user", NOW).unwrap(), ["ssn".to_owned()]);
    let facts = [TableFacts { name: "t", protected: vec![Protected { path: &path, element: "ssn" }] }];
    let rows = |rows: &Rows| {
        if let Rows::Matching(filters) = rows { Vec::from_iter(filters.clone()).join("|") } else { "all".into() }
    };
    let seen = access.table(&facts[0]).map_or("denied".into(), |table| match &table.columns[0].view {
        View::Token => format!("{}: token", rows(&table.rows)),
        View::Revealed { mask, rows: covered, .. } => format!(
            "{}: {} on {}",
            rows(&table.rows),
            mask.map_or("clear".into(), |mask| format!("mask {mask}")),
            rows(covered)
        ),
    });
    (seen, access.detokenize("ssn", &facts).is_some())
}

#[test]
fn nothing_is_allowed_by_default_and_a_denial_wins() {
    assert_eq!(decide([]), ("denied".into(), false));
    assert_eq!(decide([grant("user", Admin, Scope::Everything)]), ("denied".into(), false));
    assert_eq!(decide([grant("user", Select, table()), deny("c", Select, table())]).0, "denied");
    assert_eq!(
        decide([grant("a", Select, table()), grant("a", Reveal, element()), deny("c", Reveal, table())]),
        ("all: token".into(), false)
    );
}

#[test]
fn roles_add_up_without_spreading() {
    let (north, south) = (select_where("a", "north"), select_where("c", "south"));
    assert_eq!(decide([north.clone(), south.clone()]).0, "north|south: token");
    assert_eq!(
        decide([north.clone(), south.clone(), grant("b", Reveal, element())]),
        ("north|south: clear on south".into(), false)
    );
    assert_eq!(decide([north, grant("b", Reveal, element())]), ("north: clear on all".into(), false));
    assert_eq!(
        decide([south, grant("a", Select, table()), grant("a", Reveal, element())]),
        ("all: clear on all".into(), true)
    );
}

#[test]
fn clear_beats_the_greater_mask_which_beats_the_lesser() {
    let masked = |grantee, mask| Grant { mask: Some(mask), ..grant(grantee, Reveal, element()) };
    assert_eq!(
        decide([grant("user", Select, table()), masked("a", 2), masked("b", 1)]),
        ("all: mask 2 on all".into(), false)
    );
    assert_eq!(
        decide([grant("user", Select, table()), masked("a", 2), grant("c", Reveal, table())]),
        ("all: clear on all".into(), false)
    );
}

#[test]
fn the_end_of_a_select_does_not_widen_its_reveal() {
    let ended = Grant { until: Some(NOW), ..select_where("a", "north") };
    assert_eq!(decide([ended.clone()]).0, "denied");
    assert_eq!(
        decide([ended, grant("a", Reveal, element()), grant("b", Select, table())]),
        ("all: token".into(), false)
    );
}

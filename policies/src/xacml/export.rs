//! Grants as an XACML 3.0 policy.

use chrono::DateTime;

use super::parse::VERSION_3;
use super::{ACTION, ACTION_ID, ACTIONS, CURRENT, ENVIRONMENT, RESOURCE, RESOURCE_ID, ROLE, SUBJECT, SUBJECT_ID};
use crate::{Effect, Grant, Policy, PrincipalKind, Scope};

const FUNCTION: &str = "urn:oasis:names:tc:xacml:1.0:function";
const TYPE: &str = "http://www.w3.org/2001/XMLSchema#";

/// The error holds the grants that it cannot express. With `tables_only`, privileges that are no action are left out.
pub fn export<M: Clone + Ord>(policy: &Policy<M>, tables_only: bool) -> Result<String, Vec<&Grant<M>>> {
    let (mut rules, mut refused) = (String::new(), Vec::new());
    for (grant, number) in policy.grants().zip(1..) {
        let action = ACTIONS.iter().find(|(privilege, _)| *privilege == grant.key.privilege).map(|(_, action)| *action);
        let (action, table) = match (action, &grant.key.scope) {
            (None, _) if tables_only => continue,
            (Some(action), Scope::Everything) => (action, None),
            (Some(action), Scope::Table { name, path }) if path.is_empty() && grant.key.row_filter.is_none() => {
                (action, Some(name))
            }
            _ => {
                refused.push(grant);
                continue;
            }
        };
        let is_user = policy.principal(&grant.key.grantee).is_some_and(|grantee| grantee.kind == PrincipalKind::User);
        let mut target = any_of("string-equal", &grant.key.grantee, SUBJECT, if is_user { SUBJECT_ID } else { ROLE });
        target.extend(table.map(|table| any_of("string-equal", table, RESOURCE, RESOURCE_ID)));
        target += &any_of("string-equal", action, ACTION, ACTION_ID);
        let until = grant
            .until
            .and_then(|until| DateTime::from_timestamp(until, 0))
            .map(|until| until.format("%FT%TZ").to_string());
        target.extend(
            until.map(|until| any_of("dateTime-greater-than", &until, ENVIRONMENT, &format!("{CURRENT}dateTime"))),
        );
        let effect = if grant.key.effect == Effect::Grant { "Permit" } else { "Deny" };
        rules += &format!(
            "  <Rule RuleId=\"grant-{number}\" Effect=\"{effect}\">\n    <Target>\n{target}    </Target>\n  </Rule>\n"
        );
    }
    let algorithm = "urn:oasis:names:tc:xacml:3.0:rule-combining-algorithm:deny-overrides";
    let start = format!(
        "<Policy xmlns=\"{VERSION_3}\" PolicyId=\"cloakroom-grants\" Version=\"1.0\"\n    RuleCombiningAlgId=\"{algorithm}\">"
    );
    if refused.is_empty() {
        Ok(format!("<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n{start}\n  <Target/>\n{rules}</Policy>"))
    } else {
        Err(refused)
    }
}

fn any_of(function: &str, value: &str, category: &str, attribute: &str) -> String {
    let (kind, value) = (
        function.split('-').next().unwrap_or_default(),
        value.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;"),
    );
    format!(
        "      <AnyOf><AllOf><Match MatchId=\"{FUNCTION}:{function}\">
        <AttributeValue DataType=\"{TYPE}{kind}\">{value}</AttributeValue>
        <AttributeDesignator Category=\"{category}\"
            AttributeId=\"{attribute}\" DataType=\"{TYPE}{kind}\" MustBePresent=\"false\"/>
      </Match></AllOf></AnyOf>\n"
    )
}

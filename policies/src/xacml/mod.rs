//! XACML 2.0 and 3.0. A [`Document`] is checked whole when it is read, and what it cannot evaluate is refused by name.

mod evaluate;
mod export;
mod functions;
mod parse;
mod request;
mod value;

pub use evaluate::Decision;
pub use export::export;
pub use request::Request;
use serde::{Deserialize, Serialize};

use self::functions::Function;
use self::value::{Type, Value};
use crate::{Effect, Privilege};

pub const SUBJECT: &str = "urn:oasis:names:tc:xacml:1.0:subject-category:access-subject";
pub const RESOURCE: &str = "urn:oasis:names:tc:xacml:3.0:attribute-category:resource";
pub const ACTION: &str = "urn:oasis:names:tc:xacml:3.0:attribute-category:action";
pub const ENVIRONMENT: &str = "urn:oasis:names:tc:xacml:3.0:attribute-category:environment";
pub const SUBJECT_ID: &str = "urn:oasis:names:tc:xacml:1.0:subject:subject-id";
pub const ROLE: &str = "urn:oasis:names:tc:xacml:2.0:subject:role";
pub const RESOURCE_ID: &str = "urn:oasis:names:tc:xacml:1.0:resource:resource-id";
pub const ACTION_ID: &str = "urn:oasis:names:tc:xacml:1.0:action:action-id";
const CURRENT: &str = "urn:oasis:names:tc:xacml:1.0:environment:current-";

pub const ACTIONS: [(Privilege, &str); 7] = [
    (Privilege::Select, "select"),
    (Privilege::Insert, "insert"),
    (Privilege::Update, "update"),
    (Privilege::Delete, "delete"),
    (Privilege::Create, "create"),
    (Privilege::Alter, "alter"),
    (Privilege::Drop, "drop"),
];

/// Why a document or a request cannot be used.
pub type Refusal = String;

/// A policy or a policy set. It is stored as its XML.
#[derive(Clone, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Document {
    pub id: String,
    pub xml: String,
    is_version_2: bool,
    root: Node,
}

/// A rule, a policy or a policy set.
#[derive(Clone)]
struct Node {
    /// All of these must hold; each holds if any of its lists holds whole.
    target: Vec<Vec<Vec<Match>>>,
    body: Body,
    notices: Vec<Notice>,
}

#[derive(Clone)]
enum Body {
    Rule(Effect, Option<Expr>),
    Combination(Algorithm, Vec<Node>),
}

#[derive(Clone, Copy)]
enum Algorithm {
    Overrides(Effect),
    /// How XACML 1.0 and 1.1 combine policies, which treats errors otherwise.
    LegacyOverrides(Effect),
    /// This effect if anything has it, and else the other.
    Unless(Effect),
    FirstApplicable,
    OnlyOneApplicable,
}

/// An obligation, or advice.
#[derive(Clone)]
struct Notice {
    id: String,
    is_obligation: bool,
    on: Effect,
    assignments: Vec<Expr>,
}

#[derive(Clone)]
struct Match {
    function: Function,
    literal: Value,
    attribute: Designator,
}

#[derive(Clone)]
struct Designator {
    category: String,
    id: String,
    issuer: Option<String>,
    data_type: Type,
    must_be_present: bool,
}

#[derive(Clone)]
enum Expr {
    Literal(Value),
    Attribute(Designator),
    Apply(Function, Vec<Expr>),
}

impl Document {
    /// The ids of the obligations that come with a Permit.
    pub fn obligations(&self) -> Vec<&str> {
        let notices = self.nodes().into_iter().flat_map(|node| &node.notices);
        notices
            .filter(|notice| notice.is_obligation && notice.on == Effect::Grant)
            .map(|notice| notice.id.as_str())
            .collect()
    }

    /// What its targets want an attribute to equal.
    pub fn names(&self, attribute: &str) -> Vec<&str> {
        let matches = self.nodes().into_iter().flat_map(|node| node.target.iter().flatten().flatten());
        matches
            .filter(|test| test.attribute.id == attribute && test.function.is_equality())
            .filter_map(|test| test.literal.text())
            .collect()
    }

    pub fn has_deny_rule(&self) -> bool {
        self.nodes().iter().any(|node| matches!(node.body, Body::Rule(Effect::Deny, _)))
    }

    fn nodes(&self) -> Vec<&Node> {
        let mut nodes = vec![&self.root];
        for at in 0.. {
            match nodes.get(at).map(|node| &node.body) {
                Some(Body::Combination(_, children)) => nodes.extend(children),
                Some(Body::Rule(..)) => {}
                None => break,
            }
        }
        nodes
    }
}

impl From<Document> for String {
    fn from(document: Document) -> Self {
        document.xml
    }
}

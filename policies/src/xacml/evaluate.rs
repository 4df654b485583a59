use std::fmt;

use super::functions::Work;
use super::value::Value;
use super::{Algorithm, Body, Document, Expr, Match, Node, Request};
use crate::Effect;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Decision {
    /// A Permit or a Deny, with the ids of its obligations.
    Decided(Effect, Vec<String>),
    NotApplicable,
    /// An error, with the one effect that it could otherwise have had, or `None` for either.
    Indeterminate(Option<Effect>),
}

use Decision::{Decided, Indeterminate, NotApplicable};

impl Decision {
    /// What it comes to for a gateway that carries out no obligations.
    pub fn effect(&self) -> Option<Effect> {
        match self {
            Decided(Effect::Grant, obligations) if obligations.is_empty() => Some(Effect::Grant),
            NotApplicable => None,
            _ => Some(Effect::Deny),
        }
    }
}

impl fmt::Display for Decision {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Decided(Effect::Grant, _) => "Permit",
            Decided(Effect::Deny, _) => "Deny",
            NotApplicable => "NotApplicable",
            Indeterminate(_) => "Indeterminate",
        })
    }
}

impl Document {
    pub fn decide(&self, request: &Request) -> Decision {
        if request.is_malformed {
            Indeterminate(None)
        } else {
            Evaluation { request, is_version_2: self.is_version_2 }.node(&self.root)
        }
    }
}

/// In its results, `None` is an error.
struct Evaluation<'a> {
    request: &'a Request,
    is_version_2: bool,
}

impl Evaluation<'_> {
    fn node(&self, node: &Node) -> Decision {
        let decision = match (self.target(node), &node.body) {
            (Some(false), _) => return NotApplicable,
            (applies, Body::Rule(effect, condition)) => {
                match applies.and_then(|_| condition.as_ref().map_or(Some(true), |test| self.expr(test)?.truth())) {
                    Some(true) => Decided(*effect, Vec::new()),
                    Some(false) => NotApplicable,
                    None => Indeterminate(Some(*effect)),
                }
            }
            (Some(true), Body::Combination(algorithm, children)) => self.combine(*algorithm, children),
            (None, _) if self.is_version_2 => Indeterminate(None),
            (None, Body::Combination(algorithm, children)) => match self.combine(*algorithm, children) {
                Decided(effect, _) => Indeterminate(Some(effect)),
                other => other,
            },
        };
        let Decided(effect, mut obligations) = decision else { return decision };
        for notice in node.notices.iter().filter(|notice| notice.on == effect) {
            if notice.assignments.iter().any(|assignment| self.expr(assignment).is_none()) {
                return Indeterminate(Some(effect));
            }
            obligations.extend(notice.is_obligation.then(|| notice.id.clone()));
        }
        Decided(effect, obligations)
    }

    fn combine(&self, algorithm: Algorithm, children: &[Node]) -> Decision {
        let mut decisions = children.iter().map(|child| self.node(child));
        let winner = match algorithm {
            Algorithm::FirstApplicable => {
                return decisions.find(|decision| *decision != NotApplicable).unwrap_or(NotApplicable);
            }
            Algorithm::OnlyOneApplicable => {
                let mut applicable = children
                    .iter()
                    .map(|child| (self.target(child), child))
                    .filter(|(applies, _)| *applies != Some(false));
                return match (applicable.next(), applicable.next()) {
                    (None, _) => NotApplicable,
                    (Some((Some(_), only)), None) => self.node(only),
                    _ => Indeterminate(None),
                };
            }
            Algorithm::Overrides(effect) | Algorithm::LegacyOverrides(effect) | Algorithm::Unless(effect) => effect,
        };
        let loser = if winner == Effect::Deny { Effect::Grant } else { Effect::Deny };
        let (mut lost, mut errors) = (None::<Vec<String>>, Vec::new());
        for decision in decisions {
            match decision {
                Decided(effect, _) if effect == winner => return decision,
                Decided(_, obligations) => lost.get_or_insert_default().extend(obligations),
                Indeterminate(_) if matches!(algorithm, Algorithm::LegacyOverrides(Effect::Deny)) => {
                    return Decided(winner, Vec::new());
                }
                Indeterminate(could_be) => errors.push(could_be),
                NotApplicable => {}
            }
        }
        let could_be = |effect| errors.iter().any(|error| error.is_none_or(|error| error == effect));
        match (algorithm, lost) {
            (Algorithm::Unless(_), lost) => Decided(loser, lost.unwrap_or_default()),
            (Algorithm::Overrides(_), lost) if could_be(winner) => {
                Indeterminate((lost.is_none() && !could_be(loser)).then_some(winner))
            }
            (_, Some(obligations)) => Decided(loser, obligations),
            _ if errors.is_empty() => NotApplicable,
            _ => Indeterminate((!could_be(winner)).then_some(loser)),
        }
    }

    fn target(&self, node: &Node) -> Option<bool> {
        let any_of = |lists: &Vec<Vec<Match>>| {
            settle(lists.iter().map(|all| settle(all.iter().map(|test| self.matches(test)), false)), true)
        };
        // In 2.0, an error here beats a mismatch.
        let mut results = node.target.iter().map(any_of);
        if self.is_version_2 { results.try_fold(true, |all, next| Some(next? && all)) } else { settle(results, false) }
    }

    fn matches(&self, Match { function, literal, attribute }: &Match) -> Option<bool> {
        settle(
            self.request.bag(attribute)?.into_iter().map(|value| function.call(&[literal.clone(), value])?.truth()),
            true,
        )
    }

    fn expr(&self, expr: &Expr) -> Option<Value> {
        match expr {
            Expr::Literal(value) => Some(value.clone()),
            Expr::Attribute(attribute) => self.request.bag(attribute).map(Value::Bag),
            Expr::Apply(function, arguments) if let Work::Until(stop) = function.work => {
                let first =
                    arguments.iter().map(|argument| self.expr(argument)?.truth()).find(|truth| *truth != Some(!stop));
                first.unwrap_or(Some(!stop)).map(Value::Boolean)
            }
            Expr::Apply(function, arguments) => {
                function.call(&arguments.iter().map(|argument| self.expr(argument)).collect::<Option<Vec<_>>>()?)
            }
        }
    }
}

/// `decisive` if any result is; else an error if any is; else the opposite.
fn settle(results: impl Iterator<Item = Option<bool>>, decisive: bool) -> Option<bool> {
    let mut settled = Some(!decisive);
    for result in results {
        if result == Some(decisive) {
            return result;
        }
        settled = result.and(settled);
    }
    settled
}

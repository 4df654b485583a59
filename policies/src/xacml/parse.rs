//! From XML to a checked document. An element that is not known is an error, never skipped.

use quick_xml::events::Event;

use roxmltree::Node as Element;

use super::functions::{BOOLEAN, Function, Kind};
use super::value::{Type, Value};
use super::{
    ACTION, Algorithm, Body, Designator, Document, ENVIRONMENT, Expr, Match, Node, Notice, RESOURCE, Refusal, SUBJECT,
};
use crate::Effect;

const VERSION_2: &str = "urn:oasis:names:tc:xacml:2.0:policy:schema:os";
pub const VERSION_3: &str = "urn:oasis:names:tc:xacml:3.0:core:schema:wd-17";
const LONGEST: usize = 4 << 20;
const DEEPEST: usize = 64;

type Parsed<T> = Result<T, Refusal>;

impl TryFrom<String> for Document {
    type Error = Refusal;

    fn try_from(xml: String) -> Parsed<Self> {
        let tree = read_xml(&xml)?;
        let root = tree.root_element();
        let namespace = root.tag_name().namespace().filter(|namespace| [VERSION_2, VERSION_3].contains(namespace));
        if namespace.is_none() || !matches!(name(root), "Policy" | "PolicySet") {
            return Err("this is not an XACML 2.0 or 3.0 Policy or PolicySet".into());
        }
        let (id, is_version_2) =
            (required(root, &format!("{}Id", name(root)))?.to_owned(), namespace == Some(VERSION_2));
        let root = node(root)?;
        Ok(Self { id, is_version_2, root, xml })
    }
}

/// A document type is refused, so no entity is ever expanded.
pub fn read_xml(xml: &str) -> Parsed<roxmltree::Document<'_>> {
    // That library recurses, so depth is measured first, by one that does not.
    let (mut depth, mut events) = (0_usize, quick_xml::Reader::from_str(xml));
    while depth <= DEEPEST && xml.len() <= LONGEST {
        match events
            .read_event()
            .map_err(|_| format!("the XML is not well formed at byte {}", events.error_position()))?
        {
            Event::Start(_) => depth += 1,
            Event::End(_) => depth = depth.saturating_sub(1),
            Event::Eof => {
                return roxmltree::Document::parse(xml).map_err(|error| format!("the XML is not well formed: {error}"));
            }
            _ => {}
        }
    }
    Err(format!("the XML is over 4 MiB, or nested over {DEEPEST} deep"))
}

pub fn name<'a>(element: Element<'a, '_>) -> &'a str {
    element.tag_name().name()
}

pub fn children<'a, 'b>(element: Element<'a, 'b>) -> impl Iterator<Item = Element<'a, 'b>> {
    element.children().filter(|child| child.is_element() && name(*child) != "Description")
}

/// A comment may split it.
pub fn text(element: Element) -> String {
    element.children().filter(Element::is_text).filter_map(|text| text.text()).collect()
}

/// The category that an XACML 2.0 element is about.
pub fn category_of<'a>(element: Element<'a, '_>) -> Option<&'a str> {
    let subject = element.attribute("SubjectCategory").unwrap_or(SUBJECT);
    let categories = [("Subject", subject), ("Resource", RESOURCE), ("Action", ACTION), ("Environment", ENVIRONMENT)];
    categories
        .into_iter()
        .find(|(start, _)| name(element).starts_with(start))
        .map(|(_, category)| category)
        .or(element.attribute("Category"))
}

fn node(element: Element) -> Parsed<Node> {
    let (mut target, mut notices, mut condition, mut inner) = (None, Vec::new(), None, Vec::new());
    for child in children(element) {
        match (name(element), name(child)) {
            (_, "Target") if target.is_none() => target = Some(read_target(child)?),
            (_, "Obligations" | "ObligationExpressions" | "AdviceExpressions") => {
                notices.extend(children(child).map(notice).collect::<Parsed<Vec<_>>>()?)
            }
            ("Rule", "Condition") if condition.is_none() => match only(child).and_then(expr)? {
                (test, BOOLEAN) => condition = Some(test),
                _ => return Err(at(child, "a Condition must be true or false")),
            },
            ("Policy", "Rule") | ("PolicySet", "Policy" | "PolicySet") => inner.push(node(child)?),
            // They only name a version of XPath.
            (_, "PolicyDefaults" | "PolicySetDefaults") => {}
            _ => return Err(unsupported(child)),
        }
    }
    let body = match name(element) {
        "Rule" => Body::Rule(effect(element, "Effect")?, condition),
        "Policy" => Body::Combination(algorithm(element, "Rule")?, inner),
        _ => Body::Combination(algorithm(element, "Policy")?, inner),
    };
    Ok(Node { target: target.unwrap_or_default(), body, notices })
}

fn algorithm(element: Element, of: &str) -> Parsed<Algorithm> {
    let id = required(element, &format!("{of}CombiningAlgId"))?;
    let parts = id
        .strip_prefix("urn:oasis:names:tc:xacml:")
        .and_then(|rest| rest.split_once(&format!(":{}-combining-algorithm:", of.to_lowercase())));
    let overrides = |version, effect| {
        if version != "3.0" && of == "Policy" {
            Algorithm::LegacyOverrides(effect)
        } else {
            Algorithm::Overrides(effect)
        }
    };
    Ok(match parts {
        Some((version @ ("1.0" | "1.1" | "3.0"), "deny-overrides" | "ordered-deny-overrides")) => {
            overrides(version, Effect::Deny)
        }
        Some((version @ ("1.0" | "1.1" | "3.0"), "permit-overrides" | "ordered-permit-overrides")) => {
            overrides(version, Effect::Grant)
        }
        Some(("3.0", "deny-unless-permit")) => Algorithm::Unless(Effect::Grant),
        Some(("3.0", "permit-unless-deny")) => Algorithm::Unless(Effect::Deny),
        Some(("1.0", "first-applicable")) => Algorithm::FirstApplicable,
        Some(("1.0", "only-one-applicable")) if of == "Policy" => Algorithm::OnlyOneApplicable,
        _ => return Err(at(element, &format!("the combining algorithm {id} is not supported"))),
    })
}

/// Both versions have three levels: `AnyOf`, `AllOf` and `Match`, or `Subjects`, `Subject` and `SubjectMatch`.
fn read_target(target: Element) -> Parsed<Vec<Vec<Vec<Match>>>> {
    fn level<T>(parent: Element, new: &str, ending: &str, read: impl Fn(Element) -> Parsed<T>) -> Parsed<Vec<T>> {
        let is_old = |child: Element| {
            name(child)
                .strip_suffix(ending)
                .is_some_and(|start| ["Subject", "Resource", "Action", "Environment"].contains(&start))
        };
        let all = children(parent)
            .map(|child| if name(child) == new || is_old(child) { read(child) } else { Err(unsupported(child)) });
        let all = all.collect::<Parsed<Vec<T>>>()?;
        if all.is_empty() && name(parent) != "Target" {
            Err(at(parent, &format!("{} is empty", name(parent))))
        } else {
            Ok(all)
        }
    }
    level(target, "AnyOf", "s", |any| level(any, "AllOf", "", |all| level(all, "Match", "Match", read_match)))
}

fn read_match(element: Element) -> Parsed<Match> {
    let mut function = Function::named(required(element, "MatchId")?).map_err(|cause| at(element, &cause))?;
    match <[_; 2]>::try_from(children(element).map(expr).collect::<Parsed<Vec<_>>>()?) {
        Ok([(Expr::Literal(literal), kind), (Expr::Attribute(attribute), _)]) => {
            let gives = function
                .bind(&[kind, (attribute.data_type, false)], Some(&literal))
                .map_err(|cause| at(element, &cause))?;
            if gives == BOOLEAN {
                Ok(Match { function, literal, attribute })
            } else {
                Err(at(element, "a Match must be true or false"))
            }
        }
        _ => Err(at(element, "a Match has a value, and then a designator")),
    }
}

fn expr(element: Element) -> Parsed<(Expr, Kind)> {
    let data_type = || {
        required(element, "DataType")
            .and_then(|uri| Type::named(uri).ok_or_else(|| at(element, &format!("the type {uri} is not supported"))))
    };
    match name(element) {
        "AttributeValue" => {
            let kind = data_type()?;
            let value = kind.read(&text(element)).filter(|_| children(element).next().is_none());
            Ok((Expr::Literal(value.ok_or_else(|| at(element, "the value is not of its type"))?), (kind, false)))
        }
        "Apply" => apply(element),
        other if other.ends_with("AttributeDesignator") => {
            let must_be_present = Type::Boolean
                .read(element.attribute("MustBePresent").unwrap_or("false"))
                .as_ref()
                .and_then(Value::truth);
            let attribute = Designator {
                category: category_of(element).ok_or_else(|| at(element, "Category is missing"))?.to_owned(),
                id: required(element, "AttributeId")?.to_owned(),
                issuer: element.attribute("Issuer").map(str::to_owned),
                data_type: data_type()?,
                must_be_present: must_be_present.ok_or_else(|| at(element, "MustBePresent is true or false"))?,
            };
            Ok((Expr::Attribute(attribute), (data_type()?, true)))
        }
        _ => Err(unsupported(element)),
    }
}

fn apply(element: Element) -> Parsed<(Expr, Kind)> {
    let (id, mut arguments) = (required(element, "FunctionId")?, children(element).peekable());
    let function = match arguments.next_if(|first| name(*first) == "Function") {
        Some(test) => Function::named(required(test, "FunctionId")?).and_then(|test| Function::over_bag(id, test)),
        None => Function::named(id),
    };
    let mut function = function.map_err(|cause| at(element, &cause))?;
    let (arguments, kinds): (Vec<_>, Vec<_>) = arguments.map(expr).collect::<Parsed<_>>()?;
    let first = if let Some(Expr::Literal(first)) = arguments.first() { Some(first) } else { None };
    let gives = function.bind(&kinds, first).map_err(|cause| at(element, &cause))?;
    Ok((Expr::Apply(function, arguments), gives))
}

fn notice(element: Element) -> Parsed<Notice> {
    let (id, on) = match name(element) {
        "Obligation" | "ObligationExpression" => ("ObligationId", "FulfillOn"),
        "AdviceExpression" => ("AdviceId", "AppliesTo"),
        _ => return Err(unsupported(element)),
    };
    // A literal cannot fail, and nothing here uses its value, so it may be of any type.
    let computed = children(element).filter(|child| name(*child) != "AttributeAssignment").map(only);
    let computed = computed.filter(|inner| !inner.as_ref().is_ok_and(|inner| name(*inner) == "AttributeValue"));
    let assignments = computed.map(|inner| Ok(expr(inner?)?.0)).collect::<Parsed<_>>()?;
    Ok(Notice {
        id: required(element, id)?.to_owned(),
        is_obligation: id == "ObligationId",
        on: effect(element, on)?,
        assignments,
    })
}

fn effect(element: Element, attribute: &str) -> Parsed<Effect> {
    match required(element, attribute)? {
        "Permit" => Ok(Effect::Grant),
        "Deny" => Ok(Effect::Deny),
        _ => Err(at(element, &format!("{attribute} is Permit or Deny"))),
    }
}

fn only<'a, 'b>(element: Element<'a, 'b>) -> Parsed<Element<'a, 'b>> {
    let mut all = children(element);
    all.next()
        .filter(|_| all.next().is_none())
        .ok_or_else(|| at(element, &format!("{} has exactly one expression", name(element))))
}

fn required<'a>(element: Element<'a, '_>, attribute: &str) -> Parsed<&'a str> {
    element.attribute(attribute).ok_or_else(|| at(element, &format!("{} lacks {attribute}", name(element))))
}

fn unsupported(element: Element) -> Refusal {
    at(element, &format!("the element {} is not supported here", name(element)))
}

fn at(element: Element, cause: &str) -> Refusal {
    format!("line {}: {cause}", element.document().text_pos_at(element.range().start).row)
}

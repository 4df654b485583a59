use chrono::DateTime;

use super::parse::{category_of, children, name, read_xml, text};
use super::value::{Type, Value};
use super::{
    ACTION, ACTION_ID, CURRENT, Designator, ENVIRONMENT, RESOURCE, RESOURCE_ID, ROLE, Refusal, SUBJECT, SUBJECT_ID,
};
use crate::Principal;

/// What is asked: attributes of a subject, a resource, an action and the environment.
#[derive(Clone, Default)]
pub struct Request {
    attributes: Vec<Attribute>,
    /// The standard makes such a request Indeterminate.
    pub(super) is_malformed: bool,
}

#[derive(Clone)]
struct Attribute {
    category: String,
    id: String,
    issuer: Option<String>,
    text: String,
    reading: Reading,
}

#[derive(Clone, Copy, PartialEq)]
enum Reading {
    /// `None` for a type that no policy here can ask for.
    As(Option<Type>),
    AsAsked,
    Name,
}

impl Request {
    /// `now` is in seconds since 1970, and is used where the request gives no time.
    pub fn from_xml(xml: &str, now: i64) -> Result<Self, Refusal> {
        let (tree, mut request) = (read_xml(xml)?, Self::default());
        if name(tree.root_element()) != "Request" {
            return Err("this is not an XACML Request".into());
        } else if children(tree.root_element()).any(|group| name(group) == "MultiRequests") {
            return Err("the element MultiRequests is not supported".into());
        }
        for group in children(tree.root_element()) {
            for (attribute, value) in children(group)
                .filter(|child| name(*child) == "Attribute")
                .flat_map(|attribute| children(attribute).map(move |value| (attribute, value)))
            {
                match (
                    category_of(group),
                    attribute.attribute("AttributeId"),
                    value.attribute("DataType").or(attribute.attribute("DataType")),
                ) {
                    (Some(category), Some(id), Some(uri)) => {
                        request.add(category, id, &text(value), Reading::As(Type::named(uri))).issuer =
                            attribute.attribute("Issuer").map(str::to_owned)
                    }
                    _ => request.is_malformed = true,
                }
            }
        }
        Ok(request.at(now))
    }

    pub(crate) fn by<'a>(user: &Principal, roles: impl Iterator<Item = &'a String>, now: i64) -> Self {
        let mut request = Self::default();
        request.add(SUBJECT, SUBJECT_ID, &user.name, Reading::Name);
        roles.filter(|role| **role != user.name).for_each(|role| _ = request.add(SUBJECT, ROLE, role, Reading::Name));
        let own = user.attributes.iter().filter(|(name, _)| ![SUBJECT_ID, ROLE].contains(&name.as_str()));
        own.for_each(|(name, value)| _ = request.add(SUBJECT, name, value, Reading::AsAsked));
        request.at(now)
    }

    pub(crate) fn about(&self, resource: &str, action: &str) -> Self {
        let mut request = self.clone();
        request.add(RESOURCE, RESOURCE_ID, resource, Reading::Name);
        request.add(ACTION, ACTION_ID, action, Reading::Name);
        request
    }

    /// `None` if a value is not of its type, or if one that must be present is not.
    pub(super) fn bag(&self, wanted: &Designator) -> Option<Vec<Value>> {
        let is_textual = matches!(wanted.data_type, Type::String | Type::AnyUri);
        let is_wanted = |attribute: &&Attribute| {
            let has_id = match attribute.reading {
                Reading::As(kind) => kind == Some(wanted.data_type) && attribute.id == wanted.id,
                Reading::AsAsked => attribute.id == wanted.id.to_lowercase(),
                Reading::Name => is_textual && attribute.id == wanted.id,
            };
            has_id
                && attribute.category == wanted.category
                && (wanted.issuer.is_none() || wanted.issuer == attribute.issuer)
        };
        let read = |attribute: &Attribute| {
            if attribute.reading == Reading::Name {
                Some(Value::Name(attribute.text.clone()))
            } else {
                wanted.data_type.read(&attribute.text)
            }
        };
        self.attributes
            .iter()
            .filter(is_wanted)
            .map(read)
            .collect::<Option<Vec<_>>>()
            .filter(|bag| !bag.is_empty() || !wanted.must_be_present)
    }

    fn at(mut self, now: i64) -> Self {
        for (ending, kind, format) in
            [("dateTime", Type::DateTime, "%FT%TZ"), ("date", Type::Date, "%FZ"), ("time", Type::Time, "%TZ")]
        {
            let id = format!("{CURRENT}{ending}");
            if self.attributes.iter().all(|attribute| attribute.id != id) {
                self.add(
                    ENVIRONMENT,
                    &id,
                    &DateTime::from_timestamp(now, 0).unwrap_or_default().format(format).to_string(),
                    Reading::As(Some(kind)),
                );
            }
        }
        self
    }

    fn add(&mut self, category: &str, id: &str, text: &str, reading: Reading) -> &mut Attribute {
        let at = self.attributes.len();
        self.attributes.push(Attribute {
            category: category.into(),
            id: id.into(),
            issuer: None,
            text: text.into(),
            reading,
        });
        &mut self.attributes[at]
    }
}

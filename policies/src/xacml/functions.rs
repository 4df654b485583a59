//! XACML's functions: the types that each takes, and what it gives.

use std::cmp::Ordering::{self, Equal, Greater, Less};

use regex::{Regex, RegexBuilder};

use super::Refusal;
use super::value::{TYPES, Type, Value};

/// A type, and whether it is a bag of it.
pub type Kind = (Type, bool);

pub const BOOLEAN: Kind = (Type::Boolean, false);

#[derive(Clone)]
pub struct Function {
    pub name: String,
    pub work: Work,
    /// If `repeats`, the last may come any number of times.
    takes: Vec<Kind>,
    repeats: bool,
    gives: Kind,
}

#[derive(Clone)]
pub enum Work {
    /// `None` is an error.
    Plain(fn(&[Value]) -> Option<Value>),
    Compare(&'static [Ordering]),
    /// Its arguments are evaluated in order, up to the first that is this.
    Until(bool),
    /// With the pattern as it is, and for names.
    Matches(Option<Box<[Regex; 2]>>),
    /// Tests a value against each of a bag, up to the first that gives this.
    Each(Box<Function>, bool),
}

impl Function {
    pub fn named(id: &str) -> Result<Self, Refusal> {
        let name = ["1.0", "2.0", "3.0"]
            .iter()
            .find_map(|version| id.strip_prefix(&format!("urn:oasis:names:tc:xacml:{version}:function:")));
        name.and_then(Self::find).ok_or_else(|| format!("the function {id} is not supported"))
    }

    /// `any-of` or `all-of`, which take a function.
    pub fn over_bag(id: &str, test: Self) -> Result<Self, Refusal> {
        let stops_at = [":function:all-of", ":function:any-of"].iter().position(|name| id.ends_with(name));
        match (stops_at, &test.takes[..]) {
            (Some(at), &[first, (second, false)])
                if test.gives == BOOLEAN && !matches!(test.work, Work::Matches(_)) =>
            {
                let (takes, work) = (vec![first, (second, true)], Work::Each(test.into(), at == 1));
                Ok(Self { name: id.to_owned(), work, takes, repeats: false, gives: BOOLEAN })
            }
            _ => Err(format!("the function {id} is not supported with {}", test.name)),
        }
    }

    pub fn is_equality(&self) -> bool {
        matches!(self.work, Work::Compare([Equal]))
    }

    /// Checks the arguments' types, and returns the result's. `first` is the first argument, if that is a literal.
    pub fn bind(&mut self, arguments: &[Kind], first: Option<&Value>) -> Result<Kind, Refusal> {
        let counts = if self.repeats { self.takes.len() - 1..=usize::MAX } else { self.takes.len()..=self.takes.len() };
        let fits = |(at, kind): (usize, &Kind)| self.takes.get(at).or(self.takes.last()) == Some(kind);
        if !counts.contains(&arguments.len()) || !arguments.iter().enumerate().all(fits) {
            return Err(format!("the function {} is given arguments of the wrong number or type", self.name));
        }
        if let Work::Matches(patterns) = &mut self.work {
            // XML Schema subtracts classes with `-[`, which here would mean something else.
            let pattern = first.and_then(Value::text).filter(|pattern| !pattern.contains("-["));
            let build = |folds| RegexBuilder::new(pattern?).case_insensitive(folds).size_limit(1 << 20).build().ok();
            let both = build(false)
                .zip(build(true))
                .ok_or_else(|| format!("the pattern of {} is not a literal that is supported", self.name))?;
            *patterns = Some(Box::new(both.into()));
        }
        Ok(self.gives)
    }

    pub fn call(&self, arguments: &[Value]) -> Option<Value> {
        let truth = match (&self.work, arguments) {
            (Work::Plain(work), _) => return work(arguments),
            (Work::Compare(orders), [a, b]) => a.compare(b).is_some_and(|order| orders.contains(&order)),
            (Work::Until(stop), _) => arguments.iter().any(|value| value.truth() == Some(*stop)) == *stop,
            (Work::Matches(patterns), [_, text]) => {
                patterns.as_ref()?[usize::from(matches!(text, Value::Name(_)))].is_match(text.text()?)
            }
            (Work::Each(test, stop), [value, bag]) => {
                let results = bag
                    .bag()?
                    .iter()
                    .map(|item| test.call(&[value.clone(), item.clone()])?.truth())
                    .collect::<Option<Vec<_>>>()?;
                results.contains(stop) == *stop
            }
            _ => return None,
        };
        Some(Value::Boolean(truth))
    }

    fn find(name: &str) -> Option<Self> {
        use Value::{Bag, Boolean, Double, Integer, Text};
        use Work::{Compare, Plain, Until};
        let (kind, operation) = TYPES
            .iter()
            .find_map(|(kind, prefix)| Some((*kind, name.strip_prefix(prefix)?.strip_prefix('-')?)))
            .unwrap_or((Type::Boolean, name));
        let (one, bag, integer, double) = ((kind, false), (kind, true), (Type::Integer, false), (Type::Double, false));
        let (is_number, is_string, is_bare) =
            (one == integer || one == double, kind == Type::String, operation == name);
        let is_ordered = !matches!(kind, Type::Boolean | Type::AnyUri | Type::X500Name);
        let (takes, gives, work): (&[Kind], _, _) = match operation {
            "and" | "or" if is_bare => (&[BOOLEAN], BOOLEAN, Until(operation == "or")),
            "not" if is_bare => (&[BOOLEAN], BOOLEAN, Plain(|all| Some(Boolean(!all[0].truth()?)))),
            _ if is_bare => return None,
            "equal" => (&[one, one], BOOLEAN, Compare(&[Equal])),
            "greater-than" if is_ordered => (&[one, one], BOOLEAN, Compare(&[Greater])),
            "greater-than-or-equal" if is_ordered => (&[one, one], BOOLEAN, Compare(&[Greater, Equal])),
            "less-than" if is_ordered => (&[one, one], BOOLEAN, Compare(&[Less])),
            "less-than-or-equal" if is_ordered => (&[one, one], BOOLEAN, Compare(&[Less, Equal])),
            "one-and-only" => {
                (&[bag], one, Plain(|all| if let [only] = all[0].bag()? { Some(only.clone()) } else { None }))
            }
            "bag-size" => (&[bag], integer, Plain(|all| Some(Integer(all[0].bag()?.len() as i64)))),
            "is-in" => (&[one, bag], BOOLEAN, Plain(|all| Some(Boolean(all[0].is_in(all[1].bag()?))))),
            "bag" => (&[one], bag, Plain(|all| Some(Bag(all.to_vec())))),
            "intersection" => (&[bag, bag], bag, Plain(|all| Some(Bag(common(&all[0], &all[1])?)))),
            "union" => (&[bag, bag], bag, Plain(|all| Some(Bag(distinct(all[0].bag()?.iter().chain(all[1].bag()?)))))),
            "at-least-one-member-of" => {
                (&[bag, bag], BOOLEAN, Plain(|all| Some(Boolean(!common(&all[0], &all[1])?.is_empty()))))
            }
            "subset" => (&[bag, bag], BOOLEAN, Plain(|all| is_subset(&all[0], &all[1]).map(Boolean))),
            "set-equals" => (
                &[bag, bag],
                BOOLEAN,
                Plain(|all| Some(Boolean(is_subset(&all[0], &all[1])? && is_subset(&all[1], &all[0])?))),
            ),
            "add" if is_number => (&[one, one, one], one, Plain(|all| fold(all, i64::checked_add, |a, b| Some(a + b)))),
            "multiply" if is_number => {
                (&[one, one, one], one, Plain(|all| fold(all, i64::checked_mul, |a, b| Some(a * b))))
            }
            "subtract" if is_number => (&[one, one], one, Plain(|all| fold(all, i64::checked_sub, |a, b| Some(a - b)))),
            "divide" if is_number => {
                (&[one, one], one, Plain(|all| fold(all, i64::checked_div, |a, b| (b != 0.0).then(|| a / b))))
            }
            "mod" if one == integer => (&[one, one], one, Plain(|all| fold(all, i64::checked_rem, |_, _| None))),
            "abs" if is_number => (
                &[one],
                one,
                Plain(|all| fold(&[all[0].clone(), all[0].clone()], |a, _| a.checked_abs(), |a, _| Some(a.abs()))),
            ),
            "to-double" if one == integer => (
                &[one],
                double,
                Plain(|all| if let Integer(number) = all[0] { Some(Double(number as f64)) } else { None }),
            ),
            "regexp-match" if is_string || kind == Type::AnyUri => {
                (&[(Type::String, false), one], BOOLEAN, Work::Matches(None))
            }
            "starts-with" if is_string => (
                &[one, one],
                BOOLEAN,
                Plain(|all| all[0].texts(&all[1]).map(|(part, text)| Boolean(text.starts_with(&part)))),
            ),
            "ends-with" if is_string => (
                &[one, one],
                BOOLEAN,
                Plain(|all| all[0].texts(&all[1]).map(|(part, text)| Boolean(text.ends_with(&part)))),
            ),
            "contains" if is_string => (
                &[one, one],
                BOOLEAN,
                Plain(|all| all[0].texts(&all[1]).map(|(part, text)| Boolean(text.contains(&part)))),
            ),
            "equal-ignore-case" if is_string => (
                &[one, one],
                BOOLEAN,
                Plain(|all| Some(Boolean(all[0].text()?.to_lowercase() == all[1].text()?.to_lowercase()))),
            ),
            "normalize-space" if is_string => (
                &[one],
                one,
                Plain(|all| Some(if let Text(text) = &all[0] { Text(text.trim().to_owned()) } else { all[0].clone() })),
            ),
            "normalize-to-lower-case" if is_string => {
                (&[one], one, Plain(|all| Some(Text(all[0].text()?.to_lowercase()))))
            }
            "in-range" if kind == Type::Time => (&[one, one, one], BOOLEAN, Plain(time_in_range)),
            _ => return None,
        };
        let repeats = matches!(operation, "and" | "or" | "bag" | "add" | "multiply");
        Some(Self { name: name.to_owned(), work, takes: takes.to_vec(), repeats, gives })
    }
}

fn fold(all: &[Value], integers: fn(i64, i64) -> Option<i64>, doubles: fn(f64, f64) -> Option<f64>) -> Option<Value> {
    all[1..].iter().try_fold(all[0].clone(), |sum, next| match (sum, next) {
        (Value::Integer(a), Value::Integer(b)) => integers(a, *b).map(Value::Integer),
        (Value::Double(a), Value::Double(b)) => doubles(a, *b).map(Value::Double),
        _ => None,
    })
}

fn distinct<'a>(values: impl Iterator<Item = &'a Value>) -> Vec<Value> {
    let mut kept = Vec::new();
    values.for_each(|value| kept.extend((!value.is_in(&kept)).then(|| value.clone())));
    kept
}

fn common(a: &Value, b: &Value) -> Option<Vec<Value>> {
    let b = b.bag()?;
    Some(distinct(a.bag()?.iter().filter(|value| value.is_in(b))))
}

fn is_subset(a: &Value, b: &Value) -> Option<bool> {
    let b = b.bag()?;
    Some(a.bag()?.iter().all(|value| value.is_in(b)))
}

/// The range may cross midnight.
fn time_in_range(all: &[Value]) -> Option<Value> {
    let [Value::Moment(time), Value::Moment(start), Value::Moment(end)] = all else { return None };
    let after_start =
        |moment: &chrono::DateTime<chrono::Utc>| (*moment - *start).num_milliseconds().rem_euclid(86_400_000);
    Some(Value::Boolean(after_start(time) <= after_start(end)))
}

//! Cloakroom's SQL functions. Each is made for one statement, and closes over what its caller may do.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, StringArray, new_empty_array};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, FieldRef, Schema};
use cloakroom_tokens::Element;
use datafusion::common::{self, ScalarValue, plan_err};
use datafusion::logical_expr::{
    ColumnarValue, Expr, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::{Column, InListExpr};

use super::Direction;
use super::guard::Marks;
use crate::caller::Caller;
use crate::error::engine_errors;
use crate::{Error, Result};

/// What a function means to the guard.
#[derive(Clone)]
pub enum Role {
    Ordinary,
    Tokenize,
    Detokenize,
    /// `token(column)`, which the guard removes.
    Token,
    /// `lookup(value)`, which the guard turns into a test.
    Lookup,
    /// Reveals or masks a stored column, which then has these marks.
    Show(Marks),
    /// The token of a value that the caller sees clear.
    TokenOf(Arc<Element>),
    /// A condition on revealed values, which must stay above the reveal.
    Late,
    /// Whether a token is one of these.
    OneOf(ArrayRef),
}

type ReturnType = dyn Fn(&ReturnFieldArgs) -> common::Result<DataType> + Send + Sync;
type Body = dyn Fn(&[ArrayRef], usize) -> Result<ArrayRef> + Send + Sync;

pub struct Function {
    name: &'static str,
    signature: Signature,
    pub role: Role,
    return_type: Box<ReturnType>,
    body: Box<Body>,
}

impl Function {
    /// A function of `arguments` arguments, whose result depends on them alone.
    pub fn pure(
        name: &'static str,
        role: Role,
        arguments: usize,
        result: DataType,
        body: impl Fn(&[ArrayRef], usize) -> Result<ArrayRef> + Send + Sync + 'static,
    ) -> Arc<ScalarUDF> {
        // Otherwise the engine would copy a reveal into each filter on its result.
        let volatility =
            if matches!(role, Role::Show(_) | Role::Late) { Volatility::Volatile } else { Volatility::Stable };
        let signature =
            if arguments == 0 { Signature::nullary(volatility) } else { Signature::any(arguments, volatility) };
        Self { name, signature, role, return_type: Box::new(move |_| Ok(result.clone())), body: Box::new(body) }
            .into_udf()
    }

    pub fn of(udf: &ScalarUDF) -> Option<&Self> {
        udf.inner().downcast_ref()
    }

    fn into_udf(self) -> Arc<ScalarUDF> {
        Arc::new(ScalarUDF::from(self))
    }
}

pub fn is_show(expr: &Expr) -> bool {
    matches!(expr, Expr::ScalarFunction(call) if Function::of(&call.func).is_some_and(|own| matches!(own.role, Role::Show(_))))
}

/// The engine would otherwise merge it into the filter below the reveal, and so reveal the rows that fail that too.
pub fn late(condition: Expr) -> Expr {
    Function::pure("late", Role::Late, 1, DataType::Boolean, |conditions, _| {
        Ok(cast(&conditions[0], &DataType::Boolean)?)
    })
    .call(vec![condition])
}

/// `IN`, with the tokens inside the function. As literals in the plan, EXPLAIN would show them.
pub fn one_of(tokens: ArrayRef) -> common::Result<Arc<ScalarUDF>> {
    let schema = Arc::new(Schema::new(vec![Field::new("token", tokens.data_type().clone(), true)]));
    let test = InListExpr::try_new_from_array(Arc::new(Column::new("token", 0)), Arc::clone(&tokens), false, &schema)?;
    let body = move |columns: &[ArrayRef], rows| {
        let batch = RecordBatch::try_new(Arc::clone(&schema), vec![cast(&columns[0], schema.field(0).data_type())?])?;
        test.evaluate(&batch)
            .and_then(|found| found.into_array(rows))
            .map_err(|error| engine_errors::while_running(&error, true))
    };
    Ok(Function::pure("is_wanted", Role::OneOf(tokens), 1, DataType::Boolean, body))
}

pub const LIKE_PATTERN: &str = "like_pattern";

/// A LIKE pattern with another escape character, as one with the backslash, which is the only one that the engine takes.
fn with_backslashes(pattern: &str, escape: &str) -> String {
    let (mut written, mut is_escaped) = (String::new(), false);
    for letter in pattern.chars() {
        let escapes = !is_escaped && escape.starts_with(letter);
        written.extend(
            (!escapes && (is_escaped || letter == '\\'))
                .then_some('\\')
                .into_iter()
                .chain((!escapes).then_some(letter)),
        );
        is_escaped = escapes;
    }
    written
}

/// The functions that need no privilege, which row filters and catalog queries may use too.
pub fn identity(caller: &Arc<Caller>) -> Vec<Arc<ScalarUDF>> {
    let (name, caller) = (caller.name.clone(), Arc::clone(caller));
    let current_user =
        move |_: &[ArrayRef], rows| Ok(Arc::new(StringArray::from(vec![name.as_str(); rows])) as ArrayRef);
    let user_attr = move |arguments: &[ArrayRef], _| {
        let names = cast(&arguments[0], &DataType::Utf8)?;
        Ok(Arc::new(names.as_string::<i32>().iter().map(|name| caller.attribute(name?)).collect::<StringArray>())
            as ArrayRef)
    };
    let like_pattern = |arguments: &[ArrayRef], _| {
        let [patterns, escapes] = [0, 1].map(|at| cast(&arguments[at], &DataType::Utf8));
        let (patterns, escapes) = (patterns?, escapes?);
        let pairs = patterns.as_string::<i32>().iter().zip(escapes.as_string::<i32>());
        Ok(Arc::new(pairs.map(|(pattern, escape)| Some(with_backslashes(pattern?, escape?))).collect::<StringArray>())
            as ArrayRef)
    };
    vec![
        Function::pure(LIKE_PATTERN, Role::Ordinary, 2, DataType::Utf8, like_pattern),
        Function::pure("current_user", Role::Ordinary, 0, DataType::Utf8, current_user),
        Function::pure("user_attr", Role::Ordinary, 1, DataType::Utf8, user_attr),
    ]
}

pub fn for_queries(caller: &Arc<Caller>) -> Vec<Arc<ScalarUDF>> {
    let replaced = |_: &[ArrayRef], _| Err(Error::Sql("token() and lookup() cannot be used here".into()));
    let token = Function {
        name: "token",
        signature: Signature::any(1, Volatility::Volatile),
        role: Role::Token,
        return_type: Box::new(|arguments| Ok(arguments.arg_fields[0].data_type().clone())),
        body: Box::new(replaced),
    };
    let mut functions = identity(caller);
    functions.extend([
        conversion("tokenize", Role::Tokenize, caller, Direction::Tokenize),
        conversion("detokenize", Role::Detokenize, caller, Direction::Detokenize),
        token.into_udf(),
        Function::pure("lookup", Role::Lookup, 1, DataType::Null, replaced),
    ]);
    functions
}

/// Volatile, or the planner would run it on literals and print the result in the plan.
fn conversion(name: &'static str, role: Role, caller: &Arc<Caller>, direction: Direction) -> Arc<ScalarUDF> {
    let (planner, runner) = (Arc::clone(caller), Arc::clone(caller));
    let return_type = move |arguments: &ReturnFieldArgs| {
        let element = arguments.scalar_arguments.first().copied().flatten().and_then(ScalarValue::try_as_str).flatten();
        let (Some(element), [_, input]) = (element, arguments.arg_fields) else {
            return plan_err!("{name} takes an element's name in quotes, and a value");
        };
        Ok(planner
            .converter(direction, element)?
            .convert_blocking(&new_empty_array(input.data_type()))?
            .data_type()
            .clone())
    };
    let body = move |arguments: &[ArrayRef], _| {
        let element = cast(&arguments[0].slice(0, 1), &DataType::Utf8)?;
        runner
            .converter(direction, element.as_string::<i32>().value(0))?
            .convert_blocking(&arguments[1])
            .map_err(|error| error.at(name))
    };
    Function {
        name,
        signature: Signature::any(2, Volatility::Volatile),
        role,
        return_type: Box::new(return_type),
        body: Box::new(body),
    }
    .into_udf()
}

impl ScalarUDFImpl for Function {
    fn name(&self) -> &str {
        self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> common::Result<DataType> {
        plan_err!("the type of {} depends on its arguments", self.name)
    }

    fn return_field_from_args(&self, arguments: ReturnFieldArgs) -> common::Result<FieldRef> {
        Ok(Arc::new(Field::new(self.name, (self.return_type)(&arguments)?, true)))
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> common::Result<ColumnarValue> {
        if call.number_rows == 0 {
            return Ok(new_empty_array(call.return_type()).into());
        }
        let arguments =
            call.args.iter().map(|argument| argument.to_array(call.number_rows)).collect::<common::Result<Vec<_>>>()?;
        Ok((self.body)(&arguments, call.number_rows)?.into())
    }
}

/// Two functions of one name may close over different keys, so each equals only itself.
impl PartialEq for Function {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl Eq for Function {}

impl Hash for Function {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

impl fmt::Debug for Function {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}

//! Some functions allocate outside the engine's memory pool, as much as their arguments ask for. These wrappers
//! estimate that first, and refuse past a limit.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Float64Array};
use arrow::compute::cast;
use arrow::datatypes::{DataType, FieldRef};
use datafusion::common::{DFSchema, Result};
use datafusion::logical_expr::planner::{ExprPlanner, PlannerResult, RawBinaryExpr};
use datafusion::logical_expr::{
    ColumnarValue, Expr, Operator, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature,
    Volatility, binary_expr,
};
use datafusion::sql::sqlparser::ast::BinaryOperator;

use crate::Fault;

/// For one call on one batch of rows.
const MOST_BYTES: f64 = (256 << 20) as f64;

/// The bytes of one row's result, from its arguments.
type Estimate = fn(&[Argument]) -> f64;

#[derive(Clone, Copy)]
struct Argument {
    /// Its value, if it is a number, a date or a time.
    number: f64,
    bytes: f64,
}

/// The function itself, if its result is never much larger than its arguments.
pub fn bounded(function: Arc<ScalarUDF>) -> Arc<ScalarUDF> {
    let estimate: Estimate = match function.name() {
        "repeat" | "array_repeat" => |row| at(row, 0).bytes * at(row, 1).number,
        "lpad" | "rpad" => |row| at(row, 1).number,
        "array_resize" => |row| at(row, 1).number * at(row, 2).bytes.max(8.0),
        "range" | "generate_series" => series,
        "replace" | "regexp_replace" | "array_replace_all" | "array_replace_n" => {
            |row| at(row, 0).bytes * (1.0 + at(row, 2).bytes / at(row, 1).bytes.max(1.0))
        }
        "array_to_string" => |row| at(row, 0).bytes * (1.0 + (at(row, 1).bytes + at(row, 2).bytes) / 4.0),
        // Its time is what grows.
        "levenshtein" => |row| at(row, 0).bytes * at(row, 1).bytes / 16.0,
        "concat_ws" => |row| row.iter().map(|argument| argument.bytes + at(row, 0).bytes).sum(),
        "concat" | "overlay" | "encode" | "make_array" | "array_concat" | "array_append" | "array_prepend"
        | "arrays_zip" => sum,
        _ => return function,
    };
    Arc::new(ScalarUDF::from(Bounded { function, estimate: Estimator(estimate) }))
}

fn at(row: &[Argument], at: usize) -> Argument {
    row.get(at).copied().unwrap_or(Argument { number: 0.0, bytes: 0.0 })
}

fn sum(row: &[Argument]) -> f64 {
    row.iter().map(|argument| argument.bytes).sum()
}

fn series(row: &[Argument]) -> f64 {
    let step = Some(at(row, 2).number.abs()).filter(|step| *step > 0.0).unwrap_or(1.0);
    8.0 * (at(row, 1).number - at(row, 0).number).abs() / step
}

fn check(name: &str, estimate: Estimate, call: &ScalarFunctionArgs) -> Result<()> {
    let is_constant = call.args.iter().all(|argument| matches!(argument, ColumnarValue::Scalar(_)));
    let measure = |argument: &ColumnarValue| {
        let values = argument.to_array(if let ColumnarValue::Array(values) = argument { values.len() } else { 1 })?;
        Ok((numbers(&values), bytes(&values)?))
    };
    let measured = call.args.iter().map(measure).collect::<Result<Vec<_>>>()?;
    let (mut row, mut total) = (Vec::new(), 0.0);
    for at in 0..if is_constant { 1 } else { call.number_rows } {
        row.clear();
        row.extend(measured.iter().map(|(numbers, bytes)| {
            let number = numbers
                .as_ref()
                .map(|numbers| (numbers, at % numbers.len()))
                .filter(|(numbers, at)| numbers.is_valid(*at));
            Argument { number: number.map_or(0.0, |(numbers, at)| numbers.value(at)), bytes: bytes[at % bytes.len()] }
        }));
        total += estimate(&row).max(0.0);
    }
    match total <= MOST_BYTES {
        true => Ok(()),
        false => Err(Fault::TooLarge.error(format!("{name} would make over 256 MiB from one batch of rows")).into()),
    }
}

/// Dates, times and intervals are in nanoseconds, so that they divide.
fn numbers(values: &ArrayRef) -> Option<Float64Array> {
    const DAY: f64 = 86_400e9;
    let scaled = |scale: f64| {
        let ticks = cast(&cast(values, &DataType::Int64).ok()?, &DataType::Float64).ok()?;
        Some(ticks.as_primitive::<arrow::datatypes::Float64Type>().unary(|ticks| ticks * scale))
    };
    match values.data_type() {
        DataType::Date32 => scaled(DAY),
        DataType::Timestamp(unit, _) => scaled(1e9 / 1000_f64.powi(*unit as i32)),
        DataType::Interval(_) => {
            let steps = values.as_primitive_opt::<arrow::datatypes::IntervalMonthDayNanoType>()?;
            Some(
                steps.unary(|step| {
                    (f64::from(step.months) * 28.0 + f64::from(step.days)) * DAY + step.nanoseconds as f64
                }),
            )
        }
        other => other.is_integer().then(|| scaled(1.0)).flatten(),
    }
}

/// Of each value, or their mean.
fn bytes(values: &ArrayRef) -> Result<Vec<f64>> {
    Ok(match values.data_type() {
        DataType::Utf8 => values.as_string::<i32>().offsets().lengths().map(|len| len as f64).collect(),
        DataType::Utf8View => values.as_string_view().lengths().map(f64::from).collect(),
        _ => vec![values.get_buffer_memory_size() as f64 / values.len().max(1) as f64],
    })
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Bounded {
    function: Arc<ScalarUDF>,
    estimate: Estimator,
}

/// It follows from the function, so it takes no part in comparisons.
#[derive(Debug)]
struct Estimator(Estimate);

impl PartialEq for Estimator {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for Estimator {}

impl std::hash::Hash for Estimator {
    fn hash<H: std::hash::Hasher>(&self, _: &mut H) {}
}

impl ScalarUDFImpl for Bounded {
    fn name(&self) -> &str {
        self.function.name()
    }

    fn aliases(&self) -> &[String] {
        self.function.aliases()
    }

    fn signature(&self) -> &Signature {
        self.function.signature()
    }

    fn coerce_types(&self, types: &[DataType]) -> Result<Vec<DataType>> {
        self.function.coerce_types(types)
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        self.function.return_type(types)
    }

    fn return_field_from_args(&self, arguments: ReturnFieldArgs) -> Result<FieldRef> {
        self.function.return_field_from_args(arguments)
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        check(&format!("{}()", self.name()), self.estimate.0, &call)?;
        self.function.invoke_with_args(call)
    }
}

/// Plans `a || b` as the operator inside a check of its size, so that doubling a text again and again stops early.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Concatenation(Signature);

impl Default for Concatenation {
    fn default() -> Self {
        Self(Signature::any(1, Volatility::Immutable))
    }
}

impl ExprPlanner for Concatenation {
    fn plan_binary_op(&self, raw: RawBinaryExpr, _: &DFSchema) -> Result<PlannerResult<RawBinaryExpr>> {
        Ok(match raw.op {
            BinaryOperator::StringConcat => PlannerResult::Planned(
                ScalarUDF::from(Self::default()).call(vec![binary_expr(raw.left, Operator::StringConcat, raw.right)]),
            ),
            _ => PlannerResult::Original(raw),
        })
    }
}

impl ScalarUDFImpl for Concatenation {
    fn name(&self) -> &str {
        "bounded"
    }

    fn schema_name(&self, arguments: &[Expr]) -> Result<String> {
        Ok(arguments.iter().map(|argument| argument.schema_name().to_string()).collect())
    }

    fn signature(&self) -> &Signature {
        &self.0
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        Ok(types[0].clone())
    }

    fn invoke_with_args(&self, mut call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        check("||", sum, &call)?;
        Ok(call.args.swap_remove(0))
    }
}

//! Keeps the engine from changing a literal on its way into a column.

use datafusion::sql::sqlparser::ast::*;

/// A float holds this many decimal digits exactly.
pub const FLOAT_DIGITS: usize = 15;
const DECIMAL_DIGITS: usize = 38;

/// A number with a fraction that a float would round becomes a decimal.
pub fn keep_digits(expr: &mut Expr) {
    let Expr::Value(ValueWithSpan { value: Value::Number(text, _), .. }) = expr else { return };
    let Some((whole, fraction)) = text.split_once('.').filter(|_| !text.contains(['e', 'E'])) else { return };
    let (whole, fraction) = (whole.trim_start_matches('0'), fraction.trim_end_matches('0'));
    let digits = whole.len() + fraction.len();
    let is_float = |float: f64| {
        float.to_string().trim_start_matches('0').trim_end_matches('.')
            == format!("{whole}.{fraction}").trim_end_matches('.')
    };
    if (FLOAT_DIGITS + 1..=DECIMAL_DIGITS).contains(&digits) && !text.parse().is_ok_and(is_float) {
        let data_type = DataType::Decimal(ExactNumberInfo::PrecisionAndScale(digits as u64, fraction.len() as i64));
        *expr = cast(Expr::value(Value::SingleQuotedString(text.clone())), data_type);
    }
}

/// The engine gives each column of VALUES one type, and would make `'007'` a number to match an `8` below it.
pub fn keep_text(query: &mut Query) {
    let SetExpr::Values(values) = &mut *query.body else { return };
    let is_text = |cell: &Expr| matches!(cell, Expr::Value(literal) if literal.value.clone().into_string().is_some());
    for column in 0..values.rows.first().map_or(0, |row| row.len()) {
        if values.rows.iter().filter_map(|row| row.get(column)).any(is_text) {
            for cell in values.rows.iter_mut().filter_map(|row| row.get_mut(column)) {
                if !is_text(cell) && !matches!(cell, Expr::Array(_)) {
                    *cell = cast(cell.clone(), DataType::Text);
                }
            }
        }
    }
}

fn cast(expr: Expr, data_type: DataType) -> Expr {
    Expr::Cast { kind: CastKind::Cast, expr: expr.into(), data_type, array: false, format: None }
}

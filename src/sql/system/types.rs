//! Arrow's types as PostgreSQL's.

use arrow::datatypes::DataType;
use cloakroom_tokens::plain_type;
use pgwire::api::Type;

/// Each type, its array, and its name in SQL.
pub static TYPES: [(Type, Type, &str); 16] = [
    (Type::BOOL, Type::BOOL_ARRAY, "boolean"),
    (Type::BYTEA, Type::BYTEA_ARRAY, "bytea"),
    (Type::INT2, Type::INT2_ARRAY, "smallint"),
    (Type::INT4, Type::INT4_ARRAY, "integer"),
    (Type::INT8, Type::INT8_ARRAY, "bigint"),
    (Type::FLOAT4, Type::FLOAT4_ARRAY, "real"),
    (Type::FLOAT8, Type::FLOAT8_ARRAY, "double precision"),
    (Type::NUMERIC, Type::NUMERIC_ARRAY, "numeric"),
    (Type::TEXT, Type::TEXT_ARRAY, "text"),
    (Type::VARCHAR, Type::VARCHAR_ARRAY, "character varying"),
    (Type::DATE, Type::DATE_ARRAY, "date"),
    (Type::TIME, Type::TIME_ARRAY, "time without time zone"),
    (Type::TIMESTAMP, Type::TIMESTAMP_ARRAY, "timestamp without time zone"),
    (Type::TIMESTAMPTZ, Type::TIMESTAMPTZ_ARRAY, "timestamp with time zone"),
    (Type::INTERVAL, Type::INTERVAL_ARRAY, "interval"),
    (Type::JSON, Type::JSON_ARRAY, "json"),
];

/// The type, and its modifier: for `numeric`, the precision and scale as PostgreSQL packs them, and else -1.
pub fn postgres_type(data_type: &DataType) -> (Type, i32) {
    use DataType::*;
    let numeric = |digits: u8, scale: i8| {
        (Type::NUMERIC, if scale < 0 { -1 } else { (i32::from(digits) << 16 | i32::from(scale)) + 4 })
    };
    let plain = match plain_type(data_type) {
        Boolean => Type::BOOL,
        Int8 | Int16 | UInt8 => Type::INT2,
        Int32 | UInt16 => Type::INT4,
        Int64 | UInt32 => Type::INT8,
        UInt64 => return numeric(20, 0),
        Float16 | Float32 => Type::FLOAT4,
        Float64 => Type::FLOAT8,
        Decimal32(digits, scale) | Decimal64(digits, scale) | Decimal128(digits, scale) | Decimal256(digits, scale) => {
            return numeric(*digits, *scale);
        }
        Binary | LargeBinary | BinaryView | FixedSizeBinary(_) => Type::BYTEA,
        Date32 | Date64 => Type::DATE,
        Time32(_) | Time64(_) => Type::TIME,
        Timestamp(_, None) => Type::TIMESTAMP,
        Timestamp(_, Some(_)) => Type::TIMESTAMPTZ,
        Interval(_) | Duration(_) => Type::INTERVAL,
        List(item) | LargeList(item) | FixedSizeList(item, _) | ListView(item) | LargeListView(item)
            if !item.data_type().is_nested() =>
        {
            let (item, modifier) = postgres_type(item.data_type());
            return (
                TYPES.iter().find(|(plain, ..)| *plain == item).map_or(Type::JSON, |(_, array, _)| array.clone()),
                modifier,
            );
        }
        nested if nested.is_nested() => Type::JSON,
        _ => Type::TEXT,
    };
    (plain, -1)
}

/// As `format_type` does.
pub fn spell(id: i64, modifier: i64) -> Option<String> {
    let (_, array, name) =
        TYPES.iter().find(|(plain, array, _)| [plain, array].iter().any(|kind| i64::from(kind.oid()) == id))?;
    let digits = precision_and_scale(modifier).map(|(digits, scale)| format!("({digits},{scale})")).unwrap_or_default();
    Some(format!("{name}{digits}{}", if i64::from(array.oid()) == id { "[]" } else { "" }))
}

pub fn precision_and_scale(modifier: i64) -> Option<(i64, i64)> {
    (modifier >= 4).then(|| ((modifier - 4) >> 16, (modifier - 4) & 0xffff))
}

pub fn id_of(name: &str) -> Option<i64> {
    TYPES.iter().find(|(plain, _, sql)| [plain.name(), sql].contains(&name)).map(|(plain, ..)| plain.oid().into())
}

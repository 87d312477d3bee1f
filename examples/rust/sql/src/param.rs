//! From the fields of a `param` to SQL values. Numbers are read from their text, and never through a float.

use std::collections::BTreeMap;

use ondue_sdk::sql::Value;
use serde_json::value::RawValue;

/// Covers any double that a producer prints, and keeps `1e999999999` from being written out.
const LARGEST_EXPONENT: u16 = 400;

/// `listed` are the names that stand in an `IN (...)`.
pub fn values(param: &RawValue, names: &[String], listed: &[String]) -> Result<Vec<Value>, String> {
    let Some(first) = names.first() else { return Ok(Vec::new()) };
    let fields: BTreeMap<String, &RawValue> = serde_json::from_str(param.get())
        .map_err(|_| format!("it must be an object, with a field {first:?} for the statement's :{first}"))?;
    let field = |name: &String| match fields.get(name) {
        Some(json) if json.get().starts_with('[') && listed.contains(name) => Err(format!(
            "the field {name:?} is a list, which is not spread over an IN: read it in a subquery, with \
             json_array_elements_text or JSON_TABLE"
        )),
        Some(json) => value(json.get()).map_err(|why| format!("the field {name:?} {why}")),
        None => Err(format!("it has no field {name:?}, which the statement needs for :{name}")),
    };
    names.iter().map(field).collect()
}

fn value(json: &str) -> Result<Value, String> {
    Ok(match json {
        "null" => Value::Null,
        "true" | "false" => Value::Boolean(json == "true"),
        _ if json.starts_with(['{', '[']) => Value::Json(json.into()),
        _ if json.starts_with('"') => {
            Value::Text(serde_json::from_str(json).map_err(|error| format!("is not valid text: {error}"))?)
        }
        _ => {
            let number = without_exponent(json).ok_or(format!("has an exponent beyond {LARGEST_EXPONENT}"))?;
            number.parse().map_or(Value::Decimal(number), Value::Integer)
        }
    })
}

/// Writes a JSON number such as `1.25E-3` as `0.00125`.
fn without_exponent(number: &str) -> Option<String> {
    let Some((mantissa, exponent)) = number.split_once(['e', 'E']) else { return Some(number.into()) };
    let exponent = exponent.parse::<i16>().ok().filter(|exponent| exponent.unsigned_abs() <= LARGEST_EXPONENT)?;
    let (sign, mantissa) = mantissa.split_at(usize::from(mantissa.starts_with('-')));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let shift = usize::from(exponent.unsigned_abs());
    let (digits, point) = if exponent < 0 {
        (format!("{}{whole}{fraction}", "0".repeat(shift)), whole.len())
    } else {
        (format!("{whole}{fraction:0<shift$}"), whole.len() + shift)
    };
    let (whole, fraction) = digits.split_at(point);
    let point = if fraction.is_empty() { "" } else { "." };
    Some(format!("{sign}{:0>1}{point}{fraction}", whole.trim_start_matches('0')))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn each_kind_of_json_has_its_sql_value() {
        let decimal = |text: &str| Value::Decimal(text.into());
        for (json, expected) in [
            ("null", Value::Null),
            ("false", Value::Boolean(false)),
            (r#""a\u00e9""#, Value::Text("aé".into())),
            (r#"{"a": 1.10}"#, Value::Json(r#"{"a": 1.10}"#.into())),
            ("-9223372036854775808", Value::Integer(i64::MIN)),
            ("9223372036854775808", decimal("9223372036854775808")),
            ("12345678901234567.890", decimal("12345678901234567.890")),
            ("1.25E-3", decimal("0.00125")),
            ("-125.0e-1", decimal("-12.50")),
            ("0.0125e+2", decimal("1.25")),
            ("1.5e3", Value::Integer(1500)),
        ] {
            assert_eq!(value(json), Ok(expected));
        }
        assert_eq!(value("1e999999999"), Err("has an exponent beyond 400".into()));
        assert!(value(r#""\ud800""#).unwrap_err().starts_with("is not valid text"));
    }

    proptest! {
        #![proptest_config(crate::statement::tests::seeded())]

        #[test]
        fn a_number_keeps_its_value(number in r"-?(0|[1-9][0-9]{0,30})(\.[0-9]{1,30})?[eE][-+]?[0-9]{1,2}") {
            let plain = without_exponent(&number).unwrap();
            let digits = |text: &str| text.replace(['-', '.'], "").trim_matches('0').to_owned();
            prop_assert_eq!(digits(&plain), digits(number.split(['e', 'E']).next().unwrap()));
            prop_assert_eq!(plain.parse::<f64>(), number.parse::<f64>());
        }
    }
}

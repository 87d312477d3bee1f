//! Keeping decimal parameters exact. The driver can send one only as a string, and MariaDB computes with a string as a
//! double. So its placeholder is wrapped in a cast; the value itself is still bound.

use std::borrow::Cow;

use crate::database::Value;

/// `most_places` is how many digits the server's `DECIMAL` may have after its point.
pub fn with_casts<'a>(statement: &'a str, parameters: &[Value], most_places: i64) -> Cow<'a, str> {
    if parameters.iter().all(|value| places(value, most_places).is_none()) {
        return statement.into();
    }
    let (mut cast, mut copied) = (String::new(), 0);
    for (at, value) in placeholders(statement.as_bytes()).zip(parameters) {
        if let Some(places) = places(value, most_places) {
            cast += &format!("{}(CAST(? AS DECIMAL(65, {places})))", &statement[copied..at]);
            copied = at + 1;
        }
    }
    (cast + &statement[copied..]).into()
}

/// How many digits a decimal has after its point. `None` if it travels as an integer, or if a double holds it better
/// than a `DECIMAL` would.
fn places(value: &Value, most_places: i64) -> Option<i64> {
    let Value::Decimal(text) = value else { return None };
    let (digits, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
    let fraction = digits.split_once('.').map_or(0, |(_, fraction)| fraction.len() as i64);
    let (places, size) = (fraction.saturating_sub(exponent.parse().ok()?).max(0), text.parse::<f64>().ok()?.abs());
    let kept = places.min(most_places);
    let fits = size <= 10_f64.powi(65 - kept as i32) && (places == kept || size >= 10_f64.powi(16 - kept as i32));
    (fits && text.parse::<u64>().is_err()).then_some(kept)
}

/// Where each `?` is that is outside quotes and comments.
fn placeholders(text: &[u8]) -> impl Iterator<Item = usize> {
    let mut at = 0;
    std::iter::from_fn(move || {
        loop {
            let (opening, closing): (usize, &[u8]) = match text.get(at..)? {
                [] => return None,
                [b'?', ..] => (1, b""),
                [b'\'' | b'"' | b'`', ..] => (1, &text[at..=at]),
                [b'#', ..] | [b'-', b'-', ..=b' ', ..] => (1, b"\n"),
                // The server runs what is in these.
                [b'/', b'*', b'!', ..] | [b'/', b'*', b'M', b'!', ..] => (2, b""),
                [b'/', b'*', ..] => (2, b"*/"),
                _ => (1, b""),
            };
            let first = at;
            at += opening;
            while !text.get(at..)?.starts_with(closing) {
                at += if matches!((text[first], text.get(at)), (b'\'' | b'"', Some(b'\\'))) { 2 } else { 1 };
            }
            at += closing.len();
            if text[first] == b'?' {
                return Some(first);
            }
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_cast_makes_a_decimal_zero_or_cuts_off_its_front() {
        for text in ["1e-40", "1e70"] {
            assert_eq!(with_casts("?", &[Value::Decimal(text.into())], 30), "?");
        }
    }

    #[test]
    fn only_a_decimals_own_placeholder_is_cast() {
        let values = [
            Value::Integer(1),
            Value::Decimal("1.50".into()),
            Value::Decimal("7".into()),
            Value::Decimal("1E-7".into()),
        ];
        assert_eq!(
            with_casts("SELECT '\\'?', `?\\`, \"é?\", ? /* ? */ -- ?\n,1--?, ? # ?\n,?", &values, 30),
            "SELECT '\\'?', `?\\`, \"é?\", ? /* ? */ -- ?\n,1--(CAST(? AS DECIMAL(65, 2))), ? # ?\n,(CAST(? AS DECIMAL(65, 7)))"
        );
    }
}

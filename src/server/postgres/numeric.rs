//! PostgreSQL's binary `numeric`: a count of digits, the weight of the first, a sign, a scale, and digits in base 10,000.

use bytes::{Buf, BufMut, BytesMut};

const NEGATIVE: u16 = 0x4000;

/// `text` is digits, with perhaps a minus and a point.
pub fn write(text: &str, out: &mut BytesMut) {
    let unsigned = text.trim_start_matches('-');
    let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
    let (before, after) = (whole.len().next_multiple_of(4), fraction.len().next_multiple_of(4));
    let padded = format!("{whole:0>before$}{fraction:0<after$}");
    let digits: Vec<u16> = padded
        .as_bytes()
        .chunks(4)
        .map(|four| four.iter().fold(0, |sum, digit| sum * 10 + u16::from(digit & 15)))
        .collect();
    let first = digits.iter().position(|&digit| digit > 0).unwrap_or(digits.len());
    let end = digits.iter().rposition(|&digit| digit > 0).map_or(first, |last| last + 1);
    out.put_u16((end - first) as u16);
    out.put_i16(if first == end { 0 } else { (before / 4) as i16 - 1 - first as i16 });
    out.put_u16(if text.starts_with('-') { NEGATIVE } else { 0 });
    out.put_u16(fraction.len() as u16);
    digits[first..end].iter().for_each(|&digit| out.put_u16(digit));
}

/// `None` if it is malformed, not finite, or beyond any decimal type.
pub fn read(mut bytes: &[u8]) -> Option<String> {
    let (count, weight) = (bytes.try_get_u16().ok()?, i32::from(bytes.try_get_i16().ok()?));
    let (sign, scale) = (bytes.try_get_u16().ok()?, usize::from(bytes.try_get_u16().ok()?));
    let digits =
        (0..count).map(|_| bytes.try_get_u16().ok().filter(|&digit| digit < 10_000)).collect::<Option<Vec<_>>>()?;
    if ![0, NEGATIVE].contains(&sign) || weight > 20 || scale > 76 {
        return None;
    }
    let at =
        |power: i32| format!("{:04}", usize::try_from(weight - power).ok().and_then(|at| digits.get(at)).unwrap_or(&0));
    let whole: String = (0..=weight).rev().map(at).collect();
    let fraction: String = (1..=scale.div_ceil(4) as i32).map(|place| at(-place)).collect();
    let (sign, point) = (if sign == NEGATIVE { "-" } else { "" }, if scale > 0 { "." } else { "" });
    Some(format!("{sign}{:0>1}{point}{}", whole.trim_start_matches('0'), &fraction[..scale]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_come_back_as_they_were_written() {
        for text in ["0", "0.00", "-1", "10000", "12345.678", "-0.00001", "100000000.00000001", "18446744073709551615"]
        {
            let mut bytes = BytesMut::new();
            write(text, &mut bytes);
            assert_eq!(read(&bytes).as_deref(), Some(text));
        }
    }
}

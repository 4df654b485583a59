//! ORC's first run-length encodings, which every reader takes.

const SHORTEST_RUN: usize = 3;
const LONGEST_RUN: usize = 130;
const MOST_LITERALS: usize = 128;

pub fn zigzag(value: i128) -> u128 {
    ((value << 1) ^ (value >> 127)) as u128
}

#[inline]
pub fn put_varint(mut value: u128, out: &mut Vec<u8>) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

pub fn bytes(values: &[u8]) -> Vec<u8> {
    encode(values, |first, second| (first == second).then_some(0), false, |value, out| out.push(value))
}

pub fn booleans(values: impl Iterator<Item = bool>) -> Vec<u8> {
    let mut packed = Vec::new();
    for (at, value) in values.enumerate() {
        if at % 8 == 0 {
            packed.push(0);
        }
        packed[at / 8] |= u8::from(value) << (7 - at % 8);
    }
    bytes(&packed)
}

pub fn signed(values: &[i64]) -> Vec<u8> {
    encode(values, small_step, true, |value, out| put_varint(zigzag(value.into()), out))
}

pub fn unsigned(values: &[i64]) -> Vec<u8> {
    encode(values, small_step, true, |value, out| put_varint(value as u128, out))
}

fn small_step(first: i64, second: i64) -> Option<i8> {
    second.checked_sub(first)?.try_into().ok()
}

/// A run is three or more values a fixed `step` apart. What lies between runs is written out.
fn encode<T: Copy>(
    values: &[T],
    step: impl Fn(T, T) -> Option<i8>,
    writes_step: bool,
    put: impl Fn(T, &mut Vec<u8>),
) -> Vec<u8> {
    let mut out = Vec::with_capacity(values.len());
    let put_literals = |literals: &[T], out: &mut Vec<u8>| {
        for group in literals.chunks(MOST_LITERALS) {
            out.push((group.len() as u8).wrapping_neg());
            group.iter().for_each(|&value| put(value, out));
        }
    };
    let (mut written, mut at) = (0, 0);
    while at + SHORTEST_RUN <= values.len() {
        let Some(first_step) =
            step(values[at], values[at + 1]).filter(|&first| step(values[at + 1], values[at + 2]) == Some(first))
        else {
            at += 1;
            continue;
        };
        let pairs = values[at..].windows(2).take(LONGEST_RUN - 1);
        let len = 1 + pairs.take_while(|pair| step(pair[0], pair[1]) == Some(first_step)).count();
        put_literals(&values[written..at], &mut out);
        out.push((len - SHORTEST_RUN) as u8);
        out.extend(writes_step.then_some(first_step as u8));
        put(values[at], &mut out);
        at += len;
        written = at;
    }
    put_literals(&values[written..], &mut out);
    out
}

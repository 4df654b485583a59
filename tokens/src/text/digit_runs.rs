//! The fast path of `shape` for short values of digits and separators, such as ids, phones and cards.
//! It gives the same tokens, but moves whole runs of digits with masks and does its arithmetic eight
//! digits at a time.

use std::collections::HashMap;
use std::ops::Range;

use arrow::array::{Array, StringArray};

use super::classes::is_separator;
use super::forms::{Form, SHORTEST_CARD};
use crate::cipher::Direction;
use crate::cipher::ff1::{Ff1, Widths};
use crate::vectors::vectorized;

/// Values are read and written this many bytes at a time, so the output needs as much room past its end.
pub const WINDOW: usize = 32;
const ROWS_AT_ONCE: usize = 512;
const FEWEST_DIGITS: usize = 6;
const MOST_LAYOUTS: usize = 4096;

/// As little-endian words, which the compiler keeps in registers.
type Window = [u64; WINDOW / 8];

const ONES: u64 = 0x0101_0101_0101_0101;

pub struct DigitRuns<'a> {
    ff1: &'a Ff1,
    direction: Direction,
    luhn: bool,
    tweak: &'a [u8],
    layouts: Vec<Layout>,
    known: HashMap<Window, usize>,
    groups: Vec<Group>,
}

/// Where a value's digits lie. They are gathered into a *slot*: a window whose first 16 bytes hold the left
/// half of FF1's input and whose last 16 hold the right, each aligned to the right.
struct Layout {
    /// The value with `0` for each digit, then zeros.
    pattern: Window,
    /// The bits that a value shares with the pattern, and the low four bits of each digit.
    fixed: Window,
    free: Window,
    len: usize,
    runs: Vec<Run>,
    /// The place of a card's last digit, which is solved rather than enciphered.
    check_at: Option<usize>,
    group: usize,
}

struct Run {
    /// From a digit's place in the value to its place in the slot, plus `WINDOW`.
    shift: usize,
    in_value: Window,
    in_slot: Window,
}

/// The values with one number of digits, which go through FF1 together.
struct Group {
    digits: usize,
    widths: Widths,
    /// By Luhn remainder, or just one.
    prefix_choices: Vec<[u8; 16]>,
    lanes: usize,
    /// A slot for each lane, and an empty one at either end.
    slots: Vec<u8>,
    /// For cards, each lane's last digit.
    checks: Vec<u8>,
    prefixes: Vec<[u8; 16]>,
    halves: [Vec<u64>; 2],
}

/// Consecutive rows with one layout.
struct Stretch {
    rows: Range<usize>,
    layout: usize,
    first_lane: usize,
}

impl<'a> DigitRuns<'a> {
    pub fn new(ff1: &'a Ff1, direction: Direction, luhn: bool, tweak: &'a [u8]) -> Self {
        Self { ff1, direction, luhn, tweak, layouts: Vec::new(), known: HashMap::new(), groups: Vec::new() }
    }

    /// Writes tokens into `out`, at their values' offsets less the first. Returns the rows that it leaves.
    pub fn apply(mut self, values: &StringArray, out: &mut [u8]) -> Vec<usize> {
        vectorized(
            #[inline(always)]
            || self.apply_inlined(values, out),
        )
    }

    #[inline(always)]
    fn apply_inlined(&mut self, values: &StringArray, out: &mut [u8]) -> Vec<usize> {
        let offsets = values.value_offsets();
        let mut left_over = Vec::new();
        let (mut padded, mut stretches) = (Vec::new(), Vec::new());
        for first in (0..values.len()).step_by(ROWS_AT_ONCE) {
            let end = values.len().min(first + ROWS_AT_ONCE);
            let place = |row: usize| (offsets[row] - offsets[first]) as usize;
            padded.clear();
            padded.extend_from_slice(&[0; WINDOW]);
            padded.extend_from_slice(&values.value_data()[offsets[first] as usize..offsets[end] as usize]);
            padded.extend_from_slice(&[0; 2 * WINDOW]);

            stretches.clear();
            let mut row = first;
            while row < end {
                let len = place(row + 1) - place(row);
                let layout = values.is_valid(row).then(|| self.layout_of(&padded[WINDOW + place(row)..], len));
                let Some(Some(layout)) = layout else {
                    left_over.extend(layout.map(|_| row));
                    row += 1;
                    continue;
                };
                let alike = (row..end).take_while(|&row| place(row + 1) - place(row) == len && values.is_valid(row));
                let group = &mut self.groups[self.layouts[layout].group];
                let first_lane = group.lanes;
                let taken = self.layouts[layout].gather(&padded[place(row)..], alike, group);
                stretches.push(Stretch { rows: row..row + taken, layout, first_lane });
                row += taken;
            }

            for group in self.groups.iter_mut().filter(|group| group.lanes > 0) {
                match (self.luhn, group.digits > 16) {
                    (false, false) => group.permute::<false, false>(self.ff1, self.direction),
                    (false, true) => group.permute::<false, true>(self.ff1, self.direction),
                    (true, false) => group.permute::<true, false>(self.ff1, self.direction),
                    (true, true) => group.permute::<true, true>(self.ff1, self.direction),
                }
            }
            // In row order: each write runs past its value, and the next one covers that.
            for stretch in &stretches {
                let layout = &self.layouts[stretch.layout];
                let lanes = stretch.first_lane..stretch.first_lane + stretch.rows.len();
                let out = &mut out[(offsets[stretch.rows.start] - offsets[0]) as usize..];
                layout.scatter(&self.groups[layout.group], lanes, out);
            }
        }
        left_over
    }

    #[inline(always)]
    fn layout_of(&mut self, from_value: &[u8], len: usize) -> Option<usize> {
        let window = load(from_value, 0);
        let common = self.layouts.iter().take(8).position(|layout| layout.len == len && layout.fits(window));
        common.or_else(|| self.learn(from_value.get(..len).filter(|_| len <= WINDOW)?))
    }

    fn learn(&mut self, value: &[u8]) -> Option<usize> {
        if !value.iter().all(|&byte| byte.is_ascii_digit() || is_separator(byte)) {
            return None;
        }
        let per_byte = |digit: u8, separator: fn(u8) -> u8| {
            let mut bytes = [0; WINDOW];
            bytes
                .iter_mut()
                .zip(value)
                .for_each(|(out, &byte)| *out = if byte.is_ascii_digit() { digit } else { separator(byte) });
            load(&bytes, 0)
        };
        let (pattern, len) = (per_byte(b'0', |separator| separator), value.len());
        if let Some(&known) = self.known.get(&pattern) {
            return Some(known);
        }
        let count = value.iter().filter(|byte| byte.is_ascii_digit()).count();
        if count < if self.luhn { SHORTEST_CARD } else { FEWEST_DIGITS } || self.layouts.len() == MOST_LAYOUTS {
            return None;
        }
        let digits = count - usize::from(self.luhn);
        let mut runs: Vec<Run> = Vec::new();
        let mut places = (0..len).filter(|&at| value[at].is_ascii_digit());
        for (in_slot, in_value) in (16 - digits / 2..16).chain(32 - digits.div_ceil(2)..32).zip(&mut places) {
            let shift = WINDOW + in_slot - in_value;
            let at = runs.iter().position(|run| run.shift == shift).unwrap_or_else(|| {
                runs.push(Run { shift, in_value: Window::default(), in_slot: Window::default() });
                runs.len() - 1
            });
            runs[at].in_value[in_value / 8] |= 0x0f << (in_value % 8 * 8);
            runs[at].in_slot[in_slot / 8] |= 0x0f << (in_slot % 8 * 8);
        }
        let (check_at, group) = (places.next(), self.group_for(digits)?);
        self.known.insert(pattern, self.layouts.len());
        let (fixed, free) = (per_byte(0xf0, |_| 0xff), per_byte(0x0f, |_| 0));
        self.layouts.push(Layout { pattern, fixed, free, len, runs, check_at, group });
        Some(self.layouts.len() - 1)
    }

    fn group_for(&mut self, digits: usize) -> Option<usize> {
        if let Some(known) = self.groups.iter().position(|group| group.digits == digits) {
            return Some(known);
        }
        let widths = Widths::new(10, digits as u32)?;
        let mut tweaks = vec![self.tweak.to_vec(); if self.luhn { 10 } else { 1 }];
        if self.luhn {
            tweaks.iter_mut().zip(0..).for_each(|(tweak, remainder)| Form::Card { remainder }.start_tweak(tweak));
        }
        let prefix_choices = self.ff1.prefixes(&widths, tweaks.iter().map(Vec::as_slice));
        self.groups.push(Group {
            digits,
            widths,
            lanes: 0,
            slots: vec![0; (ROWS_AT_ONCE + 2) * WINDOW],
            checks: vec![0; ROWS_AT_ONCE],
            prefixes: vec![prefix_choices[0]; ROWS_AT_ONCE],
            prefix_choices,
            halves: [0, 1].map(|_| vec![0; ROWS_AT_ONCE]),
        });
        Some(self.groups.len() - 1)
    }
}

impl Layout {
    /// Adding 6 to a digit's low bits carries just when they are over 9.
    #[inline(always)]
    fn fits(&self, window: Window) -> bool {
        let wrong = |at: usize| {
            ((window[at] & self.fixed[at]) ^ self.pattern[at])
                | (((window[at] & self.free[at]) + 6 * ONES) & (16 * ONES))
        };
        wrong(0) | wrong(1) | wrong(2) | wrong(3) == 0
    }

    /// Adds rows to the group for as long as they have this layout, and returns how many. `bytes` starts
    /// one window before the first.
    #[inline(always)]
    fn gather(&self, bytes: &[u8], rows: impl Iterator<Item = usize>, group: &mut Group) -> usize {
        let slots = group.slots[WINDOW * (1 + group.lanes)..].as_chunks_mut::<WINDOW>().0;
        let mut taken = 0;
        for ((_, slot), check) in rows.zip(slots).zip(&mut group.checks[group.lanes..]) {
            let around = &bytes[taken * self.len..][..3 * WINDOW];
            if !self.fits(load(around, WINDOW)) {
                break;
            }
            let mut words = Window::default();
            for run in &self.runs {
                words = blend(words, load(around, (2 * WINDOW - run.shift) % (2 * WINDOW)), &run.in_slot);
            }
            store(words, slot);
            *check = around[WINDOW + self.check_at.unwrap_or(0) % WINDOW] & 0x0f;
            taken += 1;
        }
        group.lanes += taken;
        taken
    }

    #[inline(always)]
    fn scatter(&self, group: &Group, lanes: Range<usize>, out: &mut [u8]) {
        for (at, lane) in lanes.enumerate() {
            let around = &group.slots[lane * WINDOW..][..3 * WINDOW];
            let mut token = self.pattern;
            for run in &self.runs {
                token = blend(token, load(around, run.shift % (2 * WINDOW)), &run.in_value);
            }
            let out = &mut out[at * self.len..][..WINDOW];
            store(token, out);
            if let Some(check_at) = self.check_at {
                out[check_at % WINDOW] = b'0' + group.checks[lane];
            }
        }
    }
}

impl Group {
    /// Replaces the digits in the slots, and empties the group. Halves are `LONG` if they have over 8 digits.
    /// Each loop does one simple thing to every lane, so that it vectorizes.
    #[inline(always)]
    fn permute<const LUHN: bool, const LONG: bool>(&mut self, ff1: &Ff1, direction: Direction) {
        let (lanes, digits) = (std::mem::take(&mut self.lanes), self.digits);
        let slots = &mut self.slots[WINDOW..].as_chunks_mut::<WINDOW>().0[..lanes];
        let [left, right] = self.halves.each_mut().map(|half| &mut half[..lanes]);
        for (((slot, check), left), right) in slots.iter().zip(&mut self.checks).zip(&mut *left).zip(&mut *right) {
            let words @ [a, b, c, d] = load(slot, 0);
            *left = parse8(b) + if LONG { parse8(a) * 100_000_000 } else { 0 };
            *right = parse8(d) + if LONG { parse8(c) * 100_000_000 } else { 0 };
            if LUHN {
                *check = last_digit(luhn_sum::<LONG>(words, digits) + u64::from(*check));
            }
        }
        if LUHN {
            for (prefix, &remainder) in self.prefixes.iter_mut().zip(&self.checks[..lanes]) {
                *prefix = self.prefix_choices[usize::from(remainder)];
            }
        }
        ff1.apply(direction, &self.widths, &self.prefixes[..lanes], left, right);
        for (((slot, check), &left), &right) in slots.iter_mut().zip(&mut self.checks).zip(&*left).zip(&*right) {
            let words = match LONG {
                true => [left / 100_000_000, left % 100_000_000, right / 100_000_000, right % 100_000_000],
                false => [0, left, 0, right],
            };
            let words = [spread8(words[0]), spread8(words[1]), spread8(words[2]), spread8(words[3])];
            store(words, slot);
            if LUHN {
                *check = last_digit(300 + u64::from(*check) - luhn_sum::<LONG>(words, digits));
            }
        }
    }
}

#[inline(always)]
fn last_digit(number: u64) -> u8 {
    (number as u16 % 10) as u8
}

#[inline(always)]
fn load(bytes: &[u8], start: usize) -> Window {
    let words = bytes[start..start + WINDOW].as_chunks().0;
    [0, 1, 2, 3].map(|at| u64::from_le_bytes(words[at]))
}

#[inline(always)]
fn store(window: Window, bytes: &mut [u8]) {
    bytes[..WINDOW].as_chunks_mut().0.iter_mut().zip(window).for_each(|(out, word)| *out = word.to_le_bytes());
}

#[inline(always)]
fn blend(into: Window, from: Window, mask: &Window) -> Window {
    [0, 1, 2, 3].map(|at| into[at] | (from[at] & mask[at]))
}

/// Eight digits, one a byte with the most significant lowest, to their number.
#[inline(always)]
fn parse8(digits: u64) -> u64 {
    let pairs = (digits.wrapping_mul(10 << 8 | 1) >> 8) & 0x00ff_00ff_00ff_00ff;
    let fours = (pairs.wrapping_mul(100 << 16 | 1) >> 16) & 0x0000_ffff_0000_ffff;
    fours.wrapping_mul(10_000 << 32 | 1) >> 32
}

/// The inverse of `parse8`. The multiplications divide each part by 100, then by 10.
#[inline(always)]
fn spread8(number: u64) -> u64 {
    let high = u64::from(number as u32 / 10_000);
    let fours = high | (number - 10_000 * high) << 32;
    let hundreds = ((fours * 10_486) >> 20) & 0x0000_007f_0000_007f;
    let pairs = hundreds | (fours - 100 * hundreds) << 16;
    let tens = ((pairs * 103) >> 10) & 0x000f_000f_000f_000f;
    tens | (pairs - 10 * tens) << 8
}

/// The Luhn sum of a slot, where a check digit follows.
#[inline(always)]
fn luhn_sum<const LONG: bool>(words: Window, digits: usize) -> u64 {
    const FROM_LAST: u64 = 0xff00_ff00_ff00_ff00;
    let weigh = |word: u64, doubled: u64| {
        let extra = word & doubled;
        word + extra - 9 * (((extra + 3 * ONES) >> 3) & ONES)
    };
    let left = if digits.div_ceil(2).is_multiple_of(2) { FROM_LAST } else { !FROM_LAST };
    let sum = |left_word, right_word| (weigh(left_word, left) + weigh(right_word, FROM_LAST)).wrapping_mul(ONES) >> 56;
    sum(words[1], words[3]) + if LONG { sum(words[0], words[2]) } else { 0 }
}

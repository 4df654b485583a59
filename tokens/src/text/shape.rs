//! The one core of the schemes that keep a value's shape: rank the value as a mixed-radix number,
//! permute the number, and put each character back in its class.

use std::ops::Range;

use arrow::array::{Array, StringArray};
use arrow::buffer::OffsetBuffer;
use num_bigint::BigUint;
use num_integer::Integer;

use super::classes::{Classes, DIGIT};
use super::digit_runs::{self, DigitRuns};
use super::forms::{Cell, Family, Form, Role};
use crate::cipher::{Direction, Domain, Numbers, Permutation};
use crate::{Error, Result};

/// Enciphering is quadratic in a value's length. Longer text belongs under `siv` or `gcm`.
const LONGEST_VALUE: usize = 4096;
const ROWS_AT_ONCE: usize = 1024;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ShapeOptions {
    pub family: Family,
    pub keep_first: usize,
    pub keep_last: usize,
    pub alphabet: Option<String>,
    pub tweak: Vec<u8>,
}

pub struct Shape {
    options: ShapeOptions,
    classes: Classes,
    permutation: Permutation,
}

/// A value on its way through the cipher.
struct Pending {
    bytes: Range<usize>,
    cells: Range<usize>,
    form: Form,
}

impl Shape {
    pub fn new(options: ShapeOptions, permutation: Permutation) -> Result<Self> {
        let classes = Classes::new(options.alphabet.as_deref()).map_err(|cause| Error::Options(cause.into()))?;
        Ok(Self { options, classes, permutation })
    }

    pub fn apply(&self, direction: Direction, values: &StringArray) -> Result<StringArray> {
        let ShapeOptions { family, keep_first, keep_last, ref tweak, .. } = self.options;
        let runs_apply = keep_first + keep_last == 0 && self.classes.plain == DIGIT && family != Family::Uuid;
        let runs = runs_apply.then(|| DigitRuns::new(&self.permutation.ff1, direction, family == Family::Card, tweak));
        self.apply_with(direction, values, runs)
    }

    fn apply_with(&self, direction: Direction, values: &StringArray, runs: Option<DigitRuns>) -> Result<StringArray> {
        let source = values.value_offsets();
        let offsets = match source[0] {
            0 => values.offsets().clone(),
            first => OffsetBuffer::new(source.iter().map(|offset| offset - first).collect()),
        };
        let total = offsets[values.len()] as usize;
        let mut out = vec![0; total + digit_runs::WINDOW];
        let left_over = match runs {
            Some(runs) => runs.apply(values, &mut out),
            None => (0..values.len()).filter(|&row| values.is_valid(row)).collect(),
        };
        for rows in left_over.chunks(ROWS_AT_ONCE) {
            let mut places = Vec::with_capacity(rows.len());
            for &row in rows {
                let value = values.value(row);
                if value.len() > LONGEST_VALUE {
                    return Err(Error::unfit(
                        row,
                        "it is over 4,096 bytes, the limit for keeping a shape; use siv or gcm",
                    ));
                }
                let place = offsets[row] as usize..offsets[row + 1] as usize;
                out[place.clone()].copy_from_slice(value.as_bytes());
                places.push((value, place));
            }
            self.permute(direction, places, &mut out);
        }
        out.truncate(total);
        Ok(StringArray::try_new(offsets, out.into(), values.nulls().cloned())?)
    }

    /// Overwrites the characters of each value at its place in `out`.
    fn permute(&self, direction: Direction, places: Vec<(&str, Range<usize>)>, out: &mut [u8]) {
        let mut cells = Vec::with_capacity(places.iter().map(|(value, _)| value.len()).sum());
        let mut pending = Vec::with_capacity(places.len());
        for (value, bytes) in places {
            let start = cells.len();
            let form = self.read(value, &mut cells);
            if cells.len() > start {
                pending.push(Pending { bytes, cells: start..cells.len(), form });
            }
        }
        let mut reread = Vec::new();
        while !pending.is_empty() {
            self.encipher(direction, &pending, &mut cells);
            pending.retain(|value| {
                let (cells, token) = (&mut cells[value.cells.clone()], &mut out[value.bytes.clone()]);
                value.form.solve(cells);
                for cell in &*cells {
                    self.classes.letter(cell.class, cell.numeral).encode_utf8(&mut token[cell.offset as usize..]);
                }
                reread.clear();
                self.options.family.can_stray(value.form, cells)
                    && self.read(str::from_utf8(token).unwrap_or_default(), &mut reread) != value.form
            });
        }
    }

    /// Appends the value's cells.
    fn read(&self, value: &str, cells: &mut Vec<Cell>) -> Form {
        let start = cells.len();
        for (offset, letter) in value.char_indices() {
            if let Some((class, numeral)) = self.classes.find(letter) {
                cells.push(Cell { offset: offset as u32, numeral, class, role: Role::Enciphered });
            }
        }
        let cells = &mut cells[start..];
        let ShapeOptions { keep_first, keep_last, family, .. } = self.options;
        // A value that the windows would cover keeps nothing.
        if cells.len() > keep_first + keep_last {
            cells[..keep_first].iter_mut().for_each(|cell| cell.role = Role::Kept);
            cells.iter_mut().rev().take(keep_last).for_each(|cell| cell.role = Role::Kept);
        }
        family.recognize(cells)
    }

    fn encipher(&self, direction: Direction, pending: &[Pending], cells: &mut [Cell]) {
        let mut numbers = Numbers::with_capacity(pending.len());
        let mut narrow = Vec::with_capacity(pending.len());
        let (mut tweak, mut limbs) = (Vec::with_capacity(64), Vec::with_capacity(pending.len()));
        for value in pending {
            let cells = &mut cells[value.cells.clone()];
            self.write_tweak(value.form, cells, &mut tweak);
            let first_limb = limbs.len();
            let power = self.rank(cells, &mut limbs);
            let own_limbs = &mut limbs[first_limb..];
            if let Some((number, max)) = join_narrow(own_limbs) {
                let domain = power.map_or(Domain::binary(max), |(radix, len)| Domain { radix, len, max });
                numbers.push(domain, &tweak, number);
                narrow.push((value.cells.clone(), first_limb..limbs.len()));
                continue;
            }
            let number = own_limbs.iter().fold(BigUint::ZERO, |number, limb| number * limb.size + limb.value);
            let max = own_limbs.iter().map(|limb| limb.size).product::<BigUint>() - 1u8;
            let (radix, len) = power.unwrap_or((2, max.bits() as u32));
            let mut number = self.permutation.apply_wide(direction, &Domain { radix, len, max }, &tweak, number);
            for limb in own_limbs.iter_mut().rev() {
                let (rest, low) = number.div_rem(&limb.size.into());
                (number, limb.value) = (rest, low.iter_u64_digits().next().unwrap_or(0));
            }
            self.unrank(own_limbs, cells);
        }
        self.permutation.apply(direction, &mut numbers);
        for ((own_cells, own_limbs), mut number) in narrow.into_iter().zip(numbers.values) {
            let own_limbs = &mut limbs[own_limbs];
            for limb in own_limbs[1..].iter_mut().rev() {
                let rest = number / u128::from(limb.size);
                (number, limb.value) = (rest, (number - rest * u128::from(limb.size)) as u64);
            }
            own_limbs[0].value = number as u64;
            self.unrank(own_limbs, &mut cells[own_cells]);
        }
    }

    /// Values of different classes, or with different kept characters, get unrelated permutations.
    fn write_tweak(&self, form: Form, cells: &[Cell], tweak: &mut Vec<u8>) {
        tweak.clear();
        if !self.options.tweak.is_empty() {
            tweak.extend_from_slice(&self.options.tweak);
        }
        form.start_tweak(tweak);
        // A UUID's case stays out, so that both spellings get the same digits.
        if !matches!(form, Form::Uuid { .. }) {
            if cells.iter().all(|cell| cell.class == self.classes.plain && cell.role != Role::Kept) {
                return;
            }
            tweak.extend((cells.len() as u16).to_be_bytes());
            tweak.extend(cells.iter().map(|cell| cell.class));
        }
        let kept = || cells.iter().filter(|cell| cell.role == Role::Kept);
        tweak.extend((kept().count() as u16).to_be_bytes());
        for cell in kept() {
            tweak.extend_from_slice(&cell.numeral.to_be_bytes()[1..]);
        }
    }

    /// Appends the enciphered cells as limbs, the most significant first. Where all share a radix that FF1
    /// takes, it gives the radix and their number.
    fn rank(&self, cells: &[Cell], limbs: &mut Vec<Limb>) -> Option<(u32, u32)> {
        let mut limb = Limb::EMPTY;
        let (mut smallest, mut largest, mut count) = (u32::MAX, 0, 0);
        for cell in cells.iter().filter(|cell| cell.role == Role::Enciphered) {
            let radix = self.classes.size(cell.class);
            (smallest, largest, count) = (smallest.min(radix), largest.max(radix), count + 1);
            if limb.size.checked_mul(radix.into()).is_none() {
                limbs.push(std::mem::replace(&mut limb, Limb::EMPTY));
            }
            let radix = u64::from(radix);
            limb = Limb {
                value: limb.value * radix + u64::from(cell.numeral),
                size: limb.size * radix,
                cells: limb.cells + 1,
            };
        }
        limbs.push(limb);
        (smallest == largest && largest <= 1 << 16).then_some((largest, count))
    }

    fn unrank(&self, limbs: &[Limb], cells: &mut [Cell]) {
        let mut enciphered = cells.iter_mut().rev().filter(|cell| cell.role == Role::Enciphered);
        for limb in limbs.iter().rev() {
            let mut value = limb.value;
            for cell in enciphered.by_ref().take(limb.cells) {
                // The commonest radixes are constants, which compile to multiplications.
                let (rest, numeral) = match u64::from(self.classes.size(cell.class)) {
                    10 => (value / 10, value % 10),
                    16 => (value / 16, value % 16),
                    26 => (value / 26, value % 26),
                    radix => (value / radix, value % radix),
                };
                (value, cell.numeral) = (rest, numeral as u32);
            }
        }
    }
}

/// As many consecutive cells as fit a machine word.
struct Limb {
    value: u64,
    size: u64,
    cells: usize,
}

impl Limb {
    const EMPTY: Self = Self { value: 0, size: 1, cells: 0 };
}

/// The number and the largest of its domain, if they fit 128 bits.
fn join_narrow(limbs: &[Limb]) -> Option<(u128, u128)> {
    limbs.iter().try_fold((0u128, 0u128), |(number, max), limb| {
        let size = u128::from(limb.size);
        let max = max.checked_mul(size)?.checked_add(size - 1)?;
        Some((number * size + u128::from(limb.value), max))
    })
}

#[cfg(test)]
mod tests {
    use cloakroom_keys::{Key, KeyVersion};

    use super::*;

    #[test]
    fn the_fast_path_for_digits_changes_no_token() {
        let keys = KeyVersion::new(Key::from_bytes(&[3; 32]).unwrap(), None).unwrap();
        let mut random = fastrand::Rng::with_seed(2);
        let mut value = |_| {
            let letters = [&b"0123456789"[..], b"01234567890123456789- ", b"0123456789+(). /\0x"][random.usize(..3)];
            let text: String =
                (0..random.usize(..40)).map(|_| char::from(letters[random.usize(..letters.len())])).collect();
            (random.u8(..) > 8).then_some(text)
        };
        let values = StringArray::from_iter((0..6000).map(&mut value)).slice(7, 5990);
        for family in [Family::Shape, Family::Card, Family::Iban] {
            let options = ShapeOptions { family, keep_first: 0, keep_last: 0, alphabet: None, tweak: Vec::new() };
            let shape = Shape::new(options, Permutation::new(&keys)).unwrap();
            for direction in [Direction::Encrypt, Direction::Decrypt] {
                assert_eq!(
                    shape.apply(direction, &values).unwrap(),
                    shape.apply_with(direction, &values, None).unwrap()
                );
            }
        }
    }
}

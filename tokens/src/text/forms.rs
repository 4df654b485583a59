//! What `card`, `iban` and `uuid` add to `shape`, so that a valid value has a valid token.
//!
//! A scheme sorts all strings into forms and permutes each form within itself. That keeps it total: a value
//! that is no card number at all has the form `Any`.

use super::classes::{ClassId, DECIMAL_VARIANT, DIGIT, HEX, LOWER, UPPER, VARIANT};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    Shape,
    Card,
    Iban,
    Uuid,
}

/// One character of a value, separators aside.
#[derive(Clone, Copy)]
pub struct Cell {
    pub offset: u32,
    pub numeral: u32,
    pub class: ClassId,
    pub role: Role,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Enciphered,
    /// Passes through, and is part of the tweak.
    Kept,
    /// A check digit, computed from the others.
    Solved,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    Any,
    Card {
        remainder: u8,
    },
    Iban {
        remainder: u8,
    },
    /// Check digits 00, 01 and 99 share their remainders with 97, 98 and 02, so solving cannot give them.
    OddIban {
        remainder: u8,
    },
    /// `letters` is the class of its letters, or `DIGIT` if it has none.
    Uuid {
        letters: ClassId,
        standard: bool,
    },
}

pub const SHORTEST_CARD: usize = 8;
const UUID_VERSION: usize = 12;
const UUID_VARIANT: usize = 16;

impl Family {
    /// Finds a value's form, and adjusts its cells to it.
    pub fn recognize(self, cells: &mut [Cell]) -> Form {
        let form = match self {
            Self::Shape => None,
            Self::Card => card(cells),
            Self::Iban => iban(cells),
            Self::Uuid => uuid(cells),
        };
        form.unwrap_or(Form::Any)
    }

    /// Whether the enciphered `cells` may have left their form, so that they must be read again to tell.
    pub fn can_stray(self, form: Form, cells: &[Cell]) -> bool {
        match form {
            Form::Uuid { letters: UPPER | LOWER, standard } => {
                !cells.iter().fold(false, |has_letter, cell| has_letter | (cell.numeral > 9))
                    || (!standard && is_standard(cells))
            }
            _ => self == Self::Uuid || matches!(form, Form::OddIban { .. }),
        }
    }
}

impl Form {
    pub fn start_tweak(self, tweak: &mut Vec<u8>) {
        match self {
            Self::Any => {}
            Self::Card { remainder } => tweak.extend([b'C', remainder]),
            Self::Iban { remainder } | Self::OddIban { remainder } => tweak.extend([b'I', remainder]),
            Self::Uuid { standard, .. } => tweak.extend([b'U', u8::from(standard)]),
        }
    }

    /// Sets the check digits so that the remainder is the value's again.
    pub fn solve(self, cells: &mut [Cell]) {
        match self {
            Self::Card { remainder } => {
                let Some(at) = cells.iter().rposition(|cell| cell.role == Role::Solved) else { return };
                cells[at].numeral = 0;
                let wanted = (10 + u32::from(remainder) - luhn_remainder(cells.iter().map(|cell| cell.numeral))) % 10;
                let doubled = (cells.len() - at).is_multiple_of(2);
                cells[at].numeral = if doubled { (wanted + 9 * (wanted % 2)) / 2 } else { wanted };
            }
            Self::Iban { remainder } => {
                (cells[2].numeral, cells[3].numeral) = (0, 0);
                let check = 2 + (2 * 97 - 2 + u32::from(remainder) - u32::from(cells_remainder(cells))) % 97;
                (cells[2].numeral, cells[3].numeral) = (check / 10, check % 10);
            }
            Self::Any | Self::OddIban { .. } | Self::Uuid { .. } => {}
        }
    }
}

fn card(cells: &mut [Cell]) -> Option<Form> {
    if cells.len() < SHORTEST_CARD || cells.iter().any(|cell| cell.class != DIGIT) {
        return None;
    }
    let remainder = luhn_remainder(cells.iter().map(|cell| cell.numeral)) as u8;
    let mut enciphered = cells.iter_mut().filter(|cell| cell.role == Role::Enciphered);
    let (rightmost, _another) = (enciphered.next_back()?, enciphered.next()?);
    rightmost.role = Role::Solved;
    Some(Form::Card { remainder })
}

fn iban(cells: &mut [Cell]) -> Option<Form> {
    let fits = |(at, cell): (usize, &Cell)| match at {
        0 | 1 => matches!(cell.class, UPPER | LOWER),
        2 | 3 => cell.class == DIGIT,
        _ => matches!(cell.class, DIGIT | UPPER | LOWER) && (at >= 8 || cell.role == Role::Enciphered),
    };
    if !(15..=34).contains(&cells.len()) || !cells.iter().enumerate().all(fits) {
        return None;
    }
    let remainder = cells_remainder(cells);
    let usual = (2..=98).contains(&(10 * cells[2].numeral + cells[3].numeral));
    cells[..4].iter_mut().for_each(|cell| cell.role = Role::Kept);
    if !usual {
        return Some(Form::OddIban { remainder });
    }
    cells[2..4].iter_mut().for_each(|cell| cell.role = Role::Solved);
    Some(Form::Iban { remainder })
}

fn uuid(cells: &mut [Cell]) -> Option<Form> {
    if cells.len() != 32 {
        return None;
    }
    // Digits and letters come in no order, so a branch on each would be a coin toss.
    let note = |(classes, past_f): (u8, u32), cell: &Cell| (classes | cell.class.min(3), past_f | (base36(cell) >> 4));
    let (letters, past_f) = cells.iter().fold((DIGIT, 0), note);
    if letters > LOWER || past_f > 0 {
        return None;
    }
    let case = usize::from(letters == UPPER);
    if letters != DIGIT {
        cells.iter_mut().for_each(|cell| (cell.numeral, cell.class) = (base36(cell), HEX[case]));
    }
    let standard = is_standard(cells);
    if standard {
        cells[UUID_VERSION].role = Role::Kept;
        cells[UUID_VARIANT].class = if letters == DIGIT { DECIMAL_VARIANT } else { VARIANT[case] };
        cells[UUID_VARIANT].numeral -= 8;
    }
    Some(Form::Uuid { letters, standard })
}

fn is_standard(uuid: &[Cell]) -> bool {
    (1..=8).contains(&uuid[UUID_VERSION].numeral) && (8..=11).contains(&uuid[UUID_VARIANT].numeral)
}

fn base36(cell: &Cell) -> u32 {
    cell.numeral + std::hint::select_unpredictable(cell.class == DIGIT, 0, 10)
}

fn cells_remainder(cells: &[Cell]) -> u8 {
    iban_remainder(cells.iter().map(base36))
}

/// 0 for a valid card number.
pub fn luhn_remainder(digits: impl DoubleEndedIterator<Item = u32>) -> u32 {
    let weigh =
        |(place, digit): (usize, u32)| if place % 2 == 1 { 2 * digit - 9 * u32::from(digit > 4) } else { digit };
    digits.rev().enumerate().map(weigh).sum::<u32>() % 10
}

/// 1 for a valid IBAN, given its characters as numerals in base 36.
pub fn iban_remainder(numerals: impl Iterator<Item = u32> + Clone) -> u8 {
    let rotated = numerals.clone().skip(4).chain(numerals.take(4));
    let push = |sum: u64, numeral: u32| {
        let sum = if sum < 1 << 56 { sum } else { sum % 97 };
        sum * if numeral < 10 { 10 } else { 100 } + u64::from(numeral)
    };
    (rotated.fold(0, push) % 97) as u8
}

//! The classes that characters stay in. They are part of the token format: any change here changes tokens,
//! which is why they are ranges of code points and not Unicode properties.

/// ASCII punctuation and white space, which belong to no class and pass through.
#[inline]
pub fn is_separator(byte: u8) -> bool {
    byte.is_ascii_punctuation() || matches!(byte, b' ' | b'\t'..=b'\r')
}

pub type ClassId = u8;

pub const DIGIT: ClassId = 0;
pub const UPPER: ClassId = 1;
pub const LOWER: ClassId = 2;

/// A code point belongs to the first class that lists it. No class mixes lengths of UTF-8, so a token has
/// as many bytes as its value.
const STANDARD: &[&[(u32, u32)]] = &[
    &[(0x30, 0x39)],                                                           // digits
    &[(0x41, 0x5A)],                                                           // capitals
    &[(0x61, 0x7A)],                                                           // small letters
    &[(0x00, 0x08), (0x0E, 0x1F), (0x7F, 0x7F)],                               // ASCII controls
    &[(0x80, 0x9F)],                                                           // Latin-1 controls
    &[(0xA0, 0xBF), (0xD7, 0xD7), (0xF7, 0xF7)],                               // Latin-1 signs
    &[(0xC0, 0x24F)],                                                          // accented Latin
    &[(0x300, 0x36F)],                                                         // combining accents
    &[(0x391, 0x3A1), (0x3A3, 0x3A9)],                                         // Greek capitals
    &[(0x3AC, 0x3CE)],                                                         // Greek small letters
    &[(0x400, 0x42F)],                                                         // Cyrillic capitals
    &[(0x430, 0x45F)],                                                         // Cyrillic small letters
    &[(0x531, 0x556), (0x561, 0x586)],                                         // Armenian
    &[(0x5D0, 0x5EA)],                                                         // Hebrew
    &[(0x621, 0x64A)],                                                         // Arabic
    &[(0x660, 0x669)],                                                         // Arabic digits
    &[(0x6F0, 0x6F9)],                                                         // Persian digits
    &[(0x80, 0x7FF)],                                                          // the rest in two bytes
    &[(0x966, 0x96F)],                                                         // Devanagari digits
    &[(0x900, 0x97F)],                                                         // Devanagari
    &[(0x980, 0xDFF)],                                                         // other Indic scripts
    &[(0xE01, 0xE3A), (0xE40, 0xE4E)],                                         // Thai
    &[(0x10D0, 0x10FA)],                                                       // Georgian
    &[(0x1E00, 0x1EFF)],                                                       // more Latin, as in Vietnamese
    &[(0x2000, 0x200F), (0x2028, 0x202F), (0x205F, 0x206F), (0xFEFF, 0xFEFF)], // invisible
    &[(0x3041, 0x3096)],                                                       // Hiragana
    &[(0x30A1, 0x30FF)],                                                       // Katakana
    &[(0x4E00, 0x9FFF)],                                                       // Han
    &[(0xAC00, 0xD7A3)],                                                       // Hangul
    &[(0xFF10, 0xFF19)],                                                       // full-width digits
    &[(0x800, 0xD7FF), (0xE000, 0xFFFF)],                                      // the rest in three bytes
    &[(0x1F300, 0x1F64F), (0x1F680, 0x1F6C5), (0x1F90C, 0x1F9FF)],             // emoji
    &[(0x10000, 0x10FFFF)],                                                    // the rest in four bytes
];

/// Classes that only the `uuid` scheme assigns, by position.
pub const HEX: [ClassId; 2] = [HEX_BASE, HEX_BASE + 1];
pub const VARIANT: [ClassId; 2] = [HEX_BASE + 2, HEX_BASE + 3];
pub const DECIMAL_VARIANT: ClassId = HEX_BASE + 4;
const HEX_BASE: ClassId = STANDARD.len() as ClassId;
const POSITIONAL: [&str; 5] = ["0123456789abcdef", "0123456789ABCDEF", "89ab", "89AB", "89"];

/// The class of an element's own alphabet.
const ALPHABET: ClassId = 0xFF;

pub struct Classes {
    /// Sorted, and disjoint.
    spans: Vec<Span>,
    ascii: [Option<(ClassId, u32)>; 128],
    /// By class, in the order of their numerals.
    members: Vec<Vec<Span>>,
    sizes: [u32; 256],
    /// The class whose values, when nothing is kept, are plain FF1 as other libraries compute it.
    pub plain: ClassId,
}

/// Consecutive code points of one class, which stand for consecutive numerals.
#[derive(Clone, Copy)]
struct Span {
    first: u32,
    last: u32,
    class: ClassId,
    numeral: u32,
}

impl Classes {
    /// The standard classes, less the characters of `alphabet`, which form a class of their own.
    pub fn new(alphabet: Option<&str>) -> Result<Self, &'static str> {
        let alphabet = alphabet.filter(|&alphabet| alphabet != "0123456789");
        let plain = if alphabet.is_some() { ALPHABET } else { DIGIT };
        let members = vec![Vec::new(); 256];
        let mut classes = Self { spans: Vec::new(), ascii: [None; 128], members, sizes: [0; 256], plain };
        if let Some(alphabet) = alphabet {
            let letters: Vec<char> = alphabet.chars().take(1025).collect();
            if !(2..=1024).contains(&letters.len()) || letters.iter().any(|c| c.len_utf8() != letters[0].len_utf8()) {
                return Err("an alphabet has 2 to 1,024 characters, which all take the same number of bytes in UTF-8");
            }
            letters.iter().for_each(|&letter| classes.claim(ALPHABET, letter.into(), letter.into()));
            if classes.size(ALPHABET) as usize != letters.len() {
                return Err("the alphabet repeats a character");
            }
        }
        for (ranges, class) in STANDARD.iter().zip(0..) {
            ranges.iter().for_each(|&(first, last)| classes.claim(class, first, last));
        }
        if classes.sizes.contains(&1) {
            return Err("the alphabet leaves out just one character of its kind, which would pass through; add it");
        }
        for (letters, class) in POSITIONAL.iter().zip(HEX_BASE..) {
            for letter in letters.chars() {
                classes.enrol(class, letter.into(), letter.into());
            }
        }
        classes.ascii = std::array::from_fn(|code| classes.search(code as u32));
        Ok(classes)
    }

    /// A character's class and its numeral there; `None` for a separator.
    #[inline]
    pub fn find(&self, letter: char) -> Option<(ClassId, u32)> {
        self.ascii.get(letter as usize).copied().unwrap_or_else(|| self.search(letter.into()))
    }

    #[inline]
    pub fn size(&self, class: ClassId) -> u32 {
        self.sizes[usize::from(class)]
    }

    #[inline]
    pub fn letter(&self, class: ClassId, numeral: u32) -> char {
        let code = match &self.members[usize::from(class)][..] {
            [only] => only.first + numeral,
            // One span for each character: an alphabet, or hexadecimal.
            spans if spans.len() == self.size(class) as usize => spans[numeral as usize].first,
            spans => {
                let span = spans[spans.partition_point(|span| span.numeral <= numeral) - 1];
                span.first + numeral - span.numeral
            }
        };
        char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER)
    }

    fn search(&self, code: u32) -> Option<(ClassId, u32)> {
        let span = self.spans.get(self.spans.partition_point(|span| span.last < code))?;
        (span.first <= code).then(|| (span.class, span.numeral + code - span.first))
    }

    /// Gives `class` those code points of a range that have no class yet.
    fn claim(&mut self, class: ClassId, mut first: u32, last: u32) {
        while first <= last {
            let at = self.spans.partition_point(|span| span.last < first);
            match self.spans.get(at) {
                Some(taken) if taken.first <= first => first = taken.last + 1,
                next => {
                    let span = self.enrol(class, first, next.map_or(last, |next| last.min(next.first - 1)));
                    self.spans.insert(at, span);
                }
            }
        }
    }

    fn enrol(&mut self, class: ClassId, first: u32, last: u32) -> Span {
        let span = Span { first, last, class, numeral: self.size(class) };
        self.members[usize::from(class)].push(span);
        self.sizes[usize::from(class)] += last - first + 1;
        span
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_character_but_the_separators_has_a_class_of_its_own_length() {
        for alphabet in [None, Some("0123456789abcdef+/"), Some("βγδ")] {
            let classes = Classes::new(alphabet).unwrap();
            for letter in '\0'..=char::MAX {
                let Some((class, numeral)) = classes.find(letter) else {
                    assert!(letter.is_ascii() && is_separator(letter as u8));
                    continue;
                };
                assert_eq!(classes.letter(class, numeral), letter);
                assert_eq!(classes.letter(class, 0).len_utf8(), letter.len_utf8());
                assert!(classes.size(class) > 1);
            }
        }
    }
}

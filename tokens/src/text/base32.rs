//! Base32 in digits and small letters (RFC 4648's "extended hex"), for whole groups only. `data-encoding` gives
//! the same, but a byte at a time, which took a third of the time of an email's token.

use crate::vectors::vectorized;

const GROUPS_AT_ONCE: usize = 256;

/// Spells each 5 bytes as 8 letters.
pub fn encode(bytes: &[u8], letters: &mut Vec<u8>) {
    let start = letters.len();
    letters.resize(start + bytes.len() / 5 * 8, 0);
    for (group, &[a, b, c, d, e]) in letters[start..].as_chunks_mut().0.iter_mut().zip(bytes.as_chunks().0) {
        *group = (u64::from(u32::from_be_bytes([a, b, c, d])) << 8 | u64::from(e)).to_le_bytes();
    }
    vectorized(
        #[inline(always)]
        || {
            for group in letters[start..].as_chunks_mut().0 {
                let bits = u64::from_le_bytes(*group);
                let halves = bits >> 20 | (bits & 0xf_ffff) << 32;
                let quarters = (halves >> 10) & 0x3ff_0000_03ff | (halves & 0x3ff_0000_03ff) << 16;
                *group =
                    ((quarters >> 5) & 0x001f_001f_001f_001f | (quarters & 0x001f_001f_001f_001f) << 8).to_le_bytes();
            }
            letters[start..].iter_mut().for_each(|letter| *letter += if *letter < 10 { b'0' } else { b'a' - 10 });
        },
    );
}

/// False if a letter is outside the alphabet. Capitals count as small letters, since mail systems change case.
pub fn decode(letters: &[u8], bytes: &mut [u8]) -> bool {
    let (mut numerals, mut wrong) = ([0; 8 * GROUPS_AT_ONCE], 0);
    for (letters, bytes) in letters.chunks(8 * GROUPS_AT_ONCE).zip(bytes.chunks_mut(5 * GROUPS_AT_ONCE)) {
        let numerals = &mut numerals[..letters.len()];
        vectorized(
            #[inline(always)]
            || {
                for (numeral, &letter) in numerals.iter_mut().zip(letters) {
                    let (digit, small) = (letter.wrapping_sub(b'0'), (letter | 0x20).wrapping_sub(b'a'));
                    *numeral = if digit < 10 { digit } else { small.saturating_add(10) };
                }
                wrong |= numerals.iter().fold(0, |all, numeral| all | numeral) >> 5;
                for group in numerals.as_chunks_mut().0 {
                    let eighths = u64::from_le_bytes(*group);
                    let quarters = (eighths & 0x001f_001f_001f_001f) << 5 | (eighths >> 8) & 0x001f_001f_001f_001f;
                    let halves = (quarters & 0x3ff_0000_03ff) << 10 | (quarters >> 16) & 0x3ff_0000_03ff;
                    *group = ((halves & 0xf_ffff) << 44 | (halves >> 32) << 24).to_be_bytes();
                }
            },
        );
        for (out, group) in bytes.as_chunks_mut::<5>().0.iter_mut().zip(numerals.as_chunks::<8>().0) {
            out.copy_from_slice(&group[..5]);
        }
    }
    wrong == 0
}

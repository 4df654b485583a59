//! FF1 (NIST SP 800-38G) for values whose halves fit machine words. Names follow the standard.

use super::Direction;
use super::block::{Aes, Block, Messages, words, xor};
use crate::vectors::vectorized;

pub const ROUNDS: u8 = 10;

/// Values in flight: their blocks and halves stay in the first-level cache.
const LANES: usize = 256;

pub struct Ff1(pub(super) Aes);

/// What FF1 derives from a radix and a length.
#[derive(Clone, Copy)]
pub struct Widths {
    radix: u32,
    len: u32,
    /// Bytes in the larger half.
    b: usize,
    /// The number of values of the left half, and of the right.
    moduli: [Modulus; 2],
}

impl Widths {
    /// `None` where a half is too large for the arithmetic here.
    pub fn new(radix: u32, len: u32) -> Option<Self> {
        let half = |numerals| Modulus::new(u128::from(radix).checked_pow(numerals)?);
        let moduli = [half(len / 2)?, half(len - len / 2)?];
        Some(Self { radix, len, b: moduli[1].bits.div_ceil(8) as usize, moduli })
    }

    #[inline]
    pub fn halve(&self, value: u128) -> (u64, u64) {
        let right = &self.moduli[1];
        let left = match u64::try_from(value) {
            _ if self.radix.is_power_of_two() => (value >> right.bits) as u64,
            Ok(word) => word / (right.max + 1),
            Err(_) => (value / right.size()) as u64,
        };
        (left, (value - u128::from(left) * right.size()) as u64)
    }

    #[inline]
    pub fn join(&self, left: u64, right: u64) -> u128 {
        u128::from(left) * self.moduli[1].size() + u128::from(right)
    }
}

impl Ff1 {
    /// For each tweak, the CBC-MAC of all that the ten rounds share, ready for the round's own bytes.
    pub fn prefixes<'a>(&self, widths: &Widths, tweaks: impl Iterator<Item = &'a [u8]>) -> Vec<Block> {
        let mut messages = Messages::default();
        let mut repeats = Vec::new();
        let mut previous = None;
        for tweak in tweaks {
            // glibc's AVX-512 `memcmp` takes 100 ns on an empty slice, whose pointer is to unmapped memory.
            if !previous.is_some_and(|last: &[u8]| last.len() == tweak.len() && (tweak.is_empty() || last == tweak)) {
                let message = messages.push(1 + (tweak.len() + 1 + widths.b).div_ceil(16));
                write_start(message, widths.radix, widths.len, tweak);
                repeats.push(0);
                previous = Some(tweak);
            }
            repeats.last_mut().into_iter().for_each(|count| *count += 1);
        }
        let distinct = self.0.chain(&messages).into_iter().zip(repeats);
        distinct.flat_map(|(prefix, count)| std::iter::repeat_n(prefix, count)).collect()
    }

    /// Enciphers or deciphers the values whose halves are `left` and `right`, in place.
    pub fn apply(
        &self,
        direction: Direction,
        widths: &Widths,
        prefixes: &[Block],
        left: &mut [u64],
        right: &mut [u64],
    ) {
        for ((prefixes, left), right) in prefixes.chunks(LANES).zip(left.chunks_mut(LANES)).zip(right.chunks_mut(LANES))
        {
            match direction {
                Direction::Encrypt => self.pick_reduction::<true>(widths, prefixes, [left, right]),
                Direction::Decrypt => self.pick_reduction::<false>(widths, prefixes, [left, right]),
            }
        }
    }

    /// The round function's output is the first `d` bytes of a block: 8 where `b` is at most 4, else 12.
    fn pick_reduction<const ENCRYPT: bool>(&self, widths: &Widths, prefixes: &[Block], halves: [&mut [u64]; 2]) {
        let top64 = |block: [u64; 2]| block[0].swap_bytes();
        let top96 = |block: [u64; 2]| u128::from(top64(block)) << 32 | u128::from(block[1].swap_bytes() >> 32);
        macro_rules! rounds {
            ($mix:expr) => {
                vectorized(
                    #[inline(always)]
                    || self.rounds::<ENCRYPT>(widths, prefixes, halves, $mix),
                )
            };
        }
        match (widths.radix.is_power_of_two(), widths.moduli[1].bits) {
            (true, ..=32) => rounds!(|m, x, y| m.mix_bits::<ENCRYPT>(x, top64(y))),
            (true, _) => rounds!(|m, x, y| m.mix_bits::<ENCRYPT>(x, top96(y) as u64)),
            (false, ..=32) => rounds!(|m, x, y| m.mix::<ENCRYPT>(x, m.reduce_by_halves(top64(y)))),
            (false, _) => rounds!(|m, x, y| m.mix::<ENCRYPT>(x, m.reduce96(top96(y)))),
        }
    }

    /// The halves never swap: even rounds change the left one, odd rounds the right. The half that a round
    /// has changed is the next round's input, so one loop finishes a round and prepares the next.
    #[inline(always)]
    fn rounds<const ENCRYPT: bool>(
        &self,
        widths: &Widths,
        prefixes: &[Block],
        halves: [&mut [u64]; 2],
        mix: impl Fn(&Modulus, u64, [u64; 2]) -> u64,
    ) {
        let round_at = |step: u8| if ENCRYPT { step } else { (ROUNDS - 1).wrapping_sub(step) };
        let marker = |round: u8| words(&(u128::from(round) << (8 * widths.b)).to_be_bytes());
        let mut blocks = [[0; 16]; LANES];
        let blocks = &mut blocks[..prefixes.len()];
        let first = marker(round_at(0));
        for ((block, prefix), &half) in blocks.iter_mut().zip(prefixes).zip(&*halves[usize::from(ENCRYPT)]) {
            write_input(block, prefix, first, half);
        }
        for step in 0..ROUNDS {
            self.0.encrypt(blocks);
            let side = usize::from(round_at(step) % 2);
            let (modulus, next) = (widths.moduli[side], marker(round_at(step + 1)));
            for ((block, prefix), half) in blocks.iter_mut().zip(prefixes).zip(&mut *halves[side]) {
                let changed = mix(&modulus, *half, words(block));
                write_input(block, prefix, next, changed);
                *half = changed;
            }
        }
    }

    pub(super) fn mac_step(&self, state: Block, block: Block) -> Block {
        self.0.encrypt_one(xor(state, block))
    }
}

#[inline(always)]
fn write_input(block: &mut Block, prefix: &Block, round: [u64; 2], half: u64) {
    let (prefix, out) = (words(prefix), block.as_chunks_mut().0);
    out[0] = (prefix[0] ^ round[0]).to_le_bytes();
    out[1] = (prefix[1] ^ round[1] ^ half.swap_bytes()).to_le_bytes();
}

/// Writes the block P, then the tweak.
pub(super) fn write_start(message: &mut [u8], radix: u32, len: u32, tweak: &[u8]) {
    let [_, high, middle, low] = radix.to_be_bytes();
    message[..8].copy_from_slice(&[1, 2, 1, high, middle, low, ROUNDS, (len / 2) as u8]);
    message[8..12].copy_from_slice(&len.to_be_bytes());
    message[12..16].copy_from_slice(&(tweak.len() as u32).to_be_bytes());
    message[16..16 + tweak.len()].copy_from_slice(tweak);
}

/// A modulus with its reciprocals, so that no round divides.
#[derive(Clone, Copy)]
struct Modulus {
    max: u64,
    bits: u32,
    /// floor(2^64 / size)
    reciprocal: u64,
    /// floor(2^(bits + 62) / size)
    wide_reciprocal: u64,
    /// For a size under 2^32: 2^32 modulo it, and that times 2^32 / size.
    fold: [u32; 2],
}

impl Modulus {
    fn new(size: u128) -> Option<Self> {
        let limit = if size.is_power_of_two() { 1 << 64 } else { 1 << 62 };
        (2..=limit).contains(&size).then(|| {
            let bits = u128::BITS - (size - 1).leading_zeros();
            let (reciprocal, wide_reciprocal) = (((1 << 64) / size) as u64, ((1 << (bits + 62)) / size) as u64);
            let fold = [(1 << 32) % size, (((1 << 32) % size) << 32) / size].map(|word| word as u32);
            Self { max: (size - 1) as u64, bits, reciprocal, wide_reciprocal, fold }
        })
    }

    fn size(&self) -> u128 {
        u128::from(self.max) + 1
    }

    /// Subtracts the modulus if it fits, without a branch.
    #[inline(always)]
    fn trim(&self, value: u64) -> u64 {
        value.min(value.wrapping_sub(self.max + 1))
    }

    #[inline(always)]
    fn reduce64(&self, y: u64) -> u64 {
        let quotient = ((u128::from(y) * u128::from(self.reciprocal)) >> 64) as u64;
        self.trim(y - quotient * (self.max + 1))
    }

    /// For a size under 2^32. It multiplies only 32-bit numbers, as vector instructions do (Shoup's method).
    #[inline(always)]
    fn reduce_by_halves(&self, y: u64) -> u64 {
        let times = |a: u64, b: u64| (a & 0xffff_ffff) * (b & 0xffff_ffff);
        let (high, size, [fold, fold_quotient]) = (y >> 32, self.max + 1, self.fold.map(u64::from));
        let from_high = times(high, fold) - times(times(high, fold_quotient) >> 32, size);
        let from_low = (y & 0xffff_ffff) - times(times(y, self.reciprocal >> 32) >> 32, size);
        let sum = from_high + from_low;
        self.trim(sum.min(sum.wrapping_sub(2 * size)))
    }

    /// Barrett's reduction in two steps. The second quotient is at most two short.
    #[inline(always)]
    fn reduce96(&self, y: u128) -> u64 {
        let folded = u128::from(self.reduce64((y >> 32) as u64)) << 32 | (y & 0xffff_ffff);
        let top = (folded >> ((self.bits - 1) & 63)) as u64;
        let quotient = ((u128::from(top) * u128::from(self.wide_reciprocal)) >> 63) as u64;
        self.trim(self.trim((folded as u64).wrapping_sub(quotient.wrapping_mul(self.max + 1))))
    }

    #[inline(always)]
    fn mix<const ENCRYPT: bool>(&self, half: u64, y: u64) -> u64 {
        self.trim(if ENCRYPT { half + y } else { half + (self.max + 1 - y) })
    }

    #[inline(always)]
    fn mix_bits<const ENCRYPT: bool>(&self, half: u64, y: u64) -> u64 {
        (if ENCRYPT { half.wrapping_add(y) } else { half.wrapping_sub(y) }) & self.max
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reductions_equal_division() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let bits = random.u32(2..=62);
            let edges = [(1 << (bits - 1)) + 1, (1 << bits) - 1, random.u128(3..=1 << bits)];
            let size = edges[random.usize(..3)];
            let modulus = Modulus::new(size).unwrap();
            for y in [0, size - 1, size, (1 << 96) - 1, (1 << 96) / size * size - 1, random.u128(..1 << 96)] {
                assert_eq!(u128::from(modulus.reduce96(y)), y % size);
                assert!(size >= 1 << 32 || modulus.reduce_by_halves(y as u64) == y as u64 % size as u64);
                assert_eq!(modulus.reduce64(y as u64), y as u64 % size as u64);
            }
        }
    }
}

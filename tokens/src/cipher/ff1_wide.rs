//! FF1 for values too long for machine words, one at a time.

use num_bigint::BigUint;
use num_integer::Integer;

use super::Direction;
use super::block::{Block, xor};
use super::ff1::{Ff1, ROUNDS, write_start};

impl Ff1 {
    pub(super) fn apply_wide(
        &self,
        direction: Direction,
        radix: u32,
        len: u32,
        tweak: &[u8],
        value: &BigUint,
    ) -> BigUint {
        let moduli = [len / 2, len - len / 2].map(|numerals| BigUint::from(radix).pow(numerals));
        let b = (&moduli[1] - 1u8).bits().div_ceil(8) as usize;
        let d = 4 * b.div_ceil(4) + 4;
        let mut halves: [BigUint; 2] = value.div_rem(&moduli[1]).into();

        let mut message = vec![0; 16 + (tweak.len() + 1 + b).next_multiple_of(16)];
        write_start(&mut message, radix, len, tweak);
        let shared = (message.len() - 1 - b) / 16 * 16;
        let mac =
            |state, bytes: &[u8]| bytes.as_chunks().0.iter().fold(state, |state, &block| self.mac_step(state, block));
        let prefix = mac([0; 16], &message[..shared]);
        let rest = &mut message[shared..];
        let mut stretched: Vec<Block> = Vec::new();

        for step in 0..ROUNDS {
            let round = if direction == Direction::Encrypt { step } else { ROUNDS - 1 - step };
            let side = usize::from(round % 2);
            let round_at = rest.len() - 1 - b;
            rest[round_at] = round;
            let input = halves[1 - side].iter_u64_digits().flat_map(u64::to_le_bytes).chain(std::iter::repeat(0));
            rest[round_at + 1..].iter_mut().rev().zip(input).for_each(|(slot, byte)| *slot = byte);

            let r = mac(prefix, rest);
            stretched.clear();
            stretched.extend((0..d.div_ceil(16) as u128).map(|counter| xor(r, counter.to_be_bytes())));
            self.0.encrypt(&mut stretched[1..]);
            let (half, modulus) = (&mut halves[side], &moduli[side]);
            let y = BigUint::from_bytes_be(&stretched.as_flattened()[..d]) % modulus;
            *half += if direction == Direction::Encrypt { y } else { modulus - y };
            if *half >= *modulus {
                *half -= modulus;
            }
        }
        let [left, right] = halves;
        left * &moduli[1] + right
    }
}

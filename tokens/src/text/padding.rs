//! Padding hides a value's length: a byte 0x80, then zeros, up to a multiple of the step.

/// Most names and addresses fit in one step, so their tokens are all equally long.
pub const STEP: usize = 32;

pub fn padded_len(len: usize, step: usize) -> usize {
    (len + 1).next_multiple_of(step)
}

/// Fills `zeroed`, whose length came from `padded_len`.
#[inline]
pub fn pad(value: &[u8], zeroed: &mut [u8]) {
    zeroed[..value.len()].copy_from_slice(value);
    zeroed[value.len()] = 0x80;
}

/// For authenticated input, which is known to be padded.
#[inline]
pub fn unpad(padded: &[u8]) -> &[u8] {
    let (head, words) = padded.as_rchunks::<8>();
    let mut words = words.iter().map(|word| u64::from_le_bytes(*word)).enumerate().rev();
    let last = words.find(|&(_, word)| word != 0);
    &padded[..last.map_or(0, |(at, word)| head.len() + 8 * at + word.ilog2() as usize / 8)]
}

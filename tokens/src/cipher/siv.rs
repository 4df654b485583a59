//! AES-SIV (RFC 5297) with 256-bit keys, for many plaintexts of at least one block each.

use std::ops::Range;

use cloakroom_keys::Key;

use super::block::{Aes, Block, Messages, words, xor};

pub const IV_BYTES: usize = 16;

pub struct Siv {
    mac: Aes,
    ctr: Aes,
    /// CMAC's subkeys, for a whole last block and for a padded one.
    subkeys: [Block; 2],
    /// S2V's first value: the CMAC of a zero block.
    start: Block,
}

/// Where one message lies in a buffer: the synthetic IV, then the text.
pub struct Slot<'a> {
    pub bytes: Range<usize>,
    pub associated: Option<&'a [u8]>,
}

impl Slot<'_> {
    pub fn text(&self) -> Range<usize> {
        self.bytes.start + IV_BYTES..self.bytes.end
    }
}

impl Siv {
    pub fn new(mac_key: &Key, ctr_key: &Key) -> Self {
        let mac = Aes::new(mac_key);
        let whole = double(mac.encrypt_one([0; 16]));
        let start = mac.encrypt_one(whole);
        Self { mac, ctr: Aes::new(ctr_key), subkeys: [whole, double(whole)], start }
    }

    /// Encrypts each slot's text in place, and writes its IV.
    pub fn seal(&self, buffer: &mut [u8], slots: &[Slot]) {
        for (slot, iv) in slots.iter().zip(self.s2v(buffer, slots)) {
            buffer[slot.bytes.start..][..IV_BYTES].copy_from_slice(&iv);
        }
        self.apply_keystream(buffer, slots);
    }

    /// Decrypts in place. The error is the first slot that is not authentic.
    pub fn open(&self, buffer: &mut [u8], slots: &[Slot]) -> Result<(), usize> {
        self.apply_keystream(buffer, slots);
        // Compared as one number, so that timing does not tell how much of an IV was right.
        let forged = |(slot, iv): (&Slot, Block)| u128::from_ne_bytes(xor(block_at(buffer, slot.bytes.start), iv)) != 0;
        slots.iter().zip(self.s2v(buffer, slots)).position(forged).map_or(Ok(()), Err)
    }

    fn s2v(&self, buffer: &[u8], slots: &[Slot]) -> Vec<Block> {
        let mut headers = self.cmac(slots.iter().filter_map(|slot| Some((slot.associated?, None)))).into_iter();
        self.cmac(slots.iter().map(|slot| {
            let header = slot.associated.and_then(|_| headers.next());
            (&buffer[slot.text()], Some(header.map_or(self.start, |header| xor(double(self.start), header))))
        }))
    }

    /// The CMAC of each message, after its ending, if any, is mixed into its last 16 bytes.
    fn cmac<'a>(&self, inputs: impl Iterator<Item = (&'a [u8], Option<Block>)>) -> Vec<Block> {
        let mut messages = Messages::with_capacity(inputs.size_hint().0);
        for (text, ending) in inputs {
            let (whole, rest) = text.as_chunks::<16>();
            let padded = !rest.is_empty() || whole.is_empty();
            let message = messages.push_blocks(whole, padded);
            if padded {
                message[16 * whole.len()..text.len()].copy_from_slice(rest);
                message[text.len()] = 0x80;
            }
            if let Some(ending) = ending {
                mix_into(&mut message[text.len() - 16..], ending);
            }
            let last = message.len() - 16;
            mix_into(&mut message[last..], self.subkeys[usize::from(padded)]);
        }
        let mut tags = self.mac.chain(&messages);
        self.mac.encrypt(&mut tags);
        tags
    }

    fn apply_keystream(&self, buffer: &mut [u8], slots: &[Slot]) {
        // Each slot's IV is a block that needs no counter, which makes room for its last, partial one.
        let (mut counters, mut used) = (vec![[0; 16]; buffer.len() / 16], 0);
        for slot in slots {
            let [high, low] = words(&block_at(buffer, slot.bytes.start));
            let (first, count) = (low.swap_bytes() & !(1 << 63 | 1 << 31), slot.text().len().div_ceil(16));
            for (counter, step) in counters[used..used + count].iter_mut().zip(first..) {
                counter[..8].copy_from_slice(&high.to_le_bytes());
                counter[8..].copy_from_slice(&step.to_be_bytes());
            }
            used += count;
        }
        self.ctr.encrypt(&mut counters[..used]);
        let mut keystream = counters.iter();
        for slot in slots {
            let (whole, rest) = buffer[slot.text()].as_chunks_mut::<16>();
            for block in whole {
                *block = xor(*block, *keystream.next().unwrap_or(&[0; 16]));
            }
            if let Some(pad) = (!rest.is_empty()).then(|| keystream.next()).flatten() {
                rest.iter_mut().zip(pad).for_each(|(byte, pad)| *byte ^= pad);
            }
        }
    }
}

#[inline(always)]
fn block_at(bytes: &[u8], start: usize) -> Block {
    let mut block = [0; 16];
    block.copy_from_slice(&bytes[start..start + 16]);
    block
}

#[inline(always)]
fn mix_into(bytes: &mut [u8], other: Block) {
    let mixed = xor(block_at(bytes, 0), other);
    bytes[..16].copy_from_slice(&mixed);
}

/// Multiplication by x in GF(2^128).
fn double(block: Block) -> Block {
    let value = u128::from_be_bytes(block);
    ((value << 1) ^ ((value >> 127) * 0x87)).to_be_bytes()
}

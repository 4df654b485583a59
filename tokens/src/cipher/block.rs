use aes::cipher::{Array, BlockCipherEncrypt, KeyInit};
use aes::{Aes128, Aes192, Aes256};
use cloakroom_keys::Key;

pub type Block = [u8; 16];

/// The widest backend of `aes` takes this many blocks at a time, and does any remainder one by one.
const WIDEST_STEP: usize = 64;

/// AES in the forward direction, which is all that FF1, CMAC and CTR need.
pub enum Aes {
    Bits128(Box<Aes128>),
    Bits192(Box<Aes192>),
    Bits256(Box<Aes256>),
}

impl Aes {
    pub fn new(key: &Key) -> Self {
        Self::Bits256(Box::new(Aes256::new(key.expose_secret().into())))
    }

    pub fn from_bytes(key: &[u8]) -> Option<Self> {
        Some(match key.len() {
            16 => Self::Bits128(Box::new(Aes128::new_from_slice(key).ok()?)),
            24 => Self::Bits192(Box::new(Aes192::new_from_slice(key).ok()?)),
            _ => Self::Bits256(Box::new(Aes256::new_from_slice(key).ok()?)),
        })
    }

    pub fn encrypt(&self, blocks: &mut [Block]) {
        let (whole, rest) = blocks.split_at_mut(blocks.len() / WIDEST_STEP * WIDEST_STEP);
        if rest.len() < WIDEST_STEP / 4 {
            return self.encrypt_as_given(blocks);
        }
        self.encrypt_as_given(whole);
        let mut padded = [[0; 16]; WIDEST_STEP];
        padded[..rest.len()].copy_from_slice(rest);
        self.encrypt_as_given(&mut padded);
        rest.copy_from_slice(&padded[..rest.len()]);
    }

    pub fn encrypt_one(&self, block: Block) -> Block {
        let mut blocks = [block];
        self.encrypt_as_given(&mut blocks);
        blocks[0]
    }

    fn encrypt_as_given(&self, blocks: &mut [Block]) {
        let blocks = Array::cast_slice_from_core_mut(blocks);
        match self {
            Self::Bits128(aes) => aes.encrypt_blocks(blocks),
            Self::Bits192(aes) => aes.encrypt_blocks(blocks),
            Self::Bits256(aes) => aes.encrypt_blocks(blocks),
        }
    }

    /// Runs CBC over each message, all side by side, and stops just short of the last encryption.
    /// FF1 and CMAC each mix something of their own into that last block.
    pub fn chain(&self, messages: &Messages) -> Vec<Block> {
        let blocks = &messages.blocks;
        let mut states: Vec<Block> = messages.spans.iter().map(|&(first, _)| blocks[first]).collect();
        let mut unfinished: Vec<usize> = (0..states.len()).collect();
        let mut work = Vec::with_capacity(states.len());
        for step in 1.. {
            unfinished.retain(|&lane| messages.spans[lane].1 > step);
            if unfinished.is_empty() {
                break;
            }
            work.clear();
            work.extend(unfinished.iter().map(|&lane| states[lane]));
            self.encrypt(&mut work);
            for (&lane, &state) in unfinished.iter().zip(&work) {
                states[lane] = xor(state, blocks[messages.spans[lane].0 + step]);
            }
        }
        states
    }
}

/// Byte strings of one or more whole blocks each, end to end.
#[derive(Default)]
pub struct Messages {
    blocks: Vec<Block>,
    /// The first block of each, and its number of blocks.
    spans: Vec<(usize, usize)>,
}

impl Messages {
    /// With room for that many short messages.
    pub fn with_capacity(count: usize) -> Self {
        Self { blocks: Vec::with_capacity(4 * count), spans: Vec::with_capacity(count) }
    }

    /// Adds a message of zeros, for the caller to fill.
    #[inline]
    pub fn push(&mut self, blocks: usize) -> &mut [u8] {
        let start = self.blocks.len();
        self.spans.push((start, blocks));
        self.blocks.resize(start + blocks, [0; 16]);
        self.blocks[start..].as_flattened_mut()
    }

    /// Adds a message of these blocks, and one more of zeros if `padded`. Most are too short for `memcpy` to pay.
    #[inline(always)]
    pub fn push_blocks(&mut self, blocks: &[Block], padded: bool) -> &mut [u8] {
        let start = self.blocks.len();
        self.spans.push((start, blocks.len() + usize::from(padded)));
        blocks.iter().chain(padded.then_some(&[0; 16])).for_each(|&block| self.blocks.push(block));
        self.blocks[start..].as_flattened_mut()
    }
}

#[inline(always)]
pub fn xor(a: Block, b: Block) -> Block {
    (u128::from_ne_bytes(a) ^ u128::from_ne_bytes(b)).to_ne_bytes()
}

/// A block as two little-endian words, a form that the compiler can vectorize.
#[inline(always)]
pub fn words(block: &Block) -> [u64; 2] {
    let halves = block.as_chunks().0;
    [u64::from_le_bytes(halves[0]), u64::from_le_bytes(halves[1])]
}

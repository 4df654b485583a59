//! Permutations of domains under a million, where FF1 is not safe.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use cloakroom_keys::Key;

use super::Direction;
use super::block::{Aes, Block, Messages, words};
use crate::vectors::vectorized;

type Table = Arc<[u32]>;

/// Black and Rogaway's prefix cipher: sort the whole domain by a keyed function.
pub struct Shuffle {
    aes: Aes,
    /// One for each size. An element's sizes are a single range or the powers of one radix, so together
    /// they hold under two million entries.
    tables: Mutex<HashMap<(u32, bool), Table>>,
}

impl Shuffle {
    pub fn new(key: &Key) -> Self {
        Self { aes: Aes::new(key), tables: Mutex::default() }
    }

    pub fn table(&self, direction: Direction, size: u32) -> Table {
        let mut tables = self.tables.lock().unwrap_or_else(PoisonError::into_inner);
        let encrypt = direction == Direction::Encrypt;
        Arc::clone(tables.entry((size, encrypt)).or_insert_with(|| {
            let by_rank = self.sorted(size);
            if !encrypt {
                return by_rank.into();
            }
            let mut ranks = vec![0; by_rank.len()];
            by_rank.iter().zip(0..).for_each(|(&value, rank)| ranks[value as usize] = rank);
            ranks.into()
        }))
    }

    fn sorted(&self, size: u32) -> Vec<u32> {
        let block = |value| (u128::from(size) << 64 | u128::from(value)).to_be_bytes();
        let mut blocks: Vec<Block> = (0..size).map(block).collect();
        self.aes.encrypt(&mut blocks);
        let weigh = |(block, value): (Block, u32)| u128::from_be_bytes(block) >> 32 << 32 | u128::from(value);
        let mut weighted: Vec<u128> = blocks.into_iter().zip(0..).map(weigh).collect();
        weighted.sort_unstable();
        weighted.into_iter().map(|entry| entry as u32).collect()
    }
}

/// By the bound of Hoang, Morris and Rogaway, this keeps the advantage near 10^-9 against someone who has
/// seen half of a domain of a million.
const SWAP_ROUNDS: usize = 512;

/// The swap-or-not shuffle, which takes a tweak and needs no table.
pub struct SwapOrNot {
    tweaks: Aes,
    coins: Aes,
    /// Each round's key, as a fraction of the domain's size.
    round_keys: Vec<u64>,
}

/// A value to permute, with its domain.
#[derive(PartialEq, Eq, Hash)]
pub struct Draw<'a> {
    pub size: u32,
    pub tweak: &'a [u8],
    pub value: u32,
}

impl SwapOrNot {
    pub fn new(key: &Key) -> Self {
        let mut blocks: Vec<Block> = (0..SWAP_ROUNDS as u128).map(u128::to_be_bytes).collect();
        Aes::new(&key.derive("rounds")).encrypt(&mut blocks);
        let round_keys = blocks.into_iter().map(|block| u128::from_be_bytes(block) as u64).collect();
        Self { tweaks: Aes::new(&key.derive("tweaks")), coins: Aes::new(&key.derive("coins")), round_keys }
    }

    pub fn apply(&self, direction: Direction, draws: &[Draw]) -> Vec<u32> {
        // Small domains repeat their values, and each costs hundreds of rounds.
        let mut places = HashMap::with_capacity(draws.len());
        let mut distinct = Vec::new();
        let mut messages = Messages::default();
        let mut order = Vec::with_capacity(draws.len());
        for draw in draws {
            order.push(*places.entry(draw).or_insert_with(|| {
                // The length comes first, which makes CBC-MAC safe for messages of any length.
                let header = (draw.tweak.len() as u128) << 64 | u128::from(draw.size);
                let message = messages.push(1 + draw.tweak.len().div_ceil(16));
                message[..16].copy_from_slice(&header.to_be_bytes());
                message[16..16 + draw.tweak.len()].copy_from_slice(draw.tweak);
                distinct.push((draw.size, draw.value));
                distinct.len() - 1
            }));
        }
        let mut digests = self.tweaks.chain(&messages);
        self.tweaks.encrypt(&mut digests);
        for (digests, lanes) in digests.chunks(256).zip(distinct.chunks_mut(256)) {
            vectorized(
                #[inline(always)]
                || self.rounds(direction, digests, lanes),
            );
        }
        order.into_iter().map(|place| distinct[place].1).collect()
    }

    #[inline(always)]
    fn rounds(&self, direction: Direction, digests: &[Block], lanes: &mut [(u32, u32)]) {
        let mut blocks = vec![[0; 16]; lanes.len()];
        let mut partners = vec![0; lanes.len()];
        for step in 0..SWAP_ROUNDS {
            let round = if direction == Direction::Encrypt { step } else { SWAP_ROUNDS - 1 - step };
            let (high, low) = (self.round_keys[round] >> 32, self.round_keys[round] & 0xffff_ffff);
            for (((block, partner), digest), &(size, value)) in
                blocks.iter_mut().zip(&mut partners).zip(digests).zip(&*lanes)
            {
                let key = (high * u64::from(size) + ((low * u64::from(size)) >> 32)) >> 32;
                let mirrored = key as u32 + size - value;
                *partner = mirrored.min(mirrored.wrapping_sub(size));
                let ([first, second], out) = (words(digest), block.as_chunks_mut().0);
                out[0] = (first ^ ((round as u64) << 32 | u64::from(value.max(*partner)))).to_le_bytes();
                out[1] = second.to_le_bytes();
            }
            self.coins.encrypt(&mut blocks);
            for ((block, &partner), (_, value)) in blocks.iter().zip(&partners).zip(&mut *lanes) {
                *value ^= (*value ^ partner) & (words(block)[0] as u32 & 1).wrapping_neg();
            }
        }
    }
}

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::OnceLock;

use cloakroom_keys::{Key, KeyVersion};
use num_bigint::BigUint;

use super::Direction;
use super::block::{Aes, Block};
use super::ff1::{Ff1, Widths};
use super::small::{Draw, Shuffle, SwapOrNot};

/// NIST's floor on the size of an FF1 domain.
const FF1_MINIMUM: u128 = 1_000_000;

/// A keyed permutation of any domain. It picks the cipher that is safe for the domain's size.
pub struct Permutation {
    pub ff1: Ff1,
    shuffle: Shuffle,
    swap_key: Key,
    swap: OnceLock<SwapOrNot>,
}

/// The numbers from 0 to `max`, which FF1 sees as `len` numerals in `radix`. Where those hold more
/// numbers than the domain, a result above `max` is enciphered again (cycle-walking).
#[derive(Clone, Copy)]
pub struct Domain<N> {
    pub radix: u32,
    pub len: u32,
    pub max: N,
}

impl Domain<u128> {
    pub fn binary(max: u128) -> Self {
        Self { radix: 2, len: u128::BITS - max.leading_zeros(), max }
    }
}

/// Numbers to permute, each with a domain and a tweak of its own.
pub struct Numbers {
    pub values: Vec<u128>,
    settings: Vec<(Domain<u128>, Range<usize>)>,
    tweaks: Vec<u8>,
}

impl Numbers {
    pub fn with_capacity(count: usize) -> Self {
        Self {
            values: Vec::with_capacity(count),
            settings: Vec::with_capacity(count),
            tweaks: Vec::with_capacity(32 * count),
        }
    }

    pub fn push(&mut self, domain: Domain<u128>, tweak: &[u8], value: u128) {
        self.values.push(value);
        self.settings.push((domain, self.tweaks.len()..self.tweaks.len() + tweak.len()));
        // glibc's AVX-512 `memcpy` is slow on empty slices.
        if !tweak.is_empty() {
            self.tweaks.extend_from_slice(tweak);
        }
    }
}

impl Permutation {
    pub fn new(keys: &KeyVersion) -> Self {
        let imported = keys.expose_imported().and_then(Aes::from_bytes);
        Self {
            ff1: Ff1(imported.unwrap_or_else(|| Aes::new(&keys.key.derive("ff1")))),
            shuffle: Shuffle::new(&keys.key.derive("shuffle")),
            swap_key: keys.key.derive("swap-or-not"),
            swap: OnceLock::new(),
        }
    }

    /// Permutes numbers that share one domain and one tweak.
    pub fn apply_alike(&self, direction: Direction, domain: Domain<u128>, tweak: &[u8], values: &mut [u128]) {
        self.apply_group(direction, |_| (domain, tweak), values);
    }

    pub fn apply(&self, direction: Direction, numbers: &mut Numbers) {
        let Numbers { values, settings, tweaks } = numbers;
        let mut groups: BTreeMap<_, Vec<usize>> = BTreeMap::new();
        for (at, (domain, tweak)) in settings.iter().enumerate() {
            groups.entry(Method::of(domain, tweak.is_empty())).or_default().push(at);
        }
        for members in groups.into_values() {
            let mut group: Vec<u128> = members.iter().map(|&at| values[at]).collect();
            let setting = |lane: usize| {
                let (domain, tweak) = &settings[members[lane]];
                (*domain, &tweaks[tweak.clone()])
            };
            self.apply_group(direction, setting, &mut group);
            members.iter().zip(group).for_each(|(&at, value)| values[at] = value);
        }
    }

    pub fn apply_wide(
        &self,
        direction: Direction,
        domain: &Domain<BigUint>,
        tweak: &[u8],
        mut value: BigUint,
    ) -> BigUint {
        loop {
            value = self.ff1.apply_wide(direction, domain.radix, domain.len, tweak, &value);
            if value <= domain.max {
                return value;
            }
        }
    }

    /// `setting` gives each value's domain and tweak, which all lead to one `Method`.
    fn apply_group<'a>(
        &self,
        direction: Direction,
        setting: impl Fn(usize) -> (Domain<u128>, &'a [u8]),
        values: &mut [u128],
    ) {
        if values.is_empty() {
            return;
        }
        let (domain, tweak) = setting(0);
        match Method::of(&domain, tweak.is_empty()) {
            Method::Shuffle { size } => {
                let table = self.shuffle.table(direction, size);
                values.iter_mut().for_each(|value| *value = table[*value as usize].into());
            }
            Method::SwapOrNot => {
                let draw = |(lane, &value): (usize, &u128)| {
                    let (domain, tweak) = setting(lane);
                    Draw { size: domain.max as u32 + 1, tweak, value: value as u32 }
                };
                let draws: Vec<Draw> = values.iter().enumerate().map(draw).collect();
                let swapped = self.swap.get_or_init(|| SwapOrNot::new(&self.swap_key)).apply(direction, &draws);
                values.iter_mut().zip(swapped).for_each(|(value, swapped)| *value = swapped.into());
            }
            Method::Ff1 { radix, len } => match Widths::new(radix, len) {
                Some(widths) => {
                    let prefixes = self.ff1.prefixes(&widths, (0..values.len()).map(|lane| setting(lane).1));
                    self.walk(direction, &widths, prefixes, |lane| setting(lane).0.max, values);
                }
                None => {
                    for (lane, value) in values.iter_mut().enumerate() {
                        let (Domain { max, .. }, tweak) = setting(lane);
                        let wide =
                            self.apply_wide(direction, &Domain { radix, len, max: max.into() }, tweak, (*value).into());
                        *value = wide.iter_u64_digits().rev().fold(0, |high, low| high << 64 | u128::from(low));
                    }
                }
            },
        }
    }

    fn walk(
        &self,
        direction: Direction,
        widths: &Widths,
        mut prefixes: Vec<Block>,
        max: impl Fn(usize) -> u128,
        values: &mut [u128],
    ) {
        let mut lanes: Vec<usize> = (0..values.len()).collect();
        let (mut left, mut right): (Vec<u64>, Vec<u64>) = values.iter().map(|&value| widths.halve(value)).unzip();
        let mut walking = values.len();
        while walking > 0 {
            self.ff1.apply(direction, widths, &prefixes[..walking], &mut left[..walking], &mut right[..walking]);
            let mut outside = 0;
            for at in 0..walking {
                let lane = lanes[at];
                values[lane] = widths.join(left[at], right[at]);
                // Moved whether or not it is kept, since a branch here would be a coin toss.
                (lanes[outside], prefixes[outside], left[outside], right[outside]) =
                    (lane, prefixes[at], left[at], right[at]);
                outside += usize::from(values[lane] > max(lane));
            }
            walking = outside;
        }
    }
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Method {
    Shuffle { size: u32 },
    SwapOrNot,
    Ff1 { radix: u32, len: u32 },
}

impl Method {
    fn of(domain: &Domain<u128>, untweaked: bool) -> Self {
        match (domain.max >= FF1_MINIMUM - 1, untweaked) {
            (true, _) => Self::Ff1 { radix: domain.radix, len: domain.len },
            (false, true) => Self::Shuffle { size: domain.max as u32 + 1 },
            (false, false) => Self::SwapOrNot,
        }
    }
}

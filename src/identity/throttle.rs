//! Slows down guessing. It knows nothing of which users exist, so it cannot tell.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, Ipv6Addr};
use std::time::{Duration, Instant};

use crate::{Fault, Result};

/// Failures allowed at once, and the time in which one is forgiven: of a name at an address, of a name, of an address.
const ALLOWANCES: [(u32, Duration); 3] =
    [(5, Duration::from_secs(10)), (100, Duration::from_secs(1)), (200, Duration::from_millis(500))];

#[derive(Default)]
pub struct Throttle {
    /// When each source will have been forgiven everything. By hash, since a name may be a mistyped password.
    forgiven_at: HashMap<u64, Instant>,
    hasher: RandomState,
    prune_at: usize,
}

impl Throttle {
    /// With no name, only the address counts.
    pub fn check(&self, name: Option<&str>, address: IpAddr, now: Instant) -> Result<()> {
        let wait = |(key, (burst, step)): (u64, (u32, Duration))| {
            self.forgiven_at.get(&key)?.saturating_duration_since(now).checked_sub(step * (burst - 1))
        };
        match self.sources(name, address).filter_map(wait).max().filter(|wait| !wait.is_zero()) {
            None => Ok(()),
            Some(wait) => Err(Fault::Throttled { wait_seconds: wait.as_secs() + 1 }
                .error("too many logins failed; wait, and try again")),
        }
    }

    pub fn add_failure(&mut self, name: Option<&str>, address: IpAddr, now: Instant) {
        if self.forgiven_at.len() >= self.prune_at {
            self.forgiven_at.retain(|_, at| *at > now);
            self.prune_at = 1024 + 2 * self.forgiven_at.len();
        }
        for (key, (_, step)) in self.sources(name, address) {
            let at = self.forgiven_at.entry(key).or_insert(now);
            *at = now.max(*at) + step;
        }
    }

    fn sources(&self, name: Option<&str>, address: IpAddr) -> impl Iterator<Item = (u64, (u32, Duration))> + use<> {
        // One IPv6 host has a whole /64 to choose from.
        let address = match address.to_canonical() {
            IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64).into(),
            other => other,
        };
        let keys =
            [(name, Some(address)), (name, None), (None, Some(address))].map(|source| self.hasher.hash_one(source));
        keys.into_iter().zip(ALLOWANCES).skip(if name.is_some() { 0 } else { 2 })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn five_failures_bar_one_name_at_one_address_for_ten_seconds() {
        let (mut throttle, now, [here, there]) =
            (Throttle::default(), Instant::now(), [1, 2].map(|host| IpAddr::from([10, 0, 0, host])));
        for _ in 0..5 {
            throttle.check(Some("ana"), here, now).unwrap();
            throttle.add_failure(Some("ana"), here, now);
        }
        let after = |seconds| throttle.check(Some("ana"), here, now + Duration::from_secs(seconds)).is_ok();
        assert_eq!([0, 9, 10].map(after), [false, false, true]);
        assert!(throttle.check(Some("ana"), there, now).is_ok() && throttle.check(Some("kim"), here, now).is_ok());
    }
}

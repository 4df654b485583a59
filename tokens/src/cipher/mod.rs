//! The ciphers. Each works on many values at once, so that the CPU's AES pipeline stays full.

mod block;
pub mod ff1;
mod ff1_wide;
mod permutation;
pub mod siv;
mod small;

pub use permutation::{Domain, Numbers, Permutation};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Encrypt,
    Decrypt,
}

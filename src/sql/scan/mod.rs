//! The barrier, below which no expression of a user goes unless it cannot fail: reading splits under the policy.

pub mod barrier;
pub mod barrier_exec;
pub mod pruning;
pub mod reader;
pub mod row_filter;
pub mod row_rules;
pub mod sieve;
pub mod statistics;
pub mod view_barrier;

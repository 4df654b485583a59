//! Who may see what. [`Policy::access`] is a pure function from users, roles and grants to one user's
//! [`Access`].
//!
//! Masks and row filters are opaque here: a mask is any type with an order, and a filter is text.

mod access;
mod grant;
mod policy;
mod resources;
pub mod xacml;

pub use access::{
    Access, ColumnAccess, MayReveal, MayTokenize, Protected, Rows, TableAccess, TableFacts, View, covers,
};
pub use grant::{Effect, Grant, GrantKey, Privilege, Scope};
pub use policy::{Origin, Password, Policy, Principal, PrincipalKind, Trust};

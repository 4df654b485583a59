//! Tokens, masks and the detection of sensitive columns, all a column at a time.
//!
//! A [`Scheme`] and a key make an [`Element`]. A [`ColumnPlan`] applies elements to a batch, or inverts them.

mod cipher;
mod convert;
pub mod detect;
mod element;
mod error;
mod leaves;
mod mask;
mod plan;
mod ranged;
mod scheme;
mod text;
mod vectors;

pub use convert::{cast_exactly, is_text, plain_type};
pub use element::Element;
pub use error::{Error, Result};
pub use leaves::{Leaf, MAP_PARTS, change_leaf, leaf_values, leaves, rows_where};
pub use mask::{Mask, MaskInputs, shift_offsets};
pub use plan::{ColumnPlan, Step};
pub use scheme::{BUILT_IN_ELEMENTS, SCHEMES, Scheme};

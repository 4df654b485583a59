//! The `hash` scheme and mask: HMAC-SHA256, cut to 128 bits, in hexadecimal.

use arrow::array::{Array, BinaryArray};
use cloakroom_keys::Key;
use hmac::Mac;

use super::{Output, content};
use crate::Result;

pub fn hash(key: &Key, values: &BinaryArray) -> Result<BinaryArray> {
    let keyed = key.hmac();
    let mut out = Output::new(values.len(), 32 * values.len());
    let mut spelled = [0; 32];
    for row in 0..values.len() {
        if let Some(value) = content(values, row) {
            let digest = keyed.clone().chain_update(value).finalize().into_bytes();
            data_encoding::HEXLOWER.encode_mut(&digest[..16], &mut spelled);
            out.bytes.extend_from_slice(&spelled);
        }
        out.end_row();
    }
    out.finish(values)
}

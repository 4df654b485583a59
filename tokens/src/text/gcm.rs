//! The `gcm` scheme: randomized, so that equal values have unequal tokens.
//!
//! Random 96-bit nonces wear a key out after 2^32 values. So each batch draws a salt and works under a key
//! derived from it, and no key sees more than one batch.

use std::collections::HashMap;

use aes_gcm::{AeadInOut, Aes256Gcm};
use arrow::array::{Array, BinaryArray};
use base64::Engine;
use cloakroom_keys::{Key, fill_random};

use super::padding::{STEP, pad, padded_len, unpad};
use super::{BASE64, Output, append_base64, content};
use crate::{Error, Result};

const PREFIX: &[u8] = b"g1";
const SALT: usize = 16;
const NONCE: usize = 12;
const TAG: usize = 16;

pub struct Gcm(Key);

impl Gcm {
    pub fn new(key: &Key) -> Self {
        Self(key.derive("gcm"))
    }

    pub fn protect(&self, values: &BinaryArray) -> Result<BinaryArray> {
        let (mut salt, mut nonces) = ([0; SALT], vec![[0; NONCE]; values.len()]);
        fill_random(&mut salt)?;
        fill_random(nonces.as_flattened_mut())?;
        let cipher = self.cipher(&salt);
        let mut out = Output::new(values.len(), 104 * values.len());
        let mut sealed = Vec::new();
        for (row, nonce) in nonces.iter().enumerate() {
            if let Some(value) = content(values, row) {
                sealed.clear();
                sealed.extend_from_slice(&salt);
                sealed.extend_from_slice(nonce);
                sealed.resize(SALT + NONCE + padded_len(value.len(), STEP), 0);
                let text = &mut sealed[SALT + NONCE..];
                pad(value, text);
                let tag = cipher.encrypt_inout_detached(nonce.into(), &[], text.into());
                sealed.extend_from_slice(&tag.map_err(|_| Error::BatchTooLarge)?);
                append_base64(PREFIX, &sealed, &mut out.bytes);
            }
            out.end_row();
        }
        out.finish(values)
    }

    pub fn reveal(&self, tokens: &BinaryArray) -> Result<BinaryArray> {
        let mut out = Output::new(tokens.len(), 24 * tokens.len());
        let mut ciphers: HashMap<[u8; SALT], Aes256Gcm> = HashMap::new();
        let mut sealed = Vec::new();
        let mut open = |token: &[u8], value: &mut Vec<u8>| {
            sealed.clear();
            BASE64.decode_vec(token.strip_prefix(PREFIX)?, &mut sealed).ok()?;
            let (salt, rest) = sealed.split_first_chunk_mut::<SALT>()?;
            let (nonce, rest) = rest.split_first_chunk_mut::<NONCE>()?;
            let (text, tag) = rest.split_last_chunk_mut::<TAG>()?;
            let cipher = ciphers.entry(*salt).or_insert_with(|| self.cipher(salt));
            cipher.decrypt_inout_detached((&*nonce).into(), &[], text.into(), (&*tag).into()).ok()?;
            value.extend_from_slice(unpad(text));
            Some(())
        };
        for row in 0..tokens.len() {
            if let Some(token) = content(tokens, row) {
                open(token, &mut out.bytes).ok_or_else(|| Error::not_a_token(row))?;
            }
            out.end_row();
        }
        out.finish(tokens)
    }

    fn cipher(&self, salt: &[u8; SALT]) -> Aes256Gcm {
        self.0.derive(&data_encoding::HEXLOWER.encode(salt)).cipher()
    }
}

use std::fmt;
use std::sync::Arc;

use arrow::array::*;
use arrow::compute::{cast, take};
use arrow::datatypes::DataType;
use cloakroom_keys::{Key, KeyVersion};

use crate::cipher::{Direction, Permutation};
use crate::convert::*;
use crate::ranged::Ranged;
use crate::scheme::Method;
use crate::text::gcm::Gcm;
use crate::text::hash::hash;
use crate::text::sealed::Sealed;
use crate::text::shape::Shape;
use crate::{Error, Result, Scheme};

/// A scheme with a key: the thing that turns a column into tokens, and back.
///
/// A value has one token whatever its storage type. NULL stays NULL, and the empty string stays empty.
/// Except under `gcm`, tokens show which values are equal. FF1 cannot notice a wrong key, so callers must
/// know which element made a token.
pub struct Element {
    name: String,
    scheme: Scheme,
    key_version: u32,
    cipher: Cipher,
    pub(crate) mask_key: Key,
}

enum Cipher {
    Shape(Box<Shape>),
    Sealed(Sealed),
    Gcm(Gcm),
    Hash(Key),
    Ranged(Ranged, Box<Permutation>),
}

/// How Avro and Parquet store a UUID.
const UUID_BYTES: DataType = DataType::FixedSizeBinary(16);

impl Element {
    pub fn new(name: &str, scheme: Scheme, keys: &KeyVersion) -> Result<Self> {
        let cipher = match scheme.method.clone() {
            Method::Shape(options) => Cipher::Shape(Box::new(Shape::new(options, Permutation::new(keys))?)),
            Method::Sealed(spelling) => Cipher::Sealed(Sealed::new(&keys.key, spelling)),
            Method::Gcm => Cipher::Gcm(Gcm::new(&keys.key)),
            Method::Hash => Cipher::Hash(keys.key.derive("hash")),
            Method::Ranged(ranged) => Cipher::Ranged(ranged, Box::new(Permutation::new(keys))),
        };
        Ok(Self {
            name: name.to_owned(),
            scheme,
            key_version: keys.number,
            cipher,
            mask_key: keys.key.derive("hash mask"),
        })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn scheme(&self) -> &Scheme {
        &self.scheme
    }

    pub fn key_version(&self) -> u32 {
        self.key_version
    }

    /// The type of the tokens for values of type `source`, or why the element does not take them.
    pub fn token_type(&self, source: &DataType) -> Result<DataType> {
        let plain = plain_type(source);
        let token_type = match &self.cipher {
            _ if plain.is_nested() => None,
            Cipher::Ranged(ranged, _) => ranged.token_type(source),
            Cipher::Shape(_) if plain.is_primitive() && !has_spelling(plain) => None,
            _ => Some(DataType::Utf8),
        };
        let what = || format!("the element {} ({})", self.name, self.scheme.name());
        token_type.ok_or_else(|| Error::WrongType { what: what(), found: source.clone() })
    }

    /// Tokens from which `reveal` gives back exactly these values.
    pub fn protect(&self, values: &ArrayRef) -> Result<ArrayRef> {
        let token_type = self.token_type(values.data_type())?;
        // A dictionary may hold an unfit value that no row uses, so a failure is settled row by row.
        if let Some(dictionary) = values.as_any_dictionary_opt()
            && self.scheme.is_deterministic()
            && dictionary.values().len() < values.len()
            && let Ok(tokens) = self.protect(dictionary.values())
        {
            return Ok(take(&tokens, dictionary.keys(), None)?);
        }
        let values = &cast(values, plain_type(values.data_type()))?;
        let bytes = match &self.cipher {
            Cipher::Shape(shape) => {
                let text = if self.spells_uuids(values.data_type()) { spell_uuids(values) } else { to_text(values)? };
                return Ok(Arc::new(shape.apply(Direction::Encrypt, &text)?));
            }
            Cipher::Ranged(ranged, permutation) => {
                return ranged.apply(permutation, Direction::Encrypt, &cast_exactly(values, &token_type)?);
            }
            Cipher::Sealed(sealed) => sealed.protect(&to_bytes(values)?)?,
            Cipher::Gcm(gcm) => gcm.protect(&to_bytes(values)?)?,
            Cipher::Hash(key) => hash(key, &to_bytes(values)?)?,
        };
        Ok(Arc::new(bytes_to_text(bytes)?))
    }

    /// The values behind `tokens`, as type `source`.
    pub fn reveal(&self, tokens: &ArrayRef, source: &DataType) -> Result<ArrayRef> {
        let token_type = self.token_type(source)?;
        match &self.cipher {
            Cipher::Shape(shape) => {
                let text = shape.apply(Direction::Decrypt, &to_text(tokens)?)?;
                if self.spells_uuids(source) { from_bytes(parse_uuids(&text), source) } else { from_text(text, source) }
            }
            Cipher::Ranged(..) if source.is_null() => Ok(new_null_array(source, tokens.len())),
            Cipher::Ranged(ranged, permutation) => {
                let values = ranged.apply(permutation, Direction::Decrypt, &cast_exactly(tokens, &token_type)?)?;
                finish(&values, convert(&values, plain_type(source))?, source)
            }
            Cipher::Sealed(sealed) => from_bytes(sealed.reveal(&to_bytes(tokens)?)?, source),
            Cipher::Gcm(gcm) => from_bytes(gcm.reveal(&to_bytes(tokens)?)?, source),
            Cipher::Hash(_) => Err(Error::OneWay),
        }
    }

    /// Reads values or tokens that someone typed, where a number or a date may come as text in any spelling
    /// that loses nothing.
    pub fn read_typed(&self, input: &ArrayRef) -> Result<ArrayRef> {
        match &self.cipher {
            Cipher::Ranged(ranged, _) if is_text(plain_type(input.data_type())) => {
                ranged.parse(&cast(input, &DataType::Utf8)?)
            }
            _ => Ok(Arc::clone(input)),
        }
    }

    /// The type of the values behind tokens of `token_type` whose source is not known, as in `detokenize`.
    pub fn value_type(&self, token_type: &DataType) -> DataType {
        match &self.cipher {
            Cipher::Ranged(..)
                if self
                    .token_type(&DataType::UInt64)
                    .is_ok_and(|wide| wide == *token_type && wide != self.scheme.value_type()) =>
            {
                DataType::UInt64
            }
            _ => self.scheme.value_type(),
        }
    }

    /// For each value, bytes that are the same for its other spellings. They are empty for a value that is nobody's.
    pub fn identities(&self, values: &ArrayRef) -> Result<BinaryArray> {
        let values = match values.as_string_opt::<i32>().filter(|_| matches!(self.cipher, Cipher::Ranged(..))) {
            Some(text) => {
                let by_value =
                    |text: &str| text.parse::<i128>().map_or_else(|_| text.to_owned(), |number| number.to_string());
                self.read_typed(
                    &(Arc::new(text.iter().map(|text| Some(by_value(text?.trim()))).collect::<StringArray>())
                        as ArrayRef),
                )?
            }
            None => self.read_typed(values)?,
        };
        let bytes = match &self.cipher {
            Cipher::Ranged(..) if plain_type(values.data_type()).is_integer() && self.scheme.name() == "integer" => {
                return to_bytes(&values);
            }
            Cipher::Ranged(..) => return to_bytes(&convert(&values, &self.scheme.value_type())?),
            _ if self.spells_uuids(values.data_type()) => spell_uuids(&cast(&values, &UUID_BYTES)?).into(),
            _ => to_bytes(&values)?,
        };
        let (has_separators, ignores_case) =
            (self.scheme.keeps_shape(), ["email", "iban", "uuid"].contains(&self.scheme.name()));
        let is_kept = |byte: &u8| !has_separators || !(byte.is_ascii_punctuation() || byte.is_ascii_whitespace());
        let identity = |value: &[u8]| -> Vec<u8> {
            value
                .trim_ascii()
                .iter()
                .copied()
                .filter(is_kept)
                .map(|byte| if ignores_case { byte.to_ascii_lowercase() } else { byte })
                .collect()
        };
        Ok(bytes.iter().map(|value| value.map(identity)).collect())
    }

    fn spells_uuids(&self, source: &DataType) -> bool {
        self.scheme.name() == "uuid" && plain_type(source) == &UUID_BYTES
    }
}

impl fmt::Debug for Element {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} AS {}", self.name, self.scheme)
    }
}

fn spell_uuids(values: &ArrayRef) -> StringArray {
    let spell = |bytes: &[u8]| {
        let mut text = data_encoding::HEXLOWER.encode(bytes);
        [20, 16, 12, 8].into_iter().for_each(|at| text.insert(at, '-'));
        text
    };
    values.as_fixed_size_binary().iter().map(|bytes| bytes.map(spell)).collect()
}

/// Text that is no UUID becomes no bytes, which the cast to 16 bytes then reports.
fn parse_uuids(text: &StringArray) -> BinaryArray {
    let parse =
        |text: &str| data_encoding::HEXLOWER_PERMISSIVE.decode(text.replace('-', "").as_bytes()).unwrap_or_default();
    text.iter().map(|text| text.map(parse)).collect()
}

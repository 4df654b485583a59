//! Joins columns of ready-made cells into lines.

use arrow::array::{Array, StringArray};
use arrow::buffer::{Buffer, NullBuffer, ScalarBuffer};

use crate::{Error, Result};

/// Copies of this size compile to a few instructions, where `memcpy` is a call. Most cells are shorter.
const SHORT: usize = 32;

/// A column's cells, spelled.
pub struct Cells {
    bytes: Buffer,
    offsets: ScalarBuffer<i32>,
    nulls: Option<NullBuffer>,
}

impl Cells {
    pub fn of(text: &StringArray) -> Self {
        Self { bytes: text.values().clone(), offsets: text.offsets().inner().clone(), nulls: text.nulls().cloned() }
    }

    /// `spell` appends the cell of each row that is not NULL.
    #[inline]
    pub fn spell(column: &dyn Array, mut spell: impl FnMut(usize, &mut Vec<u8>) -> Result<()>) -> Result<Self> {
        let (mut bytes, mut offsets) = (Vec::with_capacity(12 * column.len()), Vec::with_capacity(column.len() + 1));
        let nulls = column.logical_nulls();
        offsets.push(0);
        for row in 0..column.len() {
            if nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row)) {
                spell(row, &mut bytes)?;
            }
            offsets.push(bytes.len() as i32);
        }
        i32::try_from(bytes.len())
            .map_err(|_| Error::Invalid("one batch of a column holds over 2 GiB of text".into()))?;
        Ok(Self { bytes: bytes.into(), offsets: offsets.into(), nulls })
    }

    pub fn into_array(self) -> Result<StringArray> {
        Ok(StringArray::try_new(arrow::buffer::OffsetBuffer::new(self.offsets), self.bytes, self.nulls)?)
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes[self.offsets[0] as usize..self.offsets[self.offsets.len() - 1] as usize]
    }

    pub fn has_empty_cell(&self) -> bool {
        let is_valid = |row| self.nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row));
        self.offsets.windows(2).enumerate().any(|(row, pair)| pair[0] == pair[1] && is_valid(row))
    }
}

/// A column, and the text around each of its cells.
pub struct Column {
    pub cells: Cells,
    pub before: Vec<u8>,
    pub after: Vec<u8>,
    /// What stands for all three where the cell is NULL.
    pub null: Vec<u8>,
}

pub fn join(mut columns: Vec<Column>, rows: usize, out: &mut Vec<u8>) {
    let widest = |column: &Column| column.null.len().max(column.before.len() + column.after.len());
    let mut end = out.len();
    out.resize(
        end + SHORT + columns.iter().map(|column| column.cells.bytes().len() + rows * widest(column)).sum::<usize>(),
        0,
    );
    let pad = |text: &mut Vec<u8>| {
        text.extend([0; SHORT]);
        text.len() - SHORT
    };
    let lengths: Vec<[usize; 3]> =
        columns.iter_mut().map(|column| [&mut column.before, &mut column.after, &mut column.null].map(pad)).collect();
    let mut put = |from: &[u8], len: usize| {
        match from.first_chunk::<SHORT>().filter(|_| len <= SHORT) {
            Some(short) => out[end..end + SHORT].copy_from_slice(short),
            None => out[end..end + len].copy_from_slice(&from[..len]),
        }
        end += len;
    };
    for row in 0..rows {
        for (Column { cells, before, after, null }, lengths) in columns.iter().zip(&lengths) {
            if cells.nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) {
                put(null, lengths[2]);
                continue;
            }
            let (start, stop) = (cells.offsets[row] as usize, cells.offsets[row + 1] as usize);
            if lengths[0] > 0 {
                put(before, lengths[0]);
            }
            put(&cells.bytes[start..], stop - start);
            put(after, lengths[1]);
        }
    }
    out.truncate(end);
}

//! Joins a split's blocks, so that their counts of rows can be checked.
//!
//! The library loops for ever on a block that has bytes left after its count. So it gets uncompressed blocks that claim
//! more rows than they have, in batches that end where the true count does. Bytes that are left then make a row too
//! many, or an error.

use std::io::Read;

use bytes::Bytes;
use prost::encoding::decode_varint;

use super::{SYNC, put_count};
use crate::{Error, Result};

const LARGEST_BLOCK: u64 = 1 << 31;
/// Room for a block's count and length, whose own lengths are known only at the end.
const FRAME: usize = 20;

/// One block for the library, and the size of its batches.
pub struct Joined {
    pub block: Bytes,
    pub batch_rows: usize,
}

/// Takes blocks from the start of `blocks`, until they have about `wanted_rows`.
pub fn join(blocks: &mut Bytes, codec: &str, wanted_rows: usize) -> Result<Joined> {
    let broken = || Error::Unreadable("a block is incomplete".into());
    let (mut joined, mut rows) = (vec![0; FRAME], 0_usize);
    while rows < wanted_rows.div_ceil(2) && !blocks.is_empty() {
        let mut count = || decode_varint(blocks).map(|zigzag| (zigzag / 2) as usize).map_err(|_| broken());
        let (more, bytes) = (count()?, count()?);
        let block =
            blocks.split_to(bytes.checked_add(SYNC as usize).filter(|&all| all <= blocks.len()).ok_or_else(broken)?);
        decompress(&block[..bytes], codec, &mut joined)
            .map_err(|_| Error::Unreadable("a block does not decompress".into()))?;
        rows = rows.saturating_add(more);
    }
    let mut frame = Vec::new();
    [usize::MAX >> 2, joined.len() - FRAME].into_iter().for_each(|count| put_count(count, &mut frame));
    joined[FRAME - frame.len()..FRAME].copy_from_slice(&frame);
    joined.extend([0; SYNC as usize]);
    let fewest = rows.div_ceil(2 * wanted_rows).max(1);
    let batches = (fewest..fewest.saturating_mul(16)).take(10_000).find(|batches| rows.is_multiple_of(*batches));
    Ok(Joined {
        block: Bytes::from(joined).split_off(FRAME - frame.len()),
        batch_rows: (rows / batches.unwrap_or(1)).max(1),
    })
}

fn decompress(block: &[u8], codec: &str, out: &mut Vec<u8>) -> std::io::Result<()> {
    let reader: Box<dyn Read> = match codec {
        "deflate" => Box::new(flate2::read::DeflateDecoder::new(block)),
        "zstandard" => Box::new(zstd::Decoder::with_buffer(block)?),
        "bzip2" => Box::new(bzip2::read::BzDecoder::new(block)),
        "xz" => Box::new(liblzma::read::XzDecoder::new(block)),
        "snappy" => {
            let (packed, checksum) = block.split_last_chunk().ok_or(std::io::ErrorKind::InvalidData)?;
            let (plain, mut found) = (snap::raw::Decoder::new().decompress_vec(packed)?, flate2::Crc::new());
            found.update(&plain);
            out.extend(plain);
            return if found.sum() == u32::from_be_bytes(*checksum) {
                Ok(())
            } else {
                Err(std::io::ErrorKind::InvalidData.into())
            };
        }
        "null" => Box::new(block),
        _ => return Err(std::io::ErrorKind::Unsupported.into()),
    };
    match reader.take(LARGEST_BLOCK).read_to_end(out)? as u64 {
        LARGEST_BLOCK => Err(std::io::ErrorKind::FileTooLarge.into()),
        _ => Ok(()),
    }
}

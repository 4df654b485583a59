//! Refuses the files that `orc-rust` would misread without a word.

use std::io::Read;

use orc_rust::proto::{Footer, PostScript};
use orc_rust::reader::metadata::FileMetadata;
use prost::Message;

use crate::{Error, Result, Source};

pub fn check(source: &dyn Source, metadata: &FileMetadata) -> Result<()> {
    let size = source.size();
    let script_start = (size - 1).saturating_sub(source.read(size - 1..size)?[0].into());
    let script = PostScript::decode(source.read(script_start..size - 1)?).map_err(Error::unreadable)?;
    if script.version.first().is_some_and(|&major| major > 0) {
        return Err(Error::Invalid("it is in a draft of ORC 2, which has no stable specification".into()));
    }
    let footer = decompress(&source.read(script_start.saturating_sub(script.footer_length())..script_start)?, &script)?;
    // Without the keys, such a file reads as a masked copy, often all NULL.
    if Footer::decode(&footer[..]).is_ok_and(|footer| footer.encryption.is_some()) {
        return Err(Error::Invalid("it uses ORC column encryption, which cannot be read; decrypt it first".into()));
    }
    if metadata.stripe_metadatas().iter().map(|stripe| stripe.number_of_rows()).sum::<u64>()
        != metadata.number_of_rows()
    {
        return Err(Error::Unreadable("its count of rows is wrong".into()));
    }
    Ok(())
}

/// The library keeps its own decompressor private.
fn decompress(mut chunks: &[u8], script: &PostScript) -> Result<Vec<u8>> {
    use orc_rust::proto::CompressionKind as Kind;
    if script.compression() == Kind::None {
        return Ok(chunks.to_vec());
    }
    let mut clear = Vec::new();
    while let Some((&[low, middle, high], rest)) = chunks.split_first_chunk() {
        let header = u32::from_le_bytes([low, middle, high, 0]) as usize;
        let (chunk, rest) = rest.split_at(rest.len().min(header / 2));
        match script.compression() {
            _ if header % 2 == 1 => clear.extend_from_slice(chunk),
            Kind::Zlib => drop(flate2::read::DeflateDecoder::new(chunk).read_to_end(&mut clear)?),
            Kind::Zstd => zstd::stream::copy_decode(chunk, &mut clear)?,
            Kind::Snappy => clear.extend(snap::raw::Decoder::new().decompress_vec(chunk).map_err(Error::unreadable)?),
            _ => return Ok(Vec::new()),
        }
        chunks = rest;
    }
    Ok(clear)
}

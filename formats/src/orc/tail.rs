//! Reads a file's tail, and refuses the files that `orc-rust` would misread or panic on.

use std::io::Read;

use bytes::Bytes;
use orc_rust::proto::r#type::Kind as TypeKind;
use orc_rust::proto::{Footer, PostScript};
use orc_rust::reader::metadata::{FileMetadata, read_metadata};
use prost::Message;

use crate::{Error, Result, Source};

pub fn read(source: &dyn Source) -> Result<FileMetadata> {
    let last = source.size().saturating_sub(1);
    let script_start = last.saturating_sub(source.read(last..last + 1)?[0].into());
    let mut script = PostScript::decode(source.read(script_start..last)?).map_err(Error::unreadable)?;
    if script.version.first().is_some_and(|&major| major > 0) {
        return Err(Error::Invalid("it is in a draft of ORC 2, which has no stable specification".into()));
    }
    // Early writers left this out, and the library insists on it.
    let metadata_length = *script.metadata_length.get_or_insert(0);
    let footer_start = script_start.saturating_sub(script.footer_length());
    let mut tail = Vec::from(source.read(footer_start.saturating_sub(metadata_length)..script_start)?);
    let footer = decompress(&tail[metadata_length.min(footer_start) as usize..], &script)?;
    if let Some(cause) = Footer::decode(&footer[..]).ok().as_ref().and_then(objection) {
        return Err(Error::Invalid(cause.into()));
    }
    tail.extend(script.encode_to_vec());
    tail.push(script.encoded_len() as u8);
    let metadata = read_metadata(&mut Bytes::from(tail)).map_err(Error::unreadable)?;
    if metadata.stripe_metadatas().iter().map(|stripe| stripe.number_of_rows()).sum::<u64>()
        != metadata.number_of_rows()
    {
        return Err(Error::Unreadable("its count of rows is wrong".into()));
    }
    Ok(metadata)
}

fn objection(footer: &Footer) -> Option<&'static str> {
    if footer.encryption.is_some() {
        // Without the keys, such a file reads as a masked copy, often all NULL.
        Some("it uses ORC column encryption, which cannot be read; decrypt it first")
    } else if footer.types.first()?.kind() != TypeKind::Struct {
        Some("it holds bare values, not rows with named columns")
    } else if footer.types.iter().any(|column| column.kind() == TypeKind::Decimal && column.precision() == 0) {
        Some("it has a decimal with no declared precision, as Hive 0.11 wrote them, which no type holds exactly")
    } else {
        None
    }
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

//! Rows and errors as bytes, for the command's output, the HTTP server and its client.

mod compact;
mod encode;
mod ipc;
mod problem;

pub use compact::compact;
pub use encode::{Encoder, Encoding, json_options};
pub use ipc::{decode_stream, encode_stream};
pub use problem::Problem;

pub const ARROW: &str = "application/vnd.apache.arrow.stream";
/// In the metadata of a schema with no fields: what a statement with no result did, and the rows that it wrote.
pub const MESSAGE_KEY: &str = "cloakroom.message";
pub const ROWS_KEY: &str = "cloakroom.rows";
/// Starts the problem that ends a failed Arrow stream.
pub const ERROR_MARK: &[u8] = b"cloakroom-error:";

#[expect(deprecated, reason = "the S3 client brings ring, and with a second provider rustls cannot choose")]
pub fn tls_provider() -> std::sync::Arc<rustls::crypto::CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

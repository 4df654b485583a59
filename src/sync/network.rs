//! Connections to a source's servers.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;

use crate::{Error, Fault, Result};

pub const CONNECT_TIME: Duration = Duration::from_secs(5);

pub trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send> Stream for T {}

pub fn failed(cause: impl std::fmt::Display) -> Error {
    Fault::Unavailable.error(cause.to_string())
}

pub async fn within<T>(time: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(time, work)
        .await
        .map_err(|_| failed(format!("it gave no answer in {} seconds", time.as_secs())))?
}

pub fn is_loopback(host: &str) -> bool {
    host == "localhost"
        || host.trim_matches(['[', ']']).parse::<std::net::IpAddr>().is_ok_and(|address| address.is_loopback())
}

pub async fn connect(host: &str, port: u16, uses_tls: bool, ca_file: Option<&Path>) -> Result<Box<dyn Stream>> {
    let host = host.trim_matches(['[', ']']);
    let connect = async {
        let stream = TcpStream::connect((host, port)).await.map_err(failed)?;
        stream.set_nodelay(true)?;
        if !uses_tls {
            return Ok(Box::new(stream) as Box<dyn Stream>);
        }
        let mut roots = rustls::RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        for certificate in ca_file.map(CertificateDer::pem_file_iter).transpose().map_err(failed)?.into_iter().flatten()
        {
            roots.add(certificate.map_err(failed)?).map_err(failed)?;
        }
        let config = rustls::ClientConfig::builder_with_provider(crate::wire::tls_provider())
            .with_safe_default_protocol_versions()
            .map_err(failed)?
            .with_root_certificates(roots)
            .with_no_client_auth();
        let name = ServerName::try_from(host.to_owned()).map_err(failed)?;
        Ok(Box::new(tokio_rustls::TlsConnector::from(Arc::new(config)).connect(name, stream).await.map_err(failed)?))
    };
    within(CONNECT_TIME, connect).await.map_err(|error| error.at(format!("{host}:{port}")))
}

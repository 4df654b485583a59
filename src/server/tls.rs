use std::path::Path;
use std::sync::Arc;

use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::TlsAcceptor;

use crate::{Error, Result};

pub struct Tls {
    config: ServerConfig,
    /// For SCRAM's channel binding.
    pub chain_pem: Vec<u8>,
}

impl Tls {
    pub fn read(chain: &Path, key: &Path) -> Result<Self> {
        let unfit =
            |path: &Path, what: &str| Error::Invalid(format!("{}: it holds no {what} in PEM form", path.display()));
        let chain_pem = std::fs::read(chain).map_err(Error::at_path(chain))?;
        let key_pem = zeroize::Zeroizing::new(std::fs::read(key).map_err(Error::at_path(key))?);
        let certificates = CertificateDer::pem_slice_iter(&chain_pem).collect::<std::result::Result<Vec<_>, _>>();
        let certificates =
            certificates.ok().filter(|all| !all.is_empty()).ok_or_else(|| unfit(chain, "certificate"))?;
        let private = PrivateKeyDer::from_pem_slice(&key_pem).map_err(|_| unfit(key, "unencrypted private key"))?;
        let builder =
            ServerConfig::builder_with_provider(crate::wire::tls_provider()).with_safe_default_protocol_versions();
        let config = builder.and_then(|builder| builder.with_no_client_auth().with_single_cert(certificates, private));
        let config = config
            .map_err(|error| Error::Invalid(format!("the certificate and its key cannot be used together: {error}")))?;
        Ok(Self { config, chain_pem })
    }

    pub fn acceptor(&self, protocols: &[&str]) -> TlsAcceptor {
        let mut config = self.config.clone();
        config.alpn_protocols = protocols.iter().map(|name| name.as_bytes().to_vec()).collect();
        Arc::new(config).into()
    }
}

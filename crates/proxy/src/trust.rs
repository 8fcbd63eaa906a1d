//! Whom the broker trusts to vouch for an upstream.

use qharden_policy::egress::Egress;
use qharden_policy::error::{Error, Result};
use qharden_policy::text::quoted;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};
use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

/// The certificates in DER, by the credential's name. They are read here, since the proxy can open no file.
#[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
pub struct Trust(BTreeMap<String, Vec<Vec<u8>>>);

fn roots(certificates: &[Vec<u8>]) -> RootCertStore {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates.iter().map(|bytes| bytes.as_slice().into()));
    roots
}

impl Trust {
    pub fn load(egress: &Egress) -> Result<Self> {
        static HOSTS: OnceLock<Vec<CertificateDer>> = OnceLock::new();
        let mut trust = Self::default();
        for (name, credential) in egress.credentials.iter().filter(|(_, found)| found.upstream.is_tls) {
            let refuse = |cause: String| Error::input(format!("the credential {}: {cause}", quoted(name)));
            let certificates = match &credential.ca {
                Some(path) => CertificateDer::pem_file_iter(path)
                    .and_then(Iterator::collect)
                    .map_err(|cause| refuse(format!("cannot read {}: {cause}", quoted(path))))?,
                None => HOSTS.get_or_init(|| rustls_native_certs::load_native_certs().certs).clone(),
            };
            let certificates = Vec::from_iter(certificates.iter().map(|certificate| certificate.to_vec()));
            if roots(&certificates).is_empty() {
                let place = credential.ca.as_ref().map_or("this host".to_owned(), quoted);
                return Err(refuse(format!("{place} has no certificate to trust; name a PEM file as `ca`")));
            }
            trust.0.insert(name.clone(), certificates);
        }
        Ok(trust)
    }

    pub(super) fn client_for(&self, name: &str) -> Result<Option<Arc<ClientConfig>>> {
        let config = self.0.get(name).map(|certificates| client(roots(certificates))).transpose();
        config.map_err(|cause| Error::host(format!("the credential {}: {cause}", quoted(name))))
    }
}

pub(super) fn client(roots: RootCertStore) -> Result<Arc<ClientConfig>, rustls::Error> {
    #[allow(
        deprecated,
        reason = "it lacks post-quantum key exchange, but the other provider is a large C library"
    )]
    let builder = ClientConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
    Ok(builder
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth()
        .into())
}

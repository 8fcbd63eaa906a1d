//! Whom the broker trusts to vouch for an upstream.

use crate::error::{Error, Result};
use crate::policy::egress::Egress;
use crate::text::quoted;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};
use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

/// By the credential's name.
#[derive(Clone, Default)]
pub(crate) struct Trust(pub(super) BTreeMap<String, Arc<ClientConfig>>);

impl Trust {
    pub(crate) fn load(egress: &Egress) -> Result<Self> {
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
            let mut roots = RootCertStore::empty();
            if roots.add_parsable_certificates(certificates).0 == 0 {
                let place = credential.ca.as_ref().map_or("this host".to_owned(), quoted);
                return Err(refuse(format!("{place} has no certificate to trust; name a PEM file as `ca`")));
            }
            trust.0.insert(name.clone(), client(roots).map_err(|cause| refuse(cause.to_string()))?);
        }
        Ok(trust)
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

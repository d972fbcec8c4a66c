//! `sslmode` and `sslrootcert` with the meanings that libpq gives them. The driver knows only
//! whether to encrypt, so it is told that, and what to verify is decided here.

use std::sync::Arc;

use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
    client::{
        WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    crypto::{WebPkiSupportedAlgorithms, aws_lc_rs, verify_tls12_signature, verify_tls13_signature},
    pki_types::{CertificateDer, ServerName, UnixTime, pem::PemObject},
};
use tokio_postgres::config::SslMode;
use tokio_postgres_rustls::MakeRustlsConnect;

use super::Cluster;

#[derive(Default)]
pub struct Options {
    mode: Option<String>,
    root_file: Option<String>,
}

/// The URL without its TLS options, and those.
pub fn split(url: &str) -> (String, Options) {
    let (base, query) = url.split_once('?').unwrap_or((url, ""));
    let (mut options, mut rest) = (Options::default(), Vec::new());
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        match url::form_urlencoded::parse(pair.as_bytes()).next() {
            Some((key, value)) if key == "sslmode" => options.mode = Some(value.into()),
            Some((key, value)) if key == "sslrootcert" => options.root_file = Some(value.into()),
            _ => rest.push(pair),
        }
    }
    (if rest.is_empty() { base.into() } else { format!("{base}?{}", rest.join("&")) }, options)
}

impl Options {
    pub fn connector(&self, cluster: Option<&Cluster>) -> Result<(SslMode, MakeRustlsConnect), String> {
        let is_dsql = cluster.is_some();
        let by_default =
            if is_dsql || self.root_file.as_deref() == Some("system") { "verify-full" } else { "prefer" };
        let (mode, checks_chain, checks_name) = match self.mode.as_deref().unwrap_or(by_default) {
            "disable" => (SslMode::Disable, false, false),
            "allow" | "prefer" => (SslMode::Prefer, false, false),
            "require" => (SslMode::Require, self.root_file.is_some(), false),
            "verify-ca" => (SslMode::Require, true, false),
            "verify-full" => (SslMode::Require, true, true),
            _ => return Err("sslmode is disable, allow, prefer, require, verify-ca or verify-full".into()),
        };
        let provider = Arc::new(aws_lc_rs::default_provider());
        let chain = checks_chain.then(|| {
            let verifier =
                WebPkiServerVerifier::builder_with_provider(self.roots()?.into(), provider.clone()).build();
            verifier.map_err(|error| format!("no usable root certificate: {error}"))
        });
        let other_names = cluster.iter().flat_map(|cluster| cluster.other_names.clone());
        let verifier = Verifier {
            other_names: other_names.filter_map(|name| name.try_into().ok()).collect(),
            chain: chain.transpose()?,
            checks_name,
            algorithms: provider.signature_verification_algorithms,
        };
        let builder = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(|e| e.to_string())?;
        let config =
            builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier)).with_no_client_auth();
        Ok((mode, MakeRustlsConnect::new(config)))
    }

    fn roots(&self) -> Result<RootCertStore, String> {
        let certificates = match self.root_file.as_deref() {
            None | Some("system") => rustls_native_certs::load_native_certs().certs,
            Some(path) => CertificateDer::pem_file_iter(path)
                .and_then(Iterator::collect)
                .map_err(|error| format!("cannot read sslrootcert {path}: {error}"))?,
        };
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(certificates);
        Ok(roots)
    }
}

#[derive(Debug)]
struct Verifier {
    chain: Option<Arc<WebPkiServerVerifier>>,
    checks_name: bool,
    other_names: Vec<ServerName<'static>>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        use CertificateError::{NotValidForName, NotValidForNameContext};
        let Some(chain) = &self.chain else { return Ok(ServerCertVerified::assertion()) };
        let verify =
            |name: &ServerName| chain.verify_server_cert(certificate, intermediates, name, ocsp, now);
        match verify(name) {
            Err(Error::InvalidCertificate(NotValidForName | NotValidForNameContext { .. }))
                if !self.checks_name || self.other_names.iter().any(|name| verify(name).is_ok()) => {}
            outcome => return outcome,
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signed, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

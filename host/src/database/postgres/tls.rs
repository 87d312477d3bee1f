//! TLS to PostgreSQL, with as much checking of its certificate as `sslmode` asks for.

use std::path::Path;
use std::sync::{Arc, LazyLock};

use anyhow::Context;
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme, crypto};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use crate::database::address::{BAD_CERTIFICATE, SYSTEM_ROOTS, SslMode};
use crate::database::{Address, Error};

static PROVIDER: LazyLock<Arc<crypto::CryptoProvider>> = LazyLock::new(|| crypto::aws_lc_rs::default_provider().into());

pub async fn connect(address: &Address, stream: TcpStream) -> Result<TlsStream<TcpStream>, Error> {
    let config = config(address).map_err(|error| Error::unavailable(format_args!("{error:#}")))?;
    let name = ServerName::try_from(address.host.clone()).map_err(Error::unavailable)?;
    TlsConnector::from(Arc::new(config)).connect(name, stream).await.map_err(|error| {
        match error.get_ref().and_then(|cause| cause.downcast_ref()) {
            Some(rustls::Error::InvalidCertificate(_)) => {
                Error::unavailable(format_args!("{error}: {BAD_CERTIFICATE}"))
            }
            _ => error.into(),
        }
    })
}

fn certificates(path: &Path) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    CertificateDer::pem_file_iter(path).and_then(Iterator::collect).with_context(|| path.display().to_string())
}

fn config(address: &Address) -> anyhow::Result<ClientConfig> {
    let mut authorities = None;
    if address.ssl_mode >= SslMode::VerifyCa {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(match &address.root_cert {
            Some(path) => certificates(path)?,
            None => SYSTEM_ROOTS.clone(),
        });
        authorities = Some(WebPkiServerVerifier::builder_with_provider(roots.into(), PROVIDER.clone()).build()?);
    }
    let verifier = Verifier { authorities, checks_name: address.ssl_mode == SslMode::VerifyFull };
    let builder = ClientConfig::builder_with_provider(PROVIDER.clone()).with_safe_default_protocol_versions()?;
    let builder = builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier));
    let Some((cert, key)) = &address.identity else { return Ok(builder.with_no_client_auth()) };
    let key = PrivateKeyDer::from_pem_file(key).with_context(|| key.display().to_string())?;
    Ok(builder.with_client_auth_cert(certificates(cert)?, key)?)
}

#[derive(Debug)]
struct Verifier {
    /// `None` if any certificate will do.
    authorities: Option<Arc<WebPkiServerVerifier>>,
    checks_name: bool,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        cert: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        // The name is checked last, so a wrong one means that all else is right.
        match self.authorities.as_ref().map(|authorities| authorities.verify_server_cert(cert, chain, name, ocsp, now))
        {
            Some(Err(rustls::Error::InvalidCertificate(
                CertificateError::NotValidForName | CertificateError::NotValidForNameContext { .. },
            ))) if !self.checks_name => Ok(ServerCertVerified::assertion()),
            verdict => verdict.unwrap_or(Ok(ServerCertVerified::assertion())),
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, cert, signature, &PROVIDER.signature_verification_algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, cert, signature, &PROVIDER.signature_verification_algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        PROVIDER.signature_verification_algorithms.supported_schemes()
    }
}

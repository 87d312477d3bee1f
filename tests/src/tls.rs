//! A private certificate authority, and an HTTPS server on loopback that it vouches for.

use std::io::{BufRead, BufReader, Write};
use std::process::Command;
use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tempfile::TempDir;

use crate::world::Output;

/// Holds `ca.pem`, and three certificates, each as `.pem` and `.key`: `server` for `localhost` and 127.0.0.1, `name` for
/// only the first, and `address` for only the second.
pub struct Authority(TempDir);

impl Default for Authority {
    fn default() -> Self {
        let dir = TempDir::new().unwrap();
        let openssl = |arguments: &str| {
            let arguments = format!("req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 {arguments}");
            Output::of(Command::new("openssl").args(arguments.split_whitespace()).current_dir(&dir), b"").exits(0);
        };
        openssl("-subj /CN=test-ca -keyout ca.key -out ca.pem");
        for (file, names) in
            [("server", "DNS:localhost,IP:127.0.0.1"), ("name", "DNS:localhost"), ("address", "IP:127.0.0.1")]
        {
            openssl(&format!(
                "-subj /CN={file} -keyout {file}.key -out {file}.pem -CA ca.pem -CAkey ca.key \
                 -addext subjectAltName={names} -addext basicConstraints=critical,CA:FALSE",
            ));
        }
        Self(dir)
    }
}

impl Authority {
    pub fn path(&self, file: &str) -> String {
        self.0.path().join(file).display().to_string()
    }

    /// Answers each request with `secure`. Returns its port.
    pub fn serve_https(&self) -> u16 {
        let certificate = CertificateDer::from_pem_file(self.path("server.pem")).unwrap();
        let key = PrivateKeyDer::from_pem_file(self.path("server.key")).unwrap();
        let config = Arc::new(
            rustls::ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
                .with_safe_default_protocol_versions()
                .unwrap()
                .with_no_client_auth()
                .with_single_cert(vec![certificate], key)
                .unwrap(),
        );
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        std::thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                let mut stream =
                    rustls::StreamOwned::new(rustls::ServerConnection::new(config.clone()).unwrap(), socket);
                if BufReader::new(&mut stream).lines().map_while(Result::ok).any(|line| line.is_empty()) {
                    _ = stream.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 6\r\nconnection: close\r\n\r\nsecure");
                }
            }
        });
        port
    }
}

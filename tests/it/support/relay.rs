//! A TCP relay that can watch, delay or encrypt what a client sends.

use std::sync::Arc;

use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use tokio::net::{TcpListener, TcpStream};

use super::{http::RUNTIME, services::service};

/// With the certificate that `tests/run` makes.
pub fn tls() -> tokio_rustls::TlsAcceptor {
    let folder = service("TLS");
    let certificate = CertificateDer::from_pem_file(format!("{folder}/server.pem")).unwrap();
    let key = PrivateKeyDer::from_pem_file(format!("{folder}/server.key")).unwrap();
    let builder =
        rustls::ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
    let builder = builder.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    Arc::new(builder.with_single_cert(vec![certificate], key).unwrap()).into()
}

/// Passes bytes on to `target`, first showing each piece that the client sent to `watch`.
pub fn relay(
    target: String,
    tls: Option<tokio_rustls::TlsAcceptor>,
    watch: impl Fn(&str) + Clone + Send + Sync + 'static,
) -> String {
    use tokio::io::{AsyncReadExt, AsyncWriteExt, copy, copy_bidirectional};
    let listener = RUNTIME.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
    let address =
        format!("{}://{}", if tls.is_some() { "https" } else { "http" }, listener.local_addr().unwrap());
    RUNTIME.spawn(async move {
        while let Ok((mut client, _)) = listener.accept().await {
            let (mut server, tls, watch) = (TcpStream::connect(&target["http://".len()..]).await.unwrap(), tls.clone(), watch.clone());
            tokio::spawn(async move {
                if let Some(tls) = tls {
                    return copy_bidirectional(&mut tls.accept(client).await?, &mut server).await.map(drop);
                }
                let ((mut asked, mut answered), (mut replies, mut requests), mut buffer) = (client.split(), server.split(), vec![0; 1 << 16]);
                let watching = async {
                    while let count @ 1.. = asked.read(&mut buffer).await? {
                        tokio::task::block_in_place(|| watch(&String::from_utf8_lossy(&buffer[..count])));
                        requests.write_all(&buffer[..count]).await?;
                    }
                    std::io::Result::Ok(())
                };
                tokio::select! { outcome = watching => outcome, outcome = copy(&mut replies, &mut answered) => outcome.map(drop) }
            });
        }
    });
    address
}

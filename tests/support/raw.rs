//! A gateway on loopback whose sites write any bytes, for replies that hyper would not send.

use std::sync::{Arc, Mutex};

use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};
use tokio_rustls::TlsAcceptor;
use tower_egress::Gateway;

use super::{ACCOUNT, PASSWORD, tls};

#[derive(Clone, Copy, PartialEq)]
pub enum End {
    CloseNotify,
    /// The TCP connection is closed, with no word in TLS.
    Abrupt,
}

pub struct RawGateway {
    url: String,
    connects: Arc<Mutex<Vec<String>>>,
}

impl RawGateway {
    /// Answers each CONNECT, and hands the tunnel to `site`.
    pub async fn with_tunnels<F>(site: impl Fn(TcpStream) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let gateway = Self {
            url: format!("http://{}", listener.local_addr().unwrap()),
            connects: Arc::default(),
        };
        let connects = gateway.connects.clone();
        tokio::spawn(async move {
            while let Ok((mut socket, _)) = listener.accept().await {
                let Some(head) = read_head(&mut socket).await else {
                    continue;
                };
                connects.lock().unwrap().push(head);
                socket.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.ok();
                tokio::spawn(site(socket));
            }
        });
        gateway
    }

    /// Answers one HTTP/1 request in each tunnel, with what `site` makes of its head.
    pub async fn start(site: impl Fn(&str) -> (Vec<u8>, End) + Send + Sync + 'static) -> Self {
        let site = Arc::new(site);
        Self::with_tunnels(move |socket| {
            let site = site.clone();
            async move {
                let acceptor = TlsAcceptor::from(tls::server(false));
                let Ok(mut stream) = acceptor.accept(socket).await else {
                    return;
                };
                let Some(head) = read_head(&mut stream).await else {
                    return;
                };
                let (reply, end) = site(&head);
                stream.write_all(&reply).await.ok();
                stream.flush().await.ok();
                if end == End::CloseNotify {
                    stream.shutdown().await.ok();
                }
            }
        })
        .await
    }

    pub fn login(&self) -> Gateway {
        Gateway::new(&self.url, ACCOUNT, PASSWORD).unwrap()
    }

    /// The head of each CONNECT, with its login.
    pub fn connects(&self) -> Vec<String> {
        self.connects.lock().unwrap().clone()
    }
}

pub async fn read_head(stream: &mut (impl AsyncRead + Unpin)) -> Option<String> {
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        head.push(stream.read_u8().await.ok()?);
    }
    String::from_utf8(head).ok()
}

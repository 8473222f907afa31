//! A transport and its sites in memory, for tests on a paused clock.

use std::{
    io,
    sync::{Arc, Mutex},
    task::{Context, Poll},
};

use futures_util::future::BoxFuture;
use http::{Request, Response};
use http_body::Body;
use http_body_util::BodyExt;
use hyper::server::conn::http1;
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use tokio_rustls::TlsAcceptor;
use tower::Service;
use tower_egress::Credentials;

use super::{Hit, Reply, ReplyBody, site::Site, tls};

#[derive(Clone)]
pub struct Mock(Arc<Mutex<Site>>);

impl Mock {
    pub fn new(answer: impl FnMut(&Hit) -> Reply + Send + 'static) -> Self {
        Self(Site::new(answer))
    }

    /// Gives these replies in turn, and real pages after them.
    pub fn script(replies: impl IntoIterator<Item = Reply>) -> Self {
        Self::new(super::script(replies))
    }

    pub fn always(reply: Reply) -> Self {
        Self::new(move |_| reply.clone())
    }

    pub fn without_log(self) -> Self {
        self.0.lock().unwrap().keeps_log = false;
        self
    }

    /// Serves the site on a loopback port too, as an origin with no gateway before it.
    pub async fn listen(&self, secure: bool) -> std::net::SocketAddr {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, site) = (
            listener.local_addr().unwrap(),
            TowerToHyperService::new(self.clone()),
        );
        let serve = async move {
            while let Ok((socket, _)) = listener.accept().await {
                if !secure {
                    tokio::spawn(
                        http1::Builder::new().serve_connection(TokioIo::new(socket), site.clone()),
                    );
                } else if let Ok(socket) =
                    TlsAcceptor::from(tls::server(false)).accept(socket).await
                {
                    tokio::spawn(
                        http1::Builder::new().serve_connection(TokioIo::new(socket), site.clone()),
                    );
                }
            }
        };
        tokio::spawn(serve);
        address
    }

    pub fn hits(&self) -> Vec<Hit> {
        self.0.lock().unwrap().hits.clone()
    }

    pub fn count(&self) -> usize {
        self.0.lock().unwrap().count
    }

    pub fn open(&self) -> usize {
        self.0.lock().unwrap().open()
    }

    /// The most requests that were open at once.
    pub fn peak(&self) -> usize {
        self.hits()
            .iter()
            .map(|hit| hit.beside + 1)
            .max()
            .unwrap_or(0)
    }

    /// Seconds from each request to the next.
    pub fn gaps(&self) -> Vec<f64> {
        self.hits()
            .windows(2)
            .map(|pair| (pair[1].at - pair[0].at).as_secs_f64())
            .collect()
    }
}

impl<B: Body<Data: Send, Error: std::fmt::Debug> + Send + 'static> Service<Request<B>> for Mock {
    type Response = Response<ReplyBody>;
    type Error = io::Error;
    type Future = BoxFuture<'static, io::Result<Self::Response>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut request: Request<B>) -> Self::Future {
        let site = self.0.clone();
        let username = Credentials::take(&mut request)
            .map(|c| c.username().to_owned())
            .unwrap_or_default();
        Box::pin(async move {
            let (head, body) = request.into_parts();
            let body = body.collect().await.unwrap().to_bytes();
            let reply = site
                .lock()
                .unwrap()
                .serve((head, body), (username, None, false));
            reply.await
        })
    }
}

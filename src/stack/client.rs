//! A short way into the stack.

use std::{
    future::poll_fn,
    sync::Arc,
    task::{Context, Poll},
};

use bytes::Bytes;
use http::{Method, Request, Response, header::CONTENT_TYPE, request::Builder};
use http_body_util::{BodyExt, Full};
use parking_lot::Mutex;
use tower_service::Service;
use url::{Url, form_urlencoded};

use super::{ResponseBody, ResponseFuture};
use crate::{
    BoxError, Error, ErrorKind, Profile,
    auth::set_up::{Caller, OnExit, Step},
    util::opaque_debug,
};

type Sender = dyn Fn(Request<Full<Bytes>>) -> ResponseFuture + Send + Sync;

/// An HTTP client on the whole stack. Clones share its state.
///
/// ```no_run
/// use tower_egress::{EgressClient, Gateway};
///
/// # async fn run() -> Result<(), tower_egress::Error> {
/// let client = EgressClient::new(Gateway::from_env()?)?;
/// let page: String = client.text("https://shop.example/").await?;
/// # Ok(()) }
/// ```
///
/// For settings, start from an [`EgressLayer`](super::EgressLayer), and end with its `client`. It is a
/// tower `Service` too.
#[derive(Clone)]
pub struct EgressClient {
    send: Arc<Sender>,
    /// In a set-up step, the exit that is being set up.
    exit: Option<OnExit>,
}

opaque_debug!(EgressClient);

#[cfg(feature = "rustls")]
impl super::EgressLayer {
    /// A client on this stack, which trusts the system's root certificates. The layer still returns the
    /// [`snapshot`](Self::snapshot).
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`] if the system has no root certificates.
    // Inlining leaves the stack to be compiled only by a program that calls this.
    #[inline]
    pub fn client(&self) -> Result<EgressClient, Error> {
        let transport = crate::GatewayClient::rustls()?;
        Ok(EgressClient::from_service(tower_layer::Layer::layer(
            self, transport,
        )))
    }
}

impl EgressClient {
    /// A client for `gateway`, with the default settings.
    ///
    /// # Errors
    ///
    /// As [`EgressLayer::client`](super::EgressLayer::client).
    #[cfg(feature = "rustls")]
    #[inline]
    pub fn new(gateway: crate::Gateway) -> Result<Self, Error> {
        super::EgressLayer::new(gateway).client()
    }

    /// A client with the gateway and the settings of a [config](crate::Config) file. This blocks.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`], which names the mistake.
    #[cfg(all(feature = "rustls", feature = "serde"))]
    pub fn from_file(path: impl AsRef<std::path::Path>) -> Result<Self, Error> {
        let config = crate::Config::from_file(path)?;
        super::EgressLayer::new(config.gateway()?)
            .config(&config)
            .client()
    }

    /// A client on a stack that [`EgressLayer`](super::EgressLayer) has built, around any transport.
    pub fn from_service<S>(service: S) -> Self
    where
        S: Service<
                Request<Full<Bytes>>,
                Response = Response<ResponseBody>,
                Error = Error,
                Future: Send,
            >,
        S: Clone + Send + 'static,
    {
        let service = Mutex::new(service);
        let send = move |request| {
            let mut service = service.lock().clone();
            ResponseFuture::new(async move {
                poll_fn(|cx| service.poll_ready(cx)).await?;
                service.call(request).await
            })
        };
        Self {
            send: Arc::new(send),
            exit: None,
        }
    }

    /// Fetches a page, and returns it as text in its own charset.
    ///
    /// # Errors
    ///
    /// If no page passes. The other methods fail in the same way.
    pub async fn text(&self, url: impl AsRef<str>) -> Result<String, Error> {
        crate::text::read(self.get(url).await?).await
    }

    /// Fetches a page, and returns its body.
    pub async fn bytes(&self, url: impl AsRef<str>) -> Result<Bytes, Error> {
        Ok(self.get(url).await?.collect().await?.to_bytes())
    }

    /// Fetches a page. The response's extensions have its [`Verdict`](crate::Verdict) and its
    /// [`Bill`](crate::Bill).
    pub fn get(&self, url: impl AsRef<str>) -> ResponseFuture {
        self.build(Request::builder(), url.as_ref(), Bytes::new())
    }

    /// Posts a form, as a browser does.
    pub fn post_form(&self, url: impl AsRef<str>, fields: &[(&str, &str)]) -> ResponseFuture {
        let form = form_urlencoded::Serializer::new(String::new())
            .extend_pairs(fields)
            .finish();
        let request = Request::builder()
            .method(Method::POST)
            .header(CONTENT_TYPE, "application/x-www-form-urlencoded");
        self.build(request, url.as_ref(), form.into())
    }

    /// Sends any request, with extensions such as a [`Lease`](crate::Lease).
    pub fn send(&self, request: Request<impl Into<Bytes>>) -> ResponseFuture {
        self.dispatch(request.map(|body| Full::new(body.into())))
    }

    fn build(&self, request: Builder, url: &str, body: Bytes) -> ResponseFuture {
        let built = Url::parse(url).map_err(BoxError::from).and_then(|mut url| {
            url.set_fragment(None);
            Ok(request.uri(url.as_str()).body(body)?)
        });
        match built {
            Ok(request) => self.send(request),
            Err(why) => {
                let error = Error::local(ErrorKind::Terminal, format!("bad URL: {why}"));
                ResponseFuture::new(std::future::ready(Err(error)))
            }
        }
    }

    fn dispatch(&self, mut request: Request<Full<Bytes>>) -> ResponseFuture {
        match &self.exit {
            Some(exit) => exit.pin(request.extensions_mut()),
            None => drop(
                request
                    .extensions_mut()
                    .insert(Caller(Arc::new(self.clone()))),
            ),
        }
        (self.send)(request)
    }
}

impl Service<Request<Full<Bytes>>> for EgressClient {
    type Response = Response<ResponseBody>;
    type Error = Error;
    type Future = ResponseFuture;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Full<Bytes>>) -> ResponseFuture {
        self.dispatch(request)
    }
}

impl Profile {
    /// Runs `step` once on each new sticky or pooled exit, before that exit's requests to the host. Use it
    /// to log in, or to choose a store. It turns [`cookies`](Self::cookies) on.
    ///
    /// ```
    /// use tower_egress::{EgressClient, Profile};
    ///
    /// let profile = Profile::new().set_up(|client: EgressClient| async move {
    ///     let login = [("user", "ada"), ("password", "secret")];
    ///     let page = client.post_form("https://shop.example/login", &login).await?;
    ///     match tower_egress::text::read(page).await?.contains("Sign out") {
    ///         true => Ok(()),
    ///         false => Err("the login was refused".into()),
    ///     }
    /// });
    /// ```
    ///
    /// The step's client sends everything from that exit, through the whole stack, and without the host's
    /// rules. A page that matches [`Rules::logged_out`](crate::Rules::logged_out) runs the step again. The
    /// host's requests must come from an [`EgressClient`].
    ///
    /// After an error of the step's own, or four other failures in a row, it is not run for a minute,
    /// and then for twice as long each time, up to an hour. Requests that need it meanwhile fail with
    /// [`Reason::SetUp`](crate::Reason::SetUp), and are parked.
    pub fn set_up<F>(mut self, step: impl Fn(EgressClient) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<(), BoxError>> + Send + 'static,
    {
        self.set_up = Some(Step(Arc::new(move |Caller(caller), exit| {
            let send = caller.downcast_ref::<EgressClient>()?.send.clone();
            Some(Box::pin(step(EgressClient {
                send,
                exit: Some(exit),
            })))
        })));
        self
    }
}

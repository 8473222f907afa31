use std::{
    pin::Pin,
    sync::{Arc, OnceLock},
    task::{Context, Poll},
    time::Duration,
};

use http::{Request, Response};
use http_body::Body;
use tower_service::Service;

use super::{
    transport::{Recipe, ResponseBody, Transport},
    tunnel::Tunnel,
};
use crate::{
    BoxError, Error,
    settings::TransportSettings,
    util::{BoxFuture, opaque_debug},
};

/// Sends each request through the gateway, with clients of type `C`.
///
/// It goes directly below `GatewayAuthLayer`. See the [module docs](crate::client).
#[must_use]
pub struct GatewayClient<C> {
    recipe: Arc<Recipe<C>>,
    settings: TransportSettings,
    /// Made by the first request, which can bring a config's settings.
    transport: Arc<OnceLock<Arc<Transport<C>>>>,
}

opaque_debug!(GatewayClient<C>);

impl<C> Clone for GatewayClient<C> {
    fn clone(&self) -> Self {
        Self {
            recipe: self.recipe.clone(),
            settings: self.settings,
            transport: self.transport.clone(),
        }
    }
}

impl<C> GatewayClient<C> {
    /// Builds each client with `build`.
    ///
    /// The client must connect through the [`Tunnel`], or else use its
    /// [`credentials`](Tunnel::credentials) to reach the gateway by itself. If `build` does
    /// neither, nothing is sent. It runs for every rotating request, and for every connection of a
    /// session, so prepare anything costly, such as TLS roots, outside it.
    pub fn from_fn(build: impl Fn(Tunnel) -> C + Send + Sync + 'static) -> Self {
        Self::from_recipe(Recipe {
            build: Box::new(build),
            adds_headers: false,
        })
    }

    pub(super) fn from_recipe(recipe: Recipe<C>) -> Self {
        Self {
            recipe: Arc::new(recipe),
            settings: TransportSettings::default(),
            transport: Arc::default(),
        }
    }

    /// How long reaching the gateway and its reply to CONNECT may take together.
    /// The default is 20 s.
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.edit().connect_timeout = Some(timeout);
        self
    }

    /// How many connections sticky sessions keep, and for how many pairs of session and origin.
    /// Past either, the least recently used are closed; their session keeps its exit, on a new
    /// tunnel. The default, 512, suits `ulimit -n 1024`.
    pub fn max_cached(mut self, count: usize) -> Self {
        self.edit().max_cached = Some(count);
        self
    }

    /// How long a sticky session's connection is kept unused. The default is 25 s, since gateways
    /// close idle tunnels at 30.
    pub fn idle_timeout(mut self, timeout: Duration) -> Self {
        self.edit().idle_timeout = Some(timeout);
        self
    }

    /// How many tunnels may be [dialled ahead](crate::client#dialling-ahead) at once, over all
    /// hosts. The default, 256, suits `ulimit -n 1024`. With 0, none is.
    pub fn max_spare(mut self, count: usize) -> Self {
        self.edit().max_spare = Some(count);
        self
    }

    /// How many extra dials [racing](crate::client#racing) may add, as a fraction from 0 to 1.
    /// The default is 0.2, which races about the slowest eighth of dials. 0 turns racing off.
    pub fn race_budget(mut self, share: f64) -> Self {
        // NaN turns racing off too, and would not equal itself.
        self.edit().race_budget = Some(share.max(0.0));
        self
    }

    #[cfg(feature = "serde")]
    pub(crate) fn with_settings(mut self, settings: TransportSettings) -> Self {
        *self.edit() = settings.or(self.settings);
        self
    }

    fn edit(&mut self) -> &mut TransportSettings {
        self.transport = Arc::default();
        &mut self.settings
    }

    /// Returns the state, under the settings of a config that the request brings.
    fn transport<B>(&self, request: &Request<B>) -> Result<Arc<Transport<C>>, Error> {
        let configured = request.extensions().get::<TransportSettings>();
        let settings = configured.copied().unwrap_or_default().or(self.settings);
        let new = || Arc::new(Transport::new(self.recipe.clone(), settings));
        let transport = self.transport.get_or_init(new);
        if transport.settings != settings {
            return Err(Error::config(
                "a clone of this GatewayClient is in use with another `[transport]` table: give \
                 both stacks the same, or make a transport for each",
            ));
        }
        Ok(transport.clone())
    }
}

impl<C, B, ResBody> Service<Request<B>> for GatewayClient<C>
where
    C: Service<Request<B>, Response = Response<ResBody>, Error: Into<BoxError>, Future: Send>,
    C: Clone + Send + 'static,
    B: Send + 'static,
    ResBody: Body + 'static,
{
    type Response = Response<ResponseBody<ResBody>>;
    type Error = Error;
    type Future = ResponseFuture<ResponseBody<ResBody>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let transport = self.transport(&request);
        ResponseFuture(Box::pin(async move { transport?.send(request).await }))
    }
}

/// The future of [`GatewayClient`].
pub struct ResponseFuture<B>(pub(super) BoxFuture<Result<Response<B>, Error>>);

opaque_debug!(ResponseFuture<B>);

impl<B> Future for ResponseFuture<B> {
    type Output = Result<Response<B>, Error>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.0.as_mut().poll(cx)
    }
}

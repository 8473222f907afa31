//! Where the gateway is, and how to log in to it.

use std::{fmt, sync::Arc, time::Duration};

use http::{HeaderName, StatusCode};

use super::{
    cause::Meaning,
    endpoints::{Endpoint, Endpoints},
    login::Login,
    parse::{UrlLogin, parse_account, parse_url, password_from_env, var},
    password::Password,
    plan::Plan,
    template::{ByAddress, Template, Templates},
};
use crate::{BoxError, Error, Lease};

/// Builds the proxy username and password for a lease.
type Grammar = dyn Fn(&Login<'_>) -> Result<(String, String), BoxError> + Send + Sync;

/// How a lease is written into the username and password.
#[derive(Clone)]
pub(crate) enum Format {
    Templates(Arc<Templates>),
    Grammar(Arc<Grammar>),
}

/// The parts of a gateway that need not come from the environment.
#[derive(Clone, Debug, Default)]
pub(crate) struct Given {
    pub(crate) endpoints: Option<Endpoints>,
    /// It needs no login.
    pub(crate) is_open: bool,
    pub(crate) account: Option<String>,
    pub(crate) password: Option<Password>,
}

/// A gateway's address, and the account's login and limits.
///
/// ```
/// use tower_egress::Gateway;
///
/// let gateway = Gateway::new("http://gateway.example:8000", "acme", "secret")?
///     .max_connections(500)
///     .max_bytes(20_000_000_000);
/// # Ok::<(), tower_egress::Error>(())
/// ```
///
/// An invalid setting fails every request with [`ErrorKind::Config`](crate::ErrorKind::Config).
#[derive(Clone)]
#[must_use]
pub struct Gateway {
    pub(crate) endpoints: Endpoints,
    pub(crate) allow_private: bool,
    /// It is empty if there is no login.
    pub(crate) account: String,
    pub(crate) password: Password,
    pub(crate) format: Format,
    pub(crate) error_headers: Vec<HeaderName>,
    pub(crate) exit_header: Option<HeaderName>,
    pub(crate) idle_expiry: Duration,
    /// The latest first.
    meanings: Vec<(StatusCode, Meaning)>,
    pub(crate) plan: Plan,
}

impl Gateway {
    /// A gateway at `http://host:port`, `https://host:port` or `socks5h://host:port`. The password is
    /// text or a [`Password`].
    ///
    /// The port can be a range, as in `http://dc.example:{10001..10100}`, and the host can have
    /// `{country}`. See [`or_address`](Self::or_address) for how one address is chosen.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`](crate::ErrorKind::Config) if the URL or the account is invalid.
    pub fn new(url: &str, account: &str, password: impl Into<Password>) -> Result<Self, Error> {
        match parse_url(url)? {
            (address, None) => Self::from_parts(Endpoints::one(address), account, password.into()),
            _ => Err(Error::config(
                "the gateway URL holds a login: use `Gateway::from_url`",
            )),
        }
    }

    /// A gateway at `http://account:password@host:port`. Both are percent-decoded, once.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`](crate::ErrorKind::Config) if the URL is invalid. The error does not
    /// repeat the URL.
    pub fn from_url(url: &str) -> Result<Self, Error> {
        match parse_url(url)? {
            (
                address,
                Some(UrlLogin {
                    account,
                    password: Some(password),
                }),
            ) => Self::from_parts(Endpoints::one(address), &account, password),
            _ => Err(Error::config("the gateway URL has no `account:password@`")),
        }
    }

    /// A gateway that needs no login, as when it allows your address.
    ///
    /// A lease can ask it for a country only through `{country}` in the URL, and for no other place.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`](crate::ErrorKind::Config) if the URL is invalid, or holds a login.
    pub fn without_login(url: &str) -> Result<Self, Error> {
        match parse_url(url)? {
            (address, None) => Ok(Self::open(Endpoints::one(address))),
            _ => Err(Error::config(
                "the gateway URL holds a login: use `Gateway::from_url`",
            )),
        }
    }

    /// No gateway: requests are sent from this machine, at no cost.
    ///
    /// Nothing is sent direct unless you ask for it with this. It serves no lease that names a place. A
    /// URL that resolves to a loopback, private or link-local address is refused, unless
    /// [`allow_private`](Self::allow_private) is set.
    pub fn direct() -> Self {
        Self::open(Endpoints::Direct).price_per_gigabyte(0.0)
    }

    /// A gateway from `EGRESS_GATEWAY`, `EGRESS_USERNAME`, and either `EGRESS_PASSWORD` or
    /// `EGRESS_PASSWORD_FILE`. A login inside the URL is used for those that are not set.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`](crate::ErrorKind::Config), naming the variable that is missing or wrong.
    pub fn from_env() -> Result<Self, Error> {
        Self::from_env_or(Given::default())
    }

    /// As [`from_env`](Self::from_env), which supplies only what is not `given`.
    pub(crate) fn from_env_or(given: Given) -> Result<Self, Error> {
        let missing = |name| Error::config(format!("{name} is not set"));
        let (endpoints, login) = match given.endpoints {
            Some(endpoints) => (endpoints, None),
            None => {
                let url = var("EGRESS_GATEWAY")?.ok_or_else(|| missing("EGRESS_GATEWAY"))?;
                let (address, login) = parse_url(&url)
                    .map_err(|why| Error::config(format!("EGRESS_GATEWAY: {why}")))?;
                (Endpoints::one(address), login)
            }
        };
        if given.is_open {
            return Ok(Self::open(endpoints));
        }
        let account = match given.account {
            Some(account) => account,
            None => var("EGRESS_USERNAME")?
                .or_else(|| login.as_ref().map(|login| login.account.clone()))
                .ok_or_else(|| missing("EGRESS_USERNAME"))?,
        };
        let password = match given.password {
            Some(password) => password,
            None => password_from_env()?
                .or_else(|| login?.password)
                .ok_or_else(|| missing("EGRESS_PASSWORD"))?,
        };
        Self::from_parts(endpoints, &account, password)
    }

    fn from_parts(endpoints: Endpoints, account: &str, password: Password) -> Result<Self, Error> {
        Ok(Self {
            account: parse_account(account)?,
            password,
            ..Self::open(endpoints)
        })
    }

    pub(crate) fn open(endpoints: Endpoints) -> Self {
        Self {
            endpoints,
            allow_private: false,
            account: String::new(),
            password: "".into(),
            format: Format::Templates(Arc::default()),
            error_headers: Vec::new(),
            exit_header: None,
            idle_expiry: Duration::MAX,
            meanings: Vec::new(),
            plan: Plan::DEFAULT,
        }
    }

    /// Adds another address of the same gateway, as for a list of proxies.
    ///
    /// A session keeps one address, and its next generation gets another. A rotating request takes any. A
    /// lease with a country uses the addresses that have `{country}`, if there are any. An address that
    /// cannot be reached counts as an exit that has failed.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`](crate::ErrorKind::Config) if the URL is invalid, holds a login, or mixes
    /// SOCKS5 with HTTP.
    pub fn or_address(mut self, url: &str) -> Result<Self, Error> {
        match parse_url(url)? {
            (address, None) => self.endpoints.add(address).map_err(Error::config)?,
            _ => return Err(Error::config("a further address can hold no login")),
        }
        Ok(self)
    }

    /// Whether a [direct](Self::direct) request may go to a loopback, private or link-local address. Off by
    /// default, since a site could redirect to a service inside your network.
    pub fn allow_private(mut self, allow: bool) -> Self {
        self.allow_private = allow;
        self
    }

    /// Sets the username's format, in place of Shifter's or a [`grammar`](Self::grammar).
    ///
    /// ```
    /// # use tower_egress::Gateway;
    /// let gateway = Gateway::new("http://gateway.example:7777", "acme", "secret")?
    ///     .username_template("customer-{account}[-cc-{country:upper}][-sessid-{session:8}]")?;
    /// # Ok::<(), tower_egress::Error>(())
    /// ```
    ///
    /// | write | for |
    /// | --- | --- |
    /// | `{account}` | the account. If it already starts with the text before it, that is written once. |
    /// | `{country}`, `{region}`, `{city}` | `br`, `sao_paulo`. `:upper` makes capitals, and `:compact` drops each `_`. |
    /// | `{asn}` | the number |
    /// | `{session}` | 24 hex digits. `:digits` makes it decimal, and `:8` sets its length. |
    /// | `{ttl}` | seconds, rounded up; or `:minutes`, or `:hours` |
    /// | `{strict}` | `true`, if the lease is strict |
    /// | `[…]` | a part that is omitted unless the lease has each value in it. Parts can nest. |
    /// | `[…\|…]` | the first alternative whose values the lease has |
    /// | `\` | the next character as it is |
    ///
    /// A lease that asks for something which neither template writes fails its request with
    /// [`ErrorKind::Config`](crate::ErrorKind::Config), since it would be sent from the wrong place.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`](crate::ErrorKind::Config), with the position of the mistake.
    pub fn username_template(mut self, template: &str) -> Result<Self, Error> {
        let template = Template::username(template).map_err(Error::config)?;
        self.edit_templates(|templates| templates.username = Some(template));
        Ok(self)
    }

    /// Sets the password's format, for a gateway that reads the lease from there, as in
    /// `{password}[_country-{country}]`.
    ///
    /// It is written as a [`username_template`](Self::username_template) is, and must have
    /// `{password}`. Without a username template, the username is then the account alone.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`](crate::ErrorKind::Config), with the position of the mistake.
    pub fn password_template(mut self, template: &str) -> Result<Self, Error> {
        let template = Template::password(template).map_err(Error::config)?;
        self.edit_templates(|templates| templates.password = Some(template));
        Ok(self)
    }

    pub(crate) fn edit_templates(&mut self, edit: impl FnOnce(&mut Templates)) {
        let mut templates = match &self.format {
            Format::Templates(templates) => Templates::clone(templates),
            Format::Grammar(_) => Templates::default(),
        };
        edit(&mut templates);
        self.format = Format::Templates(Arc::new(templates));
    }

    /// Sets the function that builds the proxy username and password, for a format that a
    /// [template](Self::username_template) cannot express.
    ///
    /// ```
    /// # use tower_egress::Gateway;
    /// let gateway = Gateway::new("http://gateway.example:7777", "acme", "secret")?.grammar(|login| {
    ///     let mut username = format!("customer-{}", login.account());
    ///     if let Some(country) = login.lease().get_country() {
    ///         username += &format!("-cc-{}", country.to_uppercase());
    ///     }
    ///     if let Some(id) = login.session() {
    ///         username += &format!("-sessid-{id}");
    ///     }
    ///     Ok((username, login.expose_password().to_owned()))
    /// });
    /// # Ok::<(), tower_egress::Error>(())
    /// ```
    ///
    /// Return an error for a lease that the gateway cannot honour. It fails the request with
    /// [`ErrorKind::Config`](crate::ErrorKind::Config).
    pub fn grammar<F>(mut self, grammar: F) -> Self
    where
        F: Fn(&Login<'_>) -> Result<(String, String), BoxError> + Send + Sync + 'static,
    {
        self.format = Format::Grammar(Arc::new(grammar));
        self
    }

    /// Adds a header with which this gateway marks its own errors on `http://` requests.
    ///
    /// `Proxy-Status` is known already, and so are the headers of Bright Data, Oxylabs, Decodo,
    /// SOAX, Webshare, Zyte and Squid.
    pub fn error_header(mut self, name: HeaderName) -> Self {
        self.error_headers.push(name);
        self
    }

    /// Names the header in which the gateway's reply to CONNECT identifies the exit, such as
    /// `x-brd-ip`. A session whose exit has been swapped is then retired, with its cookies, before
    /// anything is sent from the new one.
    pub fn exit_header(mut self, name: HeaderName) -> Self {
        self.exit_header = Some(name);
        self
    }

    /// Sets how long a session can be idle before the gateway swaps its exit. Such a session is
    /// then retired, with its cookies. Allow for the time that a dial takes. The default,
    /// `Duration::MAX`, means never.
    pub fn idle_expiry(mut self, idle: Duration) -> Self {
        self.idle_expiry = idle;
        self
    }

    /// Declares what one of the gateway's statuses means, so that it does not have to be inferred.
    pub fn status(mut self, status: StatusCode, meaning: Meaning) -> Self {
        self.meanings.insert(0, (status, meaning));
        self
    }

    /// The most connections that this process opens to the gateway at once, across all hosts.
    ///
    /// By default there is no bound, until one is learned from the gateway's refusals or from
    /// running out of file descriptors. With a transport that does not connect through a `Tunnel`,
    /// each request counts as a connection until its response's head arrives.
    pub fn max_connections(mut self, count: usize) -> Self {
        self.plan.max_connections = count;
        self
    }

    /// How long requests wait for a gateway that has gone down, from the start of the outage. They
    /// then fail with [`ErrorKind::Gateway`](crate::ErrorKind::Gateway). The default is 60 s.
    pub fn wait_for_gateway(mut self, wait: Duration) -> Self {
        self.plan.wait_for_gateway = wait;
        self
    }

    /// The most bytes that the gateway may bill, in both directions. There is no cap by default.
    ///
    /// It is checked before each dial and each read. Past it, requests and response bodies fail with
    /// [`ErrorKind::Gateway`](crate::ErrorKind::Gateway) and [`Reason::Spent`](crate::Reason::Spent).
    /// What the gateway has already sent is billed too: at most a socket's buffers for each open
    /// connection.
    pub fn max_bytes(mut self, bytes: u64) -> Self {
        self.plan.max_bytes = Some(bytes);
        self
    }

    /// The most money that this gateway and all of its [tiers](crate::GatewayAuthLayer::tier) may cost
    /// together. Each then needs a [`price_per_gigabyte`](Self::price_per_gigabyte).
    ///
    /// It is enforced as [`max_bytes`](Self::max_bytes) is, on every tier that is not free.
    pub fn max_cost(mut self, cost: f64) -> Self {
        self.plan.max_cost = Some(cost);
        self
    }

    /// The price of 10⁹ bytes, in any currency. With it, the statistics show what pages cost.
    pub fn price_per_gigabyte(mut self, price: f64) -> Self {
        self.plan.price_per_gigabyte = Some(price);
        self
    }

    pub(crate) fn meaning_of(&self, status: StatusCode) -> Option<Meaning> {
        let (_, meaning) = self.meanings.iter().find(|(it, _)| *it == status)?;
        Some(*meaning)
    }

    /// The host and port.
    pub(crate) fn authority(&self) -> &str {
        self.endpoints.name()
    }

    pub(crate) fn is_direct(&self) -> bool {
        self.endpoints == Endpoints::Direct
    }

    /// The address for a lease. Consecutive `turn`s get different ones.
    pub(crate) fn endpoint(&self, lease: &Lease, turn: u64) -> Result<Endpoint, String> {
        self.endpoints
            .pick(lease.get_country(), turn, self.allow_private)
    }

    /// The username and password, which are empty if there is no login. Fails for a lease that neither
    /// they nor the address can express.
    pub(crate) fn write(
        &self,
        login: &Login<'_>,
        endpoint: &Endpoint,
    ) -> Result<(String, String), String> {
        let by_address = ByAddress {
            country: self.endpoints.name_country(),
            session: self.account.is_empty() || endpoint.choices > 1,
        };
        match &self.format {
            _ if self.account.is_empty() => match by_address.unexpressed(login, &[]) {
                Some(name) if self.is_direct() => Err(format!(
                    "a direct request cannot have this lease's `{name}`"
                )),
                Some(name) => Err(format!(
                    "a gateway with no login cannot be asked for this lease's `{name}`"
                )),
                None => Ok(Default::default()),
            },
            Format::Templates(templates) => templates.write(login, by_address),
            Format::Grammar(grammar) => {
                grammar(login).map_err(|why| format!("the grammar refused the lease: {why}"))
            }
        }
    }
}

impl fmt::Debug for Gateway {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gateway")
            .field("address", &self.endpoints)
            .field("account", &self.account)
            .field("plan", &self.plan)
            .finish_non_exhaustive()
    }
}

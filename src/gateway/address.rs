//! Where the gateway is, and how to log in to it.

use std::{env, fmt, str::Utf8Error, sync::Arc, time::Duration};

use http::{HeaderName, StatusCode, Uri, uri::Authority};
use percent_encoding::percent_decode_str;

use super::{
    cause::Meaning,
    login::Login,
    password::Password,
    template::{Template, Templates},
};
use crate::{BoxError, Error, settings::ensure};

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
    pub(crate) address: Option<Uri>,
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
    pub(crate) address: Uri,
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
    /// A gateway at `http://host:port` or `https://host:port`. The password is text or a [`Password`].
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`](crate::ErrorKind::Config) if the URL or the account is invalid.
    pub fn new(url: &str, account: &str, password: impl Into<Password>) -> Result<Self, Error> {
        match parse_url(url)? {
            (address, None) => Self::from_parts(address, account, password.into()),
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
            ) => Self::from_parts(address, &account, password),
            _ => Err(Error::config("the gateway URL has no `account:password@`")),
        }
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
        let (address, login) = match given.address {
            Some(address) => (address, None),
            None => {
                let url = var("EGRESS_GATEWAY")?.ok_or_else(|| missing("EGRESS_GATEWAY"))?;
                parse_url(&url).map_err(|why| Error::config(format!("EGRESS_GATEWAY: {why}")))?
            }
        };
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
        Self::from_parts(address, &account, password)
    }

    fn from_parts(address: Uri, account: &str, password: Password) -> Result<Self, Error> {
        Ok(Self {
            address,
            account: parse_account(account)?,
            password,
            format: Format::Templates(Arc::default()),
            error_headers: Vec::new(),
            exit_header: None,
            idle_expiry: Duration::MAX,
            meanings: Vec::new(),
            plan: Plan::DEFAULT,
        })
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
    /// [`ErrorKind::Gateway`](crate::ErrorKind::Gateway). What the gateway has already sent is
    /// billed too: at most a socket's buffers for each open connection.
    pub fn max_bytes(mut self, bytes: u64) -> Self {
        self.plan.max_bytes = Some(bytes);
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
        self.address.authority().map_or("", Authority::as_str)
    }
}

impl fmt::Debug for Gateway {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gateway")
            .field("address", &self.address)
            .field("account", &self.account)
            .field("plan", &self.plan)
            .finish_non_exhaustive()
    }
}

fn var(name: &str) -> Result<Option<String>, Error> {
    match env::var(name) {
        Err(env::VarError::NotUnicode(_)) => Err(Error::config(format!("{name} is not UTF-8"))),
        value => Ok(value.ok().filter(|value| !value.is_empty())),
    }
}

fn password_from_env() -> Result<Option<Password>, Error> {
    match (var("EGRESS_PASSWORD")?, var("EGRESS_PASSWORD_FILE")?) {
        (Some(_), Some(_)) => Err(Error::config(
            "set EGRESS_PASSWORD or EGRESS_PASSWORD_FILE, not both",
        )),
        (Some(value), None) => Ok(Some(value.into())),
        (None, path) => Ok(path.map(Password::file)),
    }
}

pub(crate) fn parse_account(account: &str) -> Result<String, Error> {
    let account = account.trim();
    if account.is_empty() || account.contains(|c: char| c == ':' || c.is_control()) {
        return Err(Error::config(
            "the gateway account is empty, or holds a colon or a control character",
        ));
    }
    Ok(account.to_owned())
}

/// The `account:password@` part of a URL, percent-decoded.
pub(crate) struct UrlLogin {
    account: String,
    password: Option<Password>,
}

/// No error quotes the text: any part of a malformed URL may be the password.
pub(crate) fn parse_url(url: &str) -> Result<(Uri, Option<UrlLogin>), Error> {
    let malformed = |why: &str| Error::config(format!("the gateway URL {why}"));
    let url = url.trim();
    let (scheme, rest) = match url.split_once("://") {
        Some((scheme, rest)) if scheme.eq_ignore_ascii_case("http") => ("http", rest),
        Some((scheme, rest)) if scheme.eq_ignore_ascii_case("https") => ("https", rest),
        _ => return Err(malformed("must start with http:// or https://")),
    };
    // The last `@` ends the login, so a password with an unescaped `@`, `/` or `#` still works.
    let (login, authority) = match rest.rsplit_once('@') {
        Some((login, authority)) => (Some(login), authority),
        None => (None, rest),
    };
    let address =
        parse_address(scheme, authority).ok_or_else(|| malformed("must end with host:port"))?;
    let login = login
        .map(parse_login)
        .transpose()
        .map_err(|_| malformed("has a login that is not UTF-8"))?;
    Ok((address, login))
}

fn parse_address(scheme: &str, authority: &str) -> Option<Uri> {
    let authority = authority.strip_suffix('/').unwrap_or(authority);
    let uri = Uri::builder()
        .scheme(scheme)
        .authority(authority)
        .path_and_query("/")
        .build()
        .ok()?;
    let host = uri.host().filter(|host| !host.is_empty())?;
    let valid = match uri.port_u16() {
        Some(port) => port != 0,
        // `Uri` reports an unparsable port as no port.
        None => host == authority,
    };
    valid.then_some(uri)
}

fn parse_login(login: &str) -> Result<UrlLogin, Utf8Error> {
    let decode = |text| percent_decode_str(text).decode_utf8().map(String::from);
    Ok(match login.split_once(':') {
        Some((account, password)) => UrlLogin {
            account: decode(account)?,
            password: Some(decode(password)?.into()),
        },
        None => UrlLogin {
            account: decode(login)?,
            password: None,
        },
    })
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Plan {
    pub(crate) max_connections: usize,
    pub(crate) wait_for_gateway: Duration,
    pub(crate) max_bytes: Option<u64>,
    pub(crate) price_per_gigabyte: Option<f64>,
}

impl Plan {
    pub(crate) const DEFAULT: Self = Self {
        max_connections: usize::MAX,
        wait_for_gateway: Duration::from_secs(60),
        max_bytes: None,
        price_per_gigabyte: None,
    };

    pub(crate) fn check(&self) -> Result<(), String> {
        ensure(
            self.max_connections > 0,
            "`max_connections` must be at least 1",
        )?;
        let price = self.price_per_gigabyte.unwrap_or_default();
        ensure(
            price.is_finite() && price >= 0.0,
            "`price_per_gigabyte` must be a number, 0 or more",
        )
    }
}

//! Where the gateway is, and how to log in to it.

use std::{env, fmt, str::Utf8Error, sync::Arc};

use http::{HeaderName, Uri};
use percent_encoding::percent_decode_str;

use super::{login::Login, password::Password};
use crate::{BoxError, Error};

/// Builds the proxy username and password for a lease.
type Grammar = dyn Fn(&Login<'_>) -> Result<(String, String), BoxError> + Send + Sync;

/// A gateway's address and account.
#[derive(Clone)]
#[must_use]
pub struct Gateway {
    pub(crate) address: Uri,
    pub(crate) account: String,
    pub(crate) password: Password,
    pub(crate) grammar: Option<Arc<Grammar>>,
    pub(crate) error_headers: Vec<HeaderName>,
}

impl Gateway {
    /// A gateway at `http://host:port`. The password is text or a [`Password`].
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`](crate::ErrorKind::Config) if the URL or the account cannot work.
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
    /// [`ErrorKind::Config`](crate::ErrorKind::Config) if the URL cannot work. The error does not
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
        let var = |name| match env::var(name) {
            Err(env::VarError::NotUnicode(_)) => Err(Error::config(format!("{name} is not UTF-8"))),
            value => Ok(value.ok().filter(|value| !value.is_empty())),
        };
        let missing = |name| Error::config(format!("{name} is not set"));
        let url = var("EGRESS_GATEWAY")?.ok_or_else(|| missing("EGRESS_GATEWAY"))?;
        let (address, login) =
            parse_url(&url).map_err(|error| Error::config(format!("EGRESS_GATEWAY: {error}")))?;
        let account = var("EGRESS_USERNAME")?
            .or_else(|| login.as_ref().map(|login| login.account.clone()))
            .ok_or_else(|| missing("EGRESS_USERNAME"))?;
        let password = match (var("EGRESS_PASSWORD")?, var("EGRESS_PASSWORD_FILE")?) {
            (Some(_), Some(_)) => {
                return Err(Error::config(
                    "set EGRESS_PASSWORD or EGRESS_PASSWORD_FILE, not both",
                ));
            }
            (Some(value), None) => value.into(),
            (None, Some(path)) => Password::file(path),
            (None, None) => login
                .and_then(|login| login.password)
                .ok_or_else(|| missing("EGRESS_PASSWORD"))?,
        };
        Self::from_parts(address, &account, password)
    }

    fn from_parts(address: Uri, account: &str, password: Password) -> Result<Self, Error> {
        let account = account.trim().to_owned();
        if account.is_empty() || account.contains(|c: char| c == ':' || c.is_control()) {
            return Err(Error::config(
                "the gateway account is empty, or holds a colon or a control character",
            ));
        }
        Ok(Self {
            address,
            account,
            password,
            grammar: None,
            error_headers: Vec::new(),
        })
    }

    /// Sets the function that builds the proxy username and password, for a gateway with another
    /// username format.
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
        self.grammar = Some(Arc::new(grammar));
        self
    }

    /// Adds a header with which this gateway marks its own errors on `http://` requests.
    ///
    /// Those of Bright Data, Oxylabs, Decodo, Webshare and Squid are known already.
    pub fn error_header(mut self, name: HeaderName) -> Self {
        self.error_headers.push(name);
        self
    }
}

impl fmt::Debug for Gateway {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gateway")
            .field("address", &self.address)
            .field("account", &self.account)
            .finish_non_exhaustive()
    }
}

/// The `account:password@` part of a URL, percent-decoded.
struct UrlLogin {
    account: String,
    password: Option<Password>,
}

/// No error quotes the text: any part of a malformed URL may be the password.
fn parse_url(url: &str) -> Result<(Uri, Option<UrlLogin>), Error> {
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

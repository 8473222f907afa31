//! Reads a gateway's URL and login, from text or from the environment.

use std::{env, str::Utf8Error};

use percent_encoding::percent_decode_str;

use super::{endpoints::Address, password::Password};
use crate::Error;

pub(super) fn var(name: &str) -> Result<Option<String>, Error> {
    match env::var(name) {
        Err(env::VarError::NotUnicode(_)) => Err(Error::config(format!("{name} is not UTF-8"))),
        value => Ok(value.ok().filter(|value| !value.is_empty())),
    }
}

pub(super) fn password_from_env() -> Result<Option<Password>, Error> {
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
    pub(super) account: String,
    pub(super) password: Option<Password>,
}

/// No error quotes the text: any part of a malformed URL may be the password.
pub(crate) fn parse_url(url: &str) -> Result<(Address, Option<UrlLogin>), Error> {
    let malformed = |why: &str| Error::config(format!("the gateway URL {why}"));
    let url = url.trim();
    let (scheme, rest) = match url.split_once("://") {
        Some((scheme, rest)) if scheme.eq_ignore_ascii_case("http") => ("http", rest),
        Some((scheme, rest)) if scheme.eq_ignore_ascii_case("https") => ("https", rest),
        Some((scheme, rest)) if scheme.eq_ignore_ascii_case("socks5h") => ("socks5h", rest),
        _ => {
            return Err(malformed(
                "must start with http:// or https://, or with socks5h://",
            ));
        }
    };
    // The last `@` ends the login, so a password with an unescaped `@`, `/` or `#` still works.
    let (login, authority) = match rest.rsplit_once('@') {
        Some((login, authority)) => (Some(login), authority),
        None => (None, rest),
    };
    let address = Address::parse(scheme, authority).map_err(malformed)?;
    let login = login
        .map(parse_login)
        .transpose()
        .map_err(|_| malformed("has a login that is not UTF-8"))?;
    Ok((address, login))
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

//! A gateway's addresses, and the one that a request is sent to.

use std::{fmt, ops::RangeInclusive};

use http::Uri;

const COUNTRY: &str = "{country}";

/// How a gateway is asked for a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Protocol {
    /// It tunnels `https://`, and forwards `http://`.
    Http,
    Socks5,
    /// There is no gateway.
    Direct {
        allow_private: bool,
    },
}

/// Where one request is sent.
#[cfg_attr(not(feature = "hyper"), allow(dead_code))]
pub(crate) struct Endpoint {
    pub(crate) protocol: Protocol,
    pub(crate) address: Uri,
    /// For a dial that races the first. An address can be an exit.
    pub(crate) rival_address: Uri,
    /// How many addresses the lease could have had.
    pub(crate) choices: u64,
}

/// One address as it was written. It can have a range of ports, and the country in its name.
#[derive(Clone, PartialEq)]
pub(crate) struct Address {
    scheme: &'static str,
    authority: String,
    host: String,
    ports: Option<RangeInclusive<u16>>,
}

impl Address {
    /// The error completes the sentence "the gateway URL…".
    pub(super) fn parse(scheme: &'static str, authority: &str) -> Result<Self, &'static str> {
        const MALFORMED: &str = "must end with host:port";
        let authority = authority.strip_suffix('/').unwrap_or(authority);
        let (host, ports) = match authority.rsplit_once(':') {
            Some((host, ports)) if ports.starts_with('{') => (host, Some(parse_range(ports)?)),
            Some((host, port)) if !port.ends_with(']') => {
                let port = parse_port(port).ok_or(MALFORMED)?;
                (host, Some(port..=port))
            }
            _ => (authority, None),
        };
        if host.replace(COUNTRY, "").contains(['{', '}']) {
            return Err("can have only `{country}` in its host, and a range as its port");
        }
        if scheme == "socks5h" && ports.is_none() {
            return Err(MALFORMED);
        }
        let address = Self {
            scheme,
            authority: authority.to_owned(),
            host: host.to_owned(),
            ports,
        };
        let example = address.uri("us", 0);
        let expected = host.replace(COUNTRY, "us");
        let is_valid = example.is_some_and(|uri| !host.is_empty() && uri.host() == Some(&expected));
        is_valid.then_some(address).ok_or(MALFORMED)
    }

    fn count(&self) -> u64 {
        self.ports.as_ref().map_or(1, |ports| ports.len() as u64)
    }

    fn has_country(&self) -> bool {
        self.host.contains(COUNTRY)
    }

    fn is_socks(&self) -> bool {
        self.scheme == "socks5h"
    }

    /// `index` is under its count.
    fn uri(&self, country: &str, index: u64) -> Option<Uri> {
        let mut authority = self.host.replace(COUNTRY, country);
        if let Some(ports) = &self.ports {
            authority = format!("{authority}:{}", u64::from(*ports.start()) + index);
        }
        let uri = Uri::builder().scheme(self.scheme).authority(authority);
        uri.path_and_query("/").build().ok()
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}/", self.scheme, self.authority)
    }
}

fn parse_port(text: &str) -> Option<u16> {
    let is_digits = text.bytes().all(|byte| byte.is_ascii_digit());
    text.parse().ok().filter(|port| is_digits && *port > 0)
}

fn parse_range(text: &str) -> Result<RangeInclusive<u16>, &'static str> {
    let inside = text.strip_prefix('{').and_then(|it| it.strip_suffix('}'));
    let ends = inside.and_then(|it| it.split_once(".."));
    let range = ends.and_then(|(first, last)| Some(parse_port(first)?..=parse_port(last)?));
    range.filter(|range| !range.is_empty()).ok_or(
        "has a bad range of ports: write the first and the last, from 1 to 65535, as in \
         {10001..10100}",
    )
}

/// How a gateway is reached.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Endpoints {
    /// All have the same protocol.
    Addresses(Vec<Address>),
    Direct,
}

impl Endpoints {
    pub(crate) fn one(address: Address) -> Self {
        Self::Addresses(vec![address])
    }

    pub(crate) fn add(&mut self, address: Address) -> Result<(), &'static str> {
        match self {
            Self::Direct => Err("a direct gateway can have no address"),
            Self::Addresses(all) if all.iter().any(|it| it.is_socks() != address.is_socks()) => {
                Err("a gateway's addresses must all be SOCKS5, or none of them")
            }
            Self::Addresses(all) => {
                all.push(address);
                Ok(())
            }
        }
    }

    /// Whether the gateway reads `http://` requests, and can answer them itself.
    pub(crate) fn forwards(&self) -> bool {
        self.all().first().is_some_and(|it| !it.is_socks())
    }

    /// The first address's host and port, as they were written.
    pub(crate) fn name(&self) -> &str {
        self.all().first().map_or("direct", |it| &it.authority)
    }

    pub(crate) fn has_host(&self, name: &str) -> bool {
        self.all()
            .iter()
            .any(|it| it.host.eq_ignore_ascii_case(name))
    }

    /// Whether an address says which country its exits are in.
    pub(super) fn name_country(&self) -> bool {
        self.all().iter().any(Address::has_country)
    }

    /// Chooses among the addresses for a country. Consecutive `turn`s get different ones.
    pub(super) fn pick(
        &self,
        country: Option<&str>,
        turn: u64,
        allow_private: bool,
    ) -> Result<Endpoint, String> {
        if *self == Self::Direct {
            let address = Uri::from_static("direct://direct/");
            return Ok(Endpoint {
                protocol: Protocol::Direct { allow_private },
                rival_address: address.clone(),
                address,
                choices: 1,
            });
        }
        let by_country = country.is_some() && self.name_country();
        let fitting = || {
            self.all()
                .iter()
                .filter(|it| it.has_country() == by_country)
        };
        let choices = fitting().map(Address::count).sum();
        let at = |turn: u64| {
            let mut index = turn.checked_rem(choices)?;
            for address in fitting() {
                if index < address.count() {
                    return address.uri(country.unwrap_or_default(), index);
                }
                index -= address.count();
            }
            None
        };
        let pair = at(turn).zip(at(turn.wrapping_add(choices / 2)));
        let (address, rival_address) =
            pair.ok_or("the gateway's address has `{country}`, and this lease names none")?;
        Ok(Endpoint {
            protocol: if self.forwards() {
                Protocol::Http
            } else {
                Protocol::Socks5
            },
            address,
            rival_address,
            choices,
        })
    }

    fn all(&self) -> &[Address] {
        match self {
            Self::Addresses(all) => all,
            Self::Direct => &[],
        }
    }
}

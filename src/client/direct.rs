//! Connects to a site from this machine.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use http::Uri;
use tokio::net::lookup_host;
use tower_service::Service;

use super::connect::reach;
use crate::{BoxError, Error, ErrorKind, Party, Scope, Verdict, util::host::default_port};

/// Resolves the name once, and dials the very addresses that were checked.
pub(super) async fn connect<C>(
    connector: &mut C,
    target: &Uri,
    allow_private: bool,
) -> Result<C::Response, Error>
where
    C: Service<Uri, Error: Into<BoxError>>,
{
    let host = target.host().unwrap_or_default().trim_matches(['[', ']']);
    let port = target.port_u16().unwrap_or_else(|| default_port(target));
    let found = lookup_host((host, port)).await.map_err(unreachable)?;
    let addresses: Vec<_> = found.collect();
    if let Some(private) = addresses
        .iter()
        .find(|it| !allow_private && is_private(it.ip()))
    {
        let why = format!(
            "{host} is at {}, which is not a public address: set `allow_private` to fetch it",
            private.ip()
        );
        return Err(Error::local(ErrorKind::Terminal, why));
    }
    let mut failure = unreachable("its name has no address");
    for address in addresses {
        let uri = format!("http://{address}/").parse().map_err(unreachable)?;
        match reach(connector, uri).await {
            Ok(io) => return Ok(io),
            Err(cause) => failure = unreachable(cause),
        }
    }
    Err(failure)
}

pub(super) fn unreachable(cause: impl Into<BoxError>) -> Error {
    let error = Error::new(cause);
    if error.verdict().party == Party::Local {
        return error;
    }
    let why = format!("cannot connect to the site: {}", error.verdict().rule);
    error.rejudged(Verdict {
        sent: false,
        ..Verdict::transport(why).with_scope(Scope::Exit)
    })
}

fn is_private(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => is_private_v4(address),
        IpAddr::V6(address) => {
            embedded_v4(address).map_or_else(|| !is_global_v6(address), is_private_v4)
        }
    }
}

fn is_private_v4(address: Ipv4Addr) -> bool {
    // "This network", carriers' NAT, protocol assignments, benchmarks, multicast and reserved.
    let is_special = matches!(
        address.octets(),
        [0 | 224..=255, ..] | [100, 64..=127, ..] | [192, 0, 0, _] | [198, 18..=19, ..]
    );
    is_special || address.is_loopback() || address.is_private() || address.is_link_local()
}

/// The IPv4 address that a mapped, NAT64 or 6to4 address leads to.
fn embedded_v4(address: Ipv6Addr) -> Option<Ipv4Addr> {
    match address.segments() {
        [0, 0, 0, 0, 0, 0xffff, high, low]
        | [0x64, 0xff9b, 0, 0, 0, 0, high, low]
        | [0x2002, high, low, ..] => {
            Some(Ipv4Addr::from_bits(u32::from(high) << 16 | u32::from(low)))
        }
        _ => None,
    }
}

fn is_global_v6(address: Ipv6Addr) -> bool {
    matches!(address.segments(), [0x2000..0x4000, ..])
}

#[cfg(test)]
mod tests {
    use super::is_private;

    #[test]
    fn only_public_addresses_pass() {
        let private = "127.0.0.2 10.1.2.3 172.16.0.1 192.168.1.1 169.254.0.1 100.64.0.1 0.0.0.0 \
            224.0.0.1 ::1 :: fe80::1 fd00::1 ::ffff:127.0.0.1 64:ff9b::a00:1 2002:7f00:1::";
        for address in private.split_whitespace() {
            assert!(is_private(address.parse().unwrap()), "{address}");
        }
        for address in [
            "203.0.113.7",
            "172.32.0.1",
            "2001:db8::1",
            "::ffff:203.0.113.7",
        ] {
            assert!(!is_private(address.parse().unwrap()), "{address}");
        }
    }
}

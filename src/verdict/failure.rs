//! Judges an error from an inner service.

use std::{error::Error as StdError, io};

use http::{HeaderMap, StatusCode};

use super::{
    class::{Class, Party, Scope},
    judgement::{Defect, Disposition, Verdict},
};
use crate::util::url::redact_urls;

type Cause = dyn StdError + 'static;

/// How many causes are looked at, in case an error's sources form a loop.
const MAX_CAUSES: usize = 32;

/// hyper-util's message for a failure to open a connection.
const NOT_CONNECTED: &str = "client error (Connect)";

/// The messages of rustls and OpenSSL for a rejected certificate.
const BAD_CERTIFICATE: [&str; 2] = ["invalid peer certificate", "certificate verify failed"];

/// Their messages for a handshake that the peer refuses, or answers with something that is not TLS.
const REFUSED_HANDSHAKE: [&str; 6] = [
    "received fatal alert",
    "peer is incompatible",
    "received corrupt message of type InvalidContentType",
    "tlsv1 alert",
    "alert handshake failure",
    "wrong version number",
];

/// tokio-rustls's message for a connection that was closed during its handshake.
const HANDSHAKE_EOF: &str = "tls handshake eof";
const HANDSHAKE_EOF_CAUSES: &str = "the exit has dropped the connection or, if every exit does, \
    the site may offer only old ciphers such as CBC, which rustls lacks; use a client with OpenSSL";

/// The error and all of its causes, outermost first.
pub(crate) fn chain(error: &Cause) -> impl Iterator<Item = &Cause> {
    // `io::Error::source` skips the error that it wraps.
    let causes = std::iter::successors(Some(error), |&error| {
        match error
            .downcast_ref::<io::Error>()
            .and_then(io::Error::get_ref)
        {
            Some(wrapped) => Some(wrapped as &Cause),
            None => error.source(),
        }
    });
    causes.take(MAX_CAUSES)
}

/// The innermost cause's message, with any URL in it redacted.
pub(crate) fn root_cause(error: &Cause) -> String {
    redact_urls(chain(error).last().unwrap_or(error).to_string())
}

/// An error with no recognised cause is a transport failure, and the request may have been sent.
pub(crate) fn judge(error: &Cause) -> Verdict {
    let mut verdict = Verdict::transport(root_cause(error));
    let mut connected = false;
    for cause in chain(error) {
        // These come from types that are private, or that belong to a TLS crate of the user's
        // choice, so they can only be recognised by their text.
        let text = redact_urls(cause.to_string());
        if BAD_CERTIFICATE.iter().any(|words| text.contains(words)) {
            return Verdict {
                sent: false,
                defect: Some(Defect::BadCertificate),
                ..Verdict::new(Class::Terminal, Party::Site, text)
            };
        }
        // hyper-util's tunnel has the first wording. Some versions of reqwest 0.12 have the second.
        if text.ends_with("proxy authorization required")
            || text.ends_with("proxy authentication required")
        {
            let status = StatusCode::PROXY_AUTHENTICATION_REQUIRED;
            return Verdict::of_gateway(status, &HeaderMap::new(), false);
        }
        if let Some(what) = text.strip_prefix("tunnel error: ")
            && !chain(cause).any(is_out_of_sockets)
        {
            return judge_tunnel(what, &verdict.rule);
        }
        if text.starts_with("client error (User") || text.starts_with("invalid URL") {
            let why = match text.contains("UnsupportedVersion") {
                true => "it asks for HTTP/2 or later, which the connection does not speak",
                false => &text,
            };
            return Verdict::new(Class::Terminal, Party::Local, format!("bad request: {why}"));
        }
        // The system can return a dial's errors later too, as when the network changes.
        if is_from_connection(cause) || text == "client error (SendRequest)" {
            connected = true;
        }
        if !connected && REFUSED_HANDSHAKE.iter().any(|words| text.contains(words)) {
            return Verdict {
                rule: format!("the TLS handshake failed: {}", verdict.rule).into(),
                sent: verdict.sent,
                ..Verdict::unreadable("")
            };
        }
        if !connected && text == HANDSHAKE_EOF {
            verdict.rule = format!("{HANDSHAKE_EOF}: {HANDSHAKE_EOF_CAUSES}").into();
        }
        if !connected && is_out_of_sockets(cause) {
            return Verdict::new(Class::Transient, Party::Local, text);
        }
        if is_http1_required(cause) {
            let why = "the site requires HTTP/1.1, but the client negotiates HTTP/2: offer only \
                `http/1.1` in its ALPN protocols";
            return Verdict {
                sent: false,
                ..Verdict::new(Class::Terminal, Party::Site, why)
            };
        }
        if is_callers_fault(cause) {
            let refused = Verdict::new(Class::Terminal, Party::Local, verdict.rule);
            return Verdict {
                sent: true,
                ..refused
            };
        }
        let dialing = text == NOT_CONNECTED || (!connected && is_refused(cause));
        if is_unprocessed_stream(cause) {
            verdict.disposition = Disposition::Unprocessed;
        }
        if dialing || verdict.disposition == Disposition::Unprocessed {
            verdict.sent = false;
        }
    }
    if verdict.sent && chain(error).any(is_broken_connection) {
        verdict.scope = Scope::Connection;
    }
    if verdict.sent
        && let Some(unreadable) = chain(error).find_map(judge_unreadable_head)
    {
        return unreadable;
    }
    verdict
}

/// Judges a failure of hyper-util's CONNECT tunnel, which reqwest uses.
fn judge_tunnel(what: &str, root_cause: &str) -> Verdict {
    match what {
        "failed to create underlying connection"
        | "io error establishing tunnel"
        | "unexpected end of file" => {
            Verdict::unreachable(format!("cannot connect to the gateway: {root_cause}"))
        }
        _ => Verdict::no_tunnel(format!("the gateway opened no tunnel: {what}")),
    }
}

/// Whether no TCP connection could be made. Behind a gateway, the only one is to the gateway.
pub(crate) fn is_failed_dial(error: &Cause) -> bool {
    let is_dial = |cause: &Cause| {
        let text = cause.to_string();
        text.starts_with("tcp connect error") || text.starts_with("dns error") || is_refused(cause)
    };
    chain(error).any(is_dial)
}

/// Whether a body arrived, and could not be decoded. A failure to carry it is hyper's error, or
/// has a kind of its own.
pub(crate) fn is_undecodable(error: &Cause) -> bool {
    use io::ErrorKind::{InvalidData, InvalidInput};

    let mut causes = chain(error).filter_map(|cause| cause.downcast_ref::<io::Error>());
    let Some(invalid) = causes.find(|cause| matches!(cause.kind(), InvalidData | InvalidInput))
    else {
        return false;
    };
    // hyper has these kinds for a damaged TLS record too, and for bad chunks.
    !chain(error).any(is_from_connection) || invalid.to_string().contains("chunk")
}

/// Whether the peer closed a TLS connection without a close_notify, as rustls reports it.
pub(crate) fn lacks_close_notify(error: &Cause) -> bool {
    let mut causes = chain(error).filter_map(|cause| cause.downcast_ref::<io::Error>());
    causes.any(|cause| {
        cause.kind() == io::ErrorKind::UnexpectedEof && cause.to_string().contains("close_notify")
    })
}

#[cfg(feature = "hyper")]
fn judge_unreadable_head(cause: &Cause) -> Option<Verdict> {
    if let Some(error) = cause.downcast_ref::<hyper::Error>() {
        return error
            .is_parse()
            .then(|| Verdict::unreadable(&error.to_string()));
    }
    // h2 does not say which rule the reply broke.
    let error = cause.downcast_ref::<h2::Error>()?;
    if !error.is_library() || error.reason() == Some(h2::Reason::NO_ERROR) {
        return None;
    }
    let why = format!("its HTTP/2 head is too large or malformed ({error})");
    let mut verdict = Verdict::unreadable(&why);
    if error.is_go_away() {
        verdict.defect = Some(Defect::UnreadableConnection);
    }
    Some(verdict)
}

#[cfg(not(feature = "hyper"))]
fn judge_unreadable_head(_: &Cause) -> Option<Verdict> {
    None
}

/// Whether the other end closed or reset a connection that had been open.
fn is_broken_connection(cause: &Cause) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, UnexpectedEof};

    #[cfg(feature = "hyper")]
    if let Some(error) = cause.downcast_ref::<hyper::Error>() {
        return error.is_incomplete_message() || error.is_canceled() || error.is_closed();
    }
    #[cfg(feature = "hyper")]
    if let Some(error) = cause.downcast_ref::<h2::Error>() {
        return error.is_remote() || error.is_io();
    }
    let kind = cause.downcast_ref::<io::Error>().map(io::Error::kind);
    matches!(
        kind,
        Some(BrokenPipe | ConnectionAborted | ConnectionReset | UnexpectedEof)
    )
}

pub(crate) fn is_out_of_sockets(cause: &Cause) -> bool {
    const ENFILE: i32 = 23;
    const EMFILE: i32 = 24;
    cause.downcast_ref::<io::Error>().is_some_and(|error| {
        error.kind() == io::ErrorKind::AddrNotAvailable
            || (cfg!(unix) && matches!(error.raw_os_error(), Some(ENFILE | EMFILE)))
    })
}

/// Whether hyper attributes the error to the request, as when its body fails.
fn is_callers_fault(_cause: &Cause) -> bool {
    #[cfg(feature = "hyper")]
    if let Some(error) = _cause.downcast_ref::<hyper::Error>() {
        // hyper also reports the loss of its own connection task as a user error.
        return error.is_user() && !error.to_string().contains("dispatch task");
    }
    false
}

fn is_from_connection(_cause: &Cause) -> bool {
    #[cfg(feature = "hyper")]
    if _cause.is::<hyper::Error>() {
        return true;
    }
    false
}

fn is_refused(cause: &Cause) -> bool {
    cause
        .downcast_ref::<io::Error>()
        .is_some_and(|e| e.kind() == io::ErrorKind::ConnectionRefused)
}

fn is_unprocessed_stream(_cause: &Cause) -> bool {
    #[cfg(feature = "hyper")]
    if let Some(error) = _cause.downcast_ref::<h2::Error>() {
        // h2 returns the peer's GOAWAY to the streams above its last id. After a GOAWAY with an
        // error code it may return it to the others too.
        let above_last = error.is_go_away() && error.reason() == Some(h2::Reason::NO_ERROR);
        let refused = error.is_reset() && error.reason() == Some(h2::Reason::REFUSED_STREAM);
        return error.is_remote() && (above_last || refused);
    }
    false
}

/// Whether the site has refused a stream, or its whole connection, for being HTTP/2.
pub(crate) fn is_http1_required(_cause: &Cause) -> bool {
    #[cfg(feature = "hyper")]
    if let Some(error) = _cause.downcast_ref::<h2::Error>() {
        return error.is_remote() && error.reason() == Some(h2::Reason::HTTP_1_1_REQUIRED);
    }
    false
}

//! A letter, and its stored form, version 1. The [module docs](super) describe that.

use std::{
    fmt,
    hash::Hasher,
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use bytes::Bytes;
use http::{HeaderName, HeaderValue, Request, Uri, header, request::Parts};
use serde::{Deserialize, Serialize};
use siphasher::sip128::{Hasher128, SipHasher24};

use crate::{
    Error, ErrorKind, Lease, Priority, Repeatable, Rules,
    attempt::marks::Omitted,
    classify::StoredRules,
    util::{secret::is_credential, stored_bytes::StoredBytes, time::FOREVER},
};

/// The kinds of failure that may be temporary.
pub(super) const PARKED: [ErrorKind; 7] = [
    ErrorKind::Terminal,
    ErrorKind::Exhausted,
    ErrorKind::RouteUnavailable,
    ErrorKind::Overloaded,
    ErrorKind::Gateway,
    ErrorKind::Transport,
    ErrorKind::Shutdown,
];

/// A parked request, taken for replay.
///
/// While this value lives, no other replay takes the letter. If it is dropped without
/// [`DeadLetterQueue::ack`](super::DeadLetterQueue::ack), the letter stays in the queue.
pub struct Letter {
    pub(super) record: Record,
    request: Request<Bytes>,
    _claim: Box<dyn Send + Sync>,
}

impl Letter {
    pub(super) fn new(record: Record, claim: impl Send + Sync + 'static) -> Result<Self, String> {
        Ok(Self {
            request: record.request()?.map(Bytes::from),
            record,
            _claim: Box::new(claim),
        })
    }

    /// Returns the request, with its lease and rules. If it fails again, it is parked as this same
    /// letter.
    ///
    /// Add the [`omitted_headers`](Self::omitted_headers) to it, and its validator if it had one.
    /// Without them it fails with [`ErrorKind::Config`], and the letter stays.
    ///
    /// `B` can be `Full<Bytes>`. For another body, take `Bytes` and use [`Request::map`].
    pub fn request<B: From<Bytes>>(&self) -> Request<B> {
        let mut request = self.request.clone().map(B::from);
        if let Some(omitted) = request.extensions_mut().get_mut::<Omitted>() {
            omitted.were_supplied = Arc::default();
        }
        request
    }

    /// Returns the names of the credentials that the request had, and that were not stored.
    pub fn omitted_headers(&self) -> &[String] {
        self.record.omitted()
    }

    /// Returns the request's URL.
    pub fn uri(&self) -> &Uri {
        self.request.uri()
    }

    /// Returns the letter's key: a hash of its request, with its lease and rules.
    pub fn key(&self) -> &str {
        &self.record.key
    }

    /// Returns the kind of the error that last parked it, or `None` if this release does not park
    /// that kind.
    pub fn kind(&self) -> Option<ErrorKind> {
        PARKED
            .into_iter()
            .find(|kind| kind.as_str() == self.record.kind)
    }

    /// Returns the message of the error that last parked it.
    pub fn error(&self) -> &str {
        &self.record.error
    }

    /// Returns how many attempts were made before it was last parked.
    pub fn attempts(&self) -> u32 {
        self.record.attempts
    }

    /// Returns how many times it has been parked.
    pub fn count(&self) -> u32 {
        self.record.count
    }

    /// Returns when it is due for replay.
    pub fn due(&self) -> SystemTime {
        self.record.due
    }

    /// Returns whether the request is unsafe to repeat, and the site may have acted on it.
    pub fn may_have_been_applied(&self) -> bool {
        self.record.applied
    }
}

impl fmt::Debug for Letter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Letter")
            .field("key", &self.key())
            .field("kind", &self.record.kind)
            .field("count", &self.count())
            .finish_non_exhaustive()
    }
}

/// The format version that is written, and the only one that is read.
const VERSION: u32 = 1;

/// One line of a dead-letter file.
pub(crate) enum StoredLine {
    Letter(Box<Record>),
    Ack { key: String, count: u32 },
}

/// A parked request, with why and when it was parked.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Record {
    v: u32,
    pub(super) key: String,
    #[serde(flatten)]
    request: StoredRequest,
    /// It is no part of the key: the same request is one letter, however urgent.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    priority: Option<i32>,
    pub(super) kind: String,
    pub(super) error: String,
    pub(super) attempts: u32,
    pub(super) applied: bool,
    pub(super) count: u32,
    #[serde(with = "time")]
    pub(super) parked: SystemTime,
    #[serde(with = "time")]
    pub(super) due: SystemTime,
}

/// The request. The key is a hash of this, and of the values of the omitted headers.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct StoredRequest {
    method: String,
    url: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    headers: Vec<(String, StoredBytes)>,
    /// The names of the headers that are not stored.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    omitted: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    body: Option<StoredBytes>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    lease: Option<StoredLease>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    rules: Option<StoredRules>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    repeatable: bool,
}

/// With neither `inherits_kind` nor `inherits_place`, it takes nothing from the default lease.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct StoredLease {
    #[serde(skip_serializing_if = "Option::is_none")]
    session: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pool: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    max_uses: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    ttl: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    country: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    region: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    city: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    asn: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    strict: Option<bool>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    inherits_kind: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    inherits_place: bool,
}

#[derive(Serialize, Deserialize)]
struct Ack {
    v: u32,
    ack: String,
    count: u32,
}

/// Marks a replayed request, so that it is parked again as the letter that it came from.
#[derive(Clone)]
pub(super) struct Replayed {
    key: String,
    /// The request had a validator, which its replay must supply.
    pub(super) lacks_validator: bool,
}

impl StoredLine {
    /// Only a letter that can be made into a request is accepted. No error quotes the line.
    pub(crate) fn parse(bytes: &[u8]) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct CommonFields {
            v: u32,
            ack: Option<String>,
            count: u32,
        }
        let unreadable =
            |error: serde_json::Error| format!("it is not a letter (at column {})", error.column());
        let head: CommonFields = serde_json::from_slice(bytes).map_err(unreadable)?;
        if head.v != VERSION {
            return Err(format!(
                "it has format version {}, and this release reads {VERSION}",
                head.v
            ));
        }
        if let Some(key) = head.ack {
            return Ok(Self::Ack {
                key,
                count: head.count,
            });
        }
        let record: Record = serde_json::from_slice(bytes).map_err(unreadable)?;
        record.request()?;
        Ok(Self::Letter(Box::new(record)))
    }

    pub(crate) fn to_json(&self) -> Result<String, String> {
        match self {
            Self::Letter(record) => record.to_json(),
            Self::Ack { key, count } => json(&Ack {
                v: VERSION,
                ack: key.clone(),
                count: *count,
            }),
        }
    }
}

fn json(value: &impl Serialize) -> Result<String, String> {
    serde_json::to_string(value).map_err(|error| error.to_string())
}

impl Record {
    pub(super) fn new(
        (head, body): (&Parts, &[u8]),
        error: &Error,
        wait: Duration,
        keep_sensitive: bool,
    ) -> Result<Self, String> {
        let all = head.headers.iter();
        let all = all.filter(|(name, _)| *name != header::PROXY_AUTHORIZATION);
        let mut all: Vec<(&HeaderName, &HeaderValue)> = all.collect();
        all.sort_by_key(|(name, _)| name.as_str());
        let (secrets, kept): (Vec<_>, Vec<_>) = all
            .into_iter()
            .partition(|(name, value)| !keep_sensitive && is_credential(name, value));

        // A replay can have got a header from its host's settings, below this layer.
        let earlier = head.extensions.get::<Omitted>().into_iter();
        let earlier = earlier.flat_map(|it| &*it.names);
        let earlier = earlier.filter(|name| !head.headers.contains_key(*name));
        let omitted = secrets.iter().map(|(name, _)| *name).chain(earlier);
        let mut omitted: Vec<_> = omitted.map(HeaderName::to_string).collect();
        omitted.dedup();

        let store = |(name, value): (&HeaderName, &HeaderValue)| {
            (name.to_string(), value.as_bytes().into())
        };
        let request = StoredRequest {
            method: head.method.to_string(),
            url: head.uri.to_string(),
            headers: kept.into_iter().map(store).collect(),
            omitted,
            body: (!body.is_empty()).then(|| body.into()),
            lease: head.extensions.get::<Lease>().map(StoredLease::from),
            rules: head.extensions.get::<Rules>().map(StoredRules::from),
            repeatable: head.extensions.get::<Repeatable>().is_some(),
        };
        let key = match head.extensions.get::<Replayed>() {
            Some(replayed) => replayed.key.clone(),
            None => {
                let mut hasher = SipHasher24::new();
                hasher.write(json(&request)?.as_bytes());
                for (_, value) in secrets {
                    hasher.write(value.as_bytes());
                    hasher.write(b"\n");
                }
                format!("{:032x}", hasher.finish128().as_u128())
            }
        };
        let parked = SystemTime::now();
        Ok(Self {
            v: VERSION,
            key,
            request,
            priority: head.extensions.get().map(|Priority(priority)| *priority),
            kind: error.kind().to_string(),
            error: error.to_string(),
            attempts: error.attempts().len() as u32,
            applied: false,
            count: 1,
            parked,
            due: parked + wait.min(FOREVER),
        })
    }

    pub(super) fn omitted(&self) -> &[String] {
        &self.request.omitted
    }

    pub(super) fn to_json(&self) -> Result<String, String> {
        json(self)
    }

    pub(super) fn request(&self) -> Result<Request<Vec<u8>>, String> {
        let StoredRequest {
            method,
            url,
            headers,
            omitted,
            body,
            lease,
            rules,
            repeatable,
        } = &self.request;
        let mut request = Request::builder()
            .method(&**method)
            .uri(url)
            .extension(Replayed {
                key: self.key.clone(),
                lacks_validator: rules.as_ref().is_some_and(StoredRules::lacks_validator),
            });
        if !omitted.is_empty() {
            let names: Result<_, _> = omitted.iter().map(HeaderName::try_from).collect();
            request = request.extension(Omitted {
                names: names.map_err(|_| "it has a bad name in `omitted`")?,
                were_supplied: Arc::default(),
            });
        }
        if let Some(rules) = rules {
            request = request.extension(Rules::try_from(rules)?);
        }
        for (name, value) in headers {
            request = request.header(name, value.decode()?);
        }
        if let Some(lease) = lease {
            request = request.extension(Lease::from(lease));
        }
        if let Some(priority) = self.priority {
            request = request.extension(Priority(priority));
        }
        if *repeatable {
            request = request.extension(Repeatable);
        }
        let body = body.as_ref().map(StoredBytes::decode).transpose()?;
        request
            .body(body.unwrap_or_default())
            .map_err(|error| format!("its request is unusable: {error}"))
    }
}

impl From<&Lease> for StoredLease {
    fn from(lease: &Lease) -> Self {
        // Round up, so that a ttl under a second does not become zero.
        let whole_seconds = |ttl: Duration| {
            if ttl.subsec_nanos() == 0 {
                ttl.as_secs()
            } else {
                ttl.as_secs().saturating_add(1)
            }
        };
        let explicit = lease.explicit();
        Self {
            session: lease.get_session().map(str::to_owned),
            pool: lease.get_pool().map(str::to_owned),
            max_uses: explicit.max_uses,
            ttl: explicit.ttl.map(whole_seconds),
            country: lease.get_country().map(str::to_owned),
            region: lease.get_region().map(str::to_owned),
            city: lease.get_city().map(str::to_owned),
            asn: lease.get_asn(),
            strict: explicit.strict,
            inherits_kind: !lease.names_a_kind(),
            inherits_place: !explicit.anywhere,
        }
    }
}

impl From<&StoredLease> for Lease {
    fn from(stored: &StoredLease) -> Self {
        let mut lease = match &stored.session {
            Some(session) => Self::sticky(session),
            None if stored.inherits_kind => Self::default(),
            None => Self::rotating(),
        };
        if !stored.inherits_place {
            lease = lease.anywhere();
        }
        if let Some(pool) = &stored.pool {
            lease = lease.pool(pool);
        }
        if let Some(count) = stored.max_uses {
            lease = lease.max_uses(count);
        }
        if let Some(ttl) = stored.ttl {
            lease = lease.ttl(Duration::from_secs(ttl));
        }
        if let Some(country) = &stored.country {
            lease = lease.country(country);
        }
        if let Some(region) = &stored.region {
            lease = lease.region(region);
        }
        if let Some(city) = &stored.city {
            lease = lease.city(city);
        }
        if let Some(asn) = stored.asn {
            lease = lease.asn(asn);
        }
        if let Some(strict) = stored.strict {
            lease = lease.strict(strict);
        }
        lease
    }
}

/// RFC 3339 in UTC, to the millisecond.
mod time {
    use serde::{Deserialize, Deserializer, Serializer, de::Error};

    use super::{SystemTime, UNIX_EPOCH};

    pub(super) fn serialize<S: Serializer>(
        time: &SystemTime,
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&humantime::format_rfc3339_millis(UNIX_EPOCH.max(*time)))
    }

    pub(super) fn deserialize<'de, D: Deserializer<'de>>(
        deserializer: D,
    ) -> Result<SystemTime, D::Error> {
        humantime::parse_rfc3339_weak(&String::deserialize(deserializer)?).map_err(D::Error::custom)
    }
}

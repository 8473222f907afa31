//! A job, from a line of the file or from a dead letter.

use std::collections::BTreeMap;

use bytes::Bytes;
use http::{Request, Uri};
use serde::{Deserialize, Serialize};
use siphasher::sip::SipHasher13;
use tower_egress::{BoxError, Lease, Priority, dead_letter::Letter};
use url::Url;

pub struct Job {
    pub url: String,
    /// A hash of its line. With it, `--resume` can distinguish jobs with the same URL.
    pub id: Option<String>,
    /// Its file and line, or its letter's key, for error messages.
    pub source: String,
    /// The request, or what is wrong with the job's line.
    pub request: Result<Request<Bytes>, String>,
    pub letter: Option<Letter>,
}

/// A line of the job file that is neither blank nor a comment.
#[derive(Deserialize, Serialize)]
pub struct Line {
    pub source: String,
    pub text: String,
    pub is_malformed: bool,
}

impl Job {
    /// An invalid line fails only its own job.
    pub fn from_line(line: &Line) -> Self {
        let request = if line.is_malformed {
            Err("the line is not UTF-8".into())
        } else {
            parse(&line.text)
        };
        let json = serde_json::from_str::<serde_json::Value>(&line.text).unwrap_or_default();
        let id = SipHasher13::new().hash(line.text.as_bytes());
        Self {
            url: json["url"].as_str().unwrap_or(&line.text).to_owned(),
            id: Some(format!("{id:016x}")),
            source: line.source.clone(),
            request: request.map_err(|why| why.to_string()),
            letter: None,
        }
    }

    /// Whether sending it twice could do something twice.
    pub fn is_unsafe_to_repeat(&self) -> bool {
        self.request.as_ref().is_ok_and(|request| {
            !request.method().is_idempotent() && !request.headers().contains_key("idempotency-key")
        })
    }

    pub fn from_letter(letter: Letter) -> Self {
        Self {
            url: letter.uri().to_string(),
            id: None,
            source: format!("letter {}", letter.key()),
            request: Ok(letter.request()),
            letter: Some(letter),
        }
    }
}

/// A misspelt field is an error: ignoring `contry` would fetch the page from anywhere.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Fields {
    url: String,
    country: Option<String>,
    city: Option<String>,
    session: Option<String>,
    pool: Option<String>,
    method: Option<String>,
    #[serde(default)]
    headers: BTreeMap<String, String>,
    body: Option<String>,
    priority: Option<i32>,
}

fn parse(line: &str) -> Result<Request<Bytes>, BoxError> {
    let job = if line.starts_with('{') {
        // serde_json sees one line at a time, so its line number would mislead.
        serde_json::from_str(line).map_err(|error| error.to_string().replace(" line 1", ""))?
    } else {
        Fields {
            url: line.to_owned(),
            ..Fields::default()
        }
    };
    if job.session.is_some() && job.pool.is_some() {
        return Err("a job can have a `session` or a `pool`, not both".into());
    }
    let lease = lease(&job);
    let method = job.method.as_deref().unwrap_or("GET").trim().to_uppercase();
    let url = parse_url(&job.url)?;
    let mut request = Request::builder().method(method.as_str()).uri(url);
    for (name, value) in &job.headers {
        request = request.header(name.trim(), value.trim());
    }
    if let Some(priority) = job.priority {
        request = request.extension(Priority(priority));
    }
    let body = job.body.unwrap_or_default().into();
    Ok(request.extension(lease).body(body)?)
}

/// Takes a URL as an address bar shows it, with spaces and letters of any script.
fn parse_url(text: &str) -> Result<Uri, BoxError> {
    const EXPECTED: &str = "expected a URL that starts with http:// or https://, or a JSON object";

    // A fragment is never sent. With a space before it, it is a comment.
    let text = text.split('#').next().unwrap_or_default().trim();
    // `Url` would drop a tab, and so join a second column to the path.
    if text.contains(char::is_control) {
        return Err(format!("{EXPECTED}, but found a tab or control character").into());
    }
    match Url::parse(text) {
        Ok(url) if matches!(url.scheme(), "http" | "https") => Ok(url.as_str().parse()?),
        Ok(_) | Err(url::ParseError::RelativeUrlWithoutBase) => Err(EXPECTED.into()),
        Err(why) => Err(format!("bad URL: {why}").into()),
    }
}

/// The job's lease. The config's supplies what it does not name.
fn lease(job: &Fields) -> Lease {
    let mut lease = Lease::default();
    if let Some(session) = &job.session {
        lease = lease.session(session);
    }
    if let Some(pool) = &job.pool {
        lease = lease.pool(pool);
    }
    if let Some(country) = &job.country {
        lease = lease.country(country.trim());
    }
    if let Some(city) = &job.city {
        lease = lease.city(city);
    }
    lease
}

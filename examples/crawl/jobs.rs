//! Where jobs come from: a file, or the dead letters.

use std::{fs, path::Path};

use bytes::Bytes;
use futures_util::{Stream, stream};
use http::{Request, Uri};
use serde::Deserialize;
use tower_egress::{BoxError, DeadLetterQueue, Lease, dead_letter::Letter};

pub struct Job {
    pub url: String,
    /// Its file and line, or its letter's key, for error messages.
    pub source: String,
    /// The request, or what is wrong with the job's line.
    pub request: Result<Request<Bytes>, String>,
    pub letter: Option<Letter>,
}

/// A misspelt field is an error: ignoring `contry` would fetch the page from anywhere.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Fields {
    url: String,
    country: Option<String>,
    city: Option<String>,
    session: Option<String>,
    method: Option<String>,
    body: Option<String>,
}

/// Blank lines and `#` comments are skipped. An invalid line fails only its own job.
pub fn read(path: &Path, default: &Lease) -> Result<Vec<Job>, BoxError> {
    let bytes = fs::read(path)?;
    // A UTF-16 byte order mark, or the zero byte of an ASCII character in UTF-16.
    if matches!(
        bytes[..],
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [0, ..] | [_, 0, ..]
    ) {
        return Err("the file is UTF-16; save it as UTF-8".into());
    }
    let line_end = if bytes.contains(&b'\n') { b'\n' } else { b'\r' };
    let mut jobs = Vec::new();
    for (line, number) in bytes.split(|byte| *byte == line_end).zip(1..) {
        let text = String::from_utf8_lossy(line);
        let text = text.trim_start_matches('\u{feff}').trim();
        if text.is_empty() || text.starts_with('#') {
            continue;
        }
        let request = match str::from_utf8(line) {
            Ok(_) => parse(text, default),
            Err(_) => Err("the line is not UTF-8".into()),
        };
        let json = serde_json::from_str::<serde_json::Value>(text).unwrap_or_default();
        jobs.push(Job {
            url: json["url"].as_str().unwrap_or(text).to_owned(),
            source: format!("{}, line {number}", path.display()),
            request: request.map_err(|why| why.to_string()),
            letter: None,
        });
    }
    Ok(jobs)
}

fn parse(line: &str, default: &Lease) -> Result<Request<Bytes>, BoxError> {
    let job = if line.starts_with('{') {
        // serde_json sees one line at a time, so its line number would mislead.
        serde_json::from_str(line).map_err(|error| error.to_string().replace(" line 1", ""))?
    } else {
        Fields {
            url: line.to_owned(),
            ..Fields::default()
        }
    };
    let lease = lease(&job, default);
    let method = job.method.as_deref().unwrap_or("GET").trim().to_uppercase();
    let url = job.url.trim().parse::<Uri>().ok();
    let url = url.filter(|url| matches!(url.scheme_str(), Some("http" | "https"))).ok_or(
        "expected a URL that starts with http:// or https:// and has no spaces, or a JSON object",
    )?;
    Ok(Request::builder()
        .method(method.as_str())
        .uri(url)
        .extension(lease)
        .body(job.body.unwrap_or_default().into())?)
}

/// The job's lease. The config's supplies the session or the place, if the job names none.
fn lease(job: &Fields, default: &Lease) -> Lease {
    let mut lease = default.clone();
    if job.country.is_some() {
        // The default's city or network would be in another country.
        lease = lease.anywhere();
    }
    if let Some(session) = &job.session {
        lease = lease.session(session);
    }
    if let Some(country) = &job.country {
        lease = lease.country(country.trim());
    }
    if let Some(city) = &job.city {
        lease = lease.city(city);
    }
    lease
}

pub fn replay(queue: &DeadLetterQueue) -> impl Stream<Item = Result<Job, BoxError>> + use<> {
    stream::try_unfold(queue.replay(), async |mut replay| {
        let job = |letter: Letter| Job {
            url: letter.uri().to_string(),
            source: format!("letter {}", letter.key()),
            request: Ok(letter.request()),
            letter: Some(letter),
        };
        Ok(replay.next().await?.map(|letter| (job(letter), replay)))
    })
}

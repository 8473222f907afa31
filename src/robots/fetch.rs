//! Fetches one origin's robots.txt, and decides what the answer means.

use std::{
    future::poll_fn,
    pin::{Pin, pin},
};

use bytes::BufMut;
use http::{
    Request, Response, StatusCode, Uri,
    header::{LOCATION, USER_AGENT},
};
use http_body::Body;
use tower_egress::{
    BoxError, Class, Error, ErrorKind, Lease, Party, Priority, Reason, Rules, Verdict,
    auth::{CrossOrigin, Preview},
};
use tower_service::Service;
use url::Url;

use super::file::{self, File, MAX_LENGTH};

const MAX_REDIRECTS: usize = 5;
/// An answer that one exit could have caused is believed once it has come this often.
const AGREEING_ANSWERS: usize = 3;

/// Sends a request, and returns as much of the body as a file may have.
pub(super) type Fetcher = Box<dyn FnMut(Request<()>) -> Fetching + Send>;
type Fetching = Pin<Box<dyn Future<Output = Result<Response<Vec<u8>>, Error>> + Send>>;

pub(super) enum Fetched {
    File(File),
    /// The site has not said what it allows, for this reason.
    Unavailable(String),
}

enum Answer {
    Final(Fetched),
    /// It seems to have no file. This counts as so many answers.
    Doubtful(usize),
    Redirect(Url),
}

pub(super) fn through<S, B, ResBody>(inner: S) -> Fetcher
where
    S: Service<Request<B>, Response = Response<ResBody>, Error: Into<BoxError>, Future: Send>,
    S: Clone + Send + 'static,
    B: Default + Send + 'static,
    ResBody: Body<Data: Send, Error: Into<BoxError>> + Send + 'static,
{
    Box::new(move |request| {
        let response = super::send(inner.clone(), request.map(|()| B::default()));
        Box::pin(async move {
            let (head, body) = response.await?.into_parts();
            let start = match head.status.is_success() {
                true => read_start(body).await?,
                false => Vec::new(),
            };
            Ok(Response::from_parts(head, start))
        })
    })
}

async fn read_start(body: impl Body<Error: Into<BoxError>>) -> Result<Vec<u8>, Error> {
    let mut body = pin!(body);
    let mut start = Vec::new();
    while start.len() <= MAX_LENGTH
        && let Some(frame) = poll_fn(|cx| body.as_mut().poll_frame(cx).map_err(Error::new)).await
    {
        if let Ok(chunk) = frame?.into_data() {
            start.put(chunk);
        }
    }
    Ok(start)
}

pub(super) fn parse(uri: &Uri) -> Result<Url, Error> {
    Url::parse(&uri.to_string()).map_err(bad_url)
}

fn bad_url(why: impl std::fmt::Display) -> Error {
    Error::refused(ErrorKind::Terminal, format!("bad URL: {why}"))
}

/// Fails only with an error that is not the site's, such as a refused account.
pub(super) async fn file(
    mut fetch: Fetcher,
    page: &Uri,
    preview: &Preview,
) -> Result<Fetched, Error> {
    let first = parse(page)?.join(file::PATH).map_err(bad_url)?;
    let mut url = first.clone();
    let mut redirects = 0;
    let mut agreeing = 0;
    while agreeing < AGREEING_ANSWERS {
        let mut request = request(&url, preview)?;
        if url.origin() != first.origin() {
            request.extensions_mut().insert(CrossOrigin);
        }
        let answer = match fetch(request).await {
            Ok(response) => judge_response(&url, &response),
            Err(error) => judge_error(error)?,
        };
        let weight = match answer {
            Answer::Final(fetched) => return Ok(fetched),
            Answer::Redirect(to) if redirects < MAX_REDIRECTS => {
                redirects += 1;
                url = to;
                continue;
            }
            // RFC 9309 lets a file behind too many redirects count as none.
            Answer::Redirect(_) => 1,
            Answer::Doubtful(weight) => weight,
        };
        // The redirect itself may have been one exit's block.
        agreeing += weight;
        redirects = 0;
        url = first.clone();
    }
    Ok(Fetched::File(File::default()))
}

/// It has the page's name and country, and none of its own headers, session or rules. Others wait for it, so
/// it goes first.
fn request(url: &Url, preview: &Preview) -> Result<Request<()>, Error> {
    let mut lease = Lease::rotating();
    if let Some(country) = preview.lease.get_country() {
        lease = lease.country(country);
    }
    let rules = Rules::none()
        .lookalikes(false)
        .body_limit(MAX_LENGTH)
        .max_response(u64::MAX);
    let mut request = Request::get(url.as_str())
        .extension(lease)
        .extension(rules)
        .extension(Priority::FIRST);
    if let Some(agent) = preview.headers.get(USER_AGENT) {
        request = request.header(USER_AGENT, agent);
    }
    request.body(()).map_err(bad_url)
}

fn judge_response(url: &Url, response: &Response<Vec<u8>>) -> Answer {
    let status = response.status();
    if let Some(verdict) = response.extensions().get::<Verdict>()
        && verdict.class() != Class::Ok
    {
        return judge_refusal(verdict, 1);
    }
    if status.is_success() {
        let file = File::parse(response.body());
        return match file.is_empty() && !response.body().trim_ascii().is_empty() {
            true => Answer::Doubtful(1),
            false => Answer::Final(Fetched::File(file)),
        };
    }
    if !status.is_redirection() {
        return judge_status(status, 1);
    }
    let location = response
        .headers()
        .get(LOCATION)
        .and_then(|it| it.to_str().ok());
    match location.and_then(|to| url.join(to).ok()) {
        Some(to) if matches!(to.scheme(), "http" | "https") => Answer::Redirect(to),
        _ => Answer::Doubtful(1),
    }
}

fn judge_error(error: Error) -> Result<Answer, Error> {
    let verdict = error.verdict();
    if matches!(error.kind(), ErrorKind::Gateway | ErrorKind::Config)
        || error.is_permanent() && verdict.party() == Party::Local
    {
        return Err(error);
    }
    if verdict.party() != Party::Site || verdict.status().is_none() {
        return Ok(Answer::Final(Fetched::Unavailable(error.to_string())));
    }
    let agreeing = error
        .attempts()
        .iter()
        .filter(|it| it.status() == verdict.status());
    Ok(match error.reason() {
        Some(Reason::FixedIdentity) => judge_refusal(verdict, AGREEING_ANSWERS),
        _ => judge_refusal(verdict, agreeing.count().max(1)),
    })
}

fn judge_refusal(verdict: &Verdict, exits: usize) -> Answer {
    let is_by_status = verdict.rule() == "status" && verdict.class() != Class::Rate;
    match verdict.status().filter(|_| is_by_status) {
        Some(status) => judge_status(status, exits),
        None => Answer::Final(Fetched::Unavailable(verdict.to_string())),
    }
}

fn judge_status(status: StatusCode, exits: usize) -> Answer {
    match status.as_u16() {
        // Few blocks have these, so two are enough.
        404 | 410 => Answer::Doubtful(2 * exits),
        status @ (408 | 429 | 500..) => {
            Answer::Final(Fetched::Unavailable(format!("the site answered {status}")))
        }
        _ => Answer::Doubtful(exits),
    }
}

//! What is remembered of one host's pages. Every list is bounded, to under 64 KiB in all.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use http::Uri;
use tokio::time::Instant;

use super::{Asked, Outline, outline::Fingerprint, outline::THIN_TEXT};
use crate::{gateway::recent::Key, util::url::write_redacted};

/// The bounds on the lists.
const PAGES: usize = 128;
const SUSPECTS: usize = 32;
const SIZES: usize = 32;
const CONTROLS: usize = 8;
const DELIVERED: usize = 4;
/// A URL is cut to this many bytes for the log, and a longer one than the second is no control.
const LOGGED_LENGTH: usize = 120;
const CONTROL_LENGTH: usize = 512;

/// A fingerprint is a block once this many URLs have had a page of their own from another exit. One
/// could have changed between the two requests.
const CURES: usize = 2;
const BLOCK_LIFETIME: Duration = Duration::from_secs(3600);

/// The budget for questions that find no block, and what each page adds to it.
const BUDGET: f64 = 12.0;
const EARNED_PER_PAGE: f64 = 0.02;
/// This much of it is kept for a page that `MANY_URLS` have.
const RESERVE: f64 = 4.0;
const MANY_URLS: u32 = 4;

/// How a page compares with its host's others, from the least doubtful to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Likeness {
    Distinct,
    /// It has little text, and is far smaller than the host's small pages.
    Thin,
    /// Another URL has had it.
    Shared,
    SharedAndThin,
    Block,
}

#[derive(Default)]
pub(crate) struct Memory {
    /// Pages that only one URL has had. In each list, the oldest is first.
    pages: VecDeque<Seen>,
    suspects: VecDeque<Suspect>,
    sizes: VecDeque<usize>,
    controls: VecDeque<Control>,
    /// How much of the budget is used.
    spent: f64,
}

struct Seen {
    fingerprint: Fingerprint,
    url: Key,
    logged_url: Box<str>,
}

/// A page that has been doubted.
pub(super) struct Suspect {
    fingerprint: Fingerprint,
    latest_url: Key,
    urls: u32,
    deliveries: u32,
    /// If it has been cleared, the number of deliveries at which it is checked again. Pages that wait for
    /// the check are not counted, so one wrong check lets few through.
    next_check: Option<u32>,
    /// The pages that other exits have given in its place, and that no other URL has had.
    cures: Vec<Fingerprint>,
    is_wall: bool,
    /// When the latest evidence against it came.
    accused_at: Instant,
    delivered: Vec<Box<str>>,
    /// One request at a time asks about it, and the others use the result.
    pub(super) turn: Arc<tokio::sync::Mutex<()>>,
}

/// A URL that has had a page of its own.
struct Control {
    fingerprint: Fingerprint,
    uri: Uri,
    visitor: Key,
}

impl Suspect {
    pub(super) fn is_block(&self) -> bool {
        let is_proven = self.is_wall || self.cures.len() >= CURES;
        is_proven && self.accused_at.elapsed() < BLOCK_LIFETIME
    }

    pub(super) fn has_cure(&self) -> bool {
        !self.cures.is_empty()
    }

    pub(super) fn was_cleared(&self) -> bool {
        self.next_check.is_some()
    }

    pub(super) fn add_cure(&mut self, page: Option<&Outline>) {
        self.accuse();
        self.cures.truncate(CURES - 1);
        // An answer that is no HTML can be no other URL's page.
        self.cures
            .push(page.map_or(self.fingerprint, |it| it.fingerprint));
    }

    pub(super) fn mark_as_wall(&mut self) {
        self.accuse();
        self.is_wall = true;
    }

    pub(super) fn clear(&mut self) {
        self.cures.clear();
        self.is_wall = false;
        self.next_check = Some(self.deliveries.saturating_mul(2).saturating_add(1));
    }

    /// The first few URLs that were delivered with it.
    pub(super) fn delivered(&self) -> &[Box<str>] {
        &self.delivered
    }

    fn accuse(&mut self) {
        self.accused_at = Instant::now();
        self.next_check = None;
    }
}

impl Memory {
    /// Compares a page with the others, and remembers it.
    pub(crate) fn see(&mut self, page: &Outline, asked: &Asked) -> Likeness {
        self.spent = (self.spent - EARNED_PER_PAGE).max(0.0);
        let is_thin = page.characters <= THIN_TEXT && page.size < self.small_size() / 2;
        let url = Key::of(&asked.uri);
        let is_known = self
            .suspects
            .iter()
            .any(|it| it.fingerprint.matches(&page.fingerprint));
        let earlier = self
            .pages
            .iter()
            .find(|it| it.fingerprint.matches(&page.fingerprint));
        if !is_known && earlier.is_none_or(|it| it.url == url) {
            return if is_thin {
                Likeness::Thin
            } else {
                Likeness::Distinct
            };
        }

        let suspect = self.suspect(page, asked);
        if std::mem::replace(&mut suspect.latest_url, url) != url {
            suspect.urls = suspect.urls.saturating_add(1);
        }
        let likeness = match (suspect.urls > 1, is_thin) {
            _ if suspect.is_block() => Likeness::Block,
            (true, true) => Likeness::SharedAndThin,
            (true, false) => Likeness::Shared,
            (false, _) => Likeness::Thin,
        };
        if likeness >= Likeness::Shared {
            self.withdraw(&page.fingerprint);
        }
        likeness
    }

    /// Notes that the caller gets this page. `can_be_control` says that any exit could fetch it.
    pub(crate) fn deliver(&mut self, page: &Outline, asked: &Asked, can_be_control: bool) {
        let fingerprint = page.fingerprint;
        push_bounded(&mut self.sizes, page.size, SIZES);
        let mut suspects = self.suspects.iter_mut();
        if let Some(suspect) = suspects.find(|it| it.fingerprint.matches(&fingerprint)) {
            suspect.deliveries = suspect.deliveries.saturating_add(1);
            if suspect.delivered.len() < DELIVERED {
                suspect.delivered.push(logged(&asked.uri));
            }
            return;
        }
        let url = Key::of(&asked.uri);
        self.pages.retain(|it| it.url != url);
        let seen = Seen {
            fingerprint,
            url,
            logged_url: logged(&asked.uri),
        };
        push_bounded(&mut self.pages, seen, PAGES);
        if can_be_control {
            self.add_control(page, asked);
        }
    }

    pub(super) fn add_control(&mut self, page: &Outline, asked: &Asked) {
        // The copy keeps no buffer of the caller's alive.
        let url = Some(asked.uri.to_string()).filter(|url| url.len() <= CONTROL_LENGTH);
        let Some((uri, visitor)) = url.and_then(|url| url.parse().ok()).zip(asked.visitor) else {
            return;
        };
        let fingerprint = page.fingerprint;
        self.controls.retain(|it| it.uri != uri);
        let control = Control {
            fingerprint,
            uri,
            visitor,
        };
        push_bounded(&mut self.controls, control, CONTROLS);
    }

    /// Takes the latest other URL that has given the same visitor a page of its own.
    pub(super) fn take_control(&mut self, asked: &Asked) -> Option<Uri> {
        let fits = |it: &Control| Some(it.visitor) == asked.visitor && it.uri != asked.uri;
        let index = self.controls.iter().rposition(fits)?;
        Some(self.controls.remove(index)?.uri)
    }

    /// The record of a doubted page, which is made if there is none.
    pub(super) fn suspect(&mut self, page: &Outline, asked: &Asked) -> &mut Suspect {
        let fingerprint = page.fingerprint;
        let index = self
            .suspects
            .iter()
            .position(|it| it.fingerprint.matches(&fingerprint));
        let known = index.and_then(|index| self.suspects.remove(index));
        let suspect = known.unwrap_or_else(|| {
            let index = self
                .pages
                .iter()
                .position(|it| it.fingerprint.matches(&fingerprint));
            let earlier = index.and_then(|index| self.pages.remove(index));
            Suspect {
                fingerprint,
                latest_url: earlier.as_ref().map_or(Key::of(&asked.uri), |it| it.url),
                urls: 1,
                deliveries: earlier.is_some().into(),
                next_check: None,
                cures: Vec::new(),
                is_wall: false,
                accused_at: Instant::now(),
                delivered: Vec::from_iter(earlier.map(|it| it.logged_url)),
                turn: Arc::default(),
            }
        });
        if self.suspects.len() >= SUSPECTS {
            let oldest = self.suspects.iter().position(|it| !it.is_block());
            self.suspects.remove(oldest.unwrap_or(0));
        }
        let last = self.suspects.len();
        self.suspects.push_back(suspect);
        &mut self.suspects[last]
    }

    /// Whether a doubted page is due for a check that the budget allows.
    pub(super) fn is_worth_asking(&mut self, page: &Outline, asked: &Asked) -> bool {
        let left = BUDGET - self.spent;
        let suspect = self.suspect(page, asked);
        let is_due = suspect.next_check.is_none_or(|at| suspect.deliveries >= at);
        let kept = if suspect.urls >= MANY_URLS {
            0.0
        } else {
            RESERVE
        };
        suspect.has_cure() || (is_due && left > kept)
    }

    /// Takes `questions` from the budget, or gives them back if they are negative.
    pub(super) fn spend(&mut self, questions: f64) {
        self.spent = (self.spent + questions).max(0.0);
    }

    /// A page that several URLs have proves nothing about another.
    fn withdraw(&mut self, shared: &Fingerprint) {
        self.controls.retain(|it| !it.fingerprint.matches(shared));
        for other in self
            .suspects
            .iter_mut()
            .filter(|it| !it.fingerprint.matches(shared))
        {
            other.cures.retain(|cure| !cure.matches(shared));
        }
    }

    /// The 10th percentile of the sizes. It is 0 before the first page.
    fn small_size(&self) -> usize {
        let mut sizes = Vec::from(self.sizes.clone());
        sizes.sort_unstable();
        sizes.get(sizes.len() / 10).copied().unwrap_or(0)
    }
}

fn push_bounded<T>(list: &mut VecDeque<T>, item: T, bound: usize) {
    // In a broad crawl, most hosts have one page.
    if list.is_empty() {
        list.reserve_exact(1);
    }
    if list.len() >= bound {
        list.pop_front();
    }
    list.push_back(item);
}

fn logged(uri: &Uri) -> Box<str> {
    let mut text = String::new();
    let path = uri.path_and_query().map_or("/", |it| it.as_str());
    // Writing to a `String` cannot fail.
    write_redacted(&mut text, path, |_| false).ok();
    text.chars().take(LOGGED_LENGTH).collect()
}

//! Ten hosts, with pages of the web's sizes. The share of each kind of host is assumed.

use crate::{
    residential::{DATACENTER, SITE_TIME},
    support::{
        Hit, Reply,
        exits::address_of,
        pages::{lot, words},
    },
};

/// Bytes of HTML on the wire at each quantile, from the Web Almanac 2025. The two ends are assumed.
const SIZES: [(f64, f64); 7] = [
    (0.0, 2e3),
    (0.1, 6e3),
    (0.25, 14e3),
    (0.5, 33e3),
    (0.75, 78e3),
    (0.9, 152e3),
    (1.0, 400e3),
];
/// The share of residential exits that a host with a block refuses, and of pages that change in a day.
const BLOCKED: f64 = 0.2;
const CHANGED: f64 = 0.1;

#[derive(Clone, Copy, PartialEq)]
enum Block {
    None,
    /// It refuses datacenters and some residential exits, with 403...
    Status,
    /// ...or with a notice of its own, and 200.
    Notice,
}

pub const COUNT: usize = 10;
/// Each host's block, and whether it has working ETags.
const HOSTS: [(Block, bool); COUNT] = [
    (Block::None, true),
    (Block::None, true),
    (Block::None, false),
    (Block::None, false),
    (Block::None, false),
    (Block::None, false),
    (Block::None, false),
    (Block::Status, true),
    (Block::Status, false),
    (Block::Notice, false),
];

pub fn url(host: usize, page: usize) -> String {
    format!("https://h{host}.sites.test/{host}/{page}")
}

fn edition(path: &str, day: u32) -> u32 {
    if lot((path, "changes")) < CHANGED {
        day
    } else {
        0
    }
}

/// The true page at a path. It is sent as it is, and stands for a compressed one of its size.
pub fn page(path: &str, day: u32) -> String {
    let share = lot((path, "size"));
    let at = SIZES.iter().rposition(|(from, _)| *from <= share).unwrap();
    let [(from, small), (to, large)] = [SIZES[at], SIZES[at + 1]];
    let size = small * (large / small).powf((share - from) / (to - from));
    let text = words((path, edition(path, day)), 250);
    let script = "x".repeat((size as usize).saturating_sub(text.len()));
    format!("<html><script>{script}</script><p>{text}</html>")
}

pub fn answer(hit: &Hit, day: u32) -> Reply {
    let host: usize = hit.path.split('/').nth(1).unwrap().parse().unwrap();
    let (block, has_etags) = HOSTS[host];
    let address = address_of(hit);
    let is_blocked = address == DATACENTER.to_string() || lot((host, address)) < BLOCKED;
    let etag = format!("\"{}\"", edition(&hit.path, day));
    let is_current = hit
        .headers
        .get("if-none-match")
        .is_some_and(|it| *it == etag);
    let reply = match block {
        Block::Status if is_blocked => Reply::status(403),
        Block::Notice if is_blocked => {
            Reply::ok(format!("<html>Access denied. Case {}</html>", hit.number))
        }
        _ if !has_etags => Reply::ok(page(&hit.path, day)),
        _ if is_current => Reply::status(304),
        _ => Reply::ok(page(&hit.path, day)).header("etag", etag),
    };
    reply.header("content-type", "text/html").after(SITE_TIME)
}

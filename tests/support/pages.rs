//! Pages with words in a site's template.

use std::hash::{DefaultHasher, Hash, Hasher};

use fastrand::Rng;

use super::Reply;

fn dice(key: impl Hash) -> Rng {
    let mut hasher = DefaultHasher::new();
    key.hash(&mut hasher);
    Rng::with_seed(hasher.finish())
}

/// A number from 0 to 1 that depends on `key` alone.
pub fn lot(key: impl Hash) -> f64 {
    dice(key).f64()
}

/// Text that depends on `key` alone.
pub fn words(key: impl Hash, count: usize) -> String {
    let mut dice = dice(key);
    let mut word = |_| (0..6).map(|_| dice.lowercase()).collect::<String>();
    (0..count).map(&mut word).collect::<Vec<_>>().join(" ")
}

pub fn in_template(content: &str) -> String {
    format!(
        "<html><ul>{}</ul><div>{content}</div></html>",
        words("menu", 300)
    )
}

/// The true page at a path.
pub fn article(path: &str) -> String {
    in_template(&words(path, dice(path).usize(100..600)))
}

pub fn html(page: impl Into<String>) -> Reply {
    Reply::ok(page.into())
        .header("content-type", "text/html")
        .after(0.1)
}

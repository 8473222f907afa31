//! What a cache has saved on one request.

/// A response extension with which a cache tells `StatsLayer` what it has saved.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Saving {
    /// The site was asked, and answered 304. Otherwise nothing was sent.
    pub was_revalidated: bool,
    /// The bytes that a fetch would have billed besides.
    pub bytes: u64,
    /// What they would have cost, if that is known.
    pub cost: Option<f64>,
}

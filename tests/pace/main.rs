//! Seeded simulations of the real layers, on a paused clock, against sites that state no limit.
//!
//! With `--nocapture`, they print the tables of docs/performance.md.

mod crawl;
mod random_sites;
mod recovery;
mod silent;
mod site;
mod stated;

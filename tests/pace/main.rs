//! Seeded simulations of the real layers, on a paused clock, against sites that state no limit.
//!
//! With `--nocapture`, they print the tables of docs/performance.md. With `PACE_LOG=1`, they print
//! the layers' events too.

mod crawl;
mod progress;
mod random_sites;
mod recovery;
mod silent;
mod site;
mod stated;
mod troubled;
mod troubled_site;

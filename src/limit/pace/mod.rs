//! Decides each host's rate and concurrency. The gate enforces them.
//!
//! Everything here is a pure function of results and of time in seconds, so a fleet shares it as
//! it is. The docs of [`crate::limit`] explain the method.

mod alarm;
mod broken_urls;
mod calibration;
mod cold_start;
mod controller;
mod cures;
mod experiment;
mod finding;
mod long_wait;
mod noise;
mod observation;
mod overload;
mod quota_window;
mod rate;
mod silence;
mod slots;
mod stated;
mod suspects;
mod traffic;
mod watch;

pub(super) use self::{
    controller::{Controller, Effect},
    finding::Mode,
    observation::{Observation, Outcome},
};

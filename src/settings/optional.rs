//! A host's settings for the optional layers, which have no per-host tables of their own.

use std::time::Duration;

use super::{Settings, ensure};

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct HostOptions {
    pub(crate) robots: Option<bool>,
    pub(crate) max_age: Option<Duration>,
}

impl HostOptions {
    pub(crate) fn robots(mut self, robots: bool) -> Self {
        self.robots = Some(robots);
        self
    }

    pub(crate) fn max_age(mut self, max_age: Duration) -> Self {
        self.max_age = Some(max_age);
        self
    }
}

impl Settings for HostOptions {
    type Values = Self;

    fn or(self, base: &Self) -> Self {
        Self {
            robots: self.robots.or(base.robots),
            max_age: self.max_age.or(base.max_age),
        }
    }

    fn resolve(self) -> Result<Self, String> {
        let can_obey = cfg!(all(feature = "robots", feature = "tower-http"));
        ensure(
            can_obey || self.robots != Some(true),
            "`robots` needs the crate's features `robots` and `tower-http`",
        )?;
        Ok(self)
    }
}

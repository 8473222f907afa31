//! Charges a response's body as it is read.

use super::pass::Pass;
use crate::{Error, attempt::Observer};

/// With this, `ClassifyLayer` keeps a body within the spending cap. It is stored on the attempt.
pub(crate) struct BodyMeter {
    pass: Pass,
    /// The transport does not count its bytes, and the body's length was not declared.
    estimates: bool,
}

impl BodyMeter {
    pub(crate) fn new(pass: Pass, estimates: bool) -> Self {
        Self { pass, estimates }
    }

    /// Notes that `count` more bytes of the body have been read.
    pub(crate) fn add(&self, count: u64) {
        if self.estimates {
            self.pass.meter().on_bytes(count);
        }
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        self.pass.account().spend.check_under_way()
    }
}

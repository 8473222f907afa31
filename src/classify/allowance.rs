//! How much of a body may be read: the host's largest response, and the account's spending cap.

use http::response::Parts;

use crate::{
    Attempt, Class, Error, Party, Verdict,
    gateway::{
        body_meter::BodyMeter,
        meter::{EncodedLength, content_length},
    },
};

pub(super) struct Allowance {
    max_response: u64,
    read: u64,
    meter: Option<BodyMeter>,
}

impl Allowance {
    #[inline]
    pub(super) fn new(attempt: &Attempt, max_response: u64) -> Self {
        Self {
            max_response,
            read: 0,
            meter: attempt.take_body_meter(),
        }
    }

    /// Fails if the head declares a body that is too long.
    #[inline]
    pub(super) fn check_declared(&self, head: &Parts) -> Result<(), Error> {
        if self.max_response == u64::MAX {
            return Ok(());
        }
        let encoded = head.extensions.get().map(|EncodedLength(length)| *length);
        match encoded.or_else(|| content_length(&head.headers)) {
            Some(length) if length > self.max_response => Err(self.too_long(length)),
            _ => Ok(()),
        }
    }

    /// Counts bytes that have been read, and fails if they are too many.
    #[inline]
    pub(super) fn take(&mut self, count: usize) -> Result<(), Error> {
        self.read = self.read.saturating_add(count as u64);
        if let Some(meter) = &self.meter {
            meter.add(count as u64);
        }
        if self.read > self.max_response {
            return Err(self.too_long(self.read));
        }
        Ok(())
    }

    /// Fails if the spending cap has been reached.
    pub(super) fn check_spend(&self) -> Result<(), Error> {
        self.meter.as_ref().map_or(Ok(()), BodyMeter::check)
    }

    fn too_long(&self, length: u64) -> Error {
        let max = self.max_response;
        tracing::debug!(target: "tower_egress", length, max, "a response is too long");
        let why = format!("the body has {length} bytes or more, and `max_response` is {max}");
        Error::judged(Verdict::new(Class::Terminal, Party::Site, why))
    }
}

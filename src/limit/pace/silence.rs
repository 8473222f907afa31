//! A *silence* is a period in which no request succeeds: an exhausted rate window, or an outage.
//!
//! It says nothing about the pace, so the host is only probed until it answers.

/// Seconds between the first probes.
const FIRST_GAP: f64 = 0.5;
const GAP_GROWTH: f64 = 1.5;
const LONGEST_GAP: f64 = 8.0;
/// Seconds after which a silence is an outage. Most sites' windows are a minute or less.
const PATIENCE: f64 = 65.0;

#[derive(Debug)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
pub(super) struct Silence {
    began: f64,
    gap: f64,
    is_outage: bool,
}

impl Silence {
    pub(super) fn new(now: f64) -> Self {
        Self {
            began: now,
            gap: FIRST_GAP,
            is_outage: false,
        }
    }

    /// The pace of the probes. In an outage they go one at a time instead, so that a circuit
    /// breaker soon has its evidence.
    pub(super) fn pace(&self) -> Option<f64> {
        (!self.is_outage).then(|| self.gap.recip())
    }

    pub(super) fn is_outage(&self) -> bool {
        self.is_outage
    }

    /// Whether a request that was sent at this time is one of the probes.
    pub(super) fn is_probe(&self, sent_at: f64) -> bool {
        sent_at > self.began
    }

    pub(super) fn probe_refused(&mut self, now: f64) {
        self.gap = (self.gap * GAP_GROWTH).min(LONGEST_GAP);
        self.is_outage |= now - self.began >= PATIENCE;
    }
}

#[cfg(test)]
mod tests {
    use super::Silence;

    #[test]
    fn a_minute_of_silence_takes_about_a_dozen_probes() {
        let mut silence = Silence::new(0.0);
        let mut now = 0.0;
        let mut probes = 0;
        while let Some(pace) = silence.pace() {
            now += pace.recip();
            probes += 1;
            silence.probe_refused(now);
        }
        assert_eq!(probes, 14);
        assert!(silence.is_outage() && now < 75.0);
    }
}

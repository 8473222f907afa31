//! A *silence* is a period in which no request succeeds: an exhausted rate window, or an outage.
//!
//! It says nothing about the pace, so the host is only probed until it answers.

/// Seconds between the first probes.
const FIRST_GAP: f64 = 0.5;
const GAP_GROWTH: f64 = 1.5;
const LONGEST_GAP: f64 = 8.0;
/// Seconds until a probe is repeated with another request.
const REPEAT_GAP: f64 = 0.2;
/// Seconds after which a silence is an outage. Most sites' windows are a minute or less.
const PATIENCE: f64 = 65.0;

#[derive(Debug)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
pub(super) struct Silence {
    began: f64,
    gap: f64,
    is_outage: bool,
    /// The last probe said nothing about the host, so the next does not wait for the gap.
    #[cfg_attr(feature = "redis", serde(default))]
    is_repeating: bool,
}

impl Silence {
    pub(super) fn new(now: f64) -> Self {
        Self {
            began: now,
            gap: FIRST_GAP,
            is_outage: false,
            is_repeating: false,
        }
    }

    /// The pace of the probes. In an outage they go one at a time instead, so that a circuit
    /// breaker soon has its evidence.
    pub(super) fn pace(&self) -> Option<f64> {
        let gap = if self.is_repeating {
            REPEAT_GAP
        } else {
            self.gap
        };
        (!self.is_outage).then(|| gap.recip())
    }

    pub(super) fn is_outage(&self) -> bool {
        self.is_outage
    }

    /// Whether a request that was sent at this time is one of the probes.
    pub(super) fn is_probe(&self, sent_at: f64) -> bool {
        sent_at > self.began
    }

    /// Counts a refused probe. One whose URL `may_be_broken` is repeated.
    pub(super) fn probe_refused(&mut self, may_be_broken: bool, now: f64) {
        self.is_repeating = may_be_broken;
        if !may_be_broken {
            self.gap = (self.gap * GAP_GROWTH).min(LONGEST_GAP);
        }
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
            silence.probe_refused(false, now);
        }
        assert_eq!(probes, 14);
        assert!(silence.is_outage() && now < 75.0);
    }

    #[test]
    fn a_probe_whose_url_may_be_broken_is_repeated_and_leaves_the_gap_as_it_was() {
        let mut silence = Silence::new(0.0);
        let gaps = [false, true, true, false].map(|may_be_broken| {
            silence.probe_refused(may_be_broken, 1.0);
            (1000.0 / silence.pace().unwrap()).round()
        });
        assert_eq!(gaps, [750.0, 200.0, 200.0, 1125.0]);
    }
}

//! The metrics that belong to no route. Without the `metrics` feature, these do nothing.

/// Adds to the requests that could not be parked. Adding 0 registers the counter, so that
/// Prometheus sees its first increase.
#[cfg(feature = "dead-letter")]
#[cfg_attr(not(feature = "metrics"), allow(unused_variables))]
pub(crate) fn count_not_parked(count: u64) {
    #[cfg(feature = "metrics")]
    {
        const NOT_PARKED: &str = "egress_not_parked_total";
        metrics::describe_counter!(NOT_PARKED, "Failed requests that could not be parked.");
        metrics::counter!(NOT_PARKED).increment(count);
    }
}

#[cfg(feature = "redis")]
pub(crate) use self::store::StoreMeters;

#[cfg(all(feature = "redis", feature = "metrics"))]
mod store {
    use metrics::{Label, counter, describe_counter, describe_gauge, gauge};

    const LOST: &str = "egress_store_lost_total";
    const CONNECTED: &str = "egress_store_connected";

    /// The series of one Redis handle.
    pub(crate) struct StoreMeters(Vec<Label>);

    impl StoreMeters {
        pub(crate) fn new(prefix: &str) -> Self {
            Self(vec![Label::new("prefix", prefix.to_owned())])
        }

        /// Also registers both series, since the recorder may be newer than the handle.
        pub(crate) fn set_connected(&self, connected: bool) {
            describe_counter!(
                LOST,
                "Times that Redis was lost, or evicted the fleet's keys."
            );
            describe_gauge!(
                CONNECTED,
                "1 while state is shared through Redis, or else 0."
            );
            counter!(LOST, self.0.clone()).increment(0);
            gauge!(CONNECTED, self.0.clone()).set(u8::from(connected));
        }

        pub(crate) fn count_loss(&self) {
            counter!(LOST, self.0.clone()).increment(1);
        }
    }
}

#[cfg(all(feature = "redis", not(feature = "metrics")))]
mod store {
    pub(crate) struct StoreMeters;

    impl StoreMeters {
        pub(crate) fn new(_: &str) -> Self {
            Self
        }

        pub(crate) fn set_connected(&self, _: bool) {}

        pub(crate) fn count_loss(&self) {}
    }
}

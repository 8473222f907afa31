//! A gateway URL is read or refused, and its password is never printed.
#![no_main]

use tower_egress::Gateway;

const PASSWORD: &str = "the7password";

libfuzzer_sys::fuzz_target!(|url: &str| {
    drop(Gateway::new(url, "acme", "secret"));
    drop(Gateway::from_url(url));

    if let Some((before, after)) = url.rsplit_once('@')
        && before
            .split_once("://")
            .is_some_and(|(_, login)| login.contains(':'))
        && !url.contains("7pass")
        && !url.contains('%')
    {
        let read = Gateway::from_url(&format!("{before}{PASSWORD}@{after}"));
        assert!(!format!("{read:?}").contains(PASSWORD));
    }
});

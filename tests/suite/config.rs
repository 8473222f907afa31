use crate::prelude::*;

#[tokio::test(start_paused = true)]
async fn a_hosts_table_overrides_the_defaults_key_by_key() {
    let config = Config::from_toml(
        "\u{feff}[defaults]\r\nconcurrency = 2\r\nmax_attempts = 1\r\nrequire = [\"price\"]\r\nmax_wait = \"never\"\r\n\
         [hosts.\"shop.test\"]\nrequire = []\nrate = 0.5\nstatus = { 404 = \"ok\" }\n",
    );
    let site = Mock::new(|hit| {
        if hit.path == "/gone" {
            Reply::status(404)
        } else {
            Reply::page()
        }
        .after(9.0)
    });
    let client = EgressLayer::new(gateway())
        .config(&config.unwrap())
        .layer(site.clone());
    assert!(
        join_all([URL, URL, "https://shop.test/gone"].map(|url| fetch(&client, get(url))))
            .await
            .iter()
            .all(Result::is_ok)
    );
    assert_eq!(site.gaps(), [2.0, 7.0]);
    let error = fetch(&client, get("https://other.test/"))
        .await
        .unwrap_err();
    assert_eq!(
        (error.attempts().len(), error.verdict().rule()),
        (1, r#"require "price""#)
    );
}

#[test]
fn a_mistake_is_an_error_with_its_line_and_key() {
    for (line, cause) in [
        ("concurency = 4", "unknown key `concurency`"),
        ("concurrency = 0", "`concurrency` must be at least 1"),
        ("concurrency = -1", "`concurrency`: expected a whole number"),
        (
            "concurrency = \"4\"",
            "`concurrency`: expected a whole number",
        ),
        ("rate = 0", "`rate` must be above zero"),
        ("rate = nan", "`rate` must be above zero"),
        ("max_attempts = 0", "`max_attempts` must be at least 1"),
        ("timeout = 30", "`timeout`: expected a duration"),
        ("timeout = \"0s\"", "`timeout` must be above zero"),
        ("cooldown = \"soon\"", "`cooldown`: expected a duration"),
        (
            "replay_after = \"5M\"",
            "`replay_after`: expected a duration",
        ),
        ("reject = [\"\"]", "`reject` text must not be empty"),
        ("require = [1]", "`require`"),
        ("status = { 404 = \"fine\" }", "`status`: expected"),
        ("[hosts.shop.test]", "needs quotes"),
        ("[hosts.\"https://shop.test\"]", "not a host pattern"),
        ("[default]", "unknown field `default`"),
    ] {
        let error = Config::from_toml(&format!("[defaults]\n{line}\n"))
            .unwrap_err()
            .to_string();
        assert!(error.contains("line 2") && error.contains(cause), "{error}");
    }
    let twice = Config::from_toml("[hosts.\"a.test\"]\n[hosts.\"A.test.\"]\n").unwrap_err();
    assert!(twice.to_string().contains("two tables"));
}

#[test]
fn other_formats_and_files_name_the_cause_too() {
    let error =
        serde_json::from_str::<Config>(r#"{"hosts": {"a.test": {"backoff": 1}}}"#).unwrap_err();
    assert!(error.to_string().contains("`backoff`"), "{error}");
    assert!(
        Config::from_file("no/such.toml")
            .unwrap_err()
            .to_string()
            .starts_with("no/such.toml: ")
    );
}

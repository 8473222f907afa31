//! Pages and files that are not UTF-8.

use encoding_rs::{Encoding, KOI8_R, SHIFT_JIS, UTF_8, WINDOWS_1251, WINDOWS_1252};
use tower_egress::classify::Signature;

use crate::{
    classify::{judge, judge_with},
    prelude::*,
};

/// Little-endian with a byte order mark, as Windows saves it.
pub fn utf16(text: &str) -> Vec<u8> {
    let units = [0xfeff].into_iter().chain(text.encode_utf16());
    units.flat_map(u16::to_le_bytes).collect()
}

fn reply(encoding: &'static Encoding, content_type: &str, text: &str) -> Reply {
    Reply::ok(encoding.encode(text).0.into_owned()).header("content-type", content_type)
}

#[tokio::test]
async fn text_and_rules_follow_the_charset_that_a_page_declares() {
    let late = format!(
        "<script>{}</script><meta charset=koi8-r>",
        "f();".repeat(999)
    );
    for (encoding, content_type, start) in [
        (WINDOWS_1251, "text/html; Charset=\"CP1251\"", ""),
        (
            WINDOWS_1251,
            "text/html;charset=windows-1251",
            "<meta charset=koi8-r>",
        ),
        (
            KOI8_R,
            "text/html; charset=bogus",
            "<META CHARSET='koi8-r'/>",
        ),
        (
            KOI8_R,
            "text/html",
            "<meta content='text/html; charset=koi8-r' http-equiv=Content-Type>",
        ),
        (
            KOI8_R,
            "text/html",
            "<!-- <meta charset=gbk> --><meta name=a content='charset=gbk'><meta charset=koi8-r/>",
        ),
        (KOI8_R, "text/html", &late),
        (
            SHIFT_JIS,
            "application/rss+xml",
            "<?xml version='1.0' encoding='Shift_JIS'?>",
        ),
        (UTF_8, "text/html", "<meta charset=utf-16>"),
        (UTF_8, "application/json", "<meta charset=koi8-r>"),
        (UTF_8, "text/html", ""),
    ] {
        let page = format!("{start}<p>Вход запрещён");
        let reply = reply(encoding, content_type, &page);
        let response = Mock::always(reply.clone()).oneshot(get(URL)).await.unwrap();
        assert_eq!(text::read(response).await.unwrap(), page);
        let verdict = judge(Rules::new().reject("запрещён"), reply.clone()).await;
        assert_eq!(verdict.class(), Class::Identity, "{content_type} {start}");
        let verdict = judge(Rules::new().require("Вход"), reply).await;
        assert_eq!(verdict.class(), Class::Ok, "{content_type} {start}");
    }
}

#[tokio::test]
async fn a_rule_matches_the_text_or_the_bytes() {
    let latin = "text/html; charset=iso-8859-1";
    for (rule, encoding) in [
        ("Prix €".as_bytes(), WINDOWS_1252),
        (b"Prix \x80", WINDOWS_1252),
        // The page declares the wrong charset.
        ("Prix €".as_bytes(), UTF_8),
    ] {
        let verdict = judge(
            Rules::new().require(rule),
            reply(encoding, latin, "Prix € 9"),
        )
        .await;
        assert_eq!(verdict.class(), Class::Ok);
    }
}

#[tokio::test]
async fn signatures_and_ascii_rules_see_through_any_charset() {
    let wide = |text| Reply::ok(utf16(text)).header("content-type", "text/html; charset=utf-8");
    assert_eq!(
        judge(Rules::new(), wide(CHALLENGE)).await.rule(),
        "cloudflare-challenge"
    );
    let verdict = judge(Rules::new().require("<article"), wide(PAGE)).await;
    assert_eq!(verdict.class(), Class::Ok);

    let layer = ClassifyLayer::new().signature(Signature::new("ours").title("Проверка"));
    let wall = reply(
        KOI8_R,
        "text/html",
        "<meta charset=koi8-r><title>Проверка</title>",
    );
    assert_eq!(judge_with(layer, get(URL), wall).await.rule(), "ours");
}

#[tokio::test]
async fn an_undeclared_charset_is_not_guessed_and_a_cut_body_has_no_text() {
    assert_eq!(
        text::decode(&http::HeaderMap::new(), b"th\xe9"),
        "th\u{fffd}"
    );
    let response = Response::new(Reply::cut().into_body());
    assert_eq!(
        text::read(response).await.unwrap_err().kind(),
        ErrorKind::Transport
    );
}

#[tokio::test]
async fn a_config_and_a_password_can_be_saved_as_utf16() {
    let server = TestGateway::start(script([Reply::ok("thé")]));
    let folder = tempfile::tempdir().unwrap();
    let toml = format!(
        "[gateway]\r\naddress = {:?}\r\naccount = {ACCOUNT:?}\r\npassword_file = \"secret\"\r\n\
         [defaults]\r\nreject = \"thé\"\r\nbackoff = \"1ms\"\r\n",
        server.url()
    );
    let path = folder.path().join("egress.toml");
    std::fs::write(&path, utf16(&toml)).unwrap();
    std::fs::write(
        folder.path().join("secret"),
        utf16(&format!("{PASSWORD}\r\n")),
    )
    .unwrap();
    let config = Config::from_file(&path).unwrap();
    let egress = EgressLayer::new(config.gateway().unwrap()).config(&config);
    let page = fetch(&egress.layer(server.transport()), get(URL)).await;
    assert_eq!(page.unwrap().body(), PAGE);

    // With no byte order mark, it is not text.
    std::fs::write(&path, &utf16(&toml)[2..]).unwrap();
    let error = Config::from_file(&path).unwrap_err().to_string();
    assert!(error.contains("line 1 is not UTF-8"), "{error}");
}

#[tokio::test]
async fn a_page_that_declares_no_charset_is_read_as_a_browser_shows_it() {
    for (encoding, text) in [
        (WINDOWS_1252, "Größere Bücher für Schüler, à côté du café"),
        (WINDOWS_1251, "Цена товара указана без учёта доставки"),
        (SHIFT_JIS, "この商品の価格には送料が含まれていません"),
        (UTF_8, "Größere Bücher"),
    ] {
        let site = Mock::always(reply(encoding, "text/html", text));
        let classify = ClassifyLayer::new().defaults(Rules::new().require(text));
        let result = classify.layer(site).oneshot(get(URL)).await;
        assert_eq!(verdict(&result).class(), Class::Ok, "{text}");
        assert_eq!(text::read(result.unwrap()).await.unwrap(), text);
    }
}

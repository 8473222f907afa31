//! A response's charset, in the order that browsers look for it.

use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use encoding_rs::{Encoding, UTF_8};
use http::{HeaderMap, header::CONTENT_TYPE};

use crate::util::html::{Tag, Token, Tokens, starts_with, take_value};

/// Browsers look this far for a `meta` tag wherever it is, and further only within the `head`.
const PRESCAN_LENGTH: usize = 1024;

/// The response's charset, from all of its body or from its start.
pub(crate) fn of(headers: &HeaderMap, body: &[u8]) -> &'static Encoding {
    of_bom_or_header(headers, body)
        .or_else(|| of_document(headers, body))
        .unwrap_or_else(|| undeclared(headers, body))
}

/// Browsers guess the charset of HTML and of plain text. Other formats, such as JSON, are UTF-8.
fn undeclared(headers: &HeaderMap, body: &[u8]) -> &'static Encoding {
    let is_guessed = media_type(headers).is_none_or(|it| it.starts_with("text/"));
    if !is_guessed || str::from_utf8(body).is_ok() {
        return UTF_8;
    }
    let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
    detector.feed(body, false);
    detector.guess(None, Utf8Detection::Allow)
}

/// The declarations that can be read without knowing the charset.
pub(crate) fn of_bom_or_header(headers: &HeaderMap, body: &[u8]) -> Option<&'static Encoding> {
    if let Some((encoding, _)) = Encoding::for_bom(body) {
        return Some(encoding);
    }
    let mut lines = headers.get_all(CONTENT_TYPE).iter().rev();
    lines.find_map(|line| parameter(line.as_bytes(), "charset"))
}

fn of_document(headers: &HeaderMap, body: &[u8]) -> Option<&'static Encoding> {
    let media_type = media_type(headers);
    let is_html = media_type.as_ref().is_none_or(|it| it.contains("html"));
    let is_xml = media_type.is_some_and(|it| it.ends_with("xml"));
    let mut encoding = if is_html { of_meta_tag(body) } else { None };
    if is_html || is_xml {
        encoding = encoding.or_else(|| of_xml_declaration(body));
    }
    // A declaration that could be read as ASCII is not in UTF-16, whatever it says.
    encoding.map(Encoding::output_encoding)
}

/// The `Content-Type` in lower case, without its parameters.
pub(crate) fn media_type(headers: &HeaderMap) -> Option<String> {
    let line = headers.get_all(CONTENT_TYPE).iter().next_back()?;
    let name = line.as_bytes().split(|byte| b";,".contains(byte)).next()?;
    let name = String::from_utf8_lossy(name.trim_ascii()).to_ascii_lowercase();
    Some(name).filter(|name| !name.is_empty())
}

fn of_meta_tag(body: &[u8]) -> Option<&'static Encoding> {
    let mut tokens = Tokens { rest: body };
    let mut is_in_head = true;
    while is_in_head || body.len() - tokens.rest.len() < PRESCAN_LENGTH {
        let Token::Start(tag) = tokens.next()? else {
            continue;
        };
        if tag.is("body") {
            is_in_head = false;
        } else if tag.is("meta")
            && let Some(encoding) = declared_by(&tag)
        {
            return Some(encoding);
        }
    }
    None
}

fn declared_by(meta: &Tag<'_>) -> Option<&'static Encoding> {
    if let Some(label) = meta.attribute("charset") {
        // In `<meta charset=koi8-r/>`, the slash is a part of the value.
        return Encoding::for_label_no_replacement(label.strip_suffix(b"/").unwrap_or(label));
    }
    let header = meta.attribute("http-equiv")?;
    if !header.eq_ignore_ascii_case(b"content-type") {
        return None;
    }
    parameter(meta.attribute("content")?, "charset")
}

fn of_xml_declaration(body: &[u8]) -> Option<&'static Encoding> {
    let rest = body.trim_ascii_start().strip_prefix(b"<?xml")?;
    parameter(rest.split(|byte| *byte == b'>').next()?, "encoding")
}

/// The charset that `text` names after `name=`.
fn parameter(text: &[u8], name: &str) -> Option<&'static Encoding> {
    let mut starts = (0..text.len()).filter(|at| starts_with(&text[*at..], name.as_bytes()));
    let label = starts.find_map(|at| take_value(&mut &text[at + name.len()..], b";,"))?;
    Encoding::for_label_no_replacement(label)
}

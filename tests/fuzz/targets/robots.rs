//! Any file is read, and any path is matched against it.
#![no_main]

#[allow(dead_code, reason = "the layer uses the rest")]
#[path = "../../../src/robots/file.rs"]
mod file;

libfuzzer_sys::fuzz_target!(|text: &[u8]| {
    let file = file::File::parse(text);
    let last_line = text.rsplit(|byte| *byte == b'\n').next().unwrap();
    let last_line = String::from_utf8_lossy(last_line);
    let token = file::product_token(&last_line);
    file.crawl_delay(token);
    assert!(file.allows(token, &last_line) || !file.is_empty());
});

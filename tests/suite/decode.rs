//! `DecodeLayer`, on bodies as sites send them.

use std::io::{self, Write};

use flate2::{
    Compression, GzBuilder,
    write::{DeflateEncoder, ZlibEncoder},
};
use tower_http::decompression::DecompressionLayer;

use crate::{classify::gzip, prelude::*};

fn zlib(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = ZlibEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn raw_deflate(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = DeflateEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn br(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = brotli::CompressorWriter::new(Vec::new(), 4096, 1, 20);
    encoder.write_all(bytes).unwrap();
    encoder.into_inner()
}

fn zst(bytes: &[u8]) -> Vec<u8> {
    zstd::encode_all(bytes, 1).unwrap()
}

type Encode = fn(&[u8]) -> Vec<u8>;

const CODECS: [(&str, Encode); 5] = [
    ("gzip", gzip),
    ("deflate", zlib),
    ("deflate", raw_deflate),
    ("br", br),
    ("zstd", zst),
];

fn in_chunks(coding: &str, body: &[u8], size: usize) -> Reply {
    let head = Reply::status(200).header("content-encoding", coding);
    let chunks = body.chunks(size).map(Bytes::copy_from_slice);
    chunks.fold(head, Reply::chunk)
}

async fn decoded(reply: Reply) -> Result<Bytes, BoxError> {
    let client = DecodeLayer::new().layer(Mock::always(reply));
    let response = client.oneshot(get(URL)).await.unwrap();
    assert!(!response.headers().contains_key("content-encoding"));
    Ok(response.collect().await?.to_bytes())
}

fn without_last(count: usize, mut bytes: Vec<u8>) -> Vec<u8> {
    bytes.truncate(bytes.len() - count);
    bytes
}

#[tokio::test]
async fn a_sloppy_body_gives_the_whole_page_however_it_is_split() {
    let page = PAGE.as_bytes();
    let (start, end) = page.split_at(20);
    let named = GzBuilder::new().filename("a").comment("b").extra([0; 9]);
    let mut named = named.write(Vec::new(), Compression::fast());
    named.write_all(page).unwrap();
    let skippable = b"\x50\x2a\x4d\x18\x01\0\0\0x".to_vec();
    for (what, coding, body) in [
        (
            "members",
            "gzip",
            [gzip(start), gzip(b""), gzip(end)].concat(),
        ),
        (
            "padded members",
            "gzip",
            [gzip(start), b"\r\n\0".into(), gzip(end)].concat(),
        ),
        ("optional fields", "gzip", named.finish().unwrap()),
        (
            "a comment after",
            "gzip",
            [gzip(page), b"\n<!-- hit -->".into()].concat(),
        ),
        ("no checksum", "gzip", without_last(8, gzip(page))),
        ("half a checksum", "X-GZIP", without_last(4, gzip(page))),
        ("zlib as gzip", "gzip", zlib(page)),
        ("gzip as deflate", "deflate", gzip(page)),
        (
            "two zlib streams",
            "deflate",
            [zlib(start), zlib(end)].concat(),
        ),
        ("no Adler-32", "deflate", without_last(4, zlib(page))),
        ("raw", "deflate", [raw_deflate(page), b"\n".into()].concat()),
        (
            "a line break after",
            "br",
            [br(page), b"\r\n".into()].concat(),
        ),
        (
            "frames",
            "zstd",
            [zst(start), skippable, zst(end), b"\n".into()].concat(),
        ),
        (
            "three deep",
            "br, identity,zstd , gzip",
            gzip(&zst(&br(page))),
        ),
        ("a charset", "UTF-8", page.into()),
        ("a charset and gzip", "gzip, utf-8", gzip(page)),
    ] {
        for size in [1, 7, body.len()] {
            let result = decoded(in_chunks(coding, &body, size)).await;
            assert_eq!(result.expect(what), PAGE, "{what}, in chunks of {size}");
        }
    }
}

#[tokio::test]
async fn a_body_that_may_not_be_whole_is_an_error_that_says_why() {
    let page = PAGE.as_bytes();
    let mut damaged = gzip(page);
    *damaged.last_mut().unwrap() ^= 1;
    for (coding, body, why) in [
        ("gzip", page.to_vec(), "gzip stream is corrupt"),
        ("gzip", damaged, "checksum does not match"),
        (
            "gzip",
            [gzip(page), without_last(12, gzip(page))].concat(),
            "incomplete",
        ),
        (
            "gzip",
            [gzip(page), vec![b'x'; 70_000]].concat(),
            "other bytes follow",
        ),
        (
            "gzip",
            [&b"\x1f\x8b\x08\x08"[..], &[b'x'; 140_000]].concat(),
            "has no end",
        ),
        // These are complete, empty streams, and then text.
        ("br", b"; a comment".to_vec(), "other bytes follow"),
        ("deflate", b"\x03\0text".to_vec(), "other bytes follow"),
        ("compress", page.to_vec(), "\"compress\" is not supported"),
        ("br, br, br, br", br(&br(&br(&br(page)))), "at most 3"),
    ] {
        let error = decoded(in_chunks(coding, &body, 1000)).await.unwrap_err();
        assert!(error.to_string().contains(why), "{why}: {error}");
        let kind = error.downcast::<io::Error>().unwrap().kind();
        assert_eq!(kind, io::ErrorKind::InvalidData);
    }
}

#[tokio::test]
async fn a_later_member_that_is_cut_after_any_of_its_first_bytes_is_an_error() {
    let page = PAGE.as_bytes();
    for (coding, member) in [("gzip", gzip(page)), ("zstd", zst(page))] {
        for length in 1..16 {
            let body = [&member, &member[..length]].concat();
            let result = decoded(in_chunks(coding, &body, 1000)).await;
            assert!(result.is_err(), "{coding}, cut after {length}");
        }
    }
}

#[tokio::test]
async fn random_stacks_give_all_of_the_content_or_an_error() {
    let mut rng = fastrand::Rng::with_seed(16);
    let mut errors = 0;
    for _ in 0..120 {
        let content: Vec<_> = (0..rng.usize(1..80_000))
            .map(|_| rng.u8(b'a'..b'e'))
            .collect();
        let mut body = content.clone();
        let mut names = Vec::new();
        for _ in 0..rng.usize(1..=3) {
            let (name, encode) = CODECS[rng.usize(..CODECS.len())];
            body = encode(&body);
            names.push(name);
        }
        let names = names.join(", ");
        let size = rng.usize(1..5000);
        assert_eq!(
            decoded(in_chunks(&names, &body, size)).await.unwrap(),
            content
        );

        let cut = &body[..rng.usize(1..body.len())];
        match decoded(in_chunks(&names, cut, size)).await {
            Ok(read) => assert_eq!(read, content, "{names}"),
            Err(_) => errors += 1,
        }
    }
    assert!(errors > 100, "{errors}");
}

#[tokio::test]
async fn codings_on_two_lines_are_both_undone_and_trailers_pass() {
    let reply = in_chunks("br", &gzip(&br(PAGE.as_bytes())), 9)
        .header("content-encoding", "gzip")
        .trailer("digest", "1");
    let client = DecodeLayer::new().layer(Mock::always(reply.clone()));
    let body = client
        .oneshot(get(URL))
        .await
        .unwrap()
        .collect()
        .await
        .unwrap();
    assert_eq!(body.trailers().unwrap()["digest"], "1");
    assert_eq!(body.to_bytes(), PAGE);

    // tower-http would undo the first alone, and remove both.
    let client = ServiceBuilder::new()
        .layer(ClassifyLayer::new().defaults(Rules::new().reject("a wall")))
        .layer(DecompressionLayer::new())
        .map_response(normalize_encoding)
        .service(Mock::always(reply));
    assert_eq!(
        fetch(&client, get(URL)).await.unwrap_err().kind(),
        ErrorKind::Config
    );
}

#[tokio::test]
async fn a_coding_that_the_caller_asked_for_is_left_to_it() {
    let site = Mock::always(in_chunks("xz", b"packed", 9));
    let request = Request::get(URL).header("accept-encoding", "gzip, XZ;q=0.5");
    let response = DecodeLayer::new()
        .layer(site)
        .oneshot(request.body(String::new()).unwrap());
    let response = response.await.unwrap();
    assert_eq!(response.headers()["content-encoding"], "xz");
    assert_eq!(response.collect().await.unwrap().to_bytes(), "packed");
}

#[tokio::test]
async fn a_range_is_asked_for_with_no_coding_and_a_part_is_never_decoded() {
    let part = Bytes::from(gzip(PAGE.as_bytes())).slice(5..20);
    let site = Mock::always(
        Reply::status(206)
            .chunk(part.clone())
            .header("content-encoding", "gzip"),
    );
    let request = || {
        Request::get(URL)
            .header("range", "bytes=5-19")
            .body(Full::<Bytes>::default())
    };
    let ours = EgressLayer::new(gateway()).layer(site.clone());
    assert_eq!(
        *fetch(&ours, request().unwrap()).await.unwrap().body(),
        part
    );
    let by_hand = ClassifyLayer::new().layer(DecompressionLayer::new().layer(site.clone()));
    drop(fetch(&by_hand, request().unwrap()).await);
    // With no `Range`, a part is no answer.
    fetch(&ours, get(URL)).await.unwrap_err();
    let hits = site.hits();
    let asked: Vec<_> = hits
        .iter()
        .map(|hit| &hit.headers["accept-encoding"])
        .collect();
    assert_eq!(asked[..3], ["identity", "identity", "zstd,gzip,deflate,br"]);
}

#[tokio::test]
async fn a_bomb_is_inflated_only_as_far_as_it_is_read() {
    let gigabyte = zst(&[b' '; 1 << 20]).repeat(1024);
    let site = Mock::always(in_chunks("zstd, gzip", &gzip(&gigabyte), usize::MAX));
    let client = ClassifyLayer::new().layer(DecodeLayer::new().layer(site));
    let mut response = client.oneshot(get(URL)).await.unwrap();
    let mut next = async || {
        response
            .frame()
            .await
            .unwrap()
            .unwrap()
            .into_data()
            .unwrap()
            .len()
    };
    assert_within(next().await as f64 / f64::from(1 << 20), 4.0, 4.1);
    assert!(next().await <= 32 << 10);
}

#[tokio::test]
async fn endless_empty_members_do_not_hold_off_the_timeout() {
    let reply = in_chunks("gzip", &gzip(b""), 99).fault(Fault::Endless);
    let client = ClassifyLayer::new()
        .defaults(Rules::new().timeout(secs(0.05)))
        .layer(DecodeLayer::new().layer(Mock::always(reply)));
    let error = fetch(&client, get(URL)).await.unwrap_err();
    assert!(error.to_string().contains("timed out"), "{error}");
}

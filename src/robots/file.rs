//! Reads a robots.txt, and matches paths against it.

use std::time::Duration;

use memchr::memmem;

pub(super) const PATH: &str = "/robots.txt";
pub(super) const MAX_LENGTH: usize = 500 << 10;

const BOM: &[u8] = b"\xef\xbb\xbf";

#[derive(Debug, Default)]
pub(super) struct File {
    groups: Vec<Group>,
}

#[derive(Debug, Default)]
struct Group {
    tokens: Vec<Box<str>>,
    rules: Vec<Rule>,
    /// Each `Crawl-delay`, after the number of tokens above it. It does not end the list of tokens.
    delays: Vec<(usize, Duration)>,
    /// A rule has come, even if it was empty, so the next `User-agent` starts another group.
    is_closed: bool,
}

#[derive(Debug)]
struct Rule {
    pattern: Box<[u8]>,
    allows: bool,
}

impl File {
    pub(super) fn parse(mut text: &[u8]) -> Self {
        let is_line_break = |byte: &u8| matches!(byte, b'\n' | b'\r');
        if let Some(kept) = text.get(..MAX_LENGTH).filter(|_| text.len() > MAX_LENGTH) {
            // A rule that is cut short would mean something else.
            text = &kept[..kept.iter().rposition(is_line_break).unwrap_or(0)];
        }
        let mut file = Self::default();
        for line in text.strip_prefix(BOM).unwrap_or(text).split(is_line_break) {
            let line = line.split(|byte| *byte == b'#').next().unwrap_or_default();
            if let Some(colon) = memchr::memchr(b':', line) {
                let key = line[..colon].trim_ascii().to_ascii_lowercase();
                file.add(&key, line[colon + 1..].trim_ascii());
            }
        }
        file
    }

    fn add(&mut self, key: &[u8], value: &[u8]) {
        if key == b"user-agent" && self.groups.last().is_none_or(|group| group.is_closed) {
            self.groups.push(Group::default());
        }
        let Some(group) = self.groups.last_mut() else {
            return;
        };
        let text = String::from_utf8_lossy(value);
        match key {
            b"user-agent" if text.split_whitespace().next() == Some("*") => {
                group.tokens.push("*".into())
            }
            b"user-agent" => group.tokens.push(first_token(&text).into()),
            b"allow" | b"disallow" => {
                group.is_closed = true;
                group.rules.extend((!value.is_empty()).then(|| Rule {
                    pattern: normalize(value).into(),
                    allows: key == b"allow",
                }));
            }
            b"crawl-delay" => {
                let seconds = text.parse::<f64>().ok().filter(|it| *it >= 0.0);
                let delay =
                    seconds.map(|it| Duration::try_from_secs_f64(it).unwrap_or(Duration::MAX));
                group
                    .delays
                    .extend(delay.map(|delay| (group.tokens.len(), delay)));
            }
            _ => {}
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.groups.is_empty()
    }

    /// About how many bytes of memory it takes.
    pub(super) fn size(&self) -> usize {
        let of_group = |group: &Group| {
            let tokens = group.tokens.iter().map(|it| it.len());
            let texts = tokens.chain(group.rules.iter().map(|it| it.pattern.len()));
            let lines = texts.chain(group.delays.iter().map(|_| 0));
            size_of::<Group>()
                + lines
                    .map(|length| 2 * size_of::<Rule>() + length)
                    .sum::<usize>()
        };
        self.groups.iter().map(of_group).sum()
    }

    /// The longest match decides, and `Allow` wins a tie.
    pub(super) fn allows(&self, token: &str, path: &str) -> bool {
        let path = normalize(path.as_bytes());
        let rules = self.groups_for(token).flat_map(|(group, _)| &group.rules);
        let matching = rules.filter(|rule| matches(&rule.pattern, &path));
        let best = matching.map(|rule| (rule.pattern.len(), rule.allows)).max();
        best.is_none_or(|(_, allows)| allows)
    }

    /// It is zero if there is none.
    pub(super) fn crawl_delay(&self, token: &str) -> Duration {
        let delays = self.groups_for(token).filter_map(|(group, index)| {
            let next = group
                .delays
                .iter()
                .find(|(tokens_before, _)| index < *tokens_before);
            next.map(|(_, delay)| *delay)
        });
        delays.max().unwrap_or_default()
    }

    /// Each group that applies, and where it names the token.
    fn groups_for(&self, token: &str) -> impl Iterator<Item = (&Group, usize)> {
        let position = |group: &Group, token: &str| {
            group
                .tokens
                .iter()
                .position(|it| !it.is_empty() && it.eq_ignore_ascii_case(token))
        };
        let is_named = self
            .groups
            .iter()
            .any(|group| position(group, token).is_some());
        let token = if is_named { token } else { "*" };
        self.groups
            .iter()
            .filter_map(move |group| Some((group, position(group, token)?)))
    }
}

/// `Kettle`, for `Kettle/2.0` and for `Mozilla/5.0 (compatible; Kettle/2.0)`.
pub(super) fn product_token(agent: &str) -> &str {
    let own = agent
        .split_once("compatible;")
        .map_or(agent, |(_, own)| own);
    first_token(own.trim_start())
}

fn first_token(text: &str) -> &str {
    let ends_token = |c: char| !c.is_ascii_alphanumeric() && c != '-' && c != '_';
    text.split(ends_token).next().unwrap_or_default()
}

/// Spells a path in one way: with unreserved characters plain, and all that is not ASCII escaped.
fn normalize(mut path: &[u8]) -> Vec<u8> {
    let mut normal = Vec::with_capacity(path.len());
    while let [first, rest @ ..] = path {
        let digits = rest
            .get(..2)
            .filter(|it| *first == b'%' && it.iter().all(u8::is_ascii_hexdigit));
        let escaped = digits.and_then(|it| u8::from_str_radix(str::from_utf8(it).ok()?, 16).ok());
        let byte = escaped.unwrap_or(*first);
        let is_unreserved = byte.is_ascii_alphanumeric() || b"-._~".contains(&byte);
        if is_unreserved || (escaped.is_none() && byte.is_ascii_graphic()) {
            normal.push(byte);
        } else {
            normal.extend(format!("%{byte:02X}").bytes());
        }
        path = if escaped.is_some() { &rest[2..] } else { rest };
    }
    normal
}

/// Each part between stars is taken where it first fits, so the time is linear.
fn matches(pattern: &[u8], path: &[u8]) -> bool {
    let anchored = pattern.strip_suffix(b"$");
    let mut parts = anchored.unwrap_or(pattern).split(|byte| *byte == b'*');
    let Some(mut rest) = path.strip_prefix(parts.next().unwrap_or_default()) else {
        return false;
    };
    if anchored.is_some() {
        let Some(last) = parts.next_back() else {
            return rest.is_empty();
        };
        let Some(before) = rest.strip_suffix(last) else {
            return false;
        };
        rest = before;
    }
    let after = |rest: &'_ [u8], part: &[u8]| Some(memmem::find(rest, part)? + part.len());
    parts
        .try_fold(rest, |rest, part| Some(&rest[after(rest, part)?..]))
        .is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn matches_by_search(pattern: &[u8], path: &[u8]) -> bool {
        match pattern {
            [] => true,
            [b'$'] => path.is_empty(),
            [b'*', rest @ ..] => (0..=path.len()).any(|at| matches_by_search(rest, &path[at..])),
            [first, rest @ ..] => {
                path.first() == Some(first) && matches_by_search(rest, &path[1..])
            }
        }
    }

    #[test]
    fn patterns_match_what_a_full_search_finds() {
        let mut dice = fastrand::Rng::with_seed(1);
        let mut text = |letters: &[u8]| -> Vec<u8> {
            (0..dice.usize(..7))
                .map(|_| letters[dice.usize(..letters.len())])
                .collect()
        };
        for _ in 0..20_000 {
            let (pattern, path) = (text(b"ab**$"), text(b"aab$"));
            assert_eq!(
                matches(&pattern, &path),
                matches_by_search(&pattern, &path),
                "{pattern:?}"
            );
        }
    }

    #[test]
    fn groups_of_one_token_merge_and_the_longest_rule_wins() {
        let file = File::parse(
            "\u{feff}User-agent: *\nDisallow: /\n\nuser-agent: Kettle/2 # ours\r\nDisallow: /a\n\
             Allow: /a/b\nUser-agent: other\nUser-agent: KETTLE\rDisallow: /caf\u{e9}\nDisallow: /t\n\
             Allow: /t\nDisallow: /%7Eme$".as_bytes(),
        );
        for (path, expected) in [
            ("/", true),
            ("/a/c", false),
            ("/a/b/c", true),
            ("/caf%c3%a9", false),
            ("/t", true),
            ("/~me", false),
            ("/~me?x", true),
        ] {
            assert_eq!(file.allows("kettle", path), expected, "{path}");
        }
        assert!(!file.allows("stranger", "/"));
    }

    #[test]
    fn a_delay_is_for_the_tokens_above_it_and_splits_no_group() {
        let file = File::parse(
            b"User-agent: a\nCrawl-delay: 9\nUser-agent: *\nCrawl-delay: .5\nDisallow: /x",
        );
        assert_eq!(
            ["a", "b"].map(|it| file.crawl_delay(it).as_secs_f64()),
            [9.0, 0.5]
        );
        assert!(!file.allows("a", "/x"));
    }

    #[test]
    fn a_long_file_is_read_up_to_its_last_whole_line() {
        let start = "User-agent: *\nDisallow: /a\n#";
        let end = "\nDisallow: /";
        let padding = "x".repeat(MAX_LENGTH - start.len() - end.len());
        let file = File::parse(format!("{start}{padding}{end}b\n").as_bytes());
        assert_eq!(
            ["/a", "/b"].map(|path| file.allows("any", path)),
            [false, true]
        );
    }

    #[test]
    fn the_token_is_the_crawlers_own() {
        for agent in [
            "Kettle/2.0 (+https://a.test)",
            "Mozilla/5.0 (compatible; Kettle/2.0)",
        ] {
            assert_eq!(product_token(agent), "Kettle");
        }
    }
}

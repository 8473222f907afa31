//! The patterns that limit rules to some paths and content types.

use percent_encoding::percent_decode_str;

/// Whether a path matches any of the patterns, however either is percent-encoded.
pub(super) fn any_matches_path(patterns: &[String], path: &str) -> bool {
    let decode = |text| percent_decode_str(text).decode_utf8_lossy();
    let path = decode(path);
    patterns.iter().any(|it| matches(&decode(it), &path))
}

/// Whether all of `text` matches `pattern`, in which `*` stands for any characters.
pub(super) fn matches(pattern: &str, text: &str) -> bool {
    let Some((first, pattern)) = pattern.split_once('*') else {
        return pattern == text;
    };
    let (middle, last) = pattern.rsplit_once('*').unwrap_or(("", pattern));
    let Some(text) = text
        .strip_prefix(first)
        .and_then(|it| it.strip_suffix(last))
    else {
        return false;
    };
    let rest = middle
        .split('*')
        .try_fold(text, |rest, part| Some(rest.split_once(part)?.1));
    rest.is_some()
}

pub(super) fn check_path(key: &str, pattern: &str) -> Result<(), String> {
    if pattern.starts_with(['/', '*']) && !pattern.contains(['?', '#']) {
        return Ok(());
    }
    Err(format!(
        "`{key}` {pattern:?} must start with / or *, and have no query: write \"/products/*\""
    ))
}

pub(super) fn check_content_type(pattern: &str) -> Result<(), String> {
    if pattern.contains(['/', '*']) && !pattern.contains([';', ',', ' ']) {
        return Ok(());
    }
    Err(format!(
        "`content_type` {pattern:?} must be one type with no parameters: write \"text/html\""
    ))
}

#[cfg(test)]
mod tests {
    use super::matches;

    #[test]
    fn a_star_stands_for_any_characters_and_the_rest_must_match_whole() {
        for (pattern, text, expected) in [
            ("/a", "/a", true),
            ("/a", "/ab", false),
            ("/a*", "/a", true),
            ("*.png", "/a/b.png", true),
            ("/a*a", "/a", false),
            ("/*/p/**.html", "/de/p/1.html", true),
            ("/*b*c*", "/cb", false),
        ] {
            assert_eq!(matches(pattern, text), expected, "{pattern} on {text}");
        }
    }
}

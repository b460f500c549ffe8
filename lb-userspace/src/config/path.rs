//! The one form in which the proxy routes and forwards a path, so that it and a backend cannot
//! disagree about what the path names.

use std::borrow::Cow;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Ambiguous(&'static str);

/// Decodes needless escapes, merges slashes and resolves dots (RFC 3986, 6.2.2). Refuses what
/// servers read in different ways.
pub fn normalise_path(path: &str, encoded_slashes: bool) -> Result<Cow<'_, str>, Ambiguous> {
    if !path.starts_with('/') {
        return Err(Ambiguous("the path does not start with a slash"));
    }
    let is_suspect =
        |pair: &[u8]| matches!(pair, [_, b'%' | b'\\' | 0x80..] | [b'/', b'/' | b'.' | b';']);
    if !path.as_bytes().windows(2).any(is_suspect) {
        return Ok(Cow::Borrowed(path));
    }
    let decoded = normalise_escapes(path, encoded_slashes)?;
    let mut normal = String::with_capacity(decoded.len());
    let mut is_folder = false;
    let mut segments = decoded.split('/').peekable();
    while let Some(segment) = segments.next() {
        let is_last = segments.peek().is_none();
        is_folder = matches!(segment, "" | "." | "..");
        match segment {
            "" | "." => {}
            ".." => {
                normal.truncate(normal.rfind('/').ok_or(Ambiguous("the path leaves the root"))?)
            }
            _ if hides_dots(segment, is_last) => {
                return Err(Ambiguous("the path hides a dot segment"));
            }
            _ => normal.extend(["/", segment]),
        }
    }
    if is_folder {
        normal.push('/');
    }
    Ok(Cow::Owned(normal))
}

fn normalise_escapes(path: &str, encoded_slashes: bool) -> Result<String, Ambiguous> {
    let mut normal = String::with_capacity(path.len());
    let mut bytes = path.bytes();
    while let Some(byte) = bytes.next() {
        let mut digit = || char::from(bytes.next()?).to_digit(16);
        let (byte, escaped) = match byte {
            b'%' => {
                let digits = digit().zip(digit()).ok_or(Ambiguous("the path has a bad escape"))?;
                ((digits.0 << 4 | digits.1) as u8, true)
            }
            _ => (byte, false),
        };
        match byte {
            b'\\' => return Err(Ambiguous("the path has a backslash")),
            _ if byte.is_ascii_control() => {
                return Err(Ambiguous("the path has a control character"));
            }
            b'/' if escaped && !encoded_slashes => {
                return Err(Ambiguous("the path has an encoded slash"));
            }
            _ if byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) => {
                normal.push(byte.into());
            }
            _ if escaped || !byte.is_ascii() => normal += &format!("%{byte:02X}"),
            _ => normal.push(byte.into()),
        }
    }
    Ok(normal)
}

/// Some servers drop `;parameters` or decode slashes first, and resolve dots afterwards.
/// Parameters without a name hide a doubled slash, except at the end of the path.
fn hides_dots(segment: &str, is_last: bool) -> bool {
    let last_part = is_last.then(|| segment.matches("%2F").count());
    segment.split("%2F").enumerate().any(|(position, part)| {
        let name = part.split(';').next().and_then(|name| name.split("%3B").next());
        let is_nameless = name == Some("") && !part.is_empty();
        matches!(name, Some("." | "..")) || is_nameless && Some(position) != last_part
    })
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, sample::select};

    use super::*;

    #[test]
    fn equivalent_paths_get_one_form() {
        for (given, normal) in [
            ("/", "/"),
            ("/a/b.c/", "/a/b.c/"),
            ("//a///b", "/a/b"),
            ("/a/./b/../c", "/a/c"),
            ("/a/b/..", "/a/"),
            ("/a/%2e%2E/%61dmin", "/admin"),
            ("/.well-known/x", "/.well-known/x"),
            ("/caf\u{e9}/a%20b%c3%a9", "/caf%C3%A9/a%20b%C3%A9"),
            ("/%252e", "/%252e"),
            ("/app/;jsessionid=x", "/app/;jsessionid=x"),
        ] {
            assert_eq!(normalise_path(given, false).unwrap(), normal);
        }
        assert_eq!(normalise_path("/a%2fb", true).unwrap(), "/a%2Fb");
    }

    #[test]
    fn paths_that_servers_read_differently_are_refused() {
        for path in ["*", "/..", "/a\\b", "/%5c", "/%00", "/%", "/%zz", "/a/..;/b", "/;x/a"] {
            assert!(normalise_path(path, true).is_err(), "{path}");
        }
        assert!(normalise_path("/a%2Fb", false).is_err());
        for path in ["/a/..%2Fb", "/a/..;x", "/;x/", "/;x%2Fa"] {
            assert!(normalise_path(path, true).is_err(), "{path}");
        }
    }

    #[rustfmt::skip]
    const PIECES: &[&str] = &[
        "/", "/", ".", "..", "a", ";", ":", "\\", "é", "%", "2e", "%2e", "%2f", "%3b", "%25", "%61", "%00",
    ];

    proptest! {
        #![proptest_config(crate::fuzz::seeded(2000))]

        #[test]
        fn fuzz_paths(
            path in vec(select(PIECES), 0..10).prop_map(|pieces| format!("/{}", pieces.concat())),
            encoded_slashes: bool,
        ) {
            let normal = normalise_path(&path, encoded_slashes).ok();
            // This one cannot take the short cut.
            let detour = format!("/.{path}");
            prop_assert_eq!(&normalise_path(&detour, encoded_slashes).ok(), &normal);
            let Some(normal) = normal else { return Ok(()) };
            prop_assert_eq!(&normalise_path(&normal, encoded_slashes).unwrap(), &normal);
            prop_assert!(!normal.contains("//") && normal.len() <= 3 * path.len());
            // As read by a server that decodes first, and then drops parameters.
            let decoded = normal.replace("%2F", "/").replace("%3B", ";");
            let mut names = decoded.split('/').map(|segment| segment.split(';').next());
            prop_assert!(names.all(|name| !matches!(name, Some("." | ".."))));
        }
    }
}

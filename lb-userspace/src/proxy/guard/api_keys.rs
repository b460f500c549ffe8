//! A file of API keys, each with the name of its user.

use std::collections::HashMap;

use anyhow::{Result, bail, ensure};
use hyper::header::HeaderValue;
use ring::digest::{SHA256, digest};

const SHORTEST_KEY: usize = 16;

/// Looks up digests, so the time that a look-up takes says nothing about any key.
pub struct ApiKeys(HashMap<[u8; 32], HeaderValue>);

impl ApiKeys {
    /// Each line is a key, or a name and a key. An error never quotes one.
    pub fn parse(text: &str) -> Result<Self> {
        let mut users = HashMap::new();
        for (line, number) in text.trim_start_matches('\u{feff}').lines().zip(1..) {
            let (name, key) = match line.split_whitespace().collect::<Vec<_>>()[..] {
                [] => continue,
                [first, ..] if first.starts_with('#') => continue,
                [key] => (format!("key-{number}"), key),
                [name, key] => (name.to_owned(), key),
                _ => bail!("line {number} has more than two words; write a name and a key"),
            };
            ensure!(
                key.len() >= SHORTEST_KEY,
                "the key on line {number} could be guessed; use at least {SHORTEST_KEY} characters"
            );
            let Ok(name) = HeaderValue::try_from(name) else {
                bail!("the name on line {number} has a control character; remove it");
            };
            let earlier = users.insert(fingerprint(key.as_bytes()), name);
            ensure!(earlier.is_none(), "line {number} repeats a key; give each user their own");
        }
        Ok(Self(users))
    }

    pub fn user(&self, key: &[u8]) -> Option<HeaderValue> {
        self.0.get(&fingerprint(key)).cloned()
    }
}

fn fingerprint(key: &[u8]) -> [u8; 32] {
    digest(&SHA256, key).as_ref().try_into().expect("the size of SHA-256")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_are_read_as_people_save_them() {
        let text = "\u{feff}# keys\r\n\r\n ann  0123456789abcdef \r\nfedcba9876543210\r\n";
        let keys = ApiKeys::parse(text).unwrap();
        assert_eq!(keys.user(b"0123456789abcdef").unwrap(), "ann");
        assert_eq!(keys.user(b"fedcba9876543210").unwrap(), "key-4");
        assert_eq!(keys.user(b"ann"), None);
    }

    #[test]
    fn errors_give_the_line_and_not_the_key() {
        let error = ApiKeys::parse("\nann hunter2").err().unwrap().to_string();
        assert!(error.contains("line 2") && !error.contains("hunter2"), "{error}");
    }
}

//! A config as text, and the way from there to a `Config`.

use std::{fs::File, io::Read, path::Path};

use serde::{Deserialize, Serialize};
use toml::de::DeTable;

use super::{Config, Error, Problem, decode, limits, rules};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Source {
    /// What errors call it: usually a path.
    pub name: String,
    pub text: String,
}

pub fn load(path: &Path) -> Result<Config, Error> {
    Source::read(path)?.parse()
}

pub fn parse(name: &str, text: &str) -> Result<Config, Error> {
    check_size(name, text.len())?;
    let text = text.trim_start_matches('\u{feff}');
    let root = DeTable::parse(text).map_err(|error| Error::syntax(name, text, &error))?;
    let root = root.get_ref();
    decode::config(root)
        .and_then(|config| rules::check(&config).map(|()| config))
        .map_err(|problem| Error::in_document(name, text, root, problem))
}

impl Source {
    pub fn read(path: &Path) -> Result<Self, Error> {
        let name = path.display().to_string();
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(limits::FILE_BYTES as u64 + 1).read_to_end(&mut bytes))
            .map_err(|error| {
                let cause = format!("cannot read the config: {error}");
                Error::about(&name, Problem::new(cause, "name a file that this user may read"))
            })?;
        check_size(&name, bytes.len())?;
        let text = String::from_utf8(bytes).map_err(|error| {
            let problem = Problem::new("the config is not UTF-8 text", "save it as UTF-8");
            let start = error.utf8_error().valid_up_to();
            Error::at(&name, &String::from_utf8_lossy(error.as_bytes()), start..start, problem)
        })?;
        Ok(Self { name, text })
    }

    pub fn parse(&self) -> Result<Config, Error> {
        parse(&self.name, &self.text)
    }

    /// Tells whether the text has changed. It is stored, so the hash is part of the format.
    pub(super) fn digest(&self) -> String {
        format!("{:032x}", xxhash_rust::xxh3::xxh3_128(self.text.as_bytes()))
    }
}

fn check_size(name: &str, bytes: usize) -> Result<(), Error> {
    if bytes <= limits::FILE_BYTES {
        return Ok(());
    }
    let cause = format!("the config is larger than the limit of {} MiB", limits::FILE_BYTES >> 20);
    Err(Error::about(name, Problem::new(cause, "check that this is the right file, or shorten it")))
}

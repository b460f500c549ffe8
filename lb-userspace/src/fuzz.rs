//! Inputs for the `fuzz_*` tests: valid samples, with a few edits that shrink to the one that matters.
//!
//! Each test plays one seed briefly. `cargo xtask fuzz` plays others for longer.

use proptest::{
    collection::vec,
    prelude::*,
    sample::{Index, select},
    test_runner::RngSeed,
};
use serde_json::{Value, json};

/// Numbers at the edges of their types, and characters that mean something to some reader.
#[rustfmt::skip]
pub const TEXT: &[&str] = &[
    "0", "1", "00", "255", "256", "65535", "65536", "4294967296", "18446744073709551615", "-", "+",
    ".", ":", "::", "[", "]", "/", "*", "%", "_", "@", "#", "=", ",", "'", "\"", "\\", " ", "\t",
    "\r", "\n", "\0", "\u{1b}", "é", "İ", "\u{a0}", "\u{feff}", "\u{202e}", "🦀", "::ffff:",
    "a-label-of-63-bytes-which-is-the-most-that-a-name-in-dns-allows.",
];

/// Ether types, protocol numbers, lengths and fragment fields.
#[rustfmt::skip]
pub const PACKET: &[&[u8]] = &[
    &[0], &[1], &[4], &[6], &[17], &[43], &[44], &[51], &[58], &[60], &[0x45], &[0x46], &[0x4f],
    &[0x60], &[0xff], &[0, 0], &[0, 20], &[0, 28], &[0x1f, 0xf8], &[0x20, 0], &[0x20, 1], &[0x40, 0],
    &[0xff, 0xc1], &[0xff, 0xff], &[0x81, 0, 0, 3], &[44, 0, 1, 4, 0, 0, 0, 0],
];

const MOST_EDITS: usize = 4;

/// `PROPTEST_RNG_SEED` and `PROPTEST_CASES` override these.
pub fn seeded(cases: u32) -> ProptestConfig {
    let rng_seed = RngSeed::Fixed(1);
    ProptestConfig { rng_seed, failure_persistence: None, ..ProptestConfig::with_cases(cases) }
}

/// One of the samples, with bytes changed, cut, repeated or replaced by `words`.
pub fn damaged<S: AsRef<[u8]>, W: AsRef<[u8]>>(
    samples: &[S],
    words: &[W],
) -> BoxedStrategy<Vec<u8>> {
    let samples: Vec<_> = samples.iter().map(|sample| sample.as_ref().to_vec()).collect();
    (select(samples), vec(edit(words), 1..=MOST_EDITS))
        .prop_map(|(sample, edits)| edits.iter().fold(sample, |bytes, edit| edit.apply(bytes)))
        .boxed()
}

pub fn damaged_text(samples: &[&str], words: &[&str]) -> BoxedStrategy<String> {
    damaged(samples, words).prop_map(|bytes| String::from_utf8_lossy(&bytes).into()).boxed()
}

/// A document whose syntax stays sound, so that the edits reach the code behind the parser.
/// Its values are removed, repeated, damaged, or replaced by `values` or by each other.
pub fn reshaped(sample: Value, values: Vec<Value>) -> BoxedStrategy<Value> {
    let reshape = prop_oneof![
        2 => Just(Reshape::Remove),
        2 => select(values).prop_map(Reshape::Replace),
        3 => any::<Index>().prop_map(Reshape::TakeFromNamesake),
        2 => edit(TEXT).prop_map(Reshape::Damage),
        1 => edit(TEXT).prop_map(Reshape::Repeat),
    ];
    vec((any::<Index>(), reshape), 1..=MOST_EDITS)
        .prop_map(move |edits| {
            let mut document = sample.clone();
            edits.iter().for_each(|(at, edit)| edit.apply(&mut document, at));
            document
        })
        .boxed()
}

/// For [`reshaped`], on what is stored as JSON.
pub fn stored_values() -> Vec<Value> {
    let settings = json!({ "weight": u32::MAX, "backup": true, "quic_id": [] });
    let time = json!({ "secs_since_epoch": i64::MAX, "nanos_since_epoch": 999_999_999 });
    let texts = ["", "10.0.2.9", "127.0.0.1", "10.0.2.1:80", "a.test"].map(Value::from);
    let others = [json!(null), json!(true), json!([]), json!({}), settings, time];
    let numbers = [0, 1, 65_536, u32::MAX.into(), i64::MAX as u64, u64::MAX].map(Value::from);
    [&texts[..], &others, &numbers].concat()
}

/// Asserts that a message is short, and cannot drive a terminal.
#[track_caller]
pub fn assert_readable(message: impl ToString) {
    let message = message.to_string();
    let is_plain = !message.contains(|letter: char| letter.is_control() && letter != '\n');
    assert!(is_plain && (1..16 << 10).contains(&message.len()), "{message:?}");
}

#[derive(Clone, Debug)]
enum Edit {
    Add(Index, u8),
    Overwrite(Index, Vec<u8>),
    Insert(Index, Vec<u8>),
    Cut(Index, usize),
    Repeat(Index, usize),
    Truncate(Index),
}

#[derive(Clone, Debug)]
enum Reshape {
    Remove,
    Replace(Value),
    /// From a place with the same key, or from any item of a list.
    TakeFromNamesake(Index),
    Damage(Edit),
    /// In a table, under a damaged key.
    Repeat(Edit),
}

fn edit<W: AsRef<[u8]>>(words: &[W]) -> BoxedStrategy<Edit> {
    let word = select(words.iter().map(|word| word.as_ref().to_vec()).collect::<Vec<_>>());
    let (at, step) = (any::<Index>, prop_oneof![Just(1), Just(u8::MAX), any::<u8>()]);
    prop_oneof![
        4 => (at(), step).prop_map(|(at, step)| Edit::Add(at, step)),
        4 => (at(), word.clone()).prop_map(|(at, word)| Edit::Overwrite(at, word)),
        3 => (at(), word).prop_map(|(at, word)| Edit::Insert(at, word)),
        2 => (at(), 1..9_usize).prop_map(|(at, length)| Edit::Cut(at, length)),
        1 => (at(), 1..65_usize).prop_map(|(at, length)| Edit::Repeat(at, length)),
        1 => at().prop_map(Edit::Truncate),
    ]
    .boxed()
}

impl Edit {
    fn apply(&self, mut bytes: Vec<u8>) -> Vec<u8> {
        let end = bytes.len();
        let span = |at: &Index, length: usize| {
            let start = at.index(end + 1);
            start..end.min(start + length)
        };
        let (span, new) = match self {
            Self::Add(at, step) => {
                (span(at, 1), bytes[span(at, 1)].iter().map(|it| it.wrapping_add(*step)).collect())
            }
            Self::Overwrite(at, word) => (span(at, word.len()), word.clone()),
            Self::Insert(at, word) => (span(at, 0), word.clone()),
            Self::Cut(at, length) => (span(at, *length), Vec::new()),
            Self::Repeat(at, length) => (span(at, 0), bytes[span(at, *length)].to_vec()),
            Self::Truncate(at) => (span(at, end), Vec::new()),
        };
        bytes.splice(span, new);
        bytes
    }

    fn apply_to_text(&self, text: &str) -> String {
        String::from_utf8_lossy(&self.apply(text.into())).into()
    }
}

impl Reshape {
    fn apply(&self, document: &mut Value, at: &Index) {
        let mut places = Vec::new();
        list_places(document, "", &mut places);
        if places.is_empty() {
            return;
        }
        let (parent, key) = at.get(&places);
        let value_at = |parent: &str, key: &Key| key.of(document.pointer(parent).unwrap());
        let old = value_at(parent, key);
        let new = match (self, &old) {
            (Self::Remove, _) => None,
            (Self::Replace(value), _) => Some(value.clone()),
            (Self::TakeFromNamesake(which), _) => {
                let is_namesake = |(other_parent, other): &&(String, Key)| match (key, other) {
                    (Key::Item(_), Key::Item(_)) => {
                        parent.rsplit('/').next() == other_parent.rsplit('/').next()
                    }
                    _ => key == other,
                };
                let (parent, key) = *which.get(&Vec::from_iter(places.iter().filter(is_namesake)));
                Some(value_at(parent, key))
            }
            (Self::Damage(edit), Value::String(text)) => Some(edit.apply_to_text(text).into()),
            (Self::Damage(_), Value::Bool(is_on)) => Some((!is_on).into()),
            (Self::Damage(edit), Value::Number(number)) => {
                edit.apply_to_text(&number.to_string()).parse().ok()
            }
            (Self::Damage(_) | Self::Repeat(_), _) => Some(old),
        };
        match (document.pointer_mut(parent).unwrap(), key, new, self) {
            (Value::Object(table), Key::Name(name), Some(new), Self::Repeat(edit)) => {
                table.insert(edit.apply_to_text(name), new);
            }
            (Value::Array(list), _, Some(new), Self::Repeat(_)) => list.push(new),
            (table, Key::Name(name), Some(new), _) => table[name] = new,
            (list, Key::Item(index), Some(new), _) => list[index] = new,
            (Value::Object(table), Key::Name(name), None, _) => drop(table.remove(name)),
            (Value::Array(list), Key::Item(index), None, _) => drop(list.remove(*index)),
            _ => unreachable!("a place lies in a table or a list"),
        }
    }
}

#[derive(PartialEq)]
enum Key {
    Name(String),
    Item(usize),
}

impl Key {
    fn of(&self, parent: &Value) -> Value {
        match self {
            Self::Name(name) => parent[name].clone(),
            Self::Item(index) => parent[index].clone(),
        }
    }
}

/// Each value below `value`, as its parent's JSON pointer and its key there.
fn list_places(value: &Value, pointer: &str, places: &mut Vec<(String, Key)>) {
    for (name, child) in value.as_object().into_iter().flatten() {
        places.push((pointer.into(), Key::Name(name.clone())));
        let step = name.replace('~', "~0").replace('/', "~1");
        list_places(child, &format!("{pointer}/{step}"), places);
    }
    for (index, child) in value.as_array().into_iter().flatten().enumerate() {
        places.push((pointer.into(), Key::Item(index)));
        list_places(child, &format!("{pointer}/{index}"), places);
    }
}

//! Writes a small database in the MaxMind DB format: an IPv6 tree with 32-bit records.

use std::net::IpAddr;

#[derive(Clone, Copy)]
enum Branch {
    Empty,
    Node(usize),
    Data(usize),
}

/// Each network is given as `ADDRESS/LENGTH CONTINENT COUNTRY [SUBDIVISION]`. None may overlap.
pub fn database(networks: &[&str]) -> Vec<u8> {
    let (mut nodes, mut data) = (vec![[Branch::Empty; 2]], Vec::new());
    for network in networks {
        let words: Vec<_> = network.split([' ', '/']).collect();
        let (bits, length) = match (words[0].parse().unwrap(), words[1].parse::<u32>().unwrap()) {
            (IpAddr::V4(address), length) => (address.to_bits().into(), 96 + length),
            (IpAddr::V6(address), length) => (address.to_bits(), length),
        };
        let mut node = 0;
        for depth in 1..=length {
            let side = (bits >> (128 - depth)) as usize & 1;
            match nodes[node][side] {
                _ if depth == length => nodes[node][side] = Branch::Data(data.len()),
                Branch::Node(next) => node = next,
                _ => {
                    nodes[node][side] = Branch::Node(nodes.len());
                    node = nodes.len();
                    nodes.push([Branch::Empty; 2]);
                }
            }
        }
        let place = |key, code| map(&[("geoname_id", number(1)), (key, text(code))]);
        let mut record =
            vec![("continent", place("code", words[2])), ("country", place("iso_code", words[3]))];
        record.extend(words.get(4).map(|it| ("subdivisions", list(&place("iso_code", it)))));
        data.extend(map(&record));
    }

    let records = nodes.iter().flatten().map(|branch| match *branch {
        Branch::Empty => nodes.len(),
        Branch::Node(node) => node,
        Branch::Data(offset) => nodes.len() + 16 + offset,
    });
    let tree = records.flat_map(|record| (record as u32).to_be_bytes()).collect();
    let metadata = map(&[
        ("binary_format_major_version", short(2)),
        ("binary_format_minor_version", short(0)),
        ("build_epoch", vec![1, 2, 1]),
        ("database_type", text("Test-City")),
        ("description", map(&[("en", text("made up"))])),
        ("ip_version", short(6)),
        ("languages", list(&text("en"))),
        ("node_count", number(nodes.len() as u32)),
        ("record_size", short(32)),
    ]);
    [tree, vec![0; 16], data, b"\xab\xcd\xefMaxMind.com".into(), metadata].concat()
}

/// A value starts with its type in three bits and its size in five.
fn value(kind: u8, size: usize, bytes: &[u8]) -> Vec<u8> {
    [&[kind << 5 | size as u8], bytes].concat()
}

fn text(text: &str) -> Vec<u8> {
    value(2, text.len(), text.as_bytes())
}

fn short(number: u16) -> Vec<u8> {
    value(5, 2, &number.to_be_bytes())
}

fn number(number: u32) -> Vec<u8> {
    value(6, 4, &number.to_be_bytes())
}

fn map(entries: &[(&str, Vec<u8>)]) -> Vec<u8> {
    let bytes = entries.iter().flat_map(|(key, value)| [text(key), value.clone()].concat());
    value(7, entries.len(), &Vec::from_iter(bytes))
}

/// Of one item. A type above 7 follows in a byte of its own, less 7.
fn list(item: &[u8]) -> Vec<u8> {
    value(0, 1, &[&[4], item].concat())
}

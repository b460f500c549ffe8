//! Finds a client's region, and the widest network around it that has the same.

use std::{
    collections::{BTreeMap, HashMap},
    net::IpAddr,
    sync::Arc,
};

use arc_swap::ArcSwap;
use ipnet::IpNet;
use maxminddb::Reader;
use serde::Deserialize;

use super::family;
use crate::config::dns::{Area, Region};

/// Read into memory, since a mapped file that is overwritten would crash the process.
pub type Database = Arc<ArcSwap<Reader<Vec<u8>>>>;

pub struct Regions {
    /// For each family, the addresses at which the longest matching prefix changes.
    borders: [BTreeMap<u128, Option<Arc<str>>>; 2],
    areas: HashMap<Area, Arc<str>>,
    database: Option<Database>,
}

/// What is read of a record in a country or city database.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Location<'a> {
    #[serde(borrow)]
    continent: Code<'a>,
    country: Code<'a>,
    subdivisions: Vec<Code<'a>>,
}

#[derive(Default, Deserialize)]
struct Code<'a> {
    #[serde(alias = "iso_code")]
    code: Option<&'a str>,
}

impl Regions {
    pub fn new(regions: &BTreeMap<String, Region>, database: Option<Database>) -> Self {
        let (mut prefixes, mut areas) = (Vec::new(), HashMap::new());
        for (name, region) in regions {
            let name = Arc::<str>::from(name.as_str());
            prefixes.extend(region.prefixes.iter().map(|prefix| (*prefix, name.clone())));
            areas.extend(region.areas.iter().map(|area| (area.clone(), name.clone())));
        }
        // Wider ones first, so that each lies within one stretch, and splits it.
        prefixes.sort_by_key(|(prefix, _)| prefix.prefix_len());
        let mut borders = [(); 2].map(|()| BTreeMap::from([(0, None)]));
        for (prefix, name) in prefixes {
            let borders = &mut borders[family(prefix.addr())];
            let (first, end) = bounds(prefix);
            let around = stretch(borders, first).1.clone();
            if let Some(end) = end {
                borders.entry(end).or_insert(around);
            }
            borders.insert(first, Some(name));
        }
        Self { borders, areas, database }
    }

    /// What `accept` makes of the first region that it takes: that of the longest prefix, or else
    /// of the smallest area. With it comes the scope: all addresses that share so many bits with
    /// this one get the same.
    pub(super) fn locate<T>(
        &self,
        address: IpAddr,
        accept: impl Fn(&str) -> Option<T>,
    ) -> (Option<T>, u8) {
        let (borders, bits) = (&self.borders[family(address)], aligned(address));
        let (first, region) = stretch(borders, bits);
        let next = borders.range(first..).nth(1).map(|(border, _)| *border);
        let outsiders = first.checked_sub(1).into_iter().chain(next);
        let scope = outsiders.map(|it| (it ^ bits).leading_zeros() as u8 + 1).max().unwrap_or(0);
        if let Some(accepted) = region.as_deref().and_then(&accept) {
            return (Some(accepted), scope);
        }
        let (areas, width) = self.areas_of(address).unwrap_or_default();
        (areas.iter().find_map(|area| accept(self.areas.get(area)?)), scope.max(width))
    }

    /// The smallest first, and the length of the database's prefix.
    fn areas_of(&self, address: IpAddr) -> Option<(Vec<Area>, u8)> {
        let database = self.database.as_ref()?.load();
        let found = database.lookup(address).ok()?;
        let network = found.network().ok().filter(|it| it.is_ipv4() == address.is_ipv4());
        let Location { continent, country, subdivisions } =
            found.decode().ok().flatten().unwrap_or_default();
        let parts = subdivisions.iter().rev().filter_map(|part| country.code.zip(part.code));
        let areas = (parts.map(|(country, part)| Area::Subdivision(format!("{country}-{part}"))))
            .chain(country.code.map(|code| Area::Country(code.into())))
            .chain(continent.code.map(|code| Area::Continent(code.into())));
        Some((areas.collect(), network.map_or(0, |it| it.prefix())))
    }
}

fn stretch<T>(borders: &BTreeMap<u128, T>, bits: u128) -> (u128, &T) {
    let (first, region) = borders.range(..=bits).next_back().expect("0 is always a border");
    (*first, region)
}

/// Its first address, and the first after it if there is one.
fn bounds(prefix: IpNet) -> (u128, Option<u128>) {
    let first = aligned(prefix.network());
    let last = first | u128::MAX.unbounded_shr(prefix.prefix_len().into());
    (first, last.checked_add(1))
}

/// With the first bit of either family at the top.
fn aligned(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => u128::from(address.to_bits()) << 96,
        IpAddr::V6(address) => address.to_bits(),
    }
}

//! Figures that are kept by backend number, and looked up by pool and endpoint.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use super::numbering::Member;
use crate::config::Endpoint;

/// The backends' numbers at one moment. A copy costs nothing, and shares all that stays the same.
#[derive(Clone, Debug, Default)]
pub struct Directory(Arc<HashMap<Arc<str>, Arc<Numbers>>>);

type Numbers = BTreeMap<Endpoint, u16>;

#[derive(Clone, Debug, Default)]
pub struct ByBackend<T> {
    pub directory: Directory,
    pub by_number: Vec<T>,
}

impl Directory {
    pub fn insert(&mut self, (pool, endpoint): &Member, number: u16) {
        let numbers = Arc::make_mut(&mut self.0).entry(pool.clone()).or_default();
        Arc::make_mut(numbers).insert(*endpoint, number);
    }

    pub fn remove(&mut self, (pool, endpoint): &Member) {
        let pools = Arc::make_mut(&mut self.0);
        let Some(numbers) = pools.get_mut(pool) else { return };
        Arc::make_mut(numbers).remove(endpoint);
        if numbers.is_empty() {
            pools.remove(pool);
        }
    }

    pub fn number(&self, pool: &str, endpoint: Endpoint) -> Option<u16> {
        self.0.get(pool)?.get(&endpoint).copied()
    }

    pub fn numbers(&self) -> impl Iterator<Item = u16> {
        self.0.values().flat_map(|numbers| numbers.values().copied())
    }
}

impl<T: Copy + Default> ByBackend<T> {
    /// Looks up one pool's backends. One that had no number has the default.
    pub fn of_pool<'a>(&'a self, pool: &str) -> impl Fn(Endpoint) -> T + use<'a, T> {
        let numbers = self.directory.0.get(pool);
        move |endpoint| {
            let number = numbers.and_then(|numbers| numbers.get(&endpoint));
            number.map(|&number| self.by_number[usize::from(number)]).unwrap_or_default()
        }
    }

    /// `None` if the pool had no backend.
    pub fn all_of(&self, pool: &str) -> Option<impl Iterator<Item = T>> {
        let numbers = self.directory.0.get(pool)?.values();
        Some(numbers.map(|&number| self.by_number[usize::from(number)]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_keep_their_backend_when_its_number_passes_on() {
        let [old, new] = ["10.0.0.1", "10.0.0.2"].map(|it| it.parse::<Endpoint>().unwrap());
        let mut directory = Directory::default();
        directory.insert(&("a".into(), old), 1);
        let earlier = ByBackend { directory: directory.clone(), by_number: vec![0, 7] };
        directory.remove(&("a".into(), old));
        directory.insert(&("b".into(), new), 1);
        let later = ByBackend { directory, by_number: vec![0, 9] };

        assert_eq!([earlier.of_pool("a")(old), earlier.of_pool("b")(new)], [7, 0]);
        assert_eq!([later.of_pool("a")(old), later.of_pool("b")(new)], [0, 9]);
        assert!(later.all_of("a").is_none() && later.all_of("b").unwrap().eq([9]));
    }
}

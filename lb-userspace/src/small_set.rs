//! An ordered set for the case of one item, which thousands of backends each have.
//! A `BTreeSet` takes room for eleven.

pub struct SmallSet<T>(Vec<T>);

impl<T: Ord> SmallSet<T> {
    pub fn insert(&mut self, item: T) {
        if let Err(place) = self.0.binary_search(&item) {
            self.0.reserve_exact(1);
            self.0.insert(place, item);
        }
    }

    pub fn remove(&mut self, item: &T) {
        if let Ok(place) = self.0.binary_search(item) {
            self.0.remove(place);
        }
    }

    pub fn contains(&self, item: &T) -> bool {
        self.0.binary_search(item).is_ok()
    }
}

impl<T> Default for SmallSet<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> std::ops::Deref for SmallSet<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn it_behaves_as_a_set() {
        let (mut set, mut model) = (SmallSet::default(), BTreeSet::new());
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let item = random.u8(..8);
            assert_eq!(set.contains(&item), model.contains(&item));
            if random.bool() {
                set.insert(item);
                model.insert(item);
            } else {
                set.remove(&item);
                model.remove(&item);
            }
            assert!(set.iter().eq(&model));
        }
    }
}

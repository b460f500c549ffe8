//! A set of hand-off slots, in at most 8 KiB.

use bytes::Bytes;

const BITMAP_BYTES: usize = (1 << 16) / 8;

/// Kept as it is sent: a sorted list while that is smaller than a bitmap.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Slots(Bytes);

impl Slots {
    /// The hand-off slot of a flow, whatever the size of its pool's table.
    pub fn of(flow: &lb_common::hash::Flow) -> u16 {
        (flow.hash() >> 16) as u16
    }

    /// In ascending order.
    pub fn iter(&self) -> impl Iterator<Item = u16> {
        let (bitmap, list) =
            if self.0.len() == BITMAP_BYTES { (&*self.0, &[][..]) } else { (&[][..], &*self.0) };
        ones(bitmap).chain(list.as_chunks().0.iter().copied().map(u16::from_le_bytes))
    }

    pub fn is_empty(&self) -> bool {
        self.iter().next().is_none()
    }

    /// `None` if `bytes` is neither form.
    pub(super) fn decode(bytes: Vec<u8>) -> Option<Self> {
        let length = bytes.len();
        let slots = Self(bytes.into());
        let is_list = || length.is_multiple_of(2) && slots.iter().is_sorted_by(|a, b| a < b);
        (length == BITMAP_BYTES || length < BITMAP_BYTES && is_list()).then_some(slots)
    }

    pub(super) fn encode(self) -> Vec<u8> {
        self.0.into()
    }
}

impl FromIterator<u16> for Slots {
    fn from_iter<T: IntoIterator<Item = u16>>(slots: T) -> Self {
        let mut slots = slots.into_iter().peekable();
        if slots.peek().is_none() {
            return Self::default();
        }
        let mut bitmap = vec![0_u8; BITMAP_BYTES];
        slots.for_each(|slot| bitmap[usize::from(slot / 8)] |= 1 << (slot % 8));
        let count: u32 = bitmap.iter().map(|byte| byte.count_ones()).sum();
        if count as usize * 2 >= BITMAP_BYTES {
            return Self(bitmap.into());
        }
        Self(ones(&bitmap).flat_map(u16::to_le_bytes).collect())
    }
}

fn ones(bitmap: &[u8]) -> impl Iterator<Item = u16> {
    (0_u16..).zip(bitmap.as_chunks().0).flat_map(|(index, &word)| {
        let mut left = u64::from_le_bytes(word);
        std::iter::from_fn(move || {
            let bit = (left != 0).then(|| left.trailing_zeros() as u16)?;
            left &= left - 1;
            Some(index * 64 + bit)
        })
    })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn a_set_of_any_size_survives_the_wire() {
        let mut all: Vec<u16> = (0..=u16::MAX).collect();
        fastrand::Rng::with_seed(1).shuffle(&mut all);
        for size in [0, 1, 4095, 4096, 4097, 65_536] {
            let bytes = all[..size].iter().chain(&all[..size]).copied().collect::<Slots>().encode();
            assert_eq!(bytes.len(), (size * 2).min(8192));
            let expected: BTreeSet<_> = all[..size].iter().copied().collect();
            assert!(Slots::decode(bytes).unwrap().iter().eq(expected));
        }
    }

    #[test]
    fn other_bytes_are_refused() {
        for bytes in [vec![1], vec![2, 0, 1, 0], vec![1, 0, 1, 0], vec![0; 8194]] {
            assert_eq!(Slots::decode(bytes), None);
        }
    }
}

//! A cache of per-call dispatch decisions, since applications repeat the same calls.

use std::hash::{BuildHasher, Hash};

use rustc_hash::FxBuildHasher;

const SLOT_COUNT: usize = 64;

/// A new key evicts the entry in its slot.
pub struct DirectMappedCache<K, V>(Box<[Option<(K, V)>; SLOT_COUNT]>);

impl<K, V> Default for DirectMappedCache<K, V> {
    fn default() -> Self {
        Self(Box::new(std::array::from_fn(|_| None)))
    }
}

impl<K: Hash + Eq, V> DirectMappedCache<K, V> {
    #[inline(always)]
    pub fn get(&self, key: &K) -> Option<&V> {
        let (stored_key, value) = self.0[get_slot_index(key)].as_ref()?;
        (stored_key == key).then_some(value)
    }

    pub fn insert(&mut self, key: K, value: V) -> &V {
        &self.0[get_slot_index(&key)].insert((key, value)).1
    }
}

#[inline(always)]
fn get_slot_index(key: &impl Hash) -> usize {
    FxBuildHasher.hash_one(key) as usize % SLOT_COUNT
}

//! The sequence of switches that a logical edge passes through.

use std::rc::Rc;

use rustc_hash::FxHashMap;

/// Sequences up to this length are copied when joined; longer ones are shared.
const MAX_COPIED_LEN: usize = 32;
/// Bounds a rope's recursion depth, and the loops that it can accumulate.
const MAX_CONCATENATIONS: usize = 1024;

/// A rope of switches. Copying at every join would be quadratic in the network's diameter.
#[derive(Clone)]
pub enum SwitchPath {
    /// A sequence of switches without loops.
    Flat(Rc<[u32]>),
    Rope(Rc<Concatenation>),
}

pub struct Concatenation {
    prefix: SwitchPath,
    switch: u32,
    suffix: SwitchPath,
    endpoints: [u32; 2],
    len: usize,
    /// The number of concatenations in the rope, including this one.
    concatenation_count: usize,
}

impl Default for SwitchPath {
    fn default() -> Self {
        Self::Flat(Rc::default())
    }
}

impl SwitchPath {
    pub fn join(prefix: &Self, switch: u32, suffix: &Self) -> Self {
        let rope = Concatenation {
            prefix: prefix.clone(),
            switch,
            suffix: suffix.clone(),
            endpoints: [prefix.first(), suffix.last()].map(|end| end.unwrap_or(switch)),
            len: prefix.len() + 1 + suffix.len(),
            concatenation_count: prefix.count_concatenations() + 1 + suffix.count_concatenations(),
        };
        if rope.len <= MAX_COPIED_LEN || rope.concatenation_count > MAX_CONCATENATIONS {
            Self::Flat(rope.to_path())
        } else {
            Self::Rope(Rc::new(rope))
        }
    }

    pub fn first(&self) -> Option<u32> {
        match self {
            Self::Flat(path) => path.first().copied(),
            Self::Rope(rope) => Some(rope.endpoints[0]),
        }
    }

    pub fn last(&self) -> Option<u32> {
        match self {
            Self::Flat(path) => path.last().copied(),
            Self::Rope(rope) => Some(rope.endpoints[1]),
        }
    }

    /// Includes a rope's loops.
    pub fn len(&self) -> usize {
        match self {
            Self::Flat(path) => path.len(),
            Self::Rope(rope) => rope.len,
        }
    }

    /// The switches in order, without loops.
    pub fn to_path(&self) -> Rc<[u32]> {
        match self {
            Self::Flat(path) => path.clone(),
            Self::Rope(rope) => rope.to_path(),
        }
    }

    fn count_concatenations(&self) -> usize {
        match self {
            Self::Flat(_) => 0,
            Self::Rope(rope) => rope.concatenation_count,
        }
    }

    fn append_to(&self, walk: &mut Vec<u32>) {
        match self {
            Self::Flat(path) => walk.extend_from_slice(path),
            Self::Rope(rope) => rope.append_to(walk),
        }
    }
}

impl Concatenation {
    fn append_to(&self, walk: &mut Vec<u32>) {
        self.prefix.append_to(walk);
        walk.push(self.switch);
        self.suffix.append_to(walk);
    }

    /// Removes loops by continuing from each switch's last occurrence.
    fn to_path(&self) -> Rc<[u32]> {
        let mut walk = Vec::with_capacity(self.len);
        self.append_to(&mut walk);
        let last_indices: FxHashMap<u32, usize> = walk.iter().copied().zip(0..).collect();
        let next_switch = |switch: &u32| walk.get(last_indices[switch] + 1).copied();
        std::iter::successors(walk.first().copied(), next_switch).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_chain(switches: impl Iterator<Item = u32>) -> SwitchPath {
        switches.fold(SwitchPath::default(), |via, switch| {
            SwitchPath::join(&via, switch, &SwitchPath::default())
        })
    }

    #[test]
    fn to_path_removes_loops_at_every_length() {
        for len in [3, 100, 3000] {
            let via = SwitchPath::join(&build_chain(0..len), len, &build_chain((1..len).rev()));
            assert_eq!((via.first(), via.last()), (Some(0), Some(1)));
            assert_eq!(*via.to_path(), [0, 1]);
        }
    }

    #[test]
    fn join_rarely_copies_long_paths() {
        let (mut via, mut copied_count) = (SwitchPath::default(), 0);
        for switch in 0..8000 {
            via = SwitchPath::join(&via, switch, &SwitchPath::default());
            copied_count += if matches!(via, SwitchPath::Flat(_)) {
                via.len()
            } else {
                0
            };
        }
        assert!(via.to_path().iter().copied().eq(0..8000));
        assert!(copied_count < 5 * 8000, "{copied_count}");
    }
}

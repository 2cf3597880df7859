//! Symbolic values: hash-consed expression trees over the ranks' inputs.

use rustc_hash::FxHashMap;

/// Identifies a rank's input or the reduction of two terms. Equal trees have equal IDs.
pub type TermId = u32;

/// The expression `term`, evaluated on element `offset` of the ranks' inputs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct SymbolicValue {
    pub term: TermId,
    pub offset: u32,
}

impl SymbolicValue {
    pub const UNDEFINED: Self = Self {
        term: TermId::MAX,
        offset: 0,
    };

    pub fn from_input(rank: usize, offset: usize) -> Self {
        Self {
            term: rank as TermId,
            offset: offset as u32,
        }
    }
}

/// Interns terms. IDs below `rank_count` are the leaves, one for each rank's input.
pub struct TermInterner {
    rank_count: usize,
    operands: Vec<[TermId; 2]>,
    ids: FxHashMap<[TermId; 2], TermId>,
}

impl TermInterner {
    pub fn new(rank_count: usize) -> Self {
        Self {
            rank_count,
            operands: Vec::new(),
            ids: FxHashMap::default(),
        }
    }

    pub fn combine(&mut self, operands: [TermId; 2]) -> TermId {
        *self.ids.entry(operands).or_insert_with(|| {
            self.operands.push(operands);
            (self.rank_count + self.operands.len() - 1) as TermId
        })
    }

    /// Returns the leaf ranks of `term` from left to right.
    pub fn list_contributors(&self, term: TermId) -> impl Iterator<Item = usize> {
        let mut stack = vec![term];
        std::iter::from_fn(move || {
            loop {
                let term = stack.pop()? as usize;
                match term.checked_sub(self.rank_count) {
                    Some(index) => stack.extend(self.operands[index].iter().rev()),
                    None => return Some(term),
                }
            }
        })
    }
}

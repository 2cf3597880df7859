//! Matches the host names that MPI reports with those in a topology.

use rustc_hash::FxHashMap;

/// Case-insensitive host lookup, in which either name may omit the domain.
pub struct HostIndex<'a> {
    hosts: &'a [String],
    by_short_name: FxHashMap<String, Vec<usize>>,
}

impl<'a> HostIndex<'a> {
    pub fn new(hosts: &'a [String]) -> Self {
        let mut by_short_name: FxHashMap<_, Vec<_>> = FxHashMap::default();
        for (index, host) in hosts.iter().enumerate() {
            by_short_name
                .entry(get_short_name(host))
                .or_default()
                .push(index);
        }
        Self {
            hosts,
            by_short_name,
        }
    }

    /// Returns the host's index, or `None` if `name` is unknown or ambiguous.
    pub fn find(&self, name: &str) -> Option<usize> {
        let candidates = self
            .by_short_name
            .get(&get_short_name(name))?
            .iter()
            .copied();
        if let Some(exact) = candidates.clone().find(|&index| self.hosts[index] == name) {
            return Some(exact);
        }
        let mut matches = candidates.filter(|&index| {
            let host = &self.hosts[index];
            host.eq_ignore_ascii_case(name) || !host.contains('.') || !name.contains('.')
        });
        matches.next().filter(|_| matches.next().is_none())
    }
}

fn get_short_name(name: &str) -> String {
    let end = name.find('.').unwrap_or(name.len());
    name[..end].to_ascii_lowercase()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn find_accepts_missing_domain_unless_ambiguous() {
        let hosts = ["a", "b.east", "c.east", "c.west"].map(String::from);
        let index = HostIndex::new(&hosts);
        let found = ["A.east", "b", "b.west", "c", "c.west"].map(|name| index.find(name));
        assert_eq!(found, [Some(0), Some(1), None, None, Some(3)]);
    }
}

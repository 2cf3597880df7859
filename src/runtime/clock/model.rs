//! The linear model (offset and drift) that converts local time to global time.

/// A reading of the parent's local clock during one round trip (Cristian's algorithm).
#[derive(Clone, Copy, Debug)]
pub struct OffsetSample {
    local_ns: i64,
    parent_ns: i64,
    /// Half the round-trip time, since the parent may have read its clock at any point in it.
    pub error_ns: i64,
}

impl OffsetSample {
    pub fn new(send_ns: i64, parent_ns: i64, receive_ns: i64) -> Self {
        Self {
            local_ns: send_ns.midpoint(receive_ns),
            parent_ns,
            error_ns: (receive_ns - send_ns) / 2 + 1,
        }
    }

    pub fn is_consistent_with_zero_offset(self) -> bool {
        (self.local_ns - self.parent_ns).abs() <= self.error_ns
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct ClockModel {
    /// The local time at which the offset was measured.
    reference_ns: i64,
    offset_ns: i64,
    drift: f64,
    /// The offset's error bound, summed along the path to rank 0.
    pub error_ns: i64,
}

impl ClockModel {
    /// Composes the parent's model with `sample`. The drift is estimated from the `previous` model.
    pub fn from_parent_sample(
        parent_model: Self,
        sample: OffsetSample,
        previous: Option<Self>,
    ) -> Self {
        let reference_ns = sample.local_ns;
        let offset_ns = parent_model.to_global_ns(sample.parent_ns) - reference_ns;
        let compute_drift = |previous: Self| {
            (offset_ns - previous.offset_ns) as f64 / (reference_ns - previous.reference_ns) as f64
        };
        Self {
            reference_ns,
            offset_ns,
            drift: previous.map_or(0.0, compute_drift),
            error_ns: parent_model.error_ns + sample.error_ns,
        }
    }

    #[inline]
    pub fn to_global_ns(self, local_ns: i64) -> i64 {
        local_ns + self.offset_ns + (self.drift * (local_ns - self.reference_ns) as f64) as i64
    }

    pub fn to_words(self) -> [i64; 4] {
        [
            self.reference_ns,
            self.offset_ns,
            self.drift.to_bits() as i64,
            self.error_ns,
        ]
    }

    pub fn from_words([reference_ns, offset_ns, drift, error_ns]: [i64; 4]) -> Self {
        Self {
            reference_ns,
            offset_ns,
            drift: f64::from_bits(drift as u64),
            error_ns,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    type MockClock = fn(i64) -> i64;

    /// The request takes 900 ns and the reply 1100 ns.
    fn take_sample(child: MockClock, parent: MockClock, time_ns: i64) -> OffsetSample {
        OffsetSample::new(child(time_ns), parent(time_ns + 900), child(time_ns + 2000))
    }

    #[test]
    fn clock_model_corrects_offset_and_drift_along_a_chain_of_hosts() {
        let root: MockClock = |time| time;
        let fast: MockClock = |time| 7_000_000_000_000 + time + time / 20_000;
        let slow: MockClock = |time| -3_000_000_000 + time - time / 50_000;
        let (mut middle, mut leaf) = (None, None);
        for time_ns in [0, 500_000_000] {
            let parent_model = ClockModel::from_parent_sample(
                ClockModel::default(),
                take_sample(fast, root, time_ns),
                middle,
            );
            let received = ClockModel::from_words(parent_model.to_words());
            leaf = Some(ClockModel::from_parent_sample(
                received,
                take_sample(slow, fast, time_ns + 5000),
                leaf,
            ));
            middle = Some(parent_model);
        }

        // Without drift correction, the errors would be 50 and 20 microseconds.
        let later_ns = 1_500_000_000;
        for (model, clock) in [(middle.unwrap(), fast), (leaf.unwrap(), slow)] {
            let error_ns = (model.to_global_ns(clock(later_ns)) - later_ns).abs();
            assert!(error_ns < 250 && error_ns <= model.error_ns, "{error_ns}");
        }
    }

    #[test]
    fn offset_sample_distinguishes_shared_from_separate_clocks() {
        assert!(take_sample(|time| time, |time| time, 0).is_consistent_with_zero_offset());
        assert!(!take_sample(|time| time + 3000, |time| time, 0).is_consistent_with_zero_offset());
    }
}

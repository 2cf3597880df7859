//! Block exchange patterns. A pattern executed forward is an all-gather, executed in reverse a
//! reduce-scatter, and in reverse and then forward an all-reduce.

use std::sync::Arc;

use super::group_call::GroupCall;
use super::partial_results::PartialResultMap;
use super::partition::CyclicRange;
use super::segmentation::Segmenter;
use crate::collectives::schedule::{Schedule, Span, Step};

/// One member's transfers in one all-gather round, as (peer index, block range) pairs.
#[derive(Default)]
pub struct ExchangeRound {
    pub sends: Vec<(usize, CyclicRange)>,
    pub receives: Vec<(usize, CyclicRange)>,
}

type RoundGenerator = dyn Fn(usize, &mut ExchangeRound) + Send + Sync;

/// One member's rounds in an all-gather.
#[derive(Clone)]
pub struct ExchangePattern {
    /// The index of the block that this member starts with.
    pub initial_block: usize,
    pub round_count: usize,
    generator: Arc<RoundGenerator>,
}

impl ExchangePattern {
    pub fn new(
        initial_block: usize,
        round_count: usize,
        generator: impl Fn(usize, &mut ExchangeRound) + Send + Sync + 'static,
    ) -> Self {
        Self {
            initial_block,
            round_count,
            generator: Arc::new(generator),
        }
    }

    /// Overwrites `round` with the transfers of round `index`.
    #[inline]
    pub fn generate_round(&self, index: usize, round: &mut ExchangeRound) {
        round.sends.clear();
        round.receives.clear();
        (self.generator)(index, round);
    }

    pub fn allgather(&self, schedule: &mut Schedule, call: &GroupCall) {
        let (pattern, call) = (self.clone(), call.clone());
        let local_block = call.get_block(call.output, self.initial_block);
        if self.round_count == 0 {
            schedule.copy(call.input, local_block);
        }
        let (mut round, mut segmenter) =
            (ExchangeRound::default(), Segmenter::new(call.segment_len));
        schedule.repeat(self.round_count, move |index, schedule| {
            pattern.generate_round(index, &mut round);
            for &(peer, blocks) in &round.sends {
                let to = call.group.get_rank(peer);
                call.partition.list_ranges(blocks).for_each(|range| {
                    let block = call.output.slice(range);
                    let data = if block == local_block {
                        call.input
                    } else {
                        block
                    };
                    segmenter.add(schedule, Step::Send { to, data });
                });
            }
            if index == 0 && call.input != local_block && !local_block.is_empty() {
                let (from, into) = (call.input, local_block);
                segmenter.add(schedule, Step::Copy { from, into });
            }
            for &(peer, blocks) in &round.receives {
                let from = call.group.get_rank(peer);
                call.partition.list_ranges(blocks).for_each(|range| {
                    let into = call.output.slice(range);
                    segmenter.add(schedule, Step::Receive { from, into });
                });
            }
            segmenter.end_round(schedule);
        });
    }

    pub fn reduce_scatter(&self, schedule: &mut Schedule, call: &GroupCall) {
        // In place, the result would overwrite input blocks that have not been sent yet.
        let overwrites_input = call.output.overlaps(call.input)
            && call.output != call.get_block(call.input, self.initial_block);
        let result = if overwrites_input {
            schedule.allocate_scratch(call.output.len)
        } else {
            call.output
        };
        self.build_reversed(schedule, &call.with_buffers(call.input, result), None);
        schedule.copy(result, call.output);
    }

    pub fn allreduce(&self, schedule: &mut Schedule, call: &GroupCall) {
        let local_block = self.reduce_scatter_in_output(schedule, call);
        self.allgather(schedule, &call.with_buffers(local_block, call.output));
    }

    /// Adds a reduce-scatter that uses the full-length output as its work buffer. Returns the
    /// output block that holds the result.
    pub fn reduce_scatter_in_output(&self, schedule: &mut Schedule, call: &GroupCall) -> Span {
        let local_block = call.get_block(call.output, self.initial_block);
        self.build_reversed(
            schedule,
            &call.with_buffers(call.input, local_block),
            Some(call.output),
        );
        local_block
    }

    fn build_reversed(&self, schedule: &mut Schedule, call: &GroupCall, work: Option<Span>) {
        let (pattern, call) = (self.clone(), call.clone());
        let mut partials = PartialResultMap::new(
            call.input,
            work,
            call.partition.get_range(self.initial_block),
            call.output,
        );
        let (mut round, mut segmenter) =
            (ExchangeRound::default(), Segmenter::new(call.segment_len));
        schedule.repeat(self.round_count + 1, move |index, schedule| {
            if index == pattern.round_count {
                return partials.finish(schedule);
            }
            pattern.generate_round(pattern.round_count - 1 - index, &mut round);
            for &(peer, blocks) in &round.receives {
                let to = call.group.get_rank(peer);
                call.partition.list_ranges(blocks).for_each(|range| {
                    if let Some(data) = partials.take(schedule, range) {
                        segmenter.add(schedule, Step::Send { to, data });
                    }
                });
            }
            for &(peer, blocks) in &round.sends {
                let (from, incoming) =
                    (call.group.get_rank(peer), call.group.get_operand_side(peer));
                call.partition.list_ranges(blocks).for_each(|range| {
                    let step = match partials.update(schedule, range) {
                        (Some(with), into) => Step::ReceiveReduce {
                            from,
                            incoming,
                            with,
                            into,
                        },
                        (None, into) => Step::Receive { from, into },
                    };
                    segmenter.add(schedule, step);
                });
            }
            segmenter.end_round(schedule);
        });
    }
}

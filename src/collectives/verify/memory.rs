//! A rank's buffers of symbolic values, with bounds and access checks for each step.

use anyhow::{Result, bail, ensure};

use super::term::{SymbolicValue, TermId, TermInterner};
use crate::collectives::collective::Collective;
use crate::collectives::schedule::{BufferKind, Call, Span, Step};

/// Each buffer is limited to `MAX_ELEMENTS / rank_count` elements.
const MAX_ELEMENTS: usize = 1 << 30;

pub struct SymbolicMemory {
    buffers: [Vec<SymbolicValue>; 3],
    /// The only range of the caller's buffers that a schedule may write.
    writable: Span,
    max_len: usize,
}

impl SymbolicMemory {
    pub fn new(call: &Call) -> Result<Self> {
        let is_read_only = call.collective == Collective::Bcast && call.is_root();
        let mut memory = Self {
            buffers: Default::default(),
            writable: Some(call.output())
                .filter(|output| output.buffer == BufferKind::Output && !is_read_only)
                .unwrap_or(Span::EMPTY),
            max_len: MAX_ELEMENTS / call.rank_count(),
        };
        for buffer in [BufferKind::Input, BufferKind::Output] {
            memory.resize(buffer, call.buffer_len(buffer))?;
        }
        for (offset, value) in memory.get_mut(call.input()).iter_mut().enumerate() {
            *value = SymbolicValue::from_input(call.rank, offset);
        }
        Ok(memory)
    }

    pub fn resize(&mut self, buffer: BufferKind, len: usize) -> Result<()> {
        let max_len = self.max_len;
        ensure!(
            len <= max_len,
            "buffer length {len} exceeds the verifier's limit of {max_len} elements for this rank count"
        );
        self.buffers[buffer as usize].resize(len, SymbolicValue::UNDEFINED);
        Ok(())
    }

    pub fn get(&self, span: Span) -> &[SymbolicValue] {
        match span.len {
            0 => &[],
            _ => &self.buffers[span.buffer as usize][span.start..span.end()],
        }
    }

    pub fn get_mut(&mut self, span: Span) -> &mut [SymbolicValue] {
        match span.len {
            0 => &mut [],
            _ => &mut self.buffers[span.buffer as usize][span.start..span.end()],
        }
    }

    /// Checks that the spans of `step` are in bounds, equally long, not partially overlapping, and
    /// writable where they are written.
    pub fn check_spans(&self, step: &Step) -> Result<()> {
        let spans = match *step {
            Step::Send { data: span, .. } | Step::Receive { into: span, .. } => &[span][..],
            Step::ReceiveReduce {
                with: from, into, ..
            }
            | Step::Copy { from, into } => &[from, into],
            Step::Reduce { left, right, into } => &[left, right, into],
            Step::Fence | Step::Arrive => &[],
        };
        for (index, span) in spans.iter().enumerate() {
            let buffer_len = self.buffers[span.buffer as usize].len();
            ensure!(
                span.is_empty()
                    || (span.start <= buffer_len && span.len <= buffer_len - span.start),
                "a span is out of bounds: {:?} has {buffer_len} elements",
                span.buffer
            );
            for other in &spans[..index] {
                ensure!(span.len == other.len, "the spans differ in length");
                ensure!(
                    span == other || !span.overlaps(*other),
                    "two spans partially overlap"
                );
            }
        }
        let (written, writable) = (step.write_span(), self.writable);
        let is_result = written.buffer == writable.buffer
            && writable.start <= written.start
            && written.end() <= writable.end();
        ensure!(
            written.is_empty() || written.buffer == BufferKind::Scratch || is_result,
            "the step writes to the caller's buffers outside the result"
        );
        Ok(())
    }

    pub fn read(&self, span: Span) -> Result<&[SymbolicValue]> {
        let values = self.get(span);
        // No early exit, so that the loop is vectorized.
        let max_term = values.iter().map(|value| value.term).fold(0, TermId::max);
        ensure!(
            max_term != SymbolicValue::UNDEFINED.term,
            "the step reads undefined data"
        );
        Ok(values)
    }
}

/// Appends the element-wise reduction of two operands to `result`.
pub fn reduce_values(
    operands: [&[SymbolicValue]; 2],
    terms: &mut TermInterner,
    result: &mut Vec<SymbolicValue>,
) -> Result<()> {
    let pairs = operands[0].iter().zip(operands[1]);
    if let Some((left, right)) = pairs
        .clone()
        .find(|(left, right)| left.offset != right.offset)
    {
        bail!(
            "the step reduces element {} with element {}",
            left.offset,
            right.offset
        );
    }
    // Adjacent elements usually combine the same terms, so cache the last lookup.
    let mut cached = (
        [SymbolicValue::UNDEFINED.term; 2],
        SymbolicValue::UNDEFINED.term,
    );
    result.extend(pairs.map(|(left, right)| {
        let operands = [left.term, right.term];
        if cached.0 != operands {
            cached = (operands, terms.combine(operands));
        }
        SymbolicValue {
            term: cached.1,
            ..*left
        }
    }));
    Ok(())
}

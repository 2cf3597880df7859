//! The steps of a schedule and the data dependencies between them.

use super::Span;

/// Which operand of a reduction an incoming message is. Order matters: operators need not commute,
/// and a floating-point `max` of `0.0` and `-0.0` depends on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OperandSide {
    Left,
    Right,
}

impl OperandSide {
    /// Returns `(left, right)`, with `message` on this side.
    #[inline]
    pub fn order_operands<T>(self, message: T, other: T) -> (T, T) {
        match self {
            Self::Left => (message, other),
            Self::Right => (other, message),
        }
    }
}

/// One operation on one rank. A step's spans have equal lengths and are pairwise identical or
/// disjoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// With an empty `data` span, the message is a signal.
    Send {
        to: usize,
        data: Span,
    },
    Receive {
        from: usize,
        into: Span,
    },
    /// Reduces the incoming message with `with` and stores the result in `into`.
    ReceiveReduce {
        from: usize,
        incoming: OperandSide,
        with: Span,
        into: Span,
    },
    Reduce {
        left: Span,
        right: Span,
        into: Span,
    },
    Copy {
        from: Span,
        into: Span,
    },
    /// All earlier steps complete before any later step starts.
    Fence,
    /// A fence that also waits for the rank to enter the call. Earlier steps may run while the
    /// application is still computing, so they may access only the scratch buffer. In a schedule
    /// without `Arrive`, all steps wait for the call.
    Arrive,
}

impl Step {
    pub fn read_spans(&self) -> [Span; 2] {
        match *self {
            Self::Send { data: span, .. }
            | Self::ReceiveReduce { with: span, .. }
            | Self::Copy { from: span, .. } => [span, Span::EMPTY],
            Self::Reduce { left, right, .. } => [left, right],
            Self::Receive { .. } | Self::Fence | Self::Arrive => [Span::EMPTY; 2],
        }
    }

    pub fn write_span(&self) -> Span {
        match *self {
            Self::Receive { into, .. }
            | Self::ReceiveReduce { into, .. }
            | Self::Reduce { into, .. }
            | Self::Copy { into, .. } => into,
            Self::Send { .. } | Self::Fence | Self::Arrive => Span::EMPTY,
        }
    }

    pub fn destination(&self) -> Option<usize> {
        match *self {
            Self::Send { to, .. } => Some(to),
            _ => None,
        }
    }

    pub fn source(&self) -> Option<usize> {
        match *self {
            Self::Receive { from, .. } | Self::ReceiveReduce { from, .. } => Some(from),
            _ => None,
        }
    }

    /// Whether this step must wait for `earlier` to complete: either is a fence, or there is a
    /// read-after-write, write-after-read or write-after-write hazard.
    pub fn depends_on(&self, earlier: &Self) -> bool {
        let is_fence = |step: &Self| matches!(step, Self::Fence | Self::Arrive);
        let reads =
            |step: &Self, span: Span| step.read_spans().iter().any(|read| read.overlaps(span));
        is_fence(self)
            || is_fence(earlier)
            || self.write_span().overlaps(earlier.write_span())
            || reads(self, earlier.write_span())
            || reads(earlier, self.write_span())
    }

    /// Whether both steps send to the same rank or both receive from the same rank.
    pub fn shares_channel_with(&self, other: &Self) -> bool {
        (self.destination().is_some() && self.destination() == other.destination())
            || (self.source().is_some() && self.source() == other.source())
    }
}

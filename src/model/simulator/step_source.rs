//! Generates each rank's steps in batches. For long schedules, a producer thread prefetches one
//! batch per rank.

use std::sync::mpsc::{self, Receiver, Sender};

use anyhow::{Context, Result};

use super::slot::{StepReader, StepSlot};

/// Pairs of a rank and its batch buffer: to be filled in a request, and filled in a response.
type BatchGroup = Vec<(usize, Vec<StepSlot>)>;

/// Batches are sent in groups because waking a thread costs more than building one batch.
const MAX_GROUP_LEN: usize = 32;

const PRODUCER_ERROR: &str = "building the schedules failed";

pub enum StepSource {
    Inline {
        readers: Vec<StepReader>,
        batch_len: usize,
    },
    Threaded(ProducerThread),
}

impl StepSource {
    /// Replaces `batch` with the rank's next one, which is empty at the end of its schedule.
    pub fn refill_batch(&mut self, rank: usize, batch: &mut Vec<StepSlot>) -> Result<()> {
        match self {
            Self::Inline { readers, batch_len } => readers[rank].read_batch(*batch_len, batch),
            Self::Threaded(producer) => producer.refill_batch(rank, batch)?,
        }
        Ok(())
    }
}

/// A thread that builds batches until this handle is dropped. Every rank always has one batch
/// requested or ready.
pub struct ProducerThread {
    unsent_requests: BatchGroup,
    group_len: usize,
    requests: Sender<BatchGroup>,
    responses: Receiver<BatchGroup>,
    ready_batches: Vec<Option<Vec<StepSlot>>>,
}

impl ProducerThread {
    pub fn spawn(mut readers: Vec<StepReader>, batch_len: usize) -> Result<Self> {
        let rank_count = readers.len();
        let (requests, request_receiver) = mpsc::channel::<BatchGroup>();
        let (response_sender, responses) = mpsc::channel();
        std::thread::Builder::new().spawn(move || {
            request_receiver.into_iter().try_for_each(|mut group| {
                for (rank, batch) in &mut group {
                    readers[*rank].read_batch(batch_len, batch);
                }
                response_sender.send(group)
            })
        })?;
        let mut producer = Self {
            unsent_requests: Vec::new(),
            group_len: (rank_count / 4).clamp(1, MAX_GROUP_LEN),
            requests,
            responses,
            ready_batches: vec![None; rank_count],
        };
        (0..rank_count).try_for_each(|rank| producer.request_batch(rank, Vec::new()))?;
        Ok(producer)
    }

    fn refill_batch(&mut self, rank: usize, batch: &mut Vec<StepSlot>) -> Result<()> {
        loop {
            if let Some(next_batch) = self.ready_batches[rank].take() {
                return self.request_batch(rank, std::mem::replace(batch, next_batch));
            }
            if self
                .unsent_requests
                .iter()
                .any(|&(batch_rank, _)| batch_rank == rank)
            {
                self.flush_requests()?;
            }
            for (batch_rank, steps) in self.responses.recv().context(PRODUCER_ERROR)? {
                self.ready_batches[batch_rank] = Some(steps);
            }
        }
    }

    fn request_batch(&mut self, rank: usize, buffer: Vec<StepSlot>) -> Result<()> {
        self.unsent_requests.push((rank, buffer));
        if self.unsent_requests.len() == self.group_len {
            self.flush_requests()?;
        }
        Ok(())
    }

    fn flush_requests(&mut self) -> Result<()> {
        let group = std::mem::replace(
            &mut self.unsent_requests,
            Vec::with_capacity(self.group_len),
        );
        self.requests.send(group).context(PRODUCER_ERROR)
    }
}

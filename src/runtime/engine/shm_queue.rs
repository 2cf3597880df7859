//! Single-producer single-consumer (SPSC) ring buffers in shared memory between two ranks of a
//! node.
//!
//! Each direction has one ring buffer:
//!
//! ```text
//! | consumer indices | slot | slot | ... | block | block | ... |
//! ```
//!
//! An inline message travels in the slots. Each slot is a cache line with its own sequence number,
//! so flag and data move between cores together. A longer message is split into chunks. Each chunk
//! is copied into a block, and a slot carries that block's index. The consumer updates the consumer
//! indices, which the producer reads only when the ring buffer appears full.
//!
//! The first slot of a message or chunk adds a header to its sequence number: the [`CallId`] and
//! [`CHUNK_FLAG`]. The consumer polls for exactly that sum, so it never accepts a message of
//! another call, and both sides agree on the length of a message that it accepts.
//!
//! Writing a cache line that another core holds costs an additional transfer. The producer
//! therefore prefetches its next slots for writing. The consumer reuses a block that it has just
//! read for its own next chunk, and returns an idle block in exchange.

use std::mem::{self, MaybeUninit};
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU64, AtomicUsize, fence};

use super::cache_locality::CacheLocalityEstimator;
use super::call_id::CallId;
use super::copy::{self, StoreMode};

const SLOT_PAYLOAD_BYTES: usize = 56;
/// Polling more slots would take their cache lines from the producer before it has written them.
const MAX_INLINE_SLOTS: usize = 6;
/// The longest message that is sent in slots.
pub const MAX_INLINE_BYTES: usize = MAX_INLINE_SLOTS * SLOT_PAYLOAD_BYTES;
/// The maximum number of bytes that a rank processes before it progresses its other actions.
pub const MAX_CHUNK_BYTES: usize = 32 << 10;
const MIN_BLOCK_BYTES: usize = 4 << 10;
/// The maximum number of chunks in flight in one direction.
const MAX_BLOCK_COUNT: usize = 16;
/// CPUs prefetch cache lines in adjacent pairs, so messages start at even slots.
const SLOT_ALIGNMENT: usize = 2;
/// Below this size, waiting for non-temporal stores to reach memory costs more than they save.
const MIN_NON_TEMPORAL_BYTES: usize = 1 << 10;
/// The same threshold for a block that is already in the producer's cache.
const MIN_NON_TEMPORAL_BYTES_IF_CACHED: usize = 16 << 10;
/// Above this size, prefetching a block delays the producer by as much as it saves.
const MAX_PREFETCH_BYTES: usize = 8 << 10;
const MAX_SLOT_COUNT: usize = 256;
/// The header flag of a slot that refers to a block. Lower header bits are zero, so they
/// distinguish a slot from its previous contents. Every even slot is written on each wraparound.
const CHUNK_FLAG: u64 = 2 * MAX_SLOT_COUNT as u64;
const CALL_ID_SHIFT: u32 = CHUNK_FLAG.ilog2() + 1;
/// The header of an inline message's slots after the first.
const NO_HEADER: u64 = 0;

#[inline(always)]
fn make_header(call_id: CallId) -> u64 {
    call_id.0 << CALL_ID_SHIFT
}

/// The next message in a queue, relative to the consumer's current call.
#[derive(Debug, PartialEq, Eq)]
pub enum QueueHead {
    Empty,
    CurrentCall,
    /// A message with other arguments, or of a later call.
    OtherCall,
}

/// The chunk size for a message of `total_bytes`. Each chunk costs a core-to-core latency and only
/// one block can be reused, so a message up to [`MAX_CHUNK_BYTES`] is not split. Medium messages
/// use half-size chunks, which fit in the L1 cache together with their source.
pub fn select_chunk_bytes(total_bytes: usize) -> usize {
    if (MAX_CHUNK_BYTES + 1..=8 * MAX_CHUNK_BYTES).contains(&total_bytes) {
        MAX_CHUNK_BYTES / 2
    } else {
        MAX_CHUNK_BYTES
    }
}

#[repr(C, align(64))]
struct InlineSlot {
    payload: [u8; SLOT_PAYLOAD_BYTES],
    /// The number of preceding slots plus one, plus the header.
    sequence_number: AtomicU64,
}

/// The numbers of slots and chunks that the consumer has acknowledged.
#[repr(C, align(128))]
struct ConsumerIndices {
    slot_count: AtomicUsize,
    chunk_count: AtomicUsize,
    /// For each block table entry, the block that the producer may use once its chunk is
    /// acknowledged.
    returned_blocks: [AtomicU8; MAX_BLOCK_COUNT],
}

/// The dimensions of the ring buffers on a node. All are powers of two.
#[derive(Clone, Copy)]
pub struct QueueLayout {
    slot_count: usize,
    block_count: usize,
    block_bytes: usize,
}

impl QueueLayout {
    /// Divides about 1 MiB among the ring buffers of one rank.
    pub fn from_rank_count(rank_count: usize) -> Self {
        let bytes = ((1 << 20) / rank_count.next_power_of_two())
            .clamp(8 << 10, MAX_BLOCK_COUNT * MAX_CHUNK_BYTES);
        let block_bytes = (bytes / 8).clamp(MIN_BLOCK_BYTES, MAX_CHUNK_BYTES);
        Self {
            slot_count: (bytes >> 10).clamp(32, MAX_SLOT_COUNT),
            block_count: bytes / block_bytes,
            block_bytes,
        }
    }

    pub fn ring_buffer_bytes(self) -> usize {
        self.blocks_offset() + self.block_count * self.block_bytes
    }

    fn blocks_offset(self) -> usize {
        size_of::<ConsumerIndices>() + self.slot_count * size_of::<InlineSlot>()
    }

    fn get_next_chunk_bytes(self, done_bytes: usize, total_bytes: usize) -> usize {
        select_chunk_bytes(total_bytes)
            .min(self.block_bytes)
            .min(total_bytes - done_bytes)
    }
}

/// A ring buffer, and the numbers of slots and chunks that this rank has produced or consumed.
struct RingCursor {
    ring_buffer: *mut u8,
    slot_mask: usize,
    slot_count: usize,
    chunk_count: usize,
}

impl RingCursor {
    #[inline(always)]
    fn consumer_indices(&self) -> &ConsumerIndices {
        // SAFETY: the ring buffer starts with a `ConsumerIndices`, which contains only atomics.
        unsafe { &*self.ring_buffer.cast() }
    }

    #[inline(always)]
    fn get_slot(&self, slot_offset: usize) -> *mut InlineSlot {
        let slots = self
            .ring_buffer
            .wrapping_add(size_of::<ConsumerIndices>())
            .cast::<InlineSlot>();
        slots.wrapping_add((self.slot_count + slot_offset) & self.slot_mask)
    }

    #[inline(always)]
    fn get_sequence_number(&self, slot_offset: usize) -> &AtomicU64 {
        // SAFETY: `get_slot` stays within the ring buffer, and only the atomic is borrowed.
        unsafe { &(*self.get_slot(slot_offset)).sequence_number }
    }

    #[inline(always)]
    fn encode_sequence_number(&self, slot_offset: usize, header: u64) -> u64 {
        header.wrapping_add((self.slot_count + slot_offset + 1) as u64)
    }

    #[inline(always)]
    fn publish(&self, slot_offset: usize, header: u64) {
        self.get_sequence_number(slot_offset)
            .store(self.encode_sequence_number(slot_offset, header), Release);
    }

    #[inline(always)]
    fn is_published(&self, slot_offset: usize, header: u64) -> bool {
        self.get_sequence_number(slot_offset).load(Relaxed)
            == self.encode_sequence_number(slot_offset, header)
    }

    /// The next slot's header, if that slot has been published.
    fn read_header(&self) -> Option<u64> {
        let header = (self.get_sequence_number(0).load(Acquire))
            .wrapping_sub(self.encode_sequence_number(0, NO_HEADER));
        header.is_multiple_of(CHUNK_FLAG).then_some(header)
    }

    #[inline(always)]
    fn advance(&mut self, slot_count: usize) {
        self.slot_count += slot_count.next_multiple_of(SLOT_ALIGNMENT);
    }

    #[inline(always)]
    fn advance_and_ack(&mut self, slot_count: usize) {
        self.advance(slot_count);
        self.consumer_indices()
            .slot_count
            .store(self.slot_count, Release);
    }
}

#[inline(always)]
fn count_inline_slots(bytes: usize) -> usize {
    if bytes <= SLOT_PAYLOAD_BYTES {
        1
    } else {
        bytes.div_ceil(SLOT_PAYLOAD_BYTES)
    }
}

/// One rank's end of the two ring buffers that connect it with a peer.
pub struct PeerQueues {
    producer: RingCursor,
    consumer: RingCursor,
    /// The peer's consumer indices when they were last loaded.
    acked_slot_count: usize,
    acked_chunk_count: usize,
    layout: QueueLayout,
    /// The lower rank's, then the higher rank's. Even block indices refer to the first, odd ones to
    /// the second.
    ring_buffers: [*mut u8; 2],
    /// The block to use for each chunk, indexed by chunk number modulo the block count. An entry is
    /// valid once its previous chunk is acknowledged.
    block_table: [u8; MAX_BLOCK_COUNT],
    /// Whether the next chunk's block is one that this rank has just read.
    is_next_block_cached: bool,
    cache_locality: CacheLocalityEstimator,
}

impl PeerQueues {
    /// `ring_buffers` are the lower rank's and the higher rank's. This rank produces into
    /// `ring_buffers[side]`.
    ///
    /// # Safety
    /// Both are 128-byte aligned, hold [`QueueLayout::ring_buffer_bytes`] zeroed bytes, outlive the
    /// result, and are accessed only by it and by the peer's `PeerQueues`.
    pub unsafe fn new(ring_buffers: [*mut u8; 2], side: usize, layout: QueueLayout) -> Self {
        let make_cursor = |ring_buffer| RingCursor {
            ring_buffer,
            slot_mask: layout.slot_count - 1,
            slot_count: 0,
            chunk_count: 0,
        };
        Self {
            producer: make_cursor(ring_buffers[side]),
            consumer: make_cursor(ring_buffers[1 - side]),
            acked_slot_count: 0,
            acked_chunk_count: 0,
            layout,
            ring_buffers,
            block_table: std::array::from_fn(|table_index| (2 * table_index + side) as u8),
            is_next_block_cached: false,
            cache_locality: CacheLocalityEstimator::default(),
        }
    }

    /// Sends a complete inline message, or returns false if the ring buffer is full.
    ///
    /// # Safety
    /// `data` holds `bytes` bytes, and `bytes` is at most [`MAX_INLINE_BYTES`].
    #[inline(always)]
    pub unsafe fn try_send_inline(
        &mut self,
        call_id: CallId,
        data: *const u8,
        bytes: usize,
    ) -> bool {
        let slot_count = count_inline_slots(bytes);
        if !self.has_capacity(slot_count, 0) {
            return false;
        }
        let (cursor, last_index) = (&mut self.producer, slot_count - 1);
        let mut header = make_header(call_id);
        // SAFETY: the consumer has acknowledged these slots, and reads none before it is published.
        unsafe {
            for index in 0..last_index {
                ptr::copy_nonoverlapping(
                    data.add(index * SLOT_PAYLOAD_BYTES),
                    cursor.get_slot(index).cast(),
                    SLOT_PAYLOAD_BYTES,
                );
                cursor.publish(index, mem::replace(&mut header, NO_HEADER));
            }
            let done_bytes = last_index * SLOT_PAYLOAD_BYTES;
            copy::copy_small(
                data.add(done_bytes),
                cursor.get_slot(last_index).cast(),
                bytes - done_bytes,
            );
        }
        cursor.publish(last_index, header);
        cursor.advance(slot_count);
        (0..slot_count).for_each(|index| copy::prefetch_for_write(cursor.get_slot(index).cast()));
        true
    }

    /// Passes a complete inline message to `consume`, or returns false if it has not arrived.
    ///
    /// # Safety
    /// `bytes` is at most [`MAX_INLINE_BYTES`].
    #[inline(always)]
    pub unsafe fn try_receive_inline(
        &mut self,
        call_id: CallId,
        bytes: usize,
        consume: impl FnOnce(*const u8),
    ) -> bool {
        let cursor = &mut self.consumer;
        let slot_count = count_inline_slots(bytes);
        // Without a branch between the loads, the cache lines are fetched in parallel.
        if !(1..slot_count).fold(
            cursor.is_published(0, make_header(call_id)),
            |all_published, index| all_published & cursor.is_published(index, NO_HEADER),
        ) {
            return false;
        }
        fence(Acquire);
        let mut payload = MaybeUninit::<[[u8; SLOT_PAYLOAD_BYTES]; MAX_INLINE_SLOTS]>::uninit();
        let payload = payload.as_mut_ptr().cast::<[u8; SLOT_PAYLOAD_BYTES]>();
        consume(if slot_count == 1 {
            cursor.get_slot(0).cast()
        } else {
            for index in 0..slot_count {
                // SAFETY: the producer does not reuse these slots before `advance_and_ack`.
                unsafe { payload.add(index).write((*cursor.get_slot(index)).payload) };
            }
            payload.cast()
        });
        cursor.advance_and_ack(slot_count);
        true
    }

    /// Sends the next chunk of a message and returns its length, or `None` if the ring buffer is
    /// full.
    ///
    /// # Safety
    /// `data` holds `total_bytes` bytes, and `done_bytes < total_bytes`.
    pub unsafe fn try_send_chunk(
        &mut self,
        call_id: CallId,
        data: *const u8,
        done_bytes: usize,
        total_bytes: usize,
    ) -> Option<usize> {
        if !self.has_capacity(1, 1) {
            return None;
        }
        let bytes = self.layout.get_next_chunk_bytes(done_bytes, total_bytes);
        let block = self.block_table[self.get_table_index(self.producer.chunk_count)];
        let is_cached = mem::take(&mut self.is_next_block_cached);
        let min_non_temporal_bytes = if is_cached {
            MIN_NON_TEMPORAL_BYTES_IF_CACHED
        } else {
            MIN_NON_TEMPORAL_BYTES
        };
        let is_non_temporal =
            self.cache_locality.is_remote() && total_bytes >= min_non_temporal_bytes;
        let store_mode = if is_non_temporal {
            StoreMode::NonTemporal
        } else {
            StoreMode::Cached
        };
        // SAFETY: this rank owns the block and the slot until the slot is published.
        unsafe {
            copy::copy_bytes(
                data.add(done_bytes),
                self.get_block_address(block),
                bytes,
                store_mode,
            );
            (*self.producer.get_slot(0)).payload[0] = block;
        }
        self.producer.publish(0, make_header(call_id) | CHUNK_FLAG);
        self.producer.advance(1);
        self.producer.chunk_count += 1;
        if done_bytes + bytes == total_bytes {
            copy::prefetch_for_write(self.producer.get_slot(0).cast());
            if !is_cached && !is_non_temporal && total_bytes <= MAX_PREFETCH_BYTES {
                self.prefetch_next_block(bytes);
            }
        }
        Some(bytes)
    }

    /// For a rank that only sends, and so has no received block to reuse.
    fn prefetch_next_block(&mut self, bytes: usize) {
        if self.has_capacity(0, 1) {
            let block = self.get_block_address(
                self.block_table[self.get_table_index(self.producer.chunk_count)],
            );
            for offset in (0..bytes).step_by(size_of::<InlineSlot>()) {
                copy::prefetch_for_write(block.wrapping_add(offset));
            }
        }
    }

    /// Whether the first slot of this call's next message has arrived.
    pub fn has_message(&self, call_id: CallId) -> bool {
        (self.consumer.read_header())
            .is_some_and(|header| header & !CHUNK_FLAG == make_header(call_id))
    }

    /// Discards unreceived messages of calls before `call_id`, and classifies the next message. Use
    /// it only on a queue from which this call expects a message: on other queues, the producer may
    /// be so far ahead that the header's call sequence number has wrapped around.
    #[cold]
    pub fn skip_stale_messages(&mut self, call_id: CallId) -> QueueHead {
        while let Some(header) = self.consumer.read_header() {
            let message_call_id = CallId(header >> CALL_ID_SHIFT);
            if make_header(message_call_id) == make_header(call_id) {
                return QueueHead::CurrentCall;
            }
            if header != NO_HEADER && !message_call_id.precedes(call_id, CALL_ID_SHIFT) {
                return QueueHead::OtherCall;
            }
            if header & CHUNK_FLAG == 0 {
                self.consumer.advance_and_ack(1);
            } else {
                self.try_receive_chunk(message_call_id, 0, 1, |_, _| ());
            }
        }
        QueueHead::Empty
    }

    /// Passes the next chunk to `consume` and returns its length, or `None` if it has not arrived.
    #[inline]
    pub fn try_receive_chunk(
        &mut self,
        call_id: CallId,
        done_bytes: usize,
        total_bytes: usize,
        consume: impl FnOnce(*const u8, usize),
    ) -> Option<usize> {
        if !self
            .consumer
            .is_published(0, make_header(call_id) | CHUNK_FLAG)
        {
            return None;
        }
        fence(Acquire);
        let bytes = self.layout.get_next_chunk_bytes(done_bytes, total_bytes);
        // SAFETY: the producer does not reuse this slot until the consumer index passes it (the
        // release store in `advance_and_ack`).
        let mut block = unsafe { (*self.consumer.get_slot(0)).payload[0] };
        consume(self.get_block_address(block), bytes);

        let would_bypass_cache =
            self.cache_locality.is_remote() && total_bytes >= MIN_NON_TEMPORAL_BYTES_IF_CACHED;
        if !would_bypass_cache && self.has_capacity(0, 1) {
            let next_table_index = self.get_table_index(self.producer.chunk_count);
            mem::swap(&mut block, &mut self.block_table[next_table_index]);
            self.is_next_block_cached = true;
        }
        self.consumer.consumer_indices().returned_blocks
            [self.get_table_index(self.consumer.chunk_count)]
        .store(block, Relaxed);
        self.consumer.chunk_count += 1;
        self.consumer
            .consumer_indices()
            .chunk_count
            .store(self.consumer.chunk_count, Release);
        self.consumer.advance_and_ack(1);
        Some(bytes)
    }

    fn get_table_index(&self, chunk_number: usize) -> usize {
        chunk_number & (self.layout.block_count - 1)
    }

    fn get_block_address(&self, block: u8) -> *mut u8 {
        let (side, index) = (
            usize::from(block) % 2,
            self.get_table_index(usize::from(block) / 2),
        );
        self.ring_buffers[side]
            .wrapping_add(self.layout.blocks_offset() + index * self.layout.block_bytes)
    }

    #[inline(always)]
    fn has_capacity(&mut self, slot_count: usize, chunk_count: usize) -> bool {
        let fits = |queues: &Self| {
            queues.producer.slot_count + slot_count
                <= queues.acked_slot_count + queues.layout.slot_count
                && queues.producer.chunk_count + chunk_count
                    <= queues.acked_chunk_count + queues.layout.block_count
        };
        fits(self) || {
            self.load_consumer_indices();
            fits(self)
        }
    }

    #[cold]
    fn load_consumer_indices(&mut self) {
        let indices = self.producer.consumer_indices();
        self.cache_locality
            .time_load(&indices.slot_count, self.acked_slot_count);
        let acked_chunk_count = indices.chunk_count.load(Acquire);
        for chunk_number in self.acked_chunk_count..acked_chunk_count {
            let table_index = self.get_table_index(chunk_number);
            self.block_table[table_index] = indices.returned_blocks[table_index].load(Relaxed);
        }
        self.acked_chunk_count = acked_chunk_count;
        // Loaded last, so that the next change is a cache miss, which `time_load` relies on.
        self.acked_slot_count = indices.slot_count.load(Acquire);
    }
}

#[cfg(test)]
mod tests {
    use super::super::call_id::Fingerprint;
    use super::super::shm_transport::{SegmentFile, ShmTransport};
    use super::*;

    /// Sends as much of `data` as fits in the ring buffer.
    fn send(queues: &mut PeerQueues, call_id: CallId, data: &[u8]) {
        // SAFETY: the lengths are those of the slice.
        unsafe {
            if data.len() <= MAX_INLINE_BYTES {
                assert!(queues.try_send_inline(call_id, data.as_ptr(), data.len()));
                return;
            }
            let mut done_bytes = 0;
            while done_bytes < data.len()
                && let Some(bytes) =
                    queues.try_send_chunk(call_id, data.as_ptr(), done_bytes, data.len())
            {
                done_bytes += bytes;
            }
        }
    }

    /// Receives an inline message or the first chunk of a longer one.
    fn receive(queues: &mut PeerQueues, call_id: CallId, bytes: usize) -> Option<Vec<u8>> {
        let mut received = None;
        // SAFETY: the queue passes a pointer to `length` bytes.
        let mut copy = |data: *const u8, length| unsafe {
            received = Some(std::slice::from_raw_parts(data, length).to_vec());
        };
        if bytes <= MAX_INLINE_BYTES {
            // SAFETY: `bytes` is at most `MAX_INLINE_BYTES`.
            unsafe { queues.try_receive_inline(call_id, bytes, |data| copy(data, bytes)) };
        } else {
            queues.try_receive_chunk(call_id, 0, bytes, copy);
        }
        received
    }

    #[test]
    fn queue_rejects_a_mismatched_message_and_next_call_skips_it() {
        let (file, handle) = SegmentFile::create().unwrap();
        let mut transports =
            [0, 1].map(|rank| ShmTransport::attach(&file, handle, rank, 2).unwrap());
        let [sender, receiver] = transports
            .each_mut()
            .map(|transport| &mut transport.queues[0]);
        let lengths = [0, 1, 56, 57, 113, 169, 336, 337, 4096, 100_000, 1 << 20];
        let mut call_id = CallId::default();
        for (sent_bytes, expected_bytes) in
            itertools::iproduct!(lengths, lengths).filter(|(a, b)| a != b)
        {
            send(
                sender,
                call_id.next(Fingerprint::from_arguments(sent_bytes)),
                &vec![1; sent_bytes],
            );
            call_id = call_id.next(Fingerprint::from_arguments(expected_bytes));
            assert_eq!(receive(receiver, call_id, expected_bytes), None);
            assert_eq!(receiver.skip_stale_messages(call_id), QueueHead::OtherCall);

            let data = vec![2; expected_bytes.min(4096)];
            call_id = call_id.next(Fingerprint::from_arguments(sent_bytes));
            assert_eq!(receiver.skip_stale_messages(call_id), QueueHead::Empty);
            send(sender, call_id, &data);
            assert_eq!(
                receiver.skip_stale_messages(call_id),
                QueueHead::CurrentCall
            );
            assert_eq!(receive(receiver, call_id, data.len()), Some(data));
        }
    }
}

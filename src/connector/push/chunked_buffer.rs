//! A byte queue that is addressed by absolute stream offset. It holds the concatenated frames of one protocol.
//!
//! It consists of fixed-size blocks, so it never moves bytes and its memory is proportional to its length.

use std::collections::VecDeque;
use std::ops::Range;

const BLOCK_BYTES: usize = 64 << 10;

#[derive(Debug, Default)]
pub(super) struct ChunkedBuffer {
    blocks: VecDeque<Vec<u8>>,
    /// The offset of the first block.
    base: u64,
    /// The offset of the next byte to be pushed.
    pub(super) end: u64,
    spare: Option<Vec<u8>>,
}

impl ChunkedBuffer {
    pub(super) fn push(&mut self, mut bytes: &[u8]) {
        self.end += bytes.len() as u64;
        while !bytes.is_empty() {
            match self.blocks.back_mut() {
                Some(block) if block.len() < BLOCK_BYTES => {
                    let (fits, rest) = bytes.split_at(bytes.len().min(BLOCK_BYTES - block.len()));
                    block.extend_from_slice(fits);
                    bytes = rest;
                }
                _ => self.blocks.push_back(self.spare.take().unwrap_or_else(|| Vec::with_capacity(BLOCK_BYTES))),
            }
        }
    }

    /// Frees the blocks that end at or before `offset`.
    pub(super) fn release(&mut self, offset: u64) {
        while offset - self.base >= BLOCK_BYTES as u64 {
            self.base += BLOCK_BYTES as u64;
            self.spare = self.blocks.pop_front();
            self.spare.iter_mut().for_each(Vec::clear);
        }
    }

    /// Returns the bytes of `range`, as one slice for each block.
    pub(super) fn get_slices(&self, range: Range<u64>) -> impl Iterator<Item = &[u8]> {
        let (mut offset, end) = ((range.start - self.base) as usize, (range.end - self.base) as usize);
        std::iter::from_fn(move || {
            (offset < end).then(|| {
                let rest = &self.blocks[offset / BLOCK_BYTES][offset % BLOCK_BYTES..];
                let slice = &rest[..rest.len().min(end - offset)];
                offset += slice.len();
                slice
            })
        })
    }
}

//! A vector that is stored in fixed-size chunks, so that growing and shrinking never copy more than one chunk.

use std::ops::{Index, IndexMut};

const CHUNK_LEN: usize = 1 << 14;

/// Prefetches `item` into the CPU cache. Does nothing on architectures other than x86-64.
#[inline(always)]
#[allow(unused_variables)]
pub(super) fn prefetch<T>(item: &T) {
    #[cfg(target_arch = "x86_64")]
    #[expect(unsafe_code, reason = "a load would stall the loop")]
    // SAFETY: every x86-64 processor has SSE, and a prefetch has no observable effect.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(std::ptr::from_ref(item).cast());
    }
}

pub(super) struct ChunkedVec<T> {
    /// All chunks before the one with the last item are full. The first chunk grows like a `Vec`.
    chunks: Vec<Vec<T>>,
    len: usize,
}

impl<T> ChunkedVec<T> {
    /// Creates a vector with capacity for `items`, up to one chunk.
    pub(super) fn with_capacity(items: usize) -> Self {
        Self { chunks: vec![Vec::with_capacity(items.min(CHUNK_LEN))], len: 0 }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    pub(super) fn push(&mut self, item: T) {
        if self.len == self.chunks.len() * CHUNK_LEN {
            self.chunks.push(Vec::with_capacity(CHUNK_LEN));
        }
        self.chunks[self.len / CHUNK_LEN].push(item);
        self.len += 1;
    }

    /// Removes the item at `index`, and moves the last item there.
    pub(super) fn swap_remove(&mut self, index: usize) -> T {
        self.len -= 1;
        let last = self.chunks[self.len / CHUNK_LEN].pop().expect("the vector is not empty");
        // Free an empty chunk only once `len` is half a chunk below that chunk's start, so that an oscillating length
        // causes no allocations.
        self.chunks.truncate((self.len + CHUNK_LEN / 2) / CHUNK_LEN + 1);
        if self.len > 64 && self.len < self.chunks[0].capacity() / 8 {
            self.chunks[0].shrink_to(2 * self.len);
        }
        if index == self.len { last } else { std::mem::replace(&mut self[index], last) }
    }

    /// Returns up to `max_len` items from the end, all from the last chunk.
    #[inline]
    pub(super) fn last(&self, max_len: usize) -> &[T] {
        let chunk = &self.chunks[self.len.saturating_sub(1) / CHUNK_LEN];
        &chunk[chunk.len().saturating_sub(max_len)..]
    }

    /// Drains the items that [`last`](Self::last) returns, and frees the chunks that are already empty.
    #[inline]
    pub(super) fn take_last(&mut self, max_len: usize) -> std::vec::Drain<'_, T> {
        let (chunk_index, len) = (self.len.saturating_sub(1) / CHUNK_LEN, self.last(max_len).len());
        self.chunks.truncate(chunk_index + 1);
        self.len -= len;
        self.chunks[chunk_index].drain(self.len - chunk_index * CHUNK_LEN..)
    }
}

impl<T> Index<usize> for ChunkedVec<T> {
    type Output = T;

    #[inline]
    fn index(&self, index: usize) -> &T {
        &self.chunks[index / CHUNK_LEN][index % CHUNK_LEN]
    }
}

impl<T> IndexMut<usize> for ChunkedVec<T> {
    #[inline]
    fn index_mut(&mut self, index: usize) -> &mut T {
        &mut self.chunks[index / CHUNK_LEN][index % CHUNK_LEN]
    }
}

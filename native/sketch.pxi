from libc.float cimport FLT_MAX
from libc.stdint cimport int32_t, int64_t, uint8_t

import numpy as np


cdef enum:  # The columns of an edit. It replaces the tokens from START to STOP with new_tokens[NEW_START:NEW_END].
    START
    STOP
    NEW_START
    NEW_END
    WINDOW  # The tokens after STOP that are recomputed too.


cdef class SketchNodes:
    """The nodes of a batch of sketches, ordered by sketch.

    A sketch applies its edits to its context, and is scored after some of the context's tokens, its *rows*. It has a
    node for each new token, for the window after each edit, for each row, and for the `tails[k]` tokens up to its last
    row. Each continuation then follows that row. All other tokens reuse the context's keys and values.
    """

    cdef readonly object tokens, positions, scored, bounds
    cdef int64_t[::1] _tokens, _positions
    cdef uint8_t[::1] _scored
    cdef int32_t[::1] parents, contexts
    cdef int32_t[:, ::1] visible_ranges  # The context range that a node attends to and its parent does not.
    cdef int32_t size
    # One sketch's edited input: each token, its offset in the context, and whether it has a node and is a row.
    cdef int32_t[::1] edited, origins
    cdef uint8_t[::1] has_node, is_row

    def __cinit__(
        self,
        const int32_t[::1] contexts,
        const int32_t[:, ::1] context_tokens,
        const int32_t[:, ::1] edits,
        const int32_t[::1] edit_bounds,
        const int32_t[::1] rows,
        const int32_t[::1] row_bounds,
        const int32_t[::1] new_tokens,
        const int32_t[::1] continuation_tokens,
        const int32_t[::1] continuation_bounds,
        const int32_t[::1] tails,
        int32_t fallback_token,
    ):
        """Sketch k has edits[edit_bounds[k]:edit_bounds[k + 1]], and likewise its rows. Both ascend, rows last.

        Its nodes are those from bounds[k] to bounds[k + 1]. `scored` flags its rows and its continuations' nodes.
        """
        cdef Py_ssize_t sketch, branch, offset, count, n_sketches = contexts.shape[0]
        new_counts = np.asarray(edits[:, NEW_END]) - np.asarray(edits[:, NEW_START])
        capacity = new_counts.sum() + np.asarray(edits[:, WINDOW]).sum() + rows.shape[0]
        self.allocate(
            capacity + np.sum(tails) + n_sketches * continuation_tokens.shape[0],
            context_tokens.shape[1] + new_counts.max(initial=0) * np.diff(edit_bounds).max(initial=0) + 1,
        )
        self.bounds = np.zeros(n_sketches + 1, dtype=np.int32)
        cdef int32_t[::1] bounds = self.bounds
        cdef int32_t node, last
        with nogil:
            for sketch in range(n_sketches):
                count = self.apply_edits(
                    context_tokens[contexts[sketch]],
                    edits[edit_bounds[sketch]:edit_bounds[sketch + 1]],
                    rows[row_bounds[sketch]:row_bounds[sketch + 1]],
                    new_tokens,
                    tails[sketch],
                    fallback_token,
                )
                last = self.add_edited_nodes(count, contexts[sketch])
                for branch in range(continuation_bounds.shape[0] - 1):
                    node = last
                    for offset in range(continuation_bounds[branch], continuation_bounds[branch + 1]):
                        node = self.add_node(node, continuation_tokens[offset], self._positions[node] + 1)
                        self._scored[node] = True
                bounds[sketch + 1] = self.size

    cdef int allocate(self, Py_ssize_t n_nodes, Py_ssize_t max_input_length) except -1:
        self.tokens, self.positions = np.empty((2, n_nodes), dtype=np.int64)
        self.scored = np.zeros(n_nodes, dtype=np.uint8)
        self._tokens, self._positions, self._scored = self.tokens, self.positions, self.scored
        self.parents, self.contexts = np.empty((2, n_nodes), dtype=np.int32)
        self.visible_ranges = np.zeros((n_nodes, 2), dtype=np.int32)
        self.edited, self.origins = np.empty((2, max_input_length), dtype=np.int32)
        self.has_node, self.is_row = np.empty((2, max_input_length), dtype=np.uint8)
        return 0

    cdef Py_ssize_t apply_edits(
        self,
        const int32_t[::1] context,
        const int32_t[:, ::1] edits,
        const int32_t[::1] rows,
        const int32_t[::1] new_tokens,
        int32_t tail,
        int32_t fallback_token,
    ) noexcept nogil:
        """Write the edited input up to the last row, and return its length."""
        cdef Py_ssize_t offset = 0, count = 0, edit = 0, row = 0, new_offset
        cdef Py_ssize_t window_end = 0, tail_start = rows[rows.shape[0] - 1] + 1 - tail
        while row < rows.shape[0]:
            if edit < edits.shape[0] and edits[edit, START] == offset:
                for new_offset in range(edits[edit, NEW_START], edits[edit, NEW_END]):
                    count = self.append_token(count, new_tokens[new_offset], -1, True)
                offset = edits[edit, STOP]
                window_end = offset + edits[edit, WINDOW]
                edit += 1
            else:
                count = self.append_token(count, context[offset], offset, offset < window_end or offset >= tail_start)
                offset += 1
            # If an edit has replaced or deleted the row's token, the last remaining token becomes the row.
            if rows[row] < offset and edit == edits.shape[0]:
                if count == 0:
                    count = self.append_token(count, fallback_token, -1, True)
                self.has_node[count - 1] = self.is_row[count - 1] = True
                row += 1
        return count

    cdef inline Py_ssize_t append_token(
        self, Py_ssize_t count, int32_t token, int32_t origin, bint has_node
    ) noexcept nogil:
        self.edited[count], self.origins[count] = token, origin
        self.has_node[count], self.is_row[count] = has_node, False
        return count + 1

    cdef int32_t add_edited_nodes(self, Py_ssize_t count, int32_t context) noexcept nogil:
        """Add the edited input's nodes, and return the last. After a reused token, positions are the context's."""
        cdef int32_t node = -1, position = 0
        cdef Py_ssize_t offset, reused_count = 0
        for offset in range(count):
            if not self.has_node[offset]:
                position = self.origins[offset] + 1
                reused_count += 1
                continue
            node = self.add_node(node, self.edited[offset], position)
            self._scored[node], self.contexts[node] = self.is_row[offset], context
            self.visible_ranges[node, 0], self.visible_ranges[node, 1] = position - reused_count, position
            position += 1
            reused_count = 0
        return node

    cdef inline int32_t add_node(self, int32_t parent, int32_t token, int64_t position) noexcept nogil:
        self.parents[self.size] = parent
        self._tokens[self.size] = token
        self._positions[self.size] = position
        self.size += 1
        return self.size - 1

    def build_mask(
        self, Py_ssize_t base, Py_ssize_t first, Py_ssize_t end, const int32_t[:, ::1] columns, Py_ssize_t n_past
    ):
        """Return the additive mask of the nodes from `first` to `end`, over the past and the nodes from `base` to
        `end`.

        `base` is the first node of a sketch. `columns` (contexts, positions) maps each context position to the past.
        """
        result = np.full((end - first, n_past + end - base), -FLT_MAX, dtype=np.float32)
        cdef float[:, ::1] mask = result
        cdef Py_ssize_t row, node, offset
        with nogil:
            for row in range(end - first):
                node = first + row
                while node >= 0:
                    mask[row, n_past + node - base] = 0
                    for offset in range(self.visible_ranges[node, 0], self.visible_ranges[node, 1]):
                        mask[row, columns[self.contexts[node], offset]] = 0
                    node = self.parents[node]
        return result

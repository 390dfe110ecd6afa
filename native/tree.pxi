from libc.float cimport FLT_MAX
from libc.stdint cimport int32_t, int64_t, uint8_t
from libc.string cimport memcpy

import numpy as np


cdef enum:  # The columns of Tree.nodes.
    TOKEN
    PARENT
    DEPTH
    FIRST_CHILD
    NEXT_SIBLING
    COLUMNS


cdef class Tree:
    """A prefix tree of token sequences.

    Node 0 is the empty sequence. Any other node is one token position, and has a higher index than its parent.
    """

    cdef int32_t[:, ::1] nodes
    cdef int32_t size

    def __cinit__(self):
        self.nodes = np.zeros((1024, COLUMNS), dtype=np.int32)
        self.size = 1

    def __len__(self):
        return self.size

    cdef int grow(self) except -1:
        self.nodes = np.concatenate([self.nodes, np.zeros_like(self.nodes)])
        return 0

    cdef inline int32_t get_or_add_child(self, int32_t parent, int32_t token) except -1 nogil:
        cdef int32_t node = self.nodes[parent, FIRST_CHILD]
        while node and self.nodes[node, TOKEN] != token:
            node = self.nodes[node, NEXT_SIBLING]
        if node:
            return node
        if self.size == self.nodes.shape[0]:
            with gil:
                self.grow()
        node = self.size
        self.size += 1
        self.nodes[node, TOKEN] = token
        self.nodes[node, PARENT] = parent
        self.nodes[node, DEPTH] = self.nodes[parent, DEPTH] + 1
        self.nodes[node, NEXT_SIBLING] = self.nodes[parent, FIRST_CHILD]
        self.nodes[parent, FIRST_CHILD] = node
        return node

    def extend(self, const int32_t[::1] starts, const int32_t[::1] tokens):
        """Append `tokens` to each node of `starts`. Return the paths (starts, 1 + tokens), each from its start."""
        result = np.empty((starts.shape[0], 1 + tokens.shape[0]), dtype=np.int32)
        cdef int32_t[:, ::1] paths = result
        cdef Py_ssize_t row, offset
        with nogil:
            for row in range(starts.shape[0]):
                paths[row, 0] = starts[row]
                for offset in range(tokens.shape[0]):
                    paths[row, offset + 1] = self.get_or_add_child(paths[row, offset], tokens[offset])
        return result

    def splice(self, int32_t start, const uint8_t[:, ::1] masks, const int32_t[::1] tokens, const int32_t[::1] bounds):
        """Append each mask's sequence to node `start`, and return the sequences' last nodes.

        Piece k is tokens[bounds[k]:bounds[k + 1]]. Feature i is piece 2i when masked, and piece 2i + 1 when kept.
        """
        cdef Py_ssize_t row, feature, piece, offset, n_features = masks.shape[1]
        result = np.empty(masks.shape[0], dtype=np.int32)
        cdef int32_t[::1] ends = result
        cdef int32_t[::1] prefix_nodes = np.full(n_features + 1, start, dtype=np.int32)
        cdef int32_t node
        with nogil:
            for row in range(masks.shape[0]):
                feature = 0
                while row and feature < n_features and masks[row, feature] == masks[row - 1, feature]:
                    feature += 1
                node = prefix_nodes[feature]
                while feature < n_features:
                    piece = 2 * feature + (masks[row, feature] != 0)
                    for offset in range(bounds[piece], bounds[piece + 1]):
                        node = self.get_or_add_child(node, tokens[offset])
                    feature += 1
                    prefix_nodes[feature] = node
                ends[row] = node
        return result

    def get_paths(self, const int32_t[::1] ends):
        """Return the nodes and tokens of the paths to `ends`. Short rows repeat their last node."""
        cdef Py_ssize_t row, max_length = 0
        for row in range(ends.shape[0]):
            max_length = max(max_length, self.nodes[ends[row], DEPTH])
        arrays = (
            np.repeat(np.asarray(ends)[:, None], max_length, axis=1),
            np.zeros((ends.shape[0], max_length), np.int32),
        )
        cdef int32_t[:, ::1] paths = arrays[0], tokens = arrays[1]
        cdef int32_t node
        with nogil:
            for row in range(ends.shape[0]):
                node = ends[row]
                while node:
                    paths[row, self.nodes[node, DEPTH] - 1] = node
                    tokens[row, self.nodes[node, DEPTH] - 1] = self.nodes[node, TOKEN]
                    node = self.nodes[node, PARENT]
        return arrays

    def get_traversal_order(self, const int32_t[::1] requested, const int32_t[::1] cached):
        """Return the nodes to compute for the `requested` ones, in depth-first order.

        `cached` nodes and all of their ancestors are in the KV cache. The order starts below the deepest usable one,
        and omits the path to it.
        """
        cdef int32_t[::1] sizes = self.count_subtree_nodes(requested)
        cdef int32_t start = self.find_deepest_usable(requested, cached, sizes)
        cdef uint8_t[::1] is_skipped = np.zeros(self.size, dtype=np.uint8)
        cdef int32_t[::1] next_index = np.zeros(self.size, dtype=np.int32)  # In `order`, of each node's next child.
        cdef int32_t[::1] order = np.empty(self.size, dtype=np.int32)
        cdef int32_t node, parent, index
        with nogil:
            # The path to `start` takes the first indices. Each node's other subtrees follow the one on that path.
            node = start
            next_index[node] = self.nodes[node, DEPTH]
            while node:
                is_skipped[node] = True
                parent = self.nodes[node, PARENT]
                next_index[parent] = self.nodes[parent, DEPTH] + sizes[node]
                node = parent
            for node in range(1, self.size):
                if sizes[node] and not is_skipped[node]:
                    parent = self.nodes[node, PARENT]
                    index = next_index[parent]
                    order[index] = node
                    next_index[parent] += sizes[node]
                    next_index[node] = index + 1
        return np.asarray(order[self.nodes[start, DEPTH]:max(sizes[0] - 1, 0)])

    cdef int32_t[::1] count_subtree_nodes(self, const int32_t[::1] requested):
        """Count the nodes in each node's subtree that are requested or are ancestors of a requested one."""
        cdef int32_t[::1] sizes = np.zeros(self.size, dtype=np.int32)
        cdef int32_t node, parent
        cdef Py_ssize_t offset
        with nogil:
            for offset in range(requested.shape[0]):
                sizes[requested[offset]] = 1
            for node in range(self.size - 1, 0, -1):
                if sizes[node]:
                    parent = self.nodes[node, PARENT]
                    sizes[parent] = max(sizes[parent], 1) + sizes[node]
        return sizes

    cdef int32_t find_deepest_usable(
        self, const int32_t[::1] requested, const int32_t[::1] cached, const int32_t[::1] sizes
    ) except -1:
        """Return the deepest cached ancestor of a requested node. Requested nodes and their subtrees are recomputed."""
        cdef uint8_t[::1] usable = np.zeros(self.size, dtype=np.uint8)
        cdef int32_t node, deepest = 0
        cdef Py_ssize_t offset
        with nogil:
            usable[0] = True
            for offset in range(cached.shape[0]):
                usable[cached[offset]] = True
            for offset in range(requested.shape[0]):
                usable[requested[offset]] = False
            for node in range(1, self.size):
                usable[node] = usable[node] and usable[self.nodes[node, PARENT]]
                if usable[node] and sizes[node] and self.nodes[node, DEPTH] > self.nodes[deepest, DEPTH]:
                    deepest = node
        return deepest

    def build_chunk(self, const int32_t[::1] nodes):
        """Build the inputs of one forward pass over consecutive `nodes` of a depth-first order.

        Return the first node's ancestors, the token ids, the position ids, and an additive mask (nodes, ancestors +
        nodes) that lets each node attend only to itself and its ancestors.
        """
        cdef Py_ssize_t row, column, depth, count = nodes.shape[0], n_past = self.nodes[nodes[0], DEPTH] - 1
        arrays = (
            np.empty(n_past, dtype=np.int32),
            np.empty(count, dtype=np.int64),
            np.empty(count, dtype=np.int64),
            np.full((count, n_past + count), -FLT_MAX, dtype=np.float32),
        )
        cdef int32_t[::1] past = arrays[0]
        cdef int64_t[::1] tokens = arrays[1], positions = arrays[2]
        cdef float[:, ::1] mask = arrays[3]
        cdef int32_t[::1] last_rows = np.full(n_past + count + 1, -1, dtype=np.int32)  # The last row at each depth.
        cdef int32_t node = nodes[0]
        with nogil:
            for column in range(n_past - 1, -1, -1):
                node = self.nodes[node, PARENT]
                past[column] = node
            for row in range(count):
                depth = self.nodes[nodes[row], DEPTH]
                tokens[row] = self.nodes[nodes[row], TOKEN]
                positions[row] = depth - 1
                if last_rows[depth - 1] >= 0:
                    memcpy(&mask[row, 0], &mask[last_rows[depth - 1], 0], (n_past + row) * sizeof(float))
                else:
                    for column in range(depth - 1):
                        mask[row, column] = 0
                mask[row, n_past + row] = 0
                last_rows[depth] = row
        return arrays

"""The offsets of a template's features in its masked inputs."""

from collections.abc import Sequence
from itertools import chain

import numpy as np

from skerry.contract import Masks, MaskTemplate, strip_padding
from skerry.engine.evaluation import Evaluation
from skerry.engine.packing import InputBuilder
from skerry.engine.runtime import Indices
from skerry.engine.sketch import Int32Array, Ragged
from skerry.engine.walk import Nodes


class TemplateLayout:
    """Feature i is piece 2i when masked, and piece 2i + 1 when kept. Each piece is followed by the feature's gap."""

    def __init__(self, evaluation: Evaluation, template: MaskTemplate) -> None:
        self.template, self._evaluation = template, evaluation
        self._prefix_end = int(evaluation.add_path(template.prefix)[-1])
        pieces = list(chain.from_iterable(zip(template.masked, template.kept, strict=True)))
        self.lengths = np.fromiter(map(len, pieces), np.int32)  # Without the gaps.
        self.tokens, self._bounds = Ragged.from_lists(
            [piece + template.gaps[index // 2] for index, piece in enumerate(pieces)]
        )

    @property
    def vocabulary(self) -> Indices:
        """The token ids that can occur in a masked input."""
        return np.union1d(self.tokens, self.template.prefix).astype(np.int64)

    def add_inputs(self, masks: Masks) -> Nodes:
        """Add each mask's input to the tree, and return its last node."""
        ends = self._evaluation.tree.splice(self._prefix_end, masks.view(np.uint8), self.tokens, self._bounds)
        if not ends.all():
            ends[ends == 0] = self._evaluation.add_path(self.template.fallback_tokens)[-1]
        return ends if self.template.pad_token is None else self._skip_padding(ends)

    def _skip_padding(self, ends: Nodes) -> Nodes:
        """Move each of `ends` back to its input's last token that is not the pad token, or else to its first."""
        nodes, tokens = self._evaluation.tree.get_paths(ends)
        is_content = (tokens != self.template.pad_token) & (np.diff(nodes, prepend=0) != 0)  # Short rows repeat a node.
        pooled: Nodes = nodes[np.arange(len(ends)), (np.arange(nodes.shape[1]) * is_content).argmax(axis=1)]
        return pooled

    def compute_offsets(self, masks: Masks) -> tuple[Int32Array, Int32Array]:
        """Return the offset of each feature in each mask's input, and the length of each input."""
        widths = np.diff(self._bounds)[2 * np.arange(masks.shape[1]) + masks]
        ends = (len(self.template.prefix) + np.cumsum(widths, axis=1)).astype(np.int32)
        return ends - widths, ends[:, -1]

    def build_edits(self, masks: Masks, rows: Indices | Int32Array, features: Indices | Int32Array) -> Int32Array:
        """Return the edits that toggle `features[k]` in `masks[rows[k]]`. Each window covers the rest of the input."""
        starts, lengths = self.compute_offsets(masks)
        is_kept = masks[rows, features]
        old_piece, new_piece = 2 * features + is_kept, 2 * features + ~is_kept
        start, new_start = starts[rows, features], self._bounds[new_piece]
        stop, new_end = start + self.lengths[old_piece], new_start + self.lengths[new_piece]
        return np.column_stack([start, stop, new_start, new_end, lengths[rows] - stop])

    def delete_trailing_padding(self, groups: Sequence[Sequence[int]], edits: Ragged) -> None:
        """Change the `edits` that mask each of `groups` in the prompt, so that no input ends in the pad token."""
        input_builder, n_features = InputBuilder(self.template), len(self.template.kept)
        for index, group in enumerate(groups):
            if group[-1] < n_features - 1:  # The prompt's last token stays, and it is not padding.
                continue
            (tokens,) = input_builder.build_inputs(~np.isin(np.arange(n_features), group)[None])
            pad_count = len(tokens) - max(len(strip_padding(tuple(tokens.tolist()), self.template.pad_token)), 1)
            group_edits = edits.items[edits.bounds[index] : edits.bounds[index + 1]]
            previous_stops = [0, *group_edits[:-1, 1]]
            for edit, previous_stop in zip(group_edits[::-1], previous_stops[::-1], strict=True):
                start, _, new_start, new_end, _ = edit
                from_new_tokens = min(pad_count, new_end - new_start)
                from_prompt = min(pad_count - from_new_tokens, start - previous_stop)
                edit[0], edit[3] = start - from_prompt, new_end - from_new_tokens
                pad_count -= from_new_tokens + from_prompt

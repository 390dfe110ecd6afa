"""`explain_function` with PyTorch."""

import pytest
import torch

import skerry


@pytest.mark.parametrize("form", ["column", "bfloat16", "gradient", "list of tensors"])
def test_accepts_tensor_and_column_scores(form):
    def numpy_function(masks):
        return 2.0 * (masks[:, 0] & masks[:, 2]) + masks[:, 1]

    def v(masks):
        scores = torch.tensor(numpy_function(masks), requires_grad=True)
        forms = {"column": numpy_function(masks)[:, None], "bfloat16": scores.detach().bfloat16(), "gradient": scores}
        return forms.get(form, list(scores))

    assert skerry.explain_function(v, 4) == skerry.explain_function(numpy_function, 4)

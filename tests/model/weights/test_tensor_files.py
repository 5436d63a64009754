"""The safetensors library reads back what our streaming writer writes."""

import torch
from safetensors.torch import load_file

from treadle.model.weights.stream import all_in
from treadle.model.weights.tensor_files import write_tensors


def test_tensors_of_any_type_shape_and_stride_come_back_as_they_were(tmp_path):
    matrix = torch.arange(15).view(3, 5)
    types = (torch.uint8, torch.int16, torch.bool, torch.bfloat16, torch.float64, torch.complex64)
    tensors = {str(dtype): matrix.to(dtype) for dtype in types}
    tensors |= {
        "matrix": matrix,
        "tied": matrix,
        "transposed": matrix.T,
        "one of a column": matrix[:1, 2],
        "scalar": torch.tensor(0.5, requires_grad=True),
        "empty": torch.zeros(0, 4),
    }
    write_tensors(tmp_path / "file", tensors)
    torch.testing.assert_close(load_file(tmp_path / "file"), tensors, rtol=0, atol=0)


def test_only_floating_point_tensors_take_the_type_that_is_asked_for(tmp_path):
    tensors = {"weight": torch.randn(3), "count": torch.tensor([1001])}
    write_tensors(tmp_path / "file", tensors, all_in(torch.bfloat16))
    expected = {"weight": tensors["weight"].bfloat16(), "count": tensors["count"]}
    torch.testing.assert_close(load_file(tmp_path / "file"), expected, rtol=0, atol=0)

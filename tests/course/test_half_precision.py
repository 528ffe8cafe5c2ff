"""Products in float32 change neither a 16-bit step's results nor the memory that is measured."""

from contextlib import nullcontext

import pytest
import torch

from companion.course import lesson


class Products(torch.utils._python_dispatch.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.formats = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.mm.default:
            self.formats.add(args[0].dtype)
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_step_is_the_same_but_for_the_format_of_its_products(dtype, autocast):
    def step(mode):
        torch.manual_seed(0)
        stored = torch.float32 if autocast else dtype
        model = torch.nn.Linear(64, 32, bias=False, dtype=stored)
        inputs = torch.randn(2, 8, 64, dtype=stored, requires_grad=True)
        with Products() as products, mode, lesson.TensorMeter(model) as meter:
            with torch.autocast("cpu", dtype, enabled=autocast):
                outputs = model(inputs)
            outputs.sum().backward()
        return products.formats, meter.history, [outputs, model.weight.grad, inputs.grad]

    own_formats, own_history, own = step(nullcontext())
    formats, history, results = step(lesson.ProductsInFloat32())
    assert (own_formats, formats) == ({dtype}, {torch.float32})
    assert history == own_history
    step_size = torch.finfo(dtype).eps
    torch.testing.assert_close(results, own, rtol=2 * step_size, atol=step_size)


def test_matrices_of_two_formats_are_still_refused():
    with lesson.ProductsInFloat32(), pytest.raises(RuntimeError, match="same dtype"):
        torch.ones(2, 2, dtype=torch.bfloat16) @ torch.ones(2, 2)

"""The fake mode in which another package's Python is traced."""

from torch._functorch import config as functorch_config
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv


def symbolic_fake_mode() -> FakeTensorMode:
    """Its guards are its own. Real tensors keep their sizes, and reading a tensor's values or its address raises."""
    sizes = ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
    with functorch_config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
        return FakeTensorMode(
            allow_non_fake_inputs=True, allow_fallback_kernels=False, shape_env=sizes, static_shapes=True
        )

"""fc on generated inputs."""

from optest import OneOf, OpTest, Size, Tensor

from . import reference


class TestFcMatrices(OpTest):
    op_type = "fc"
    inputs = {"Input": Tensor("rows", "depth"), "W": Tensor("depth", "width"), "Bias": Tensor("width")}
    attrs = {"activation_type": OneOf("", "relu")}
    dtypes = ["float64", "float32", "float16", "bfloat16"]
    reference = staticmethod(reference.fc)


class TestFcImages(OpTest):
    op_type = "fc"
    inputs = {"Input": Tensor("rows", "c", "h", "w"), "W": Tensor("depth", "width")}
    sizes = {"h": Size(1, 4), "w": Size(1, 4), "depth": lambda c, h, w: c * h * w}
    dtypes = ["float32", "bfloat16"]
    reference = staticmethod(reference.fc)


class TestFcSequences(OpTest):
    op_type = "fc"
    inputs = {
        "Input": Tensor("rows", "steps", "depth"),
        "W": Tensor("depth", "width"),
        "Bias": Tensor(1, "width"),
    }
    sizes = {"steps": Size(0, 5)}
    attrs = {"in_num_col_dims": 2}
    dtypes = ["float32"]
    reference = staticmethod(reference.fc)

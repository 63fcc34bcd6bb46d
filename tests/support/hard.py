"""Tensors and names that have each broken some widely used tool."""

import numpy as np

_rng = np.random.default_rng(0)
HARD_ARRAYS = {
    "all_nan": np.full((2, 3, 4, 4), np.nan),
    "empty": np.zeros((0, 3)),
    "empty_batch": np.zeros((0, 3, 4, 4)),
    "zero_d": np.array(2.5),
    "bool": _rng.random((5, 6)) > 0.5,
    "complex": _rng.normal(size=(4, 4)) * 1j,
    "constant": np.full((3, 4), np.finfo("f4").min),
    "zeros.weight": np.zeros((4, 4), "f4"),
    "neighbours": np.array([1, np.nextafter(1, 2)]),
    "huge32": np.float32([[2.8e38, -1.8e38]] * 2),
    "huge64.weight": np.array([[1.7e308, -1.7e308], [1e308, 0]]),
    "tiny64": np.array([[5e-324, 0], [1e-320, 0]]),
    "offset": _rng.normal(1e6, 1, 500).astype("f4"),
    "int8": np.int8([[-128, 0], [5, 127]]),
    "int64": np.array([2**53 + 1, 2**53 + 3]),
    "spike": np.append(_rng.normal(size=5000), 1e9),
    "six_d": _rng.normal(size=(2, 2, 2, 3, 4, 5)),
}
HARD_NAMES = ["a_b_*c*", ":red[x]", "<b>", "<script>x()</script>", "=1+1", "a/b:0", "a_b_0", "A_b_0", "../x", "`$x$`"]
HARD_NAMES += ["layer1.0.conv", "layer1.1.conv", "权重", "con", ":material/star:"]

"""int8 for a tower in an ONNX file, by ONNX Runtime's `MatMulNBits`.

That operator gives every 128 channels of every token a scale of their own. `quantize_dynamic` is faster, but it has one
scale for a whole batch: SigLIP 2's outliers then ruin its features, and each image's result depends on the others.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from atprompt.errors import optional

BLOCK = 128
IN_INT8 = 4  # the operator's `accuracy_level` at which inputs are quantised too


def quantise(source: Path, target: Path) -> None:
    """Write the network `source` to `target`, with its products of tokens and weights in int8. Heads stay in fp32."""
    network = optional("onnx", "onnx").load(source)
    on_tokens = {value.name for value in network.graph.value_info if len(value.type.tensor_type.shape.dim) == 3}
    others = [node.name for node in network.graph.node if on_tokens.isdisjoint(node.input[:1])]
    with _logging_untouched():
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        quantiser = MatMulNBitsQuantizer(
            network, bits=8, block_size=BLOCK, is_symmetric=True, accuracy_level=IN_INT8, nodes_to_exclude=others
        )
        quantiser.process()
    quantiser.model.save_model_to_file(str(target))


@contextmanager
def _logging_untouched() -> Iterator[None]:
    """Importing the quantiser sets up the whole program's logging, unless that has a handler."""
    placeholder = logging.NullHandler()
    logging.root.addHandler(placeholder)
    try:
        yield
    finally:
        logging.root.removeHandler(placeholder)

"""An ONNX export whose weights are too large for one file."""

import numpy as np
import onnxruntime
import pytest
from miniatures import write_classes


@pytest.fixture
def export(cli, mini, tmp_path, monkeypatch):
    """Export a miniature model, which PyTorch is made to count as large."""
    monkeypatch.setattr("torch.onnx._internal.exporter._onnx_program._LARGE_MODEL_THRESHOLD", 0)
    photos = write_classes(tmp_path / "photos", ["cat", "dog"], 3)
    cli("fit", photos, "-o", tmp_path / "model", "--backbone", mini, "--trainer", "CoOp", "--epochs", 1)
    return lambda fails=None: cli("export", tmp_path / "model", "-o", tmp_path / "out/m.onnx", fails=fails)


def test_large_weights_go_beside_the_network_and_never_over_a_users_file(export, tmp_path):
    (tmp_path / "out").mkdir()
    users = tmp_path / "out/m.onnx.data"
    users.write_text("mine")
    export(fails="m.onnx.data exists")
    assert list(users.parent.iterdir()) == [users] and users.read_text() == "mine"

    users.unlink()
    assert "Keep it beside m.onnx" in export()
    moved = (tmp_path / "out").rename(tmp_path / "moved")
    assert sorted(path.name for path in moved.iterdir()) == ["m.onnx", "m.onnx.data"]
    (logits,) = onnxruntime.InferenceSession(moved / "m.onnx").run(None, {"pixels": np.ones((5, 3, 32, 32), "float32")})
    assert logits.shape == (5, 2) and np.isfinite(logits).all()

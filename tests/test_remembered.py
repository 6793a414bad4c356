"""What is computed once and then remembered: fingerprints, the hub's files, and a teacher's features."""

import os
import time

import huggingface_hub
import pytest
import torch
from miniatures import write_clip

from atprompt.backbones import hub, sources, weights
from atprompt.trainers.promptkd import TeacherEncoder


def test_a_fingerprint_is_remembered_until_its_file_changes(tmp_path):
    name, later = str(write_clip(tmp_path)), time.time() + 60
    state = {key: tensor.clone() for key, tensor in weights.read(name).items()}
    zeros = {key: torch.zeros_like(tensor) for key, tensor in state.items()}
    first = weights.fingerprint(name, state, later)
    assert first == weights.fingerprint(name, state, read_at=0)  # a file this new is always read
    assert first == weights.fingerprint(name, zeros, later)
    assert first != weights.fingerprint(name, zeros, read_at=0)

    file = weights.file_of(name)
    before = file.stat()
    write_clip(tmp_path, seed=1)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert weights.fingerprint(name, weights.read(name), later) != first


def test_the_hub_is_not_asked_for_files_that_are_here(tmp_path, monkeypatch):
    repository = tmp_path / "models--someone--cached"
    snapshot = repository / "snapshots" / ("0" * 40)
    snapshot.parent.mkdir(parents=True)
    write_clip(snapshot)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("0" * 40)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, **__: pytest.fail("asked the hub"))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: "downloaded")
    assert weights.file_of("hf-hub:someone/cached") == snapshot / "open_clip_model.safetensors"
    assert hub.descriptions("someone/cached", [sources.OPEN_CLIP_CONFIG]) == snapshot
    assert hub.descriptions("someone/cached", [sources.OPEN_CLIP_CONFIG, "tokenizer.json"]).name == "downloaded"


def test_students_share_a_teachers_features_and_learn_the_same(build, tmp_path, monkeypatch):
    encoded, encode = [], TeacherEncoder.of_pixels
    monkeypatch.setattr(TeacherEncoder, "of_pixels", lambda self, pixels: encoded.append(1) or encode(self, pixels))
    monkeypatch.setenv("ATPROMPT_CACHE", str(tmp_path / "cache"))

    def student(name, **settings):
        """Its weights' digest, and whether the teacher encoded images for the store."""
        encoded.clear()
        trainer = build("PromptKD", OUTPUT_DIR=str(tmp_path / name), **settings)
        trainer.train()
        return trainer.checkpoint(2).digest(), bool(encoded)

    first, computed = student("first")
    assert computed
    assert student("again") == (first, False)
    assert not student("warmer", **{"TRAINER.PROMPTKD.TEMPERATURE": 2.0})[1]
    assert student("other teacher", **{"TRAINER.PROMPTKD.TEACHER_EPOCHS": 2})[1]
    monkeypatch.setenv("ATPROMPT_CACHE_GB", "0")
    assert student("no store") == (first, False)

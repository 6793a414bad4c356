import os
from importlib.util import find_spec
from pathlib import Path

import pytest

SHARED = Path(__file__).parents[2] / "shared"


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the tests of the CUDA paths, and only those")
    parser.addoption("--simulated", action="store_true", help="with --gpu: on a stand-in that computes on the CPU")


def pytest_configure(config):
    for name in ("DATA", "OUTPUT", "TRAINER", "ATPROMPT_CACHE_GB", "OPENAI_API_KEY"):
        os.environ.pop(name, None)
    if config.getoption("--gpu"):
        import torch

        if config.getoption("--simulated"):
            import simulated_gpu

            simulated_gpu.plug_in()
        if not torch.cuda.is_available():
            raise pytest.UsageError("--gpu needs a GPU")
        config.option.markexpr = "gpu"
    elif config.getoption("--simulated"):
        raise pytest.UsageError("--simulated goes with --gpu")
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        os.environ["OMP_NUM_THREADS"] = "1"  # the miniature model is faster so
        os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported

    if find_spec("dassl"):  # one that is given and does not import is an error, not a reason to skip
        os.environ.setdefault("ATPROMPT_HOST", "dassl")

    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
    settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    os.environ["ATPROMPT_CACHE"] = str(folder := tmp_path_factory.mktemp("cache"))
    return folder


@pytest.fixture(scope="session")
def mini(tmp_path_factory):
    """The name of a miniature CLIP."""
    from miniatures import write_clip

    return str(write_clip(tmp_path_factory.mktemp("mini")))


@pytest.fixture(scope="session")
def teacher(tmp_path_factory):
    from miniatures import write_clip

    return str(write_clip(tmp_path_factory.mktemp("teacher"), features=48, seed=1))


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """A data root with stand-ins for all 15 datasets."""
    from miniatures import write_datasets

    return write_datasets(tmp_path_factory.mktemp("data"))


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Run a command in this process. Returns its output; with `fails`, its error, which must hold those words."""
    from atprompt.cli import main

    monkeypatch.chdir(tmp_path)  # some commands write to the working folder

    def run(*words, fails=None):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main([str(word) for word in words])
        run.out, run.err = capsys.readouterr()
        assert (stopped.value.code != 0) == (fails is not None), run.out + run.err
        assert (fails or "") in run.err
        assert "Traceback" not in run.err
        return run.out if fails is None else run.err

    return run


@pytest.fixture
def settings_for(mini, teacher, data, tmp_path):
    """A short run's settings for any trainer."""
    from miniatures import small

    from atprompt.engine.configure import applicable

    def make(trainer, **more):
        basic = {
            "TRAINER.NAME": trainer,
            "DATASET.NAME": "EuroSAT",
            "DATASET.ROOT": str(data),
            "DATASET.NUM_SHOTS": 4,
            "DATASET.SUBSAMPLE_CLASSES": "base",
            "MODEL.BACKBONE.NAME": mini,
            "OUTPUT_DIR": str(tmp_path / "run"),
            "SEED": 1,
            "OPTIM.MAX_EPOCH": 2,
        }
        return applicable(trainer, basic | small(teacher)) | more

    return make


@pytest.fixture
def build(settings_for):
    from atprompt.engine.configure import merge
    from atprompt.engine.declaration import TRAINERS

    return lambda trainer, **more: TRAINERS[trainer](merge([settings_for(trainer, **more)]))


@pytest.fixture
def train(cli, settings_for):
    """`atprompt train`, with flags, and settings as keywords."""
    from miniatures import pairs

    return lambda trainer, *flags, fails=None, **more: cli(
        "train", *flags, *pairs(settings_for(trainer, **more)), fails=fails
    )


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("the authors' reference material is not here")
    return SHARED

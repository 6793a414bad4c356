"""`atprompt data download` against a server on loopback."""

import hashlib
import io
import json
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from scipy.io import savemat

from atprompt import registry
from atprompt.data.download import Mirror, Part
from atprompt.datasets import imagenet

SPLIT = json.dumps({name: [[f"a/{name}.jpg", 0, "a"]] for name in ("train", "val", "test")}).encode()
IMAGES = {f"wrapped/2750/a/{name}.jpg": bytes(5000) for name in ("train", "val", "test")}


def tar(files, mode="w:gz"):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode=mode) as archive:
        for name, content in files.items():
            (member := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


GOOD = tar(IMAGES, "w")
with zipfile.ZipFile(NESTED := io.BytesIO(), "w") as zipped:
    zipped.writestr("outer/inner.tar", GOOD)
FILES = {
    "good.tar": GOOD,
    "cut.tar": GOOD,
    "page.tar": b"\n<!DOCTYPE html><p>Quota exceeded",
    "escape.tar": tar({"../../../escaped": b"x", **IMAGES}, "w"),
    "nested.zip": NESTED.getvalue(),
    "split.json": SPLIT,
}
SUM = f"md5:{hashlib.md5(GOOD).hexdigest()}"


@pytest.fixture
def download(cli, tmp_path, monkeypatch):
    """Download a miniature EuroSAT whose mirrors are the given files of the server."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(name := self.path[1:])
            if name not in FILES:
                return self.send_error(404)
            self.send_response(200)
            self.send_header("Content-Length", str(len(FILES[name])))
            self.end_headers()
            self.wfile.write(FILES[name][: 5632 if name == "cut.tar" else None])  # it ends after a whole member

        def log_message(self, *args):
            pass

    eurosat, requests = registry.dataset("eurosat"), []
    monkeypatch.setattr(eurosat, "sizes", (1, 1, 1, 1))
    monkeypatch.setattr(eurosat, "split_sha256", hashlib.sha256(SPLIT).hexdigest())

    def run(*mirrors, flags=(), fails=None):
        own = [Mirror(f"{run.site}/{mirror.url}", mirror.checksum, inner=mirror.inner) for mirror in mirrors]
        parts = [Part(["2750"], own), Part([eurosat.split_file()], [Mirror(f"{run.site}/split.json")])]
        monkeypatch.setattr(eurosat, "parts", classmethod(lambda cls: parts))
        cli("data", "download", "eurosat", "--root", tmp_path / "data", *flags, fails=fails)
        return cli.out

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        run.site, run.requests = f"http://127.0.0.1:{server.server_port}", requests
        yield run
        server.shutdown()


def test_success_after_a_dead_mirror_and_only_once(download, tmp_path):
    for _ in range(2):
        assert "eurosat: complete" in download(Mirror("gone.tar"), Mirror("nested.zip", inner="inner.tar"))
    assert download.requests == ["gone.tar", "nested.zip", "split.json"]
    assert [path.name for path in (tmp_path / "data").iterdir()] == ["eurosat"]


@pytest.mark.parametrize(
    ("mirror", "message"),
    [
        (Mirror("good.tar", "md5:0123"), "wrong checksum"),
        (Mirror("cut.tar"), "incomplete"),
        (Mirror("page.tar"), "is a web page"),
        (Mirror("escape.tar"), "outside the destination"),
    ],
)
def test_a_bad_download_never_looks_complete(download, tmp_path, mirror, message):
    assert message in download(mirror, fails="")
    assert not (tmp_path / "data/eurosat").exists() and not list(tmp_path.rglob("escaped"))
    assert "eurosat: complete" in download(Mirror("good.tar", SUM))


def test_a_users_own_archive_or_server_is_used(download, tmp_path):
    (tmp_path / "mine.tar").write_bytes(GOOD)
    download(Mirror("gone.tar"), Mirror("mine.tar", SUM), flags=["--archives", tmp_path])
    assert download.requests == ["split.json"] and (tmp_path / "mine.tar").exists()
    (tmp_path / "data").rename(tmp_path / "old")
    download(Mirror("elsewhere/good.tar", SUM), flags=["--mirror", download.site])


def test_imagenet_gets_instructions_and_is_arranged_from_its_archives(cli, tmp_path, monkeypatch):
    cli("data", "download", "imagenet", "--root", tmp_path, fails="")
    assert "https://image-net.org" in cli.out
    wnids = ["n01440764", "n01443537"]
    savemat(meta := io.BytesIO(), {"synsets": np.array([(1, wnids[1]), (2, wnids[0])], [("id", "O"), ("WNID", "O")])})
    devkit = {"meta.mat": meta.getvalue(), "ILSVRC2012_validation_ground_truth.txt": b"1\n2\n"}
    archives = {
        imagenet.TRAIN: tar({f"{wnid}.tar": tar({f"{wnid}_1.JPEG": b"x"}, "w") for wnid in wnids}, "w"),
        imagenet.VAL: tar({"val_1.JPEG": b"x", "val_2.JPEG": b"x"}, "w"),
        imagenet.DEVKIT: tar({f"ILSVRC2012_devkit_t12/data/{name}": content for name, content in devkit.items()}),
    }
    for name, content in archives.items():
        (tmp_path / name).write_bytes(content)
        monkeypatch.setitem(imagenet.MD5, name, hashlib.md5(content).hexdigest())
    monkeypatch.setattr(imagenet.ImageNet, "sizes", (2, 2, 0, 2))
    assert "imagenet: complete" in cli("data", "download", "imagenet", "--root", tmp_path)
    tested = imagenet.ImageNet.read(tmp_path / "imagenet").test
    assert [(item.impath[-10:], item.classname) for item in tested] == [
        ("val_2.JPEG", "tench"),
        ("val_1.JPEG", "goldfish"),
    ]

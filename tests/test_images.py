import errno
import os
import time

import numpy as np
import pillow_heif
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from miniatures import picture, write_classes
from PIL import Image, ImageOps, PngImagePlugin
from scipy.stats import ks_2samp
from torchvision import transforms as T

from atprompt.backbones.backbone import load_backbone
from atprompt.backbones.sources import Preprocess
from atprompt.images import store, views
from atprompt.images.contents import contents_of, shared_range
from atprompt.images.crops import Crop, mix, render, windows
from atprompt.images.features import FrozenEncoder
from atprompt.images.reading import PhotoReader, UnreadableImage, decode, read_plain
from atprompt.images.threads import spread
from atprompt.images.views import ImageSet

CPU, HOW = torch.device("cpu"), Preprocess(32, (0.5, 0.4, 0.3), (0.2, 0.3, 0.4))
read_photo = PhotoReader()
BICUBIC = T.InterpolationMode.BICUBIC


@given(st.integers(1, 150), st.integers(1, 150))
def test_views_equal_torchvisions(width, height):
    image = picture(1, 0, (width, height))
    centred = T.Compose([T.Resize(32, BICUBIC), T.CenterCrop(32), T.ToTensor(), T.Normalize(HOW.mean, HOW.std)])
    ours = ImageSet([image], CPU).centred().pixels(HOW)[0]
    torch.testing.assert_close(ours, centred(image))

    (window,) = windows(np.array([image.size]), np.array([width], np.uint64), Crop(), 32)
    (left, top), (w, h), _, _, (flip, _) = window.T.tolist()
    assert 0 <= left <= left + w <= width and 0 <= top <= top + h <= height
    theirs = T.functional.resized_crop(image, top, left, h, w, [32, 32], BICUBIC)
    assert np.array_equal(render(np.asarray(image), window, 32), T.functional.hflip(theirs) if flip else theirs)


@pytest.mark.parametrize("size", [(500, 375), (64, 64), (300, 40)])
def test_crops_are_distributed_as_torchvisions(size):
    torch.manual_seed(0)
    theirs = np.array(
        [T.RandomResizedCrop.get_params(Image.new("L", size), (0.08, 1), (3 / 4, 4 / 3)) for _ in range(3000)]
    )
    ours = windows(np.tile(size, (3000, 1)), mix(np.arange(3000, dtype=np.uint64), 1), Crop(), 224)
    for column, values in enumerate([ours[:, 1, 0], ours[:, 0, 0], ours[:, 1, 1], ours[:, 0, 1]]):
        assert ks_2samp(values, theirs[:, column]).statistic < 0.05
    assert 0.47 < ours[:, 0, 4].mean() < 0.53


@pytest.fixture
def counted(mini, tmp_path, monkeypatch):
    """Features of 20 files' views in a store of their own, and the number of images that were encoded for them."""
    monkeypatch.setenv("ATPROMPT_CACHE", str(tmp_path / "cache"))
    clip, files = load_backbone(mini, CPU), sorted(write_classes(tmp_path / "a", ["x", "y"], 10).glob("*/*"))
    sizes, tower = [], type(clip.image).read
    monkeypatch.setattr(type(clip.image), "read", lambda self, x, how: sizes.append(len(x)) or tower(self, x, how))

    def features(seed=1, epoch=0, count=20, clip=clip):
        sizes.clear()
        return FrozenEncoder(clip, HOW).by_batch(ImageSet(files, CPU).epoch(Crop(), seed, epoch)[:count]), sum(sizes)

    features.files = files
    return features


def test_the_store_is_keyed_by_content_view_and_precision(counted, mini, teacher, tmp_path):
    assert counted(count=8)[1] == 8
    first, encoded = counted()
    assert encoded == 12
    (tmp_path / "a").rename(tmp_path / "b")
    counted.files[:] = sorted(tmp_path.glob("b/*/*"))
    again, encoded = counted()
    assert encoded == 0 and torch.equal(again, first)
    assert counted(seed=2)[1] == counted(epoch=1)[1] == counted(clip=load_backbone(teacher, CPU))[1] == 20
    picture(3, 3).save(counted.files[0])
    assert counted()[1] in (4, 8)
    exact = load_backbone(mini, CPU, "fp32")
    assert counted(clip=exact)[1] == (0 if exact.image.dtype == load_backbone(mini, CPU).image.dtype else 20)


@pytest.mark.parametrize("damage", [lambda b: b[:-4], lambda b: b"", lambda b: b[:50] + bytes([b[50] ^ 1]) + b[51:]])
def test_a_damaged_entry_is_recomputed(counted, damage):
    first, _ = counted()
    for path, _ in list(store.open_store().entries()):
        path.write_bytes(damage(path.read_bytes()))
    again, encoded = counted()
    assert encoded == 20 and torch.equal(again, first) and counted()[1] == 0


def test_a_full_disk_under_the_store_costs_no_result(counted, monkeypatch, capsys):
    first, _ = counted()
    store.open_store().clear()

    def full(*args, **kwargs):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(store, "write", full)
    assert torch.equal(counted()[0], first)
    assert capsys.readouterr().err.count("No space left") == 1


def test_the_store_keeps_to_its_limit_and_evicts_the_oldest(tmp_path):
    small = store.Store(tmp_path, 10_000)
    for i in range(40):
        small.put(bytes([i]), bytes(992))
        for path, stat in small.entries():
            os.utime(path, (0, stat.st_mtime - 10))
        assert small.get(bytes([0])) == bytes(992)
    assert 5000 < sum(stat.st_size for _, stat in small.entries()) <= 10_000
    assert small.get(bytes([39])) and not small.get(bytes([1]))


def test_cache_command(counted, cli):
    counted()
    assert "3 entries" in cli("cache")
    assert "0 entries" in cli("cache", "clear")


def test_photos_are_read_as_a_viewer_shows_them(tmp_path):
    base = Image.fromarray(np.arange(60, dtype=np.uint8).reshape(6, 10) * 4)
    rgb, exif = base.convert("RGB"), Image.Exif()
    exif[0x0112] = 6
    rgb.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.png", exif=exif)
    Image.fromarray(np.asarray(base).astype(np.uint16) * 257).save(tmp_path / "deep.png")
    Image.fromarray(np.asarray(base).astype(np.float32) / 255).save(tmp_path / "float.tif")
    base.convert("I").save(tmp_path / "wide.tif")
    rgb.convert("CMYK").save(tmp_path / "cmyk.tif")
    rgb.convert("P", palette=Image.Palette.ADAPTIVE).save(tmp_path / "palette.png")
    rgb.save(tmp_path / "photo.WEBP", lossless=True)
    Image.merge("LA", [Image.new("L", base.size), base.point(lambda v: 255 - v)]).save(tmp_path / "alpha.png")
    for file in tmp_path.iterdir():
        assert np.array_equal(read_photo(file), rgb), file.name


def test_too_many_pixels_are_refused_before_decoding(tmp_path, monkeypatch):
    picture(0, 0).save(tmp_path / "big.png")
    monkeypatch.setattr("atprompt.images.reading.MAX_PIXELS", 1000)
    with pytest.raises(UnreadableImage, match=r"big\.png: its 40 × 36 pixels are past the limit"):
        read_photo(tmp_path / "big.png")


def test_a_sliver_of_an_image_is_cropped_before_it_is_enlarged():
    image = picture(0, 0, (3000, 2))
    theirs = T.Compose([T.Resize(32, BICUBIC), T.CenterCrop(32)])(image)
    ours = render(np.asarray(image), windows(np.array([image.size]), np.zeros(1, np.uint64), None, 32)[0], 32)
    assert np.abs(ours.astype(int) - theirs).max() <= 2


def test_jpegs_that_skip_pil_decode_to_the_same_bytes(tmp_path):
    image, exif = picture(2, 0, (83, 61)), Image.Exif()
    exif[0x0112] = 8
    ways = [{"subsampling": kind} for kind in range(3)] + [{"progressive": True}, {"exif": exif}, {"format": "PNG"}]
    for index, (mode, how) in enumerate([*(("RGB", how) for how in ways), ("L", {}), ("CMYK", {})]):
        image.convert(mode).save(file := tmp_path / f"{index}.JPG", **how)
        for read in (read_plain, read_photo):
            assert np.array_equal(decode(file, read), read(file)), (mode, how)


@pytest.mark.parametrize("delay", [0, 0.001])
def test_spread_keeps_the_order(delay):
    assert list(spread(lambda x: time.sleep(delay) or -x, range(50), 4)) == [-x for x in range(50)]


@pytest.mark.parametrize("ending", ["jpg", "png", "tif", "webp"])
def test_every_orientation_is_undone_as_pillow_does(tmp_path, ending):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        picture(0, 0).save(file := tmp_path / f"{orientation}.{ending}", exif=exif)
        with Image.open(file) as image:
            assert np.array_equal(decode(file, read_photo), ImageOps.exif_transpose(image))


def test_a_tag_of_the_wrong_type_does_not_stop_a_photo_from_turning(tmp_path):
    orientation, resolution_as_text = "0112 0003 00000001 00080000", "011b 0002 00000004 33303000"
    exif = b"Exif\0\0MM" + bytes.fromhex(f"002a 00000008 0002 {orientation} {resolution_as_text} 00000000")
    picture(0, 0, (40, 20)).save(tmp_path / "phone.jpg", exif=exif)
    assert read_photo(tmp_path / "phone.jpg").size == (20, 40)


@pytest.mark.parametrize("ending", ["jpg", "png", "webp"])
@pytest.mark.parametrize("exif", [b"Exif\0\0no TIFF header", b"Exif\0\0MM\0*\0"], ids=["garbled", "cut short"])
def test_damaged_metadata_does_not_stop_a_photo_from_being_read(tmp_path, ending, exif):
    picture(0, 0).save(file := tmp_path / f"edited.{ending}", exif=exif, dpi=(72, 72))
    assert np.array_equal(read_photo(file), read_plain(file))


def test_heic(tmp_path):
    pillow_heif.from_pillow(Image.new("RGB", (64, 48), (200, 40, 90))).save(tmp_path / "IMG_1.HEIC", quality=95)
    assert np.abs(decode(tmp_path / "IMG_1.HEIC", read_photo) - [200, 40, 90]).max() < 6


def test_any_failure_of_a_decoder_names_the_image(tmp_path, monkeypatch):
    picture(0, 0).save(tmp_path / "odd.png")
    monkeypatch.setattr(PngImagePlugin.PngImageFile, "load_prepare", lambda self: [][0])
    for read in (read_plain, read_photo):
        with pytest.raises(UnreadableImage, match=r"odd\.png: list index"):
            read(tmp_path / "odd.png")


@given(st.integers(1, 12_000), st.integers(1, 12_000))
def test_a_shrunk_photo_still_fills_every_crop(width, height):
    size = PhotoReader.for_input(224, 0.08).shrunk((width, height))
    if size != (width, height):
        lengths = windows(np.tile(size, (500, 1)), mix(np.arange(500, dtype=np.uint64), 1), Crop(), 224)[..., 1]
        assert lengths.min() >= 224
    assert size[0] * size[1] < 1_900_000 or min(size) < 336


def test_only_users_large_photos_shrink(tmp_path):
    large, reader = picture(0, 0, (8, 6)).resize((1600, 1200)), PhotoReader.for_input(32, 0.08)
    large.save(tmp_path / "a.jpg", quality=95)
    small = decode(tmp_path / "a.jpg", reader)
    assert small.shape == (114, 151, 3) and np.abs(small - np.asarray(large.resize((151, 114)), int)).mean() < 1.5
    assert decode(tmp_path / "a.jpg", read_plain).shape == (1200, 1600, 3)
    with Image.open(tmp_path / "a.jpg") as theirs:
        assert reader(theirs).size == (151, 114) and theirs.size == (1600, 1200)


def test_stored_features_depend_on_the_reader(tmp_path):
    picture(0, 0).save(tmp_path / "a.png")
    readers = [read_plain, PhotoReader(), PhotoReader((0, 4095)), PhotoReader.for_input(32, 0.08)]
    assert len({ImageSet([tmp_path / "a.png"], CPU, read).centred().identity() for read in readers}) == 4


@pytest.mark.parametrize(
    ("kind", "low", "high"), [(np.uint16, 0, 4095), (np.float32, 0, 1.02), (np.float32, -30, -5), (np.int32, -900, 900)]
)
def test_a_set_of_deep_images_shares_one_range(tmp_path, kind, low, high):
    ramp, files = np.linspace(0, 1, 10_000).reshape(100, 100), [tmp_path / "dim.tif", tmp_path / "full.tif"]
    for file, shape in zip(files, [ramp / 2, ramp]):
        values = (low + shape * (high - low)).astype(kind)
        values[0, 0] = 60_000  # a hot pixel
        Image.fromarray(values).save(file)
    reader = PhotoReader(shared_range(map(contents_of, files)))
    for file, shape in zip(files, [ramp / 2, ramp]):
        assert np.abs(decode(file, reader)[1:, :, 0] - 255 * shape[1:]).max() < 1.5


def test_a_full_range_stays_and_pixels_without_data_are_ignored(tmp_path):
    Image.fromarray(np.linspace(900, 60_000, 400).reshape(20, 20).astype(np.uint16)).save(tmp_path / "full.png")
    assert shared_range([contents_of(tmp_path / "full.png")]) == (0, 65535)
    values = np.array([[-9999, np.nan, -3.4e38, 10, 10, 20, 20]], np.float32)
    Image.fromarray(values).save(tmp_path / "map.tif", tiffinfo={42113: "-9999"})
    assert shared_range([contents_of(tmp_path / "map.tif")]) == (10, 20)


def test_images_are_kept_only_as_far_as_the_machine_allows(tmp_path, monkeypatch):
    files = sorted(write_classes(tmp_path, ["a"], 6).glob("*/*"))
    pixels = ImageSet(files, CPU).centred().pixels(HOW)
    for spare, kept in [(-1, 0), (4 * 2 * 40 * 36 * 3, 2), (2**30, 6)]:
        monkeypatch.setattr(views, "host_memory", lambda spare=spare: views.RESERVED + spare)
        images = ImageSet(files, CPU, keep=True, workers=1)
        assert torch.equal(images.centred().pixels(HOW), pixels) and len(images.kept) == kept

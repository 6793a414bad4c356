"""Several folders and tables as the data of one `fit`."""

import csv
from pathlib import Path

import pytest
from fitted import picture, write_classes

import atprompt
from atprompt.data.joining import TO_LABEL_HEADER, read_joined
from atprompt.data.rows import ReadOptions

HEADER = ",".join(TO_LABEL_HEADER)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """In the working folder: two classes, and a pile with two images of each of three."""
    monkeypatch.chdir(tmp_path)
    write_classes(Path("photos"), ["SeaLake", "forest"], 3)
    Path("new").mkdir()
    for label in range(3):
        for index in (50, 51):
            picture(label, index).save(f"new/{label}-{index}.jpg")


def joined(*sources, **options):
    return read_joined(list(map(Path, sources)), ReadOptions(**options))


def fill_in(table, labels):
    header, *rows = csv.reader(Path(table).read_text("utf-8-sig").splitlines())
    with open(table, "w", newline="") as file:
        csv.writer(file).writerows([header, *([path, labels.get(Path(path).stem), *rest] for path, _, *rest in rows)])


def test_the_loop_of_labelling_more(cli, mini):
    fit = ["fit", "--backbone", mini, "--overwrite", "photos"]
    cli(*fit)
    cli("predict", "model", "new", "--to-label", "first.csv")
    cli(*fit, "first.csv", fails="first.csv has no labels")
    fill_in("first.csv", {"0-50": "sea lake", "2-50": "river"})
    out = cli(*fit, "first.csv", "--unlabelled", "new")
    assert "which adds river: SeaLake, forest, river\nImages: 8 train, 4 unlabelled to self-train on." in out

    cli("predict", "model", "new", "--to-label", "second.csv")
    assert "0-50" not in Path("second.csv").read_text()
    fill_in("second.csv", {"2-51": "River"})
    classifier = atprompt.fit(["photos", "first.csv", Path("second.csv")], backbone=mini)
    assert classifier.summary[1] == "Images: 9 train, 3 unlabelled to self-train on."
    assert classifier.predict(picture(2, 60))[0].label == "river"
    assert "on 3 images" in cli("evaluate", "model", "photos", write_classes(Path("more"), ["SeaLake"], 3, first=70))


def test_a_mistyped_key_is_no_data_and_mistyped_data_no_key(cli, mini):
    cli("fit", "photos", "DATSET.TEMPLATE", "{}", "--backbone", mini, fails="Did you mean DATASET.TEMPLATE?")
    cli("fit", "photos", "nxt.csv", "--backbone", mini, fails="nxt.csv does not exist")


def test_a_source_that_is_named_after_a_split_is_not_trained_on():
    Path("test.csv").write_text("new/0-50.jpg,SeaLake")
    write_classes(Path("val"), ["forest"], 2, first=20)
    assert list(map(len, joined("photos", "val", "test.csv").splits)) == [6, 2, 1]
    Path("photos").rename("train")
    assert list(map(len, joined("test.csv", "train").splits)) == [6, 0, 1]
    Path("train").rename("test_photos")
    assert list(map(len, joined("test_photos", "test.csv").splits)) == [6, 0, 1]


def test_an_image_with_two_labels_is_refused():
    Path("more.csv").write_text("photos/forest/0.jpg,SeaLake")
    with pytest.raises(atprompt.UserError, match="twice, as 'forest' and 'SeaLake'"):
        joined("photos", "more.csv")


def test_the_flags_go_to_the_sources_that_can_need_them():
    Path("own.csv").write_text("file,kind,view\n0-50.jpg,0,top\n1-50.jpg,1,side")
    Path("next.csv").write_text(f"{HEADER}\nnew/0-51.jpg,Red,,,\nnew/1-51.jpg,1,,,\nnew/2-51.jpg,blue,,,")
    data = joined("own.csv", "next.csv", label_column="kind", image_root="new", class_names=["red", "green"])
    assert [item.classname for item in data.splits.train] == ["red", "red", "green", "green", "blue"]
    assert joined("photos", "own.csv", label_column="view").classes == ["SeaLake", "forest", "side", "top"]
    with pytest.raises(atprompt.UserError, match="holds no table"):
        joined("photos", "next.csv", label_column="kind")


def test_what_another_source_uses_is_not_called_skipped():
    Path("photos/next.csv").write_text(f"{HEADER}\n../new/0-51.jpg,forest,,,")
    Path("photos/notes.txt").touch()
    assert list(joined("photos", "photos/next.csv").skipped.values()) == [[str(Path("photos/notes.txt").absolute())]]

"""Folders in the layouts that people publish."""

import pytest
from miniatures import save

from atprompt import UserError
from atprompt.data.labelled import read_labelled
from atprompt.data.rows import ReadOptions


@pytest.fixture
def make(tmp_path):
    """Images at the given paths, and text files from {path: text}."""

    def write(images, texts=None):
        for index, path in enumerate(images.split(";")):
            save(tmp_path / path, 0, index)
        for path, text in (texts or {}).items():
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).write_text(text)
        return tmp_path

    return write


def labels(data):
    """Such as "cat dog | | cat": the labels of train, val and test."""
    return " | ".join(" ".join(item.classname for item in split) for split in data.splits).replace("  ", " ").strip()


@pytest.mark.parametrize(
    ("images", "expected"),
    [
        ("cat/1.jpg;dog/old/2.png", "cat dog | |"),
        ("pets/pets/cat/1.jpg;pets/pets/dog/1.jpg", "cat dog | |"),
        ("Train/cat/1.jpg;Train/dog/1.jpg;valid/dog/1.jpg;test/cat/old/1.jpg", "cat dog | dog | cat"),
        ("x_train/x_train/cat/1.jpg;x_train/x_train/dog/1.jpg;x_test/x_test/dog/1.jpg", "cat dog | | dog"),
        ("d/Training Set/cat/1.jpg;d/Training Set/dog/1.jpg;d/TestSet/dog/1.jpg", "cat dog | | dog"),
        ("train2017/cat/1.jpg;train2017/dog/1.jpg;val2017/cat/1.jpg", "cat dog | cat |"),
        ("cat/train/1.jpg;cat/test/1.jpg;dog/train/1.jpg", "cat dog | | cat"),
        ("training_data/train/cat/1.jpg;training_data/val/cat/1.jpg", "cat | cat |"),
        ("test/cat/1.jpg;test/dog/1.jpg", "| | cat dog"),
        ("bus/1.jpg;train/1.jpg", "bus train | |"),
        ("bullet train/1.jpg;test tube/1.jpg", "bullet train test tube | |"),
        ("invalid/1.jpg;valid/1.jpg", "invalid valid | |"),
        ("train/bus/1.jpg;train/train/1.jpg;test/train/1.jpg", "bus train | | train"),
    ],
)
def test_layouts(make, images, expected):
    data = read_labelled(make(images))
    assert labels(data) == expected and not data.unlabelled and not data.skipped


@pytest.mark.parametrize("unlabelled", ["test/1.jpg", "test/test/1.jpg", "test/unknown/1.jpg", "pred/1.jpg"])
def test_a_split_without_labels_is_kept_apart(make, unlabelled):
    data = read_labelled(root := make(f"train/cat/1.jpg;train/dog/1.jpg;{unlabelled}"))
    assert labels(data) == "cat dog | |" and data.unlabelled == [str(root / unlabelled)]
    assert f"1 image with no label ({unlabelled})" in data.summary()[2]


def test_a_folder_called_unlabelled_is_no_class(make):
    data = read_labelled(root := make("cat/1.jpg;dog/1.jpg;Unlabeled/1.jpg"))
    assert data.classes == ["cat", "dog"] and data.unlabelled == [str(root / "Unlabeled/1.jpg")]


@pytest.mark.parametrize(
    ("images", "message"),
    [
        ("train/1.jpg;test/1.jpg", "look like splits, and no labels"),
        ("train/images/1.jpg;valid/images/1.jpg", "look like splits, and no labels"),
        ("train/cat/1.jpg;dog/1.jpg", "a split or a class"),
        ("v1/train/a/1.jpg;v1/train/b/1.jpg;v1/test/a/1.jpg;v2/train/a/1.jpg", "a class, or a dataset"),
        ("1.jpg;2.jpg;cat/1.jpg", "in no class folder, like 1 more"),
        ("cat/train/1.jpg;cat/test/1.jpg;dog/1.jpg", "in no split folder"),
    ],
)
def test_unclear_layouts_are_refused(make, images, message):
    with pytest.raises(UserError, match=message):
        read_labelled(make(images))


def test_a_known_class_is_no_wrapper(make):
    assert read_labelled(make("cat/2020/1.jpg;cat/2021/1.jpg"), known=["Cat", "dog"]).classes == ["cat"]


def test_subfolders_that_all_classes_share_are_mentioned(make):
    data = read_labelled(make("colour/cat/1.jpg;colour/dog/1.jpg;grey/cat/1.jpg;grey/dog/1.jpg"))
    assert data.summary()[0].endswith("not of cat, dog inside each: colour, grey")


def test_all_that_is_skipped_is_named(make):
    texts = {"cat/raw.dng": "", "lynx/model.safetensors": "", "cat/.DS_Store": "", "cat/._1.jpg": ""}
    data = read_labelled(make("cat/1.jpg;dog/1.jpg;.30 rifle/1.jpg;lynx/1.jpg", texts))
    assert data.classes == ["cat", "dog"] and sum(map(len, data.skipped.values())) == 3
    assert all(name in data.summary()[2] for name in (".30 rifle", "raw.dng", "saved model (lynx)"))
    assert (
        "beside the splits (extra/1.jpg)"
        in read_labelled(make("x/train/a/1.jpg;x/val/a/1.jpg;x/extra/1.jpg") / "x").summary()[2]
    )


FLAT = "train/1.jpg;train/2.jpg;test/1.jpg"


@pytest.mark.parametrize(
    ("images", "texts", "expected", "unlabelled"),
    [
        (
            FLAT,
            {"train.csv": "file,label\n1.jpg,cat\n2.jpg,dog", "sample_submission.csv": "file,label\n1.jpg,x"},
            "cat dog | |",
            1,
        ),
        (FLAT, {"labels.csv": "id,breed\n1,cat\n2,dog"}, "cat dog | |", 1),
        (
            FLAT,
            {"train.csv": "id,label,age\n1.jpg,cat,3\n2.jpg,dog,4", "test.csv": "id,age\n1.jpg,5"},
            "cat dog | |",
            1,
        ),
        (FLAT, {"train.csv": "1.jpg,cat\n2.jpg,dog", "test.csv": "1.jpg,dog"}, "cat dog | | dog", 0),
        (
            FLAT,
            {
                "train/_classes.csv": "filename, cat, dog\n1.jpg, 1, 0\n2.jpg, 0, 1",
                "test/_classes.csv": "filename, cat, dog\n1.jpg, 0, 1",
            },
            "cat dog | | dog",
            0,
        ),
        (
            FLAT,
            {"metadata.csv": "file_name,label\ntrain/1.jpg,cat\ntrain/2.jpg,dog\ntest/1.jpg,cat"},
            "cat dog | | cat",
            0,
        ),
        (
            "train/1.jpg;train/2.jpg",
            {"train/metadata.jsonl": '{"file_name": "1.jpg", "label": "cat"}\n{"file_name": "2.jpg", "label": null}'},
            "cat | |",
            1,
        ),
        (
            "part_1/a.jpg;part_1/b.jpg;part_2/c.jpg",
            {"meta.csv": "image_id,dx\na,cat\nb,dog\nc,cat"},
            "cat dog cat | |",
            0,
        ),
        (
            "cat/1.jpg;cat/2.jpg;dog/3.jpg",
            {"credits.csv": "file,author\n1.jpg,A\n2.jpg,B\n3.jpg,A"},
            "cat cat dog | |",
            0,
        ),
    ],
)
def test_tables_in_a_folder(make, images, texts, expected, unlabelled):
    data = read_labelled(make(images, texts))
    assert labels(data) == expected and len(data.unlabelled) == unlabelled
    assert all("/test/" not in item.impath for item in data.splits.train)


def test_a_table_alone_finds_its_own_split_and_no_namesake(make):
    root = make(FLAT + ";test/2.jpg", {"train.csv": "id,label\n1,cat\n2,dog"})
    data = read_labelled(root / "train.csv")
    assert [item.impath for item in data.splits.train] == [str(root / "train/1.jpg"), str(root / "train/2.jpg")]
    assert not data.unlabelled and data.title == f"{root.name}/train"
    assert data.summary()[2] == "Skipped: 2 with no label in the table (test/1.jpg, test/2.jpg)"
    (root / "train/2.jpg").unlink()
    with pytest.raises(UserError, match="line 3: the image '2' is not in"):
        read_labelled(root / "train.csv")


def test_a_table_gives_its_splits_to_class_folders(make):
    table = "file,label,split\ncat/1.jpg,cat,train\ncat/2.jpg,cat,test\ndog/3.jpg,dog,train"
    assert labels(read_labelled(make("cat/1.jpg;cat/2.jpg;dog/3.jpg", {"list.csv": table}))) == "cat dog | | cat"


def test_a_table_that_disputes_the_folders_needs_a_choice(make):
    root = make("a/1.jpg;a/2.jpg;b/3.jpg", {"labels.csv": "file,label\n1.jpg,cat\n2.jpg,dog\n3.jpg,dog"})
    with pytest.raises(UserError, match="--label-column"):
        read_labelled(root)
    assert read_labelled(root, ReadOptions(label_column="label")).classes == ["cat", "dog"]
    with pytest.raises(UserError, match="holds no table"):
        read_labelled(root / "a", ReadOptions(label_column="label"))

"""Tables of images and labels, as people and programs save them."""

import csv
import json
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from miniatures import save

from atprompt import UserError
from atprompt.data.cells import read_rows
from atprompt.data.finding import ImageFinder
from atprompt.data.labelled import read_labelled
from atprompt.data.rows import ReadOptions
from atprompt.data.tables import table_of_frame

FILES, NAMES = ["x/01.jpg", "x/02.PNG", "x/03.jpg"], ["F/A-18, two seats", "été", "été"]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("home")
    for index, file in enumerate([*FILES, "other/a/9.jpg", "other/b/9.jpg"]):
        save(folder / file, 0, index)
    return folder


@pytest.fixture(scope="module")
def read(home):
    def run(text, encoding="utf-8", **options):
        (home / "list.csv").write_bytes(text.encode(encoding))
        return read_labelled(home / "list.csv", ReadOptions(**options))

    return run


def pairs(items, home):
    return [(item.impath.removeprefix(f"{home}/"), item.classname) for item in items]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        'x/01.jpg,"F/A-18, two seats"\nx/02.PNG,été',
        'path,label\r\nx/01.jpg,"F/A-18,\ntwo seats"\r\n\r\npath,label\r\nx/02.PNG,été\xa0\r\n,\r\n',
        "sep=;\nMy photos;;\n\n;Label;File Name;notes\n;F/A-18, two seats;x\\01.jpg;old\n;été;./x/02.PNG;\n",
        "id\tclass\timage_path\n1\tF/A-18, two seats\t01.jpg\n2\tété\t02.PNG\n",
        "id|sorte\n01|F/A-18, two seats\n02|été",
        "file;label;label_name\nC:\\Users\\me\\x\\01.jpg;1;F/A-18, two seats\n/kaggle/input/x/02.PNG;0;été",
        'image,"F/A-18, two seats",été\nx/01.jpg,1,0\nx/02.PNG,0.0,1.0',
    ],
)
def test_text_tables(read, home, text, encoding):
    assert pairs(read(text, encoding).splits.train, home) == list(zip(FILES, NAMES))[:2]


@given(
    st.lists(st.text("abé猫 ,;|\"'#", min_size=1).map(lambda s: f"a{s}z"), min_size=3, max_size=3),
    st.sampled_from(",;\t"),
)
def test_any_label_survives_any_delimiter(home, names, delimiter):
    names = [f"{index}{' '.join(name.split())}{index}" for index, name in enumerate(names)]
    with (home / "any.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([("path", "label"), *zip(FILES, names)])
    assert pairs(read_labelled(home / "any.csv").splits.train, home) == list(zip(FILES, names))


WRITERS = {
    "t.xlsx": lambda frame, path: frame.to_excel(path, startrow=2),
    "t.parquet": lambda frame, path: frame.to_parquet(path),
    "t.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "t.json": lambda frame, path: frame.to_json(path, orient="records"),
    "t.tsv": lambda frame, path: frame.to_csv(path, sep="\t"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_formats(home, name):
    WRITERS[name](pd.DataFrame({"id": ["01", "02", "03"], "kind": ["None", "été", None]}), home / name)
    data = read_labelled(home / name)
    assert pairs(data.splits.train, home) == [(FILES[0], "None"), (FILES[1], "été")]
    assert data.unlabelled == [str(home / FILES[2])]
    (home / name).write_text("{damaged")
    with pytest.raises(UserError, match=name):
        read_labelled(home / name)


def test_a_dataframe_and_coops_split_file(home):
    table = table_of_frame("the DataFrame", pd.DataFrame({"image": FILES, "label": [1, 0, None]}))
    assert [row.label for row in read_rows(table, ReadOptions(), ImageFinder(home)).rows] == ["1", "0", ""]
    split = {"train": [["01.jpg", 0, "cat"], ["02.PNG", 1, "dog"]], "val": [], "test": [["03.jpg", 1, "dog"]]}
    (home / "split_zhou_Pets.json").write_text(json.dumps(split))
    assert pairs(read_labelled(home / "split_zhou_Pets.json").splits.test, home) == [(FILES[2], "dog")]


@pytest.mark.parametrize(
    ("header", "values"),
    [("data set", "train train test"), ("Usage", "Training Training PublicTest"), ("is_test", "False False True")],
)
def test_a_column_is_a_split_by_its_values(read, home, header, values):
    rows = [",".join(row) for row in zip(FILES, ["bus", "train", "train"], values.split())]
    data = read("\n".join([f"file,vehicle,{header}", *rows]))
    assert data.classes == ["bus", "train"] and pairs(data.splits.test, home) == [(FILES[2], "train")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label\n01.jpg,cat\n02.PNG,lynx, wild", "line 3: there are more cells than columns"),
        ("path,label\n0001,dog\n01.jpg,cat\n7.jpg,cat", "line 2.*nor are 1 more of its 3.*--image-root"),
        ('path,label\n01.jpg,cat\n02.PNG,"dog\n03.jpg,dog', "line 3: a quote opens"),
        ('path,label,note\n01.jpg,cat,"big\n02.PNG,dog,\n03.jpg,dog,3"', "line 2: a quote opens"),
        ("path,label", "lists no images"),
        ("01.jpg,cat\n01.jpg,dog", "twice"),
        ("id,filename\n0,01.jpg", "no column of labels"),
        ("file,animal,view\n01.jpg,cat,top", "'animal', 'view'. Choose with --label-column"),
        ("left,right,label\n01.jpg,02.PNG,cat", "'left' or 'right'. Choose with --path-column"),
        ("9.jpg,cat", "a/9.jpg or .*--image-root"),
        ("01.jpg,cat\n02.PNG,dog\n03.jpg,cat|dog", "line 3 has the labels cat, dog"),
        ("01.jpg,cat\n02.PNG,dog\n03.jpg,dog cat", "takes one an image"),
        ("01.jpg,\"['cat', 'dog']\"", "takes one an image"),
        ("file,cat,dog\n01.jpg,1,1\n02.PNG,0,1", "takes one an image"),
        ("file,label,x\n01.jpg,a,train\n02.PNG,b,test\n03.jpg,b,tset", "line 4: 'tset' in 'x' is no split"),
        ("file,label,x\n01.jpg,a,entraînement\n02.PNG,b,test", "line 2: 'entraînement' in 'x' is no split"),
    ],
)
def test_unclear_tables_are_refused_with_the_cause(read, text, message):
    with pytest.raises(UserError, match=message):
        read(text)


def test_another_scripts_old_encoding_is_refused(read):
    with pytest.raises(UserError, match="Save it as UTF-8"):
        read("01.jpg,кошка", "cp1251")


def test_the_options_settle_them(read, home):
    assert read("file,animal,view\n01.jpg,cat,top", label_column="View").classes == ["top"]
    assert read("01.jpg,cat,top", label_column="2").classes == ["cat"]
    assert pairs(read("left,right,label\n01.jpg,02.PNG,cat", path_column="right").splits.train, home)[0][0] == FILES[1]
    assert pairs(read("9.jpg,cat", image_root=str(home / "other/b")).splits.train, home) == [("other/b/9.jpg", "cat")]
    with pytest.raises(UserError, match=r"no column 'kind'.*'file', 'animal'"):
        read("file,animal\n01.jpg,cat", label_column="kind")


def test_class_names_for_numbers(read):
    def named(first, second, class_names):
        return [
            item.classname for item in read(f"01.jpg,{first}\n02.PNG,{second}", class_names=class_names).splits.train
        ]

    assert named(0, 1, ["lynx", "cat"]) == named(1, 2, ["lynx", "cat"]) == ["lynx", "cat"]
    assert named("07", "2.0", {7: "lynx", 2: "cat"}) == ["lynx", "cat"]
    for labels, message in [
        ((1, 2), "from 0 or from 1"),
        ((0, 3), "no name for the labels 3"),
        ("xy", "by their number"),
    ]:
        with pytest.raises(UserError, match=message):
            named(*labels, ["a", "b", "c"])


@pytest.mark.parametrize("cell", ["{}/1.jpg", "1.jpg", "/elsewhere/images/{}/1.jpg"])
def test_the_work_for_a_row_does_not_grow_with_its_namesakes(tmp_path, monkeypatch, cell):
    names = [f"clip{number:03}" for number in range(100)]
    for name in names:
        (tmp_path / "images" / name).mkdir(parents=True)
        (tmp_path / "images" / name / "1.jpg").touch()
    (tmp_path / "list.csv").write_text("".join(f"{cell.format(name)},{name}\n" for name in names))
    parsed = []
    monkeypatch.setattr("atprompt.data.finding.Path", lambda path: parsed.append(path) or Path(path))
    items = read_labelled(tmp_path / "list.csv").splits.train
    assert pairs(items, tmp_path) == [(f"images/{name}/1.jpg", name) for name in names]
    assert len(parsed) < 10 * len(names)

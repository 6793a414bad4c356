import pytest

from atprompt import UserError
from atprompt.data.class_names import match_names
from atprompt.data.spreadsheets import read_class_entries, read_class_list


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("names.txt", "\ufeff tabby\xa0cat \r\n\r\nlynx, wild,\r\ne\u0301te\u0301"),
        ("names.txt", "Label\ntabby cat\nlynx, wild\nété"),
        ("names.txt", "tabby cat; lynx, wild; été"),
        ("names.txt", "0 tabby cat\n1 lynx, wild\n2 été"),
        ("names.txt", "0\ttabby cat\n1\tlynx, wild\n2\tété"),
        ("names.txt", "- tabby cat\n- lynx, wild\n- été"),
        ("names.csv", 'tabby cat,\n"lynx, wild",\nété,'),
        ("names.csv", 'label,name\n0,tabby cat\n1,"lynx, wild"\n2,été'),
        ("names.csv", "sep=;\nMy list\nid;Class name\n1;tabby cat\n2;lynx, wild\n;\n3;été"),
        ("names.json", '["tabby cat", "lynx, wild", "été"]'),
        ("names.json", '{"id2label": {"0": "tabby cat", "1": "lynx, wild", "2": "été"}}'),
    ],
)
def test_class_lists(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert read_class_list(tmp_path / name) == ["tabby cat", "lynx, wild", "été"]


@pytest.mark.parametrize(
    ("text", "entries"),
    [
        ("1 euro\n2 euros", [("", "1 euro"), ("", "2 euros")]),
        ("1. cat\n2. dog", [("1", "cat"), ("2", "dog")]),
        ("name,id\ncat,n07\ndog,n02", [("n07", "cat"), ("n02", "dog")]),
    ],
)
def test_ids(tmp_path, text, entries):
    (tmp_path / "names.txt").write_text(text)
    assert read_class_entries(tmp_path / "names.txt") == entries


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "cat\nlabel\ndog", "header or a class"),
        ("a.txt", "pet\tcat\nwild\tlynx", "which cell"),
        ("a.json", '["cat", "dog"', "not valid JSON"),
        ("a.csv", "id\n0\n1", "ids and no names"),
        ("a.txt", "", "no class names"),
    ],
)
def test_unclear_class_lists(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=message):
        read_class_list(tmp_path / name)


@pytest.mark.parametrize(
    ("names", "known", "expected"),
    [
        (["Sea Lake", "annual-crop", "river"], ["AnnualCrop", "SeaLake"], [1, 0, None]),
        (["c#", "C", "C++", "C."], ["C", "C#"], [1, 0, None, None]),
        (["A", "A-"], ["A"], [0, None]),
        (["1.5 m", "-1"], ["15 m", "1"], [None, None]),
        (["missile", "missile"], ["missile", "missile"], [0, 1]),
    ],
)
def test_matching(names, known, expected):
    assert match_names(names, known) == expected

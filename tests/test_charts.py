"""Labels show as they were written, and never as boxes."""

import numpy as np
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager
from PIL import Image

from atprompt import charts

pytestmark = pytest.mark.filterwarnings("error:Glyph")  # matplotlib's warning that it drew a box


@pytest.fixture
def fonts(monkeypatch):
    """The fonts that the machine seems to have."""
    installed = []
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: installed)
    for lookup in (charts._installed_fonts, charts._family_with):
        monkeypatch.setattr(charts, lookup.__name__, charts.cache(lookup.__wrapped__))
    return installed


def write_font(path, name, corners):
    """A font that draws 猫 as a polygon."""
    pen = TTGlyphPen(None)
    if corners:
        pen.moveTo(corners[0])
        for corner in corners[1:]:
            pen.lineTo(corner)
        pen.closePath()
    builder = FontBuilder(1000)
    builder.setupGlyphOrder([".notdef", "cat"])
    builder.setupCharacterMap({ord("猫"): "cat"})
    builder.setupGlyf({".notdef": TTGlyphPen(None).glyph(), "cat": pen.glyph()})
    builder.setupHorizontalMetrics({".notdef": (1000, 0), "cat": (1000, 0)})
    builder.setupHorizontalHeader(ascent=800, descent=-200)
    builder.setupNameTable({"familyName": name, "styleName": "Regular", "psName": name.replace(" ", "")})
    builder.setupOS2()
    builder.setupPost()
    builder.save(path)
    return str(path)


def drawn(path, tick="", legend=""):
    with charts.figure(path, size=(3, 2)) as (axes,):
        axes.plot([0, 1], label=legend or "line")
        axes.set_yticks([0.5], [tick])
        axes.legend()
    return np.asarray(Image.open(path))


def test_an_installed_font_draws_what_the_usual_one_lacks(fonts, tmp_path):
    (tmp_path / "a.ttf").write_text("damaged")
    fonts += [str(tmp_path / "a.ttf"), write_font(tmp_path / "b.ttf", "No Outlines", [])]
    fonts.append(write_font(tmp_path / "c.ttf", "Triangles", [(0, 0), (500, 800), (1000, 0)]))
    label = charts.plain("a 猫")
    assert label == "a 猫"
    assert not np.array_equal(drawn(tmp_path / "1.png", label, label), drawn(tmp_path / "2.png", "a ", "a "))


def test_without_such_a_font_code_points_are_drawn_and_the_user_is_told(fonts, tmp_path):
    with pytest.warns(UserWarning, match="Install a font"):
        picture = drawn(tmp_path / "1.png", charts.plain("é猫"), legend="犬")
        assert charts.plain("猫" * 9, 15) == r"\u732b\u732b…"
    assert np.array_equal(picture, drawn(tmp_path / "2.png", r"é\u732b", r"\u72ac"))


@pytest.mark.parametrize("name", ["_background_", "$5 or $6", r"$\nonsense$"])
def test_a_name_is_drawn_as_written_on_an_axis_and_in_a_legend(tmp_path, name):
    with charts.figure(tmp_path / "literal.png", size=(3, 2)) as (axes,):
        axes.plot([0, 1], label="line")
        axes.set_yticks([0.5], [name], parse_math=False)
        axes.legend().get_texts()[0].set(text=name, parse_math=False)
    label = charts.plain(name)
    assert np.array_equal(drawn(tmp_path / "1.png", label, label), np.asarray(Image.open(tmp_path / "literal.png")))

"""Sample sheets, as people and spreadsheets save them."""

import pytest

from volproc.errors import VolprocError
from volproc.io.design import Design, plan_study
from volproc.io.sheets import read_sheet
from volproc.io.stacks import Site


def sheet(tmp_path, text):
    (path := tmp_path / "sheet.csv").write_bytes(text.encode() if isinstance(text, str) else text)
    return path


def thicknesses(path):
    rows = read_sheet(path, ["animal"], ["thickness_um"])
    return [(row.text("animal"), row.number("thickness_um")) for row in rows]


@pytest.mark.parametrize(
    "text",
    [
        "animal,thickness_um\nm1,20.5\nm2,\n",
        "\ufeffAnimal;Thickness (µm)\r\nm1;20,5\r\n;\r\nm2;\r\n",
        "sep=;\nStudy of 2026, by animal\n\nANIMAL;thicknessUm;notes\nm1;20.5;a, b\nm2\n",
        'animal, thickness um,,\n m1 ,"20,5",,\n\nm2,,,',
        '"","animal","thickness_um"\n"1","m1",20.5\n"2","m2",NA\n',
        "thickness_um\tanimal\r2.05e1\tm1\r\tm2\r",
    ],
)
def test_every_way_of_saving_reads_the_same(tmp_path, text):
    assert thicknesses(sheet(tmp_path, text)) == [("m1", 20.5), ("m2", None)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('animal,thickness_um\nm1,"1,200"', "line 2.*two ways"),
        ("animal;thickness_um\nm1;1.200", "line 2.*two ways"),
        ("animal,thickness_um\nm1,20,5", "line 2 has more cells"),
        ("animal,thickness_um\nm1,20 µm", "line 2.*plain number"),
        ("animal,thickness_um\nm1,1e999", "plain number"),
        ("animal,thickness_um\n\n,20", "line 3 has no animal"),
        ("animal,thicknes_um\nm1,20", "Rename it, to 'thickness_um'"),
        ("animal,thickness_um,Thickness um\nm1,20,21", "two columns"),
        ("mouse,thickness_um\nm1,20", "no row of headings with animal"),
        ("animal,thickness_um\n", "no rows"),
        ("animal,thickness (µm)\nm1,20".encode("cp1252"), "CSV UTF-8"),
    ],
)
def test_an_unclear_sheet_gets_a_message(tmp_path, text, message):
    with pytest.raises(VolprocError, match=message):
        thicknesses(sheet(tmp_path, text))


SITES = [
    Site(f"{animal}/Section {section:02}/stack{stack}", animal, f"Section {section:02}")
    for animal in ("old/m1", "young/m2")
    for section in (1, 2)
    for stack in (1, 2)
]


def plan(tmp_path, rows):
    path = sheet(tmp_path, f"animal,section,stack,thickness_um,exclude\n{rows}")
    return plan_study(SITES, Design(thickness_um=9), str(path), [])


def test_the_most_specific_row_wins(tmp_path):
    made = plan(tmp_path, "M1,2.0,stack2.tif,3\nm1,section 02,,2\nold/m1,,,1\nm2,1,1,,yes\nm9,,,5")
    assert [design.thickness_um for design in made.designs.values()] == [1, 1, 2, 3, 9, 9, 9, 9]
    assert made.excluded == {"young/m2/Section 01/stack1"}
    assert len(made.notes) == 1 and "line 6: no stack is at m9" in made.notes[0]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("m1,,,20\nm1,,,21", "line 2 and .*line 3 give"),
        ("m1,,stack1,,yes", "could mean"),
        ("m1,7,1,,yes", "excludes m1/7/1, which is no stack"),
        ("m1,,,-4", "line 2.*thickness_um"),
        ("m1,,,,perhaps", "yes or no"),
        ("m1,1", "states no design"),
    ],
)
def test_a_design_that_cannot_be_meant_is_refused(tmp_path, rows, message):
    with pytest.raises(VolprocError, match=message):
        plan(tmp_path, rows)

"""CSV tables as spreadsheets and loggers save them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dreamer_tf.errors import UsageError
from dreamer_tf.settings.tables import csv_rows


def read(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    (_, names), *rows = csv_rows(path)
    return names, [[float(cell) for cell in cells] for _, cells in rows]


@pytest.mark.parametrize(
    "content",
    [
        "a,b\n1000,-0.5\n2,1.234",
        "\ufeffa;b\r\n1000;-0,5\r\n\r\n2;1,234\r\n;\r\n",
        "sep=;\na;b\n1.000;-0,5\n2;1,234\n",
        'a,b\n"1,000",-0.5\n2,1.234\n',
        'a,b\r1000,"-0,5"\r2,"1,234"\r',
        "Monday's run, by Ann, at noon\n\n a , b \n1000, −0.5\n   \n2, 1.234\n",
        "Arm\t\nRate\t20\na\tb\ns\tm\n1\xa0000\t-5e-1\n2\t1.234\n",
        '#{"t_start": 1.0, "env_id": "X"}\na,b\n1000,-0.5,\n# paused\n2,1.234,\n',
        "# a,b\n1000,-.5\n2.,1.234\n",
        "Gerät 2\na|b\n1000|-0.5\n2|1.234\n".encode("cp1252"),
    ],
)
def test_every_spelling_gives_the_same_table(content, tmp_path):
    assert read(tmp_path / "t.csv", content) == (["a", "b"], [[1000, -0.5], [2, 1.234]])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a;b\n1;2\n3;1,234\n", r"Line 3 of .* has 1,234, which could be 1234 or 1\.234"),
        ("1,2\n3,4\n", "no line of column names"),
        ("a b\n3 4\n", "separated by commas, semicolons or tabs"),
        ("a,b\n1,2\n".encode("utf-16"), "not UTF-8"),
        pytest.param("a,b\n" + "1," * 2**19, "limit of 1 MiB", id="long"),
    ],
)
def test_what_is_no_table_or_ambiguous_is_named(content, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        read(tmp_path / "t.csv", content)


@given(
    st.lists(st.lists(st.floats(-1e7, 1e7), min_size=3, max_size=3), max_size=4),
    st.sampled_from(["{!r}", "{:.3f}", "{:,.2f}", "{:,.0f}", "{:e}"]),
    st.booleans(),
)
def test_numbers_survive_either_decimal_mark(tmp_path_factory, rows, form, is_german):
    cells = [[form.format(x) for x in row] for row in rows] + [["0.5"] * 3]
    text = "\n".join(map(";".join, [["x", "y", "z"], *cells]))
    text = text.translate(str.maketrans(".,", ",.")) if is_german else text
    expected = [[float(cell.replace(",", "")) for cell in row] for row in cells]
    assert read(tmp_path_factory.getbasetemp() / "t.csv", text)[1] == expected

import csv
import json

from attnzoo.utils.tables import Column, Table

NAME = "=cmd|a_b[red]\x1b[2J & 50%"
TABLE = Table([Column("name", "Name"), Column("value", "Value", str)], [{"name": NAME, "value": -1.5}])


def test_names_stay_text():
    assert "=cmd|a_b[red]\\x1b[2J & 50%" in TABLE.render() and "\x1b" not in TABLE.render()
    assert list(csv.reader(TABLE.render("csv").splitlines()))[1] == ["'=cmd|a_b[red]\\x1b[2J & 50%", "-1.5"]
    assert json.loads(TABLE.render("json")) == [{"name": NAME, "value": -1.5}]
    assert TABLE.render("markdown").splitlines()[2] == r"| =cmd\|a_b\[red\]\\x1b\[2J \& 50% | -1.5 |"
    assert r"=cmd\textbar{}a\_b{[}red{]}\textbackslash{}x1b{[}2J \& 50\% & -1.5 \\" in TABLE.render("latex")

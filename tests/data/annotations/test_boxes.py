from dataclasses import astuple

import pytest

from anchorcomp.data.annotations.boxes import read_subjects
from anchorcomp.utils.errors import UserError


@pytest.fixture
def read_table(tmp_path):
    def save_and_read(text):
        (tmp_path / "boxes.csv").write_text(text)
        return read_subjects(tmp_path / "boxes.csv")

    return save_and_read


@pytest.mark.parametrize(
    ("text", "scale"),
    [
        ("file,x,y,width,height\na.jpg,0.3,0.4,0.2,0.4\n", 1),
        ("\ufeffMy subjects\r\n\r\nFile Name;Centre X;Centre Y;W;H\r\n;;;;\r\na.jpg;0,3;0,4;0,2;0,4\r\n", 1),
        ("image\tleft\ttop\twidth\theight\na.jpg\t20%\t20%\t20%\t40%\n", 1),
        ("filename,width,height,class,xmin,ymin,xmax,ymax\na.jpg,640,480,dog,20,20,40,60\n", 100),
        ("file,x1,y1,x2,y2\na.jpg,20,20,40,60\n", 100),
        ("file,x0,y0,x1,y1\na.jpg,20 px,20,40,60\n", 100),
    ],
)
def test_every_table_style_gives_the_same_box(read_table, text, scale):
    table = read_table(text)
    [row] = table.rows
    assert (row.name, table.is_in_pixels) == ("a.jpg", scale > 1)
    assert astuple(row.box) == pytest.approx([value * scale for value in (0.3, 0.4, 0.2, 0.4)])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,x,y\na.jpg,1,1", "needs a `file` column, and x, y, width and height"),
        ("file,x,y,w,h\na.jpg,0.5,half,0.1,0.1", "Line 2 has 'half'"),
        ("file,x,y,w,h\na.jpg,0.5,,0.1,0.1", "Line 2 has ''"),
        ("file,x,y,w,h\na.jpg,0.5,nan,0.1,0.1", "Line 2 has 'nan'"),
        ("file,left,top,right,bottom\n\na.jpg,50,50,20,20", "line 3 has no area"),
        ("file,x,y,w,h\na.jpg,.5,.5,.2,.2\nTotal,9,9,4,4", "Line 3 looks like pixels, and line 2 like"),
        ("file;x;y;w;h\na.jpg;1,200;500;20;20", "thousands or decimals"),
        ("file,x,y,w,h\n" + "a.jpg,10,10,200,200\n" * 3, "name the columns left and top"),
    ],
)
def test_invalid_table_is_rejected_with_its_line(read_table, text, message):
    with pytest.raises(UserError, match=f"boxes.csv: .*{message}"):
        read_table(text)

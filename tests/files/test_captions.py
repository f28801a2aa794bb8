import unicodedata

import pytest

from ddpm_prep import InvalidInput, find_images, load_captions

CAPTION = 'a "café", at night'
JSONL = '{"file_name": "a.jpg", "text": "a \\"café\\", at night"}\n'
CSV = 'file_name,text\na.jpg,"a ""café"", at night"\n'


@pytest.fixture
def captions(tmp_path):
    """Write a.jpg and the given files, and return the captions of the folder's pictures."""

    def load(files, **options):
        for name, content in ({"a.jpg": ""} | files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return load_captions(find_images(tmp_path), **options)

    return load


@pytest.mark.parametrize(
    ("name", "content"),
    [
        *((name, CAPTION) for name in ["a.txt", "a.TXT", "A.txt", "a.jpg.txt"]),
        *((name, CAPTION) for name in ["a.caption", "A.Caption", "a.txt.txt", "a.jpg.txt.txt"]),
        ("a.txt", CAPTION.replace(" ", "\xa0")),
        ("metadata.jsonl", JSONL),
        ("metadata.csv", CSV),
        ("Metadata.CSV", CSV),
    ],
)
@pytest.mark.parametrize(("start", "end"), [("", "\n"), ("\ufeff", "\r\n"), ("", "\r")])
def test_every_way_to_save_a_caption_gives_the_same(captions, name, content, start, end):
    assert captions({name: start + (content + "\n").replace("\n", end)}) == [CAPTION]


@pytest.mark.parametrize(
    "content",
    [
        'file_name;text\na.jpg;"a ""café"", at night"',
        'sep=;\nfile_name;text\na.jpg;a "café", at night',
        'file_name\ttext\na.jpg\ta "café", at night',
        'My photos,,\n,,\n"File_Name", Caption ,\n./a.jpg , "a ""café"", at night",\n,,\n',
        ',prompt,label,file_name\n0,"a ""café"", at night",3,a.jpg',
        'file_name,text\na.jpg,"a ""café"", at night",,',
        'file_name,text,notes\na.jpg,"a ""café"", at night", blurred',
        'file_name, text, by, notes\na.jpg, "a ""café"", at night", me, blurred',
    ],
)
def test_a_spreadsheets_csv_is_read(captions, content):
    assert captions({"metadata.csv": content}) == [CAPTION]


def test_lines_empty_captions_and_words_like_nan_are_kept(captions):
    files = {
        **dict.fromkeys(["b.jpg", "c.jpg", "d.jpg", "e.jpg", "f.jpg"], ""),
        "a.txt": "one\r\ntwo\r\n",
        "b.txt": "",
        "metadata.csv": 'file_name,text\r\nc.jpg,"one\r\ntwo"\r\nd.jpg,\r\ne.jpg,NaN\r\n',
        "metadata.jsonl": '{"file_name": "f.jpg", "text": "one\u2028two"}',
    }
    assert captions(files) == ["one\ntwo", "", "one\ntwo", "", "NaN", "one\u2028two"]


def test_the_nearest_caption_wins(captions, tmp_path):
    files = {
        **dict.fromkeys(["d/a.jpg", "d/b.jpg", "d/e/c.jpg"], ""),
        "a.txt": "beside",
        "d/metadata.csv": "file_name,text\na.jpg,near",
        "metadata.csv": "file_name,text\na.jpg,x\nd/a.jpg,x\nd/b.jpg,far\nd\\e\\c.jpg,Windows",
    }
    assert captions(files) == ["beside", "near", "far", "Windows"]
    assert load_captions(tmp_path / "d") == ["near", "far", "Windows"]
    assert load_captions([tmp_path / "d/b.jpg", tmp_path / "a.jpg"]) == ["far", "beside"]


def test_relative_and_linked_pictures_find_the_metadata_above(tmp_path, monkeypatch):
    (tmp_path / "train").mkdir()
    (tmp_path / "blob").touch()
    (tmp_path / "train/a.jpg").symlink_to(tmp_path / "blob")
    (tmp_path / "metadata.csv").write_text("file_name,text\ntrain/a.jpg,found")
    monkeypatch.chdir(tmp_path / "train")
    assert load_captions(["a.jpg"]) == ["found"]


def test_accents_match_in_either_unicode_form(captions):
    files = {unicodedata.normalize("NFD", name): "" for name in ["é.jpg", "ü.jpg"]}
    files |= {"é.txt": "2", "metadata.csv": "file_name,text\na.jpg,1\nü.jpg,3"}
    assert captions(files) == ["1", "2", "3"]


def test_a_txt_comes_before_a_caption_file(captions):
    files = {"a.txt": "tags", "a.caption": "words", "b.jpg": "", "b.caption": "words"}
    assert captions(files | {"metadata.csv": "file_name,text\nb.jpg,x"}) == ["tags", "words"]


@pytest.mark.parametrize(
    "names",
    [
        ("A.JPG", "D/a.Jpg"),
        (r"C:\pics\a.jpg", r"C:\pics\d\a.jpg"),
        (r"\\nas\pics\A.JPG", r"c:/pics/D/a.jpg"),
        ("/no/such/home/a.jpg", "/no/such/home/d/a.jpg"),
    ],
)
def test_names_from_another_machine_are_read_where_one_picture_fits(captions, names):
    table = "file_name,text\n{},outer\n{},inner".format(*names)
    assert captions({"d/a.jpg": "", "metadata.csv": table}) == ["outer", "inner"]


def test_an_exact_name_comes_before_a_nearer_one_in_another_case(captions):
    files = {"d/b.jpg": "", "d/metadata.csv": "file_name,text\nB.JPG,loose"}
    files["metadata.csv"] = "file_name,text\nA.JPG,loose\na.jpg,1\nd/b.jpg,2"
    assert captions(files) == ["1", "2"]


def test_a_column_can_be_chosen(captions):
    files = {"a.txt": "beside", "metadata.csv": "file_name,text,Long\na.jpg,short,longer"}
    assert captions(files, column="Long") == ["longer"]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"b.txt": "x"}, "there is no a.txt beside it"),
        ({"A.jpg": "", "A.txt": "x"}, "there is no a.txt beside it"),
        ({"a.txt": "x", "a.TXT": "y"}, "both a.TXT and a.txt"),
        ({"a.txt": "café".encode("cp1252")}, "a.txt is not UTF-8"),
        ({"a.txt": "cafe".encode("utf-16-le")}, "a.txt has NUL bytes"),
        ({"metadata.csv": "file_name,text\nb.jpg,x"}, "no metadata.jsonl or metadata.csv"),
        ({"metadata.csv": "image,text\na.jpg,x"}, "has no file_name column"),
        ({"metadata.csv": "file_name,label\na.jpg,3"}, "pass column="),
        ({"metadata.csv": "file_name,text,prompt\na.jpg,x,y"}, "pass column="),
        ({"metadata.csv": "file_name,text,text\na.jpg,x,y"}, "two columns are named text"),
        ({"metadata.csv": "file_name,text\na.jpg,a cat, asleep"}, "line 2 .* in quotes"),
        *(
            ({"metadata.csv": table}, "line 2 .* in quotes")
            for table in [
                "file_name,text,notes\na.jpg,a house, by a lake,",
                "file_name,text,notes\na.jpg,house,lake,",
                "file_name,text,notes\na.jpg,a house, by a lake",
                "file_name,text,notes,\na.jpg,a house, by a lake,",
                "file_name;notes;text\na.jpg;dark; blurred",
            ]
        ),
        ({"a.txt.jpg": "", "a.txt.txt": "x"}, "there is no a.txt beside it"),
        ({"a.txt.rtf": "x"}, "a.txt.rtf nearly fits"),
        ({"a .txt": "x"}, "a .txt nearly fits"),
        ({"metadata.csv.txt": CSV}, "metadata.csv.txt nearly fits"),
        ({"metadata.csv": "file_name,text\na.png,x"}, "'a.png' on line 2 .* nearly fits"),
        ({"metadata.csv": "file_name,text\na,x"}, "'a' on line 2 .* nearly fits"),
        ({"metadata.csv": "file_name,text\ngone/a.jpg,x"}, "'gone/a.jpg' on line 2 .* nearly"),
        ({"A.JPG": "", "metadata.csv": "file_name,text\nA.JPG,x"}, "'A.JPG' on line 2 .* nearly"),
        (
            {"A.JPG": "", "A.JPG.txt": "", "metadata.csv": "file_name,text\nA.jpg,x"},
            "'A.jpg' on line 2 .* nearly",
        ),
        ({"metadata.csv": "file_name,text\nC:/1/a.jpg,x\nC:/2/a.jpg,y"}, "lines 2, 3 .* disagree"),
        ({"metadata.csv": 'file_name,text\na.jpg,"a cat\nb.jpg,x'}, "cannot read line 2"),
        ({"metadata.csv": "file_name,text\na.jpg,x\na.jpg,y"}, "lines 2, 3 .* disagree"),
        ({"metadata.jsonl": JSONL + '{"file_name": '}, "line 2 .* is not one JSON object"),
        ({"metadata.jsonl": '{"text": "x"}'}, "line 1 .* has no file_name"),
        ({"metadata.jsonl": '{"file_name": "a.jpg", "text": null}'}, "has text None"),
    ],
)
def test_a_missing_or_doubtful_caption_names_the_picture_and_the_cause(captions, files, cause):
    with pytest.raises(InvalidInput, match=rf"no caption for .*/a\.jpg: .*{cause}"):
        captions(files)

import os

import pillow_heif
import pytest
from PIL import Image

from ddpm_prep import InvalidInput, find_images, load_images


def picture(file, shade=0):
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", (8, 8), shade).save(file, "PNG")
    return file


@pytest.mark.parametrize(
    "clutter",
    [
        "@eaDir/a.jpg/SYNOPHOTO_THUMB_XL.jpg",
        "trip/@eaDir/b.jpg/SYNOFILE_THUMB_M.png",
        "#recycle/old.jpg",
        "@Recycle/old.jpg",
        "$RECYCLE.BIN/S-1-5/$R1.jpg",
        "a-masklabel.png",
        "a-condlabel.png",
        "_controls/a.depth.png",
        "trip/_controls/b.pose.jpg",
        "gone-MaskLabel.PNG",
        "MVI_0001.THM",
        "a.jpg~",
        "a.jpg.bak",
        "a.jpg_original",
        "b.jpg.crdownload",
    ],
)
def test_thumbnails_labels_and_leftovers_are_passed_over(tmp_path, clutter):
    picture(tmp_path / "a.jpg", 1)
    picture(tmp_path / clutter, 2)
    assert load_images(tmp_path)[:, 0, 0, 0].tolist() == [1]
    assert load_images([tmp_path / clutter])[:, 0, 0, 0].tolist() == [2]


def test_pictures_whose_names_only_resemble_clutter_are_found(tmp_path):
    names = ["#1/a.png", "@artist/a.png", "controls/a.png", "face.png", "face_mask.png"]
    names += ["thumbnails/a.png"]
    files = [picture(tmp_path / name) for name in names]
    assert find_images(tmp_path) == files


def test_a_heic_without_a_suffix_is_found_and_a_pipe_is_not_opened(tmp_path):
    pillow_heif.from_pillow(Image.new("RGB", (64, 64))).save(tmp_path / "download")
    os.mkfifo(tmp_path / "pipe")
    assert find_images(tmp_path) == [tmp_path / "download"]
    assert load_images(tmp_path).shape == (1, 3, 64, 64)


def test_a_list_is_read_in_its_own_order(tmp_path):
    a, b = picture(tmp_path / "a.png", 1), picture(tmp_path / "B.png", 2)
    assert find_images(str(tmp_path)) == [a, b]
    assert find_images(b) == [b]
    assert load_images([b, str(a), b])[:, 0, 0, 0].tolist() == [2, 1, 2]
    assert load_images(iter([a, b])).tobytes() == load_images(tmp_path).tobytes()


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        ([], "path is empty"),
        (None, "path is None"),
        ({__file__}, "it must be a file, a folder or a list of files"),
        (["."], r"\. is a folder"),
        (["absent.png"], "absent.png: No such file"),
        ("a\0.png", "it must be a path"),
    ],
)
def test_what_is_no_list_of_files_is_named(paths, message):
    with pytest.raises(InvalidInput, match=message):
        load_images(paths)

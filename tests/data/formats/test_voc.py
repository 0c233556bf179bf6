import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from swin_det.data import open_dataset
from swin_det.data.formats.voc import MAX_XML_BYTES
from swin_det.errors import DatasetError
from tests.data.formats.writers import format_voc, get_objects, write_files
from tests.data.helpers import run_command

OBJECT = ("fig", [4, 6, 30, 20])
XML = format_voc([OBJECT])
IMAGE_SETS = {"train": "a\n", "val": "b.png\r\n", "trainval": "a\nb\n", "fig_train": "a 1"}


def read_train(root, xml):
    return open_dataset(
        write_files(
            root, {"train/a.png": None, "train/a.xml": xml, "val/b.png": None, "val/b.xml": XML}
        )
    )


def test_bccd(real_data):
    dataset = open_dataset(real_data / "bccd", None, thorough=False)
    dataset.require_usable()
    assert dataset.classes == ("Platelets", "RBC", "WBC")
    counts = [(len(split), split.instance_count) for split in dataset.splits.values()]
    assert counts == [(205, 2805 - 1), (87, 1138 - 1), (72, 945)]
    assert ["no area" in problem.text for problem in dataset.problems] == [True, True]


@pytest.mark.parametrize(
    ("images", "labels", "prefix"),
    [
        ("JPEGImages", "Annotations", ""),
        ("VOCdevkit/VOC2012/JPEGImages", "VOCdevkit/VOC2012/Annotations", "VOCdevkit/VOC2012/"),
        ("photos", "my labels", ""),
        ("{}", "{}", None),
        ("{}/images", "{}/annotations", None),
        ("images/{}", "annotations/{}", None),
    ],
)
def test_layout(images, labels, prefix, tmp_path):
    files = {}
    for split, stem in (("train", "a"), ("val", "b")):
        files[f"{images.format(split)}/{stem}.png"] = None
        files[f"{labels.format(split)}/{stem}.xml"] = XML
    if prefix is not None:
        files |= {f"{prefix}ImageSets/Main/{name}.txt": text for name, text in IMAGE_SETS.items()}
    dataset = open_dataset(write_files(tmp_path, files))
    assert list(map(get_objects, dataset.splits.values())) == [
        {"a.png": [OBJECT]},
        {"b.png": [OBJECT]},
    ]
    assert not dataset.problems


@pytest.mark.parametrize(
    "xml",
    [
        format_voc([OBJECT], size=(0, 0)),
        format_voc([OBJECT], size=("", "")),
        format_voc([OBJECT], file_name="../val/b.png"),
        format_voc([OBJECT], extra="<part><name>stem</name><bndbox><xmin>1</xmin></bndbox></part>"),
        format_voc(
            [(" fig\n", [4.0, 6.0, 30.0, 20.0])], extra="<difficult>Unspecified</difficult>"
        ),
        '\n<?xml version="1.0"?>' + XML,
        XML.encode("utf-16"),
        XML.encode("utf-8-sig"),
    ],
    ids=range(8),
)
def test_xml_variants(xml, tmp_path):
    dataset = read_train(tmp_path, xml)
    assert get_objects(dataset.splits["train"]) == {"a.png": [OBJECT]} and not dataset.problems


def test_difficult_objects_are_ignored_regions(tmp_path):
    dataset = read_train(tmp_path, format_voc([OBJECT], extra="<difficult>1</difficult>"))
    assert dataset.splits["train"].instances["crowd"].tolist() == [True]


def test_declared_file_name_is_a_fallback_and_never_takes_a_paired_image(tmp_path):
    files = {"a.png": None, "a.xml": XML, "photo.png": None, "unlabeled.png": None}
    files |= {
        f"{n}.xml": format_voc([OBJECT], file_name=f) for n, f in enumerate(["photo.png", "a.png"])
    }
    dataset = open_dataset(write_files(tmp_path, files))
    assert list(dataset.splits["train"].annotations.images.names) == ["photo.png", "a.png"]
    problems = [(problem.subjects, problem.blocking) for problem in dataset.problems]
    assert problems == [(("'1.xml'",), True), (("'unlabeled.png'",), False)]


def test_explicit_directories(tmp_path):
    write_files(tmp_path, {"x/a.xml": XML, "y/a.png": None, "z/b.xml": XML, "z/b.png": None})
    paths = dict(
        train_annotations=tmp_path / "x",
        train_images=tmp_path / "y",
        val_annotations=tmp_path / "z",
    )
    dataset = open_dataset(tmp_path, **paths)
    assert list(map(get_objects, dataset.splits.values())) == [
        {"a.png": [OBJECT]},
        {"b.png": [OBJECT]},
    ]


@pytest.mark.parametrize(
    ("xml", "message"),
    [
        (XML[:-5], r"a\.xml is not valid XML"),
        ('<!DOCTYPE a [<!ENTITY x "fig">]>' + XML.replace("fig", "&x;"), "entities"),
        (XML.replace("<xmin>4", "<xmin>4,5"), "four numbers.*object 1 in 'train/a.xml'"),
        (format_voc([OBJECT], size=(640, 480)), "record 640×480"),
        (XML + " " * MAX_XML_BYTES, "limit of 16 MiB"),
    ],
    ids=range(5),
)
def test_invalid_xml_blocks(xml, message, tmp_path):
    with pytest.raises(DatasetError, match=message):
        read_train(tmp_path, xml).require_usable()


@given(
    st.lists(
        st.tuples(
            st.text('ab <&"é榛', max_size=4).map("x{}x".format),
            st.lists(st.integers(4, 96).map(lambda n: n / 4), min_size=4, max_size=4),
        ),
        max_size=5,
    )
)
def test_written_objects_round_trip(tmp_path_factory, objects):
    dataset = read_train(tmp_path_factory.mktemp("voc"), format_voc(objects))
    assert get_objects(dataset.splits["train"]) == {"a.png": objects}


def write_voc(root, stems, **image_sets):
    files = {f"ImageSets/Main/{name}.txt": "\n".join(item) for name, item in image_sets.items()}
    for stem in stems:
        files |= {f"JPEGImages/{stem}.png": None, f"Annotations/{stem}.xml": XML}
    return write_files(root, files)


def test_trainval_is_a_fallback_per_directory_and_unlisted_files_warn(tmp_path):
    write_voc(tmp_path / "VOC2007", "abe", trainval="a", test="b")
    write_voc(tmp_path / "VOC2012", "cd", train="c", val="d", trainval="cd")
    dataset = open_dataset(tmp_path)
    assert sorted(get_objects(dataset.splits["train"])) == ["a.png", "c.png"]
    assert [item.subjects for item in dataset.problems] == [("'VOC2007/Annotations/e.xml'",)]


def test_empty_val_list_uses_a_holdout(tmp_path):
    train, val = open_dataset(write_voc(tmp_path, "abc", train="abc", val="")).splits.values()
    assert (val.source.holdout, len(train) + len(val)) == ("val", 3)


@pytest.mark.parametrize("encoding", ["GB2312", "Shift_JIS", "UTF-8"])
def test_declared_encoding_is_used(encoding, tmp_path):
    xml = f'<?xml version="1.0" encoding="{encoding}"?>' + XML.replace("fig", "猫")
    assert read_train(tmp_path, xml.encode(encoding)).classes[0] == "猫"


def test_convert_writes_an_image_of_two_splits_once(tmp_path):
    root, output = write_voc(tmp_path / "d", "abc", trainval="abc", val="c"), tmp_path / "a.json"
    assert run_command("convert", root, output)[0] == 0
    content = json.loads(output.read_text())
    assert [image["split"] for image in content["images"]] == ["train", "train", "val"]
    assert len(content["annotations"]) == 3

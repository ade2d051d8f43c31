import gzip
import json

import pytest

from tileconv import read_coco


def document(image_id=int, annotation_id=int):
    return {
        "annotations": [
            {"image_id": annotation_id(i), "category_id": annotation_id(c), "segmentation": [[1]]}
            for i, c in [(4, 17), (30, 2), (4, 2), (4, 17)]
        ],
        "images": [{"id": image_id(i), "file_name": "café.jpg"} for i in (30, 9, 4)],
    }


def panoptic(segments):
    annotations = [{"image_id": image, "segments_info": each} for image, each in segments.items()]
    return document() | {"annotations": annotations}


def encoded(content):
    return json.dumps(content).encode()


TEXT = json.dumps(document(), indent=1, ensure_ascii=False)


@pytest.fixture
def read(tmp_path):
    def write_and_read(content):
        path = tmp_path / "données.json"
        path.write_bytes(content)
        return read_coco(str(path))

    return write_and_read


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n").encode(),
        encoded(document(str, str)),
        encoded(document("{:012}".format, int)),
        encoded(document(int, float)),
        encoded(
            panoptic(
                {4: [{"category_id": c} for c in (17, 2, 17)], 30: [{"category_id": 2}], 9: []}
            )
        ),
    ],
    ids=["plain", "mark", "utf-16", "crlf", "strings", "padded", "floats", "panoptic"],
)
def test_a_file_reads_the_same_however_it_was_saved(read, content):
    classes = read(content)
    assert classes == [[2], [], [17, 2, 17]]
    assert type(classes[0][0]) is int


def test_ids_may_be_names(read):
    assert read(encoded(document("é{}".format, "é{}".format))) == [["é2"], [], ["é17", "é2", "é17"]]


def test_annotations_of_a_removed_image_are_skipped_with_one_warning(read):
    content = document()
    del content["images"][2]
    with pytest.warns(UserWarning, match="données.json: skipped 3 of .* such as 4") as caught:
        assert read(encoded(content)) == [[2], []]
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "it is empty"),
        (TEXT.encode()[:-20], "not valid JSON .* line"),
        (b"[" * 200_000, "not valid JSON"),
        (TEXT.encode("cp1252"), "save it as UTF-8"),
        (gzip.compress(TEXT.encode(), mtime=0), "compressed"),
        (encoded(document()["annotations"]), "detection results"),
        (encoded({"images": [], "info": 1}), "no 'annotations' list.*'info'"),
        (encoded({"images": {}, "annotations": []}), "no 'images' list"),
        (encoded({"images": ["a.jpg"], "annotations": []}), r"images\[0\] is 'a.jpg'"),
        (encoded(document(lambda _: 4)), r"images\[1\] repeats the id 4"),
        (encoded(panoptic({4: None})), r"annotations\[0\].segments_info is None"),
        (encoded(panoptic({4: [{"id": 1}]})), r"segments_info\[0\] has no 'category_id'"),
        (encoded(document(lambda _: None)), r"images\[0\] has the id None"),
        (encoded(document(int, lambda i: i + 0.5)), "has the image_id 4.5"),
        (TEXT.replace("category_id", "caption").encode(), "no 'category_id'.*'caption'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_anything_else_gets_the_file_and_the_cause(read, content, cause):
    with pytest.raises(ValueError, match=f"données.json is not .*{cause}"):
        read(content)

"""Reads the classes of each image from COCO and LVIS annotations."""

import json
import os
import warnings
from pathlib import Path
from typing import Any

_Id = int | str


def read_coco(path: str | os.PathLike[str]) -> list[list[int | str]]:
    """For each image of a COCO or LVIS JSON file, in file order, each annotation's category id.

    In a panoptic file, each segment is an annotation. An image without any gets an empty list, and
    those of an image that the file doesn't list are skipped, with a warning. An id such as `"17"`
    reads as the number. A file that is something else raises ValueError, with the cause.
    """
    try:
        classes, orphans = _image_classes(_parse(Path(path).read_bytes()))
    except ValueError as error:
        raise ValueError(f"{path} is not a COCO or LVIS annotation file: {error}") from error
    if orphans:
        warnings.warn(
            f"{path}: skipped {len(orphans)} of the annotations, since no image has their "
            f"image_id, such as {orphans[0]!r}",
            stacklevel=2,
        )
    return classes


def _parse(content: bytes) -> Any:
    if not content:
        raise ValueError("it is empty")
    try:
        return json.loads(content, object_hook=_without_outlines)
    except UnicodeDecodeError as error:
        raise ValueError(
            f"byte {error.start} is not {error.encoding.upper()} text. "
            "If the file is compressed, unpack it, and otherwise save it as UTF-8"
        ) from error
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"it is not valid JSON ({error})") from error


def _without_outlines(entry: dict[str, Any]) -> dict[str, Any]:
    # They are most of a file, and as Python floats they would take several times its size.
    entry.pop("segmentation", None)
    return entry


def _image_classes(document: Any) -> tuple[list[list[_Id]], list[_Id]]:
    """Each image's classes, and the image_id of each annotation that belongs to none."""
    if not isinstance(document, dict):
        found = "a list, as in detection results" if isinstance(document, list) else "one value"
        raise ValueError(f"it holds {found}, and not an object with 'images' and 'annotations'")
    for key in ("images", "annotations"):
        if not isinstance(document.get(key), list):
            raise ValueError(f"it has no {key!r} list. Its keys are {list(document)[:10]}")

    classes_of: dict[_Id, list[_Id]] = {}
    for index, entry in enumerate(document["images"]):
        image = _read_id(entry, "images", index, "id")
        if image in classes_of:
            raise ValueError(f"images[{index}] repeats the id {image!r}")
        classes_of[image] = []
    orphans = []
    for index, entry in enumerate(document["annotations"]):
        image = _read_id(entry, "annotations", index, "image_id")
        if image in classes_of:
            classes_of[image] += _categories(entry, index)
        else:
            orphans.append(image)
    return list(classes_of.values()), orphans


def _categories(annotation: dict[str, Any], index: int) -> list[_Id]:
    if "category_id" in annotation or "segments_info" not in annotation:
        return [_read_id(annotation, "annotations", index, "category_id")]
    section, segments = f"annotations[{index}].segments_info", annotation["segments_info"]
    if not isinstance(segments, list):
        raise ValueError(f"{section} is {segments!r:.80}, and not a list")
    return [_read_id(entry, section, place, "category_id") for place, entry in enumerate(segments)]


def _read_id(entry: Any, section: str, index: int, key: str) -> _Id:
    if not isinstance(entry, dict):
        raise ValueError(f"{section}[{index}] is {entry!r:.80}, and not an object")
    if key not in entry:
        raise ValueError(f"{section}[{index}] has no {key!r}. Its keys are {list(entry)[:10]}")
    value = entry[key]
    if isinstance(value, str):
        return int(value) if value.strip().removeprefix("-").isdecimal() else value
    # Exports through a data frame write 17.0.
    if type(value) is int or (type(value) is float and value.is_integer()):
        return int(value)
    raise ValueError(f"{section}[{index}] has the {key} {value!r:.80}, not an integer or a string")

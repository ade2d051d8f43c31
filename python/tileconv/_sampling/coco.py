"""Reads the classes of each image from COCO and LVIS annotations."""

import json
import os
from pathlib import Path
from typing import Any


def read_coco(path: str | os.PathLike[str]) -> list[list[int | str]]:
    """For each image of a COCO or LVIS JSON file, in file order, each annotation's category id.

    An image without annotations gets an empty list. An id such as `"17"` reads as the number.
    A file that is something else raises ValueError, with the cause.
    """
    try:
        return _image_classes(_parse(Path(path).read_bytes()))
    except ValueError as error:
        raise ValueError(f"{path} is not a COCO or LVIS annotation file: {error}") from error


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


def _image_classes(document: Any) -> list[list[int | str]]:
    if not isinstance(document, dict):
        found = "a list, as in detection results" if isinstance(document, list) else "one value"
        raise ValueError(f"it holds {found}, and not an object with 'images' and 'annotations'")
    for key in ("images", "annotations"):
        if not isinstance(document.get(key), list):
            raise ValueError(f"it has no {key!r} list. Its keys are {list(document)[:10]}")

    classes_of: dict[int | str, list[int | str]] = {}
    for index in range(len(document["images"])):
        image = _read_id(document, "images", index, "id")
        if image in classes_of:
            raise ValueError(f"images[{index}] repeats the id {image!r}")
        classes_of[image] = []
    for index in range(len(document["annotations"])):
        image = _read_id(document, "annotations", index, "image_id")
        if image not in classes_of:
            raise ValueError(f"annotations[{index}] has image_id {image!r}, which no image has")
        classes_of[image].append(_read_id(document, "annotations", index, "category_id"))
    return list(classes_of.values())


def _read_id(document: dict[str, Any], section: str, index: int, key: str) -> int | str:
    entry = document[section][index]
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

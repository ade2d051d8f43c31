"""examples/train.py, on a few tiny images."""

import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from launching import ENVIRONMENT, PYTHON, TWO_RANKS, output_of

EXAMPLES = Path(__file__).parents[1] / "examples"
TRAIN = EXAMPLES / "train.py"
# With fewer channels than a vector has, stock torch's strided 1×1 layer can corrupt the heap.
SMALL = ["--image-size=8", "--width=16", "--batch-size=4", "--epoch-size=101", "--epochs=4"]


@pytest.fixture
def demo_data(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return __import__("demo_data")


@pytest.fixture
def folder(tmp_path):
    """Three classes of noise, each brighter in one colour."""
    random = np.random.default_rng(0)
    for channel, (name, count) in enumerate([("red", 20), ("green", 10), ("bleu é", 5)]):
        (tmp_path / "images" / name).mkdir(parents=True)
        for index in range(count):
            pixels = random.integers(0, 100, (9, 12, 3), np.uint8)
            pixels[..., channel] += 150
            Image.fromarray(pixels).save(tmp_path / "images" / name / f"{index}.png")
    return tmp_path / "images"


def accuracy_in(output):
    return float(re.search(r"Test accuracy, balanced: ([\d.]+)%", output)[1])


def is_in_mid_epoch(path):
    run = torch.load(path).get("balanced") if path.exists() else None
    return run is not None and run["rates"] and 0 < run["consumed"] < 60


def on_threads(count):
    """MKL would keep torch to the number of cores."""
    return ["env", f"OMP_NUM_THREADS={count}", "MKL_DYNAMIC=FALSE", "OMP_WAIT_POLICY=passive"]


def test_a_killed_run_resumes_to_the_same_bits_on_other_threads(folder, tmp_path):
    command = [*PYTHON, TRAIN, *SMALL, "--data", folder, "--checkpoint-every=1", "--output"]
    output = output_of(*on_threads(1), *command, tmp_path / "unbroken")
    assert accuracy_in(output) == 100
    assert re.search(r"tileconv [\d.]+ ms, stock PyTorch [\d.]+ ms", output)
    with Image.open(tmp_path / "unbroken/training.png") as plot:
        plot.verify()

    # Freezing it at many moments also shows that the checkpoint is never half written.
    path = tmp_path / "killed/checkpoint.pt"
    with subprocess.Popen([*on_threads(2), *command, path.parent], env=ENVIRONMENT) as process:
        try:
            while not is_in_mid_epoch(path):
                assert process.poll() is None
                process.send_signal(signal.SIGCONT)
                time.sleep(0.02)
                process.send_signal(signal.SIGSTOP)
        finally:
            process.kill()
    output = output_of(*on_threads(3), *command, path.parent, "--resume")
    assert "(threads: 3)" in output
    assert re.search(r"Resuming 'balanced' after [123] epochs and [1-9]\d* samples", output)

    unbroken, resumed = torch.load(tmp_path / "unbroken/checkpoint.pt"), torch.load(path)
    for name, run in unbroken.items():
        assert resumed[name]["rates"] == run["rates"] == [0.1, 0.1, 0.05, 0.025]
        torch.testing.assert_close(resumed[name]["model"], run["model"], rtol=0, atol=0)


def test_it_trains_under_torchrun(folder, tmp_path):
    (folder / "red/IMG_1.HEIC").write_text("a photo")
    output = output_of(*TWO_RANKS, TRAIN, *SMALL, "--data", folder, "--output", tmp_path)
    assert output.count("Pillow can't read: 1 .heic") == 1
    assert output.count("Test accuracy, balanced") == 1
    assert accuracy_in(output) == 100
    model = torch.load(tmp_path / "checkpoint.pt")["balanced"]["model"]
    assert model["0.1.num_batches_tracked"] == 4 * 13  # Half the steps of one rank.


@pytest.mark.skipif(sys.platform != "linux", reason="reads the names of threads from /proc")
def test_no_thread_of_the_process_group_outlives_training(folder, tmp_path):
    """One that is left aborts its rank now and then, while Python exits."""
    script = tmp_path / "train_and_list_threads.py"
    script.write_text(
        "import pathlib, sys\n"
        f"sys.path.insert(0, {str(EXAMPLES)!r})\n"
        "import train\n"
        "train.main()\n"
        "names = [path.read_text() for path in pathlib.Path('/proc/self/task').glob('*/comm')]\n"
        "assert names and not any('gloo' in name for name in names), names\n"
    )
    output = output_of(*TWO_RANKS, script, *SMALL, "--data", folder, "--output", tmp_path)
    assert "Test accuracy, balanced" in output


@pytest.mark.slow
def test_the_digits_pass_95_percent(tmp_path):
    assert accuracy_in(output_of(*PYTHON, TRAIN, "--output", tmp_path)) > 95


def test_the_split_cuts_a_long_tail_and_shares_no_image(demo_data):
    labels = torch.arange(300) % 3
    train, test = demo_data.split(demo_data.Images(torch.arange(300), labels, list("abc")), 16)
    assert train.labels.bincount().tolist() == [80, 20, 5]
    assert test.labels.bincount().tolist() == [20, 20, 20]
    assert not set(train.pixels.tolist()) & set(test.pixels.tolist())


def test_a_folder_may_hold_other_files_and_any_kind_of_image(demo_data, folder):
    (folder / ".ipynb_checkpoints").mkdir()
    for name in ["labels.csv", "red/Thumbs.db", "red/._0.png", "red/notes.pdf"]:
        (folder / name).write_text("not an image")
    Image.fromarray(np.full((5, 5), 0x8080, np.uint16)).save(folder / "red/x16.PNG")
    Image.new("LA", (5, 5), (0, 0)).save(folder / "red/y transparent.png")
    images = demo_data.load_folder(folder, 4)
    assert images.class_names == ["bleu é", "green", "red"]
    assert images.labels.bincount().tolist() == [5, 10, 22]
    assert [image.unique().tolist() for image in images.pixels[-2:]] == [[128], [255]]


def test_files_that_are_skipped_are_counted_and_stop_nothing(demo_data, folder):
    for name in ["red/a.HEIC", "green/b.heic", "green/clip.mpg", "red/.DS_Store", "README"]:
        (folder / name).write_text("not for Pillow")
    (folder / "red/features.h5").write_bytes(b"\x89HDF\r\n\x1a\n" + bytes(99))
    (folder / "red/gone.jpg").symlink_to("absent.jpg")
    shutil.copy(folder / "red/0.png", folder / "in no class.png")
    images = demo_data.load_folder(folder, 4)
    assert images.labels.bincount().tolist() == [5, 10, 20]
    [note] = images.notes
    assert note.endswith("2 .heic, 1 without a suffix, 1 .mpg, 1 .png, 1 .h5, 1 .jpg")


def test_subfolders_and_links_are_followed_once(demo_data, folder, tmp_path):
    shutil.copytree(folder / "green", tmp_path / "elsewhere")
    shutil.copytree(folder / "green", folder / "green/album.jpg")
    (folder / "red/linked").symlink_to(tmp_path / "elsewhere")
    (folder / "yellow").symlink_to(tmp_path / "elsewhere")
    (folder / "green/all").symlink_to(folder)
    (folder / "green/album.jpg/back").symlink_to(folder / "green")
    images = demo_data.load_folder(folder, 4)
    assert (images.labels.bincount().tolist(), images.notes) == ([5, 20, 30, 10], [])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("16.pgm", b"P5 1 1 65535 \x80\x80"),
        ("12.pgm", b"P5 1 1 4095 \x08\x08"),
        ("16.tif", np.full((2, 2), 0x8080, ">u2")),
        ("unit.tif", np.full((2, 2), 0.502, np.float32)),
        ("whole.tif", np.full((2, 2), 128, np.float32)),
        ("signed.tif", np.full((2, 2), 128, np.int32)),
    ],
)
def test_grey_is_grey_at_any_depth(demo_data, tmp_path, name, content):
    if isinstance(content, bytes):
        (tmp_path / name).write_bytes(content)
    else:
        Image.fromarray(content).save(tmp_path / name)
    assert demo_data.read_image(tmp_path / name, 4).unique().tolist() == [128]


@pytest.mark.parametrize("value", [np.float32(-0.5), np.float32(1.5), np.nan, np.int32(3000)])
def test_an_image_of_unknown_range_is_refused_by_name(demo_data, folder, value):
    Image.fromarray(np.full((2, 2), value)).save(folder / "red/scan.tif")
    with pytest.raises(ValueError, match=f"scan.tif holds .* from {value} to {value}"):
        demo_data.load_folder(folder, 4)


def grey_images(root, layout):
    """Five images in each folder, whose grey is the folder's index."""
    for grey, name in enumerate(layout.split()):
        (root / name).mkdir(parents=True)
        for index in range(5):
            Image.new("L", (2, 2), grey).save(root / name / f"{index}.png")
    return root


@pytest.mark.parametrize(
    ("layout", "note"),
    [
        ("train/cat train/dog val/cat val/dog", "testing on .*val$"),
        ("Training/cat Training/dog seg_test/cat seg_test/dog", "testing on .*seg_test$"),
        ("train/cat train/dog valid/cat valid/dog test/cat more", "valid. Not used: more, test$"),
    ],
)
def test_a_folder_that_is_split_keeps_its_split(demo_data, tmp_path, layout, note):
    images = demo_data.load_folder(grey_images(tmp_path, layout), 1)
    train, test = demo_data.split(images, 1)
    assert train.class_names == ["cat", "dog"]
    assert train.pixels[:, 0].flatten().tolist() == train.labels.tolist() == [0] * 5 + [1] * 5
    assert test.pixels[:, 0].flatten().tolist() == (test.labels + 2).tolist() == [2] * 5 + [3] * 5
    assert re.search(note, *images.notes)


@pytest.mark.parametrize(
    ("layout", "names"),
    [
        ("train/cat train/dog", ["cat", "dog"]),
        ("train/cat train/dog test", ["cat", "dog"]),
        ("train/cat train/dog val/images", ["cat", "dog"]),
        ("car train/diesel train/steam", ["car", "train"]),
        ("bullet_train cat test_tube", ["bullet_train", "cat", "test_tube"]),
    ],
)
def test_without_labelled_test_images_a_fifth_is_kept(demo_data, tmp_path, layout, names):
    train, test = demo_data.split(demo_data.load_folder(grey_images(tmp_path, layout), 1), 1)
    assert train.class_names == names
    assert len(train.labels) == 4 * len(test.labels)


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ("train val", "train needs a subfolder for each class"),
        ("train/cat train/dog val/cat", "val/dog needs an image"),
        ("train/cat train/dog val/cat val/dog val/eel", "train/eel needs an image"),
    ],
)
def test_a_split_that_cannot_serve_gets_the_cause(demo_data, tmp_path, layout, message):
    with pytest.raises(ValueError, match=message):
        demo_data.load_folder(grey_images(tmp_path, layout), 1)


def test_a_folder_that_cannot_serve_gets_the_cause(demo_data, folder):
    (folder / "red/cut.png").write_bytes((folder / "red/0.png").read_bytes()[:60])
    for root, message in [
        (folder, "cut.png can't be read"),
        (folder / "red", "subfolder for each class"),
        (folder / "absent", "not a folder"),
    ]:
        with pytest.raises(ValueError, match=message):
            demo_data.load_folder(root, 4)
    (folder / "empty").mkdir()
    (folder / "empty/photo.heic").touch()
    with pytest.raises(ValueError, match=r"empty needs an image.*1 \.heic"):
        demo_data.load_folder(folder, 4)

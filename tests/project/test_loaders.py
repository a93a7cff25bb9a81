"""The benchmarks' loaders, on small files in each publisher's layout."""

import csv
import io
import itertools
import pickle
import tarfile
import threading
import zipfile
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.request import urlretrieve

import numpy as np
import pytest
import scipy.io
import torch
from PIL import Image
from torchvision import datasets

from benchmarks.data import few_shot, files, graphs, images, speech, text
from tests.compare.test_command_line import write_fashion_mnist


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    def refuse(url, *_):
        raise OSError("offline")

    monkeypatch.setattr(files, "urlretrieve", refuse)


def picture(value, format="PNG"):
    file = io.BytesIO()
    Image.new("L", (9, 9), value).save(file, format)
    return file.getvalue()


def tone(hertz, rate):
    file, wave = io.BytesIO(), np.sin(2 * np.pi * hertz * np.arange(rate // 2) / rate)
    scipy.io.wavfile.write(file, rate, (9000 * wave).astype(np.int16))
    return file.getvalue()


def write(path, content):
    """Bytes, or for an archive a dict of its members."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, bytes):
        path.write_bytes(content)
    elif path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            for name, member in content.items():
                archive.writestr(name, member)
    else:
        with tarfile.open(path, "w" if path.suffix == ".tar" else "w:gz") as archive:
            for name, member in content.items():
                header = tarfile.TarInfo(name)
                header.size = len(member)
                archive.addfile(header, io.BytesIO(member))


def labels(splits):
    return [split.labels.tolist() for split in splits]


def test_a_missing_file_names_its_place_and_source(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"emobank\.csv.*Save https://.* there"):
        text.emobank(tmp_path)


@pytest.mark.parametrize(
    ("header", "body"),
    [(("Content-Length", "1000"), b""), (("Transfer-Encoding", "chunked"), b"3e8\r\n")],
)
def test_a_download_that_drops_is_not_kept(header, body, tmp_path, monkeypatch):
    class Server(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header(*header)
            self.end_headers()
            self.wfile.write(body + replies.pop(0))

    replies = [b"x" * 400, b"x" * 1000 + b"\r\n0\r\n\r\n" * bool(body)]
    monkeypatch.setattr(files, "urlretrieve", urlretrieve)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Server) as server:
        threading.Thread(
            target=lambda: [server.handle_request() for _ in "12"], daemon=True
        ).start()
        path, url = tmp_path / "new/rows.csv", f"http://127.0.0.1:{server.server_port}/rows.csv"
        with pytest.raises(FileNotFoundError, match="could not be downloaded"):
            files.fetched(path, url)
        assert not any(path.parent.iterdir())
        assert files.fetched(path, url).read_bytes() == b"x" * 1000


@pytest.mark.parametrize("given", ["", "FashionMNIST", "FashionMNIST/raw"])
def test_fashion_mnist_in_torchvisions_layout(given, tmp_path):
    write_fashion_mnist(tmp_path / "FashionMNIST/raw")
    assert [len(split.labels) for split in images.fashion_mnist(tmp_path / given)] == [22, 2, 24]


def write_class_folders(root, classes, each):
    for part, label, number in itertools.product(("train", "test"), range(classes), range(each)):
        write(root / f"{part}/class-{label:03}/{number}.png", picture(label))


@pytest.mark.parametrize(
    ("name", "load", "classes", "side"),
    [
        ("cifar-10", partial(images.cifar, 10), 10, 32),
        ("cifar-100", partial(images.cifar, 100), 100, 32),
        ("svhn", images.svhn, 10, 32),
        ("tiny-imagenet", images.tiny_imagenet, 200, 64),
    ],
)
def test_a_folder_of_images_for_each_class(name, load, classes, side, tmp_path):
    write_class_folders(tmp_path / name, classes, 1)
    for hidden in ("train/.ipynb_checkpoints/0.png", "test/class-000/._0.png"):
        write(tmp_path / name / hidden, b"not an image")
    splits = load(tmp_path)
    assert splits.test.inputs.shape == (classes, 3, side, side)
    assert all(split.inputs[:, 0, 0, 0].tolist() == split.labels.tolist() for split in splits)


def test_the_held_out_images_are_not_all_of_the_last_class(tmp_path):
    write_class_folders(tmp_path, 3, 40)
    assert set(images.class_folders(tmp_path, 3, 9).validation.labels.tolist()) == {0, 1, 2}


def test_faulty_class_folders_are_named(tmp_path):
    write_class_folders(tmp_path, 2, 1)
    with pytest.raises(ValueError, match=r"same 3 folders.*have 2 and 2\. "):
        images.class_folders(tmp_path, 3, 9)
    write(tmp_path / "test/class-001/0.png", picture(0)[:45])
    with pytest.raises(ValueError, match=r"0\.png is not a readable image"):
        images.class_folders(tmp_path, 2, 9)
    (tmp_path / "test/class-001").rename(tmp_path / "test/dog")
    with pytest.raises(ValueError, match="'class-001' is in only one"):
        images.class_folders(tmp_path, 2, 9)


def test_augmentation_follows_the_images_to_their_device():
    assert images.shift_and_flip(torch.empty(4, 3, 8, 8, device="meta")).is_meta


@pytest.mark.parametrize(("classes", "source"), [(10, datasets.CIFAR10), (100, datasets.CIFAR100)])
def test_cifar(classes, source, tmp_path, monkeypatch):
    # torchvision opens only pickles with the publisher's checksums, which small files lack.
    monkeypatch.setattr(datasets.cifar, "check_integrity", lambda *_: True)
    red = np.repeat(np.uint8([[255, 0, 0]] * 2), 1024, axis=1)
    content = {
        "data": red,
        "labels" if classes == 10 else "fine_labels": [3, 7],
        source.meta["key"]: [],
    }
    for name, _ in [*source.train_list, *source.test_list, (source.meta["filename"], None)]:
        write(tmp_path / source.base_folder / name, pickle.dumps(content))
    test = images.cifar(classes, tmp_path).test
    assert (test.labels.tolist(), test.inputs[0, :, 5, 5].tolist()) == ([3, 7], [255, 0, 0])


def test_svhn(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.svhn, "check_integrity", lambda *_: True)
    monkeypatch.setattr(datasets.svhn, "download_url", lambda *_: None)
    for part in ("train", "test"):
        content = {"X": np.zeros((32, 32, 3, 2), np.uint8), "y": np.array([[10], [4]])}
        scipy.io.savemat(tmp_path / f"{part}_32x32.mat", content)
    splits = images.svhn(tmp_path)
    assert (labels(splits), splits.test.inputs.shape) == ([[0], [4], [0, 4]], (2, 3, 32, 32))


def test_tiny_imagenet(tmp_path):
    members = {f"train/n0{n}/images/n0{n}_0.JPEG": picture(100 * n, "JPEG") for n in (1, 2)}
    members |= {"val/images/val_0.JPEG": picture(200, "JPEG"), "train/n01/n01_boxes.txt": b""}
    members |= {"val/val_annotations.txt": b"val_0.JPEG\tn02\t0\t0\t9\t9\n"}
    write(
        tmp_path / "tiny-imagenet-200.zip",
        {f"tiny-imagenet-200/{k}": v for k, v in members.items()},
    )
    for split in images.tiny_imagenet(tmp_path):
        assert split.inputs.shape == (1, 3, 64, 64)
        assert split.inputs.max() == 100 * (split.labels + 1)


def test_cifar_10_c(tmp_path):
    (tmp_path / "CIFAR-10-C").mkdir()
    severities = np.arange(1, 6, dtype=np.uint8).repeat(2 * 3072).reshape(10, 32, 32, 3)
    np.save(tmp_path / "CIFAR-10-C/fog.npy", severities)
    np.save(tmp_path / "CIFAR-10-C/labels.npy", np.uint8([3, 8] * 5))
    splits = images.cifar10_c(tmp_path, "fog")
    assert ([s.inputs.max() for s in splits], labels(splits)) == ([1, 2, 3, 4, 5], [[3, 8]] * 5)


def test_cub(tmp_path):
    members = {
        f"CUB_200_2011/images/00{n}.Bird/a.jpg": picture(10 * n, "JPEG") for n in range(1, 7)
    }
    write(tmp_path / "CUB_200_2011.tgz", members)
    splits = few_shot.cub(84, tmp_path)
    assert [s.inputs[:, 0, 0, 0].tolist() for s in splits] == [[10, 30, 50], [20, 60], [40]]
    assert labels(splits) == [[0, 1, 2], [0, 1], [0]]


def test_omniglot(tmp_path):
    for part in ("images_background", "images_evaluation"):
        names = (
            f"{part}/{a}/character01/0001_0{n}.png" for a in ("Greek", "Latin") for n in (1, 2)
        )
        write(tmp_path / f"omniglot/{part}.zip", dict.fromkeys(names, picture(255)))
    splits = few_shot.omniglot(tmp_path)
    assert labels(splits) == [[0, 0], [0, 0], [0, 0, 1, 1]]
    assert not splits.test.inputs.any()  # Paper is black, and ink white.


def test_spoken_digits_hold_out_speakers(tmp_path):
    clips = {f"top/recordings/{n}_{who}_0.wav": tone(1000, 8000) for n, who in enumerate("dcba")}
    write(tmp_path / "fsdd/recordings.zip", clips)
    splits = speech.spoken_digits(tmp_path)
    assert (labels(splits), splits.test.inputs.shape) == ([[3, 2], [1], [0]], (1, 1, 81, 101))
    assert splits.test.inputs[0, 0, :, 10].argmax() == 1000 / 50


def test_speech_commands(tmp_path):
    names = (
        "no/a_nohash_0",
        "yes/a_nohash_0",
        "yes/b_nohash_0",
        "no/c_nohash_0",
        "_background_noise_/x",
    )
    members = {f"./{name}.wav": tone(500, 16000) for name in names}
    members |= {"./validation_list.txt": b"yes/b_nohash_0.wav\nup/absent.wav\n"}
    members |= {"./testing_list.txt": b"no/c_nohash_0.wav\n"}
    write(tmp_path / "speech_commands_v0.01.tar.gz", members)
    splits = speech.speech_commands(tmp_path)
    assert (labels(splits), splits.test.inputs.shape) == ([[0, 1], [1], [0]], (1, 1, 161, 101))


def table(*rows):
    file = io.StringIO()
    csv.writer(file).writerows(rows)
    return file.getvalue().encode("utf-8-sig")


def test_meld(tmp_path):
    rows = [("Oh, no!", "B", "fear", 0), ("What?", "A", "anger", 0), ("Yes.", "A", "joy", 1)]
    for part in ("train", "dev", "test"):
        header = ("Utterance", "Speaker", "Emotion", "Dialogue_ID")
        write(tmp_path / f"meld/{part}_sent_emo.csv", table(header, *rows))
    test = text.meld(tmp_path).test
    assert (test.labels.tolist(), test.inputs[..., 0].tolist()) == (
        [[2, 0], [3, -100]],
        [[0, 1], [0, -1]],
    )


def test_emobank(tmp_path):
    parts = {"None": "train", "Fine, thanks": "train", "Bad": "dev", "Good": "test"}
    rows = [(part, 4, 3, 1, words) for words, part in parts.items()]
    write(tmp_path / "emobank/emobank.csv", table(("split", *"VAD", "text"), *rows))
    assert labels(text.emobank(tmp_path)) == [[[1, 0, -2]] * 2, [[1, 0, -2]], [[1, 0, -2]]]
    for row, fault in ((("val", 3, 3, 3, "Hm"), "has the splits .*'val'"), (("dev", 3), "Row 5 ")):
        write(tmp_path / "emobank/emobank.csv", table(("split", *"VAD", "text"), *rows, row))
        with pytest.raises(ValueError, match=fault):
            text.emobank(tmp_path)
    write(tmp_path / "emobank/emobank.csv", b"split;V;A;D;text\n")
    with pytest.raises(ValueError, match="lacks the columns"):
        text.emobank(tmp_path)


def test_planetoid_opens_no_other_pickle(tmp_path):
    for part in graphs._PARTS:
        write(tmp_path / f"planetoid/ind.cora.{part}", pickle.dumps(torch.zeros(1)))
    with pytest.raises(ValueError, match="not the publisher's"):
        graphs.planetoid("cora", tmp_path)

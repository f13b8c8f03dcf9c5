"""`generate --prompts`: one load, and nothing generated twice or passed off as current."""

import json
import os
import shutil
from pathlib import Path

import pytest
from PIL import Image
from safetensors.torch import load_file, save_file

import sd_npu
from sd_npu.cli.batch import Destination
from sd_npu.generation import engine
from sd_npu.generation.files import read_lines
from sd_npu.loading.source import ModelSource
from tests import commands, models
from tests.cli.test_loading import WEIGHTS
from tests.commands import QUICK, assert_refused
from tests.ranks import on_ranks

ASK = ("generate", "--size", 32, "--dtype", "fp32", *QUICK)
PROMPTS = ["a red circle", "../一座灯塔: $(x) 100%?", "a red circle"]
FILES = ["0001-a-red-circle.png", "0002-一座灯塔-x-100.png", "0003-a-red-circle.png"]


@pytest.fixture
def listed(tmp_path):
    def write(*prompts):
        (tmp_path / "prompts.txt").write_text("\r\n\r\n".join(prompts), "utf-16")
        return "--prompts", tmp_path / "prompts.txt"

    return write


@pytest.fixture
def work(monkeypatch):
    """Each load and each prompt that is generated. The one that `stop` names is interrupted."""

    class Work(list):
        stop = None

    done, generate, load = Work(), engine.generate, ModelSource.load

    def watched(pipe, request, *rest):
        if request["prompt"] == done.stop:
            raise KeyboardInterrupt
        done.append(request["prompt"])
        return generate(pipe, request, *rest)

    monkeypatch.setattr(engine, "generate", watched)
    monkeypatch.setattr(ModelSource, "load", lambda *arguments: done.append("load") or load(*arguments))
    return done


def files_in(folder):
    return {x.name: x.read_bytes() for x in Path(folder).iterdir() if x.is_file() and x.suffix != ".json"}


def test_a_list_goes_on_where_it_was_stopped(command, listed, work):
    work.stop = PROMPTS[1]
    assert command(*ASK, *listed(*PROMPTS))[0] == 130
    assert sorted(os.listdir("out")) == [FILES[0], "sd-npu.json"]
    work.stop = None
    assert "Wrote 2 to out, which had the other 1" in command(*ASK, *listed(*PROMPTS), "--offload")[1]
    assert "Nothing is left" in command(*ASK, *listed(*PROMPTS))[1]
    assert work == ["load", PROMPTS[0], "load", *PROMPTS[1:]]
    assert (sorted(files_in("out")), json.loads(Path("out/sd-npu.json").read_bytes())["format_version"]) == (FILES, 1)
    for file, prompt, seed in zip(FILES, PROMPTS, (0, 0, 1), strict=True):
        command(*ASK, prompt, "--seed", seed)
        assert Path("out.png").read_bytes() == files_in("out")[file]


def test_what_has_changed_is_generated_again_and_nothing_is_lost(command, listed, work):
    output = ("-o", "new/shots/100% {x}.jpg")
    command(*ASK, *listed("a", "b", "c", "d", "e"), *output)
    before = files_in("new/shots")
    assert sorted(before) == [f"100% {{x}}-000{number}.jpg" for number in range(1, 6)]
    Path("new/shots/100% {x}-0003.jpg").write_bytes(b"retouched")
    Path("new/shots/100% {x}-0004.jpg").unlink()
    work.clear()
    assert "moved 3 earlier files" in command(*ASK, *listed("a", "a blue square", "c", "d"), *output)[2]
    assert work == ["load", "a blue square", "c", "d"]
    after, aside = files_in("new/shots"), files_in("new/shots/outdated")
    assert [after.get(name) == before[name] for name in sorted(before)] == [True, False, True, True, False]
    assert set(aside.values()) == {b"retouched", *(before[f"100% {{x}}-000{number}.jpg"] for number in (2, 5))}


def test_no_old_image_is_left_among_new_ones(command, listed, work):
    command(*ASK, *listed("a", "b"))
    work.stop = "b"
    command(*ASK, *listed("a", "b"), "--seed", 1)
    assert (list(files_in("out")), len(files_in("out/outdated"))) == (["0001-a.png"], 2)


def test_every_input_counts(command, listed, work, photo, tmp_path):
    model = shutil.copytree(sd_npu.tiny_flux_path(), tmp_path / "model")
    flags = [*ASK, *listed("a"), "--model", model, "--image", photo]

    def redraws(*more):
        flags.extend(more)
        work.clear()
        assert command(*flags)[0] == 0
        return work == ["load", "a"]

    assert [redraws(), redraws(), redraws("--strength", 0.9), redraws("--gelu", "fast")] == [True, False, True, True]
    Image.open(photo).rotate(180).save(photo)
    assert redraws()
    save_file({key: 1.01 * x for key, x in load_file(model / "vae" / WEIGHTS).items()}, tmp_path / "other")
    (tmp_path / "other").replace(model / "vae" / WEIGHTS)
    assert redraws()
    assert redraws("--transformer", shutil.copy(model / "transformer" / WEIGHTS, tmp_path))


@pytest.mark.cpu_only
def test_ranks_skip_what_the_first_has_even_on_other_hosts(command, listed, work):
    command(*ASK, *listed("a", "b"))
    prompts = listed("a", "b", "c")

    def rank(number):
        if number:
            os.mkdir("elsewhere"), os.chdir("elsewhere")
        work.clear()
        return command(*ASK, *prompts)[0], list(work)

    assert on_ranks(2, rank) == [(0, ["load", "c"])] * 2
    assert (len(files_in("out")), os.listdir("elsewhere")) == (3, [])


@pytest.mark.slow
def test_videos_on_two_cards(folder, listed, tmp_path):
    flags = (
        *ASK,
        *listed("a", "b"),
        "--model",
        folder("wan"),
        "--frames",
        5,
        "--cards",
        2,
        "--device",
        models.DEVICE.type,
    )
    results = [commands.command(*flags, cwd=tmp_path) for _ in range(2)]
    assert [x.returncode for x in results] == [0, 0], results
    assert (sorted(files_in(tmp_path / "out")), results[1].stdout.count("Nothing is left")) == (
        ["0001-a.mp4", "0002-b.mp4"],
        1,
    )


def test_names_keep_their_accents_where_the_file_system_can(listed, monkeypatch):
    (prompt,) = read_lines(listed("cafe\u0301 灯塔 noir")[1])
    assert Destination.of(None).stem(7, prompt) == "0007-caf\xe9-灯塔-noir"
    monkeypatch.setattr("sys.getfilesystemencoding", lambda: "ascii")
    assert Destination.of(None).stem(7, prompt) == "0007-caf-noir"


def test_bad_input_ends_in_one_line(command, listed, tmp_path):
    assert_refused(command(*ASK, *listed("a"), "b"), "no other prompt")
    assert_refused(command(*ASK, *listed("a"), "--compare"), "no --compare")
    assert_refused(command(*ASK, *listed(" ")), "is empty")
    assert_refused(command(*ASK, "a", "--encoding", "big5"), "--encoding is that of --prompts")
    assert_refused(command(*ASK, *listed("a"), "-o", "shots/a.mp4"), "must end in .png")
    assert_refused(command(*ASK, *listed("a"), "-o", tmp_path / "prompts.txt"), "is not a folder")
    for content, cause in (('{"format_version": 2}', "a later sd-npu"), ("[", "remove it")):
        (tmp_path / "sd-npu.json").write_text(content)
        assert_refused(command(*ASK, *listed("a"), "-o", tmp_path), cause)

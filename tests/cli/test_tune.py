import re

import pytest
from PIL import Image

import sd_npu
from sd_npu.diagnostics import tune
from sd_npu.generation.files import read_lines
from sd_npu.options.cache import PRESETS, Cache
from tests import saved_pipelines
from tests.commands import assert_refused

PROMPTS = ["a red circle", "一只在雪地里奔跑的红色狐狸", "a café at dusk, 35 mm; [b]soft[/b] light"]


@pytest.mark.parametrize(
    ("encoding", "newline"),
    [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r"), ("utf-8", " \n\n\t\n")],
)
def test_a_prompt_file_reads_alike_however_it_was_saved(tmp_path, encoding, newline):
    (file := tmp_path / "提示.txt").write_bytes((newline.join(PROMPTS) + newline).encode(encoding))
    assert read_lines(file) == PROMPTS


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("一座灯塔\r\n一只猫", "gbk"),
        ("赛博朋克城市夜景, 8k", "gbk"),
        ("crème brûlée on a plate\r\nnaïve art", "cp1252"),
        ("赤い猫", "shift_jis"),
        ("一座燈塔", "big5"),
        ("a red circle\r\n", "utf-16-le"),
    ],
)
def test_a_short_file_from_windows_is_read_only_when_its_encoding_is_named(tmp_path, text, encoding):
    (file := tmp_path / "prompts.txt").write_bytes(text.encode(encoding))
    assert read_lines(file, encoding) == text.splitlines()
    with pytest.raises(sd_npu.OptionError, match=r"is not UTF-8 text.*--encoding"):
        read_lines(file)


def test_utf_8_is_never_taken_for_another_encoding_and_a_bom_is_believed(tmp_path):
    for text in ("\u0421è", "café", "ÉÈ", "猫"):
        (file := tmp_path / "prompts.txt").write_bytes(text.encode())
        assert read_lines(file) == [text]
    file.write_bytes("\ufeff灯塔\r\n\ufeff猫".encode("utf-16-be"))
    assert read_lines(file, "gbk") == ["灯塔", "猫"]


def test_an_encoding_that_is_wrong_or_unknown(command, tmp_path):
    (file := tmp_path / "prompts.txt").write_bytes("一座燈塔".encode("big5"))
    for encoding, cause in {"utf-8": "is not utf-8 text", "klingon": "is unknown", "zlib": "is unknown"}.items():
        assert_refused(command("tune", file, "--encoding", encoding), cause)


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "No such file"), (b"\xef\xbb\xbf\r\n \r\n", "is empty"), (bytes(range(256)) * 4, "is not UTF-8 text")],
    ids=["missing", "blank", "binary"],
)
def test_a_bad_prompt_file_ends_in_one_line(command, tmp_path, content, cause):
    if content is not None:
        (tmp_path / "prompts.txt").write_bytes(content)
    assert_refused(command("tune", tmp_path / "prompts.txt"), cause)


def test_it_generates_both_images_and_prints_a_line_that_meets_the_floor(command, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("a red circle\n")
    flags = ("--steps", 8, "--size", 32, "--compile", "false", "--dtype", "fp32")
    status, out, _ = command("tune", prompts, *flags, "--min-psnr", 120, "-o", "曲线.png")
    assert (status, out.splitlines()[-1]) == (0, "sd_npu.accelerate(pipe, compile=False)")
    rows = [re.split(r"\s{2,}", line.strip())[0] for line in out.splitlines() if " dB  " in line]
    assert rows == ["no cache", *PRESETS, "int8", *(f"int8 + {name}" for name in PRESETS)]
    assert min(Image.open(name).width for name in ("曲线.png", "曲线.sheet.png")) > 600


def test_a_video_model_and_a_floor_that_nothing_meets(command, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("a red circle\n")
    flags = ("--model", saved_pipelines.save("wan", tmp_path / "wan"), "--size", 16, "--frames", 5, "--steps", 2)
    status, out, err = command("tune", prompts, *flags, "--compile", "false", "--gelu", "fast", "--min-psnr", 150)
    assert (status, "tune.sheet.png" in out) == (1, True)
    assert "no setting reaches 150 dB" in err


def test_generate_takes_what_tune_may_print(command):
    flags = ("--quantize", "int8", "--cache", "fast", "--offload-modulation", "--compile", "false", "--size", 32)
    status, out, _ = command("generate", "a red circle", *flags, "--steps", 8)
    assert status == 0
    assert re.search(r"cache .* skipped\n  int8 .* 44 layers .*\n  modulation 8 layers.* so far: 1\n", out), out


@pytest.mark.slow
def test_a_calibrated_schedule_is_printed_as_code(command, tmp_path, monkeypatch):
    monkeypatch.setitem(PRESETS, "fast", Cache(speedup=3, dense=0.3, tolerance=9))  # which leaves one long gap
    monkeypatch.setattr(tune, "_CALIBRATED", ["fast"])
    (prompts := tmp_path / "prompts.txt").write_text("a red circle\n")
    flags = ("--steps", 18, "--size", 32, "--compile", "false", "--dtype", "fp32", "--min-psnr", 0)
    status, out, _ = command("tune", prompts, *flags, "--calibrate")
    cache = eval(re.search(r"fast, calibrated: cache=sd_npu\.(.*)", out)[1])
    assert (status, cache.steps, len(cache.schedule)) == (0, 18, 7)


def test_sparse_attention_is_tried_too(command, tmp_path, monkeypatch):
    monkeypatch.setattr(tune, "PRESETS", ())
    (prompts := tmp_path / "prompts.txt").write_text("a red circle\n")
    flags = ("--steps", 2, "--size", 32, "--compile", "false", "--dtype", "fp32", "--attention", "sparse")
    out = command("tune", prompts, *flags)[1]
    rows = [re.split(r"\s{2,}", line.strip())[0] for line in out.splitlines() if " dB  " in line]
    assert rows == ["no cache", "int8", "sparse", "sparse + int8"]

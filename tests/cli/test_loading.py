"""Any folder that diffusers runs also runs here, and a damaged one never does. Inputs go where they were meant."""

import json
import shutil

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import sd_npu
from sd_npu.generation.media import encode
from tests import models, saved_pipelines
from tests.commands import QUICK, assert_refused
from tests.loras import make_lora

ASK = ("generate", "a red circle", "--size", 32, "--dtype", "fp32", *QUICK)
WEIGHTS = "diffusion_pytorch_model.safetensors"


def drawn(command, *arguments):
    status, _, err = command(*ASK, *arguments, "-o", "out.png")
    assert status == 0, err
    return torch.tensor(np.asarray(Image.open("out.png")) / 255)


def assert_shows(got, pipe, **request):
    request |= {"height": 32, "width": 32, "num_inference_steps": 2, "output_type": "np"}
    want = pipe(prompt="a red circle", generator=torch.Generator().manual_seed(0), **request)[0]
    assert (got - torch.tensor(want).reshape(32, 32, 3)).abs().max() < 1 / 255


def load(folder, cls=diffusers.FluxPipeline, **parts):
    return cls.from_pretrained(folder, **parts).to(models.DEVICE)


@pytest.fixture
def toy(tmp_path):
    return shutil.copytree(sd_npu.tiny_flux_path(), tmp_path / "toy")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def drop_a_weight(folder):
    weights = load_file(folder / "vae" / WEIGHTS)
    save_file(
        {name: x.clone() for name, x in weights.items() if name != "decoder.conv_in.bias"}, folder / "vae" / WEIGHTS
    )


DAMAGE = {
    "tokenizer_2 has no vocabulary": lambda x: (x / "tokenizer_2/tokenizer.json").unlink(),
    "text_encoder_2's weights do not fit": lambda x: shutil.copy(
        x / "text_encoder/model.safetensors", x / "text_encoder_2"
    ),
    "they lack decoder.conv_in.bias": drop_a_weight,
    "names fewer layers": lambda x: edit_json(x / "transformer/config.json", num_single_layers=2),
    "they lack single_transformer_blocks.4": lambda x: edit_json(x / "transformer/config.json", num_single_layers=5),
    "cannot load model": lambda x: edit_json(x / "text_encoder_2/config.json", d_ff=7),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_folder_is_refused_by_name(command, toy, cause):
    DAMAGE[cause](toy)
    assert_refused(command(*ASK, "--model", toy), cause)


@pytest.mark.parametrize("form", ["variants", "modular", "modular, pointing elsewhere"])
def test_other_forms_of_a_folder(command, toy, tmp_path, form):
    pipe, folder = load(toy), tmp_path / "other"
    if form == "variants":
        pipe.save_pretrained(folder, variant="fp16", max_shard_size="1MB")
    else:
        modular = diffusers.FluxAutoBlocks().init_pipeline()
        modular.update_components(**{name: x for name, x in pipe.components.items() if x is not None})
        modular.save_pretrained(str(folder))
    if "elsewhere" in form:
        shutil.rmtree(folder / "transformer")
        entry = json.loads((folder / "modular_model_index.json").read_text())["transformer"]
        entry[2]["pretrained_model_name_or_path"] = str(toy)
        edit_json(folder / "modular_model_index.json", transformer=entry)
    assert_shows(drawn(command, "--model", folder), pipe)


def test_several_loras_each_at_its_strength(command, toy, tmp_path):
    pipe, flags = load(toy), []
    for index, scale in enumerate((0.3, 0.8)):
        save_file(weights := make_lora(load(toy).transformer, index), tmp_path / f"{index}.safetensors")
        pipe.load_lora_weights(weights, adapter_name=f"a{index}")
        flags += ["--lora", tmp_path / f"{index}.safetensors", "--lora-scale", scale]
    pipe.set_adapters(["a0", "a1"], [0.3, 0.8])
    assert_refused(command(*ASK, *flags, "--lora-scale", 1), "--lora-scale is given 3 times for 2 LoRAs")
    assert_shows(drawn(command, *flags), pipe)


@pytest.mark.skipif(not hasattr(diffusers.loaders.peft, "_create_lokr_config"), reason="this diffusers has no LoKr")
def test_a_lokr(command, toy, tmp_path):
    pipe, layer = load(toy), "transformer.transformer_blocks.0.attn.to_v"
    weights = {f"{layer}.lokr_w1": torch.randn(4, 4), f"{layer}.lokr_w2": 0.1 * torch.randn(32, 32)}
    save_file(weights, tmp_path / "k.safetensors")
    pipe.transformer.load_lora_adapter(weights)
    assert_shows(drawn(command, "--lora", tmp_path / "k.safetensors"), pipe)


@pytest.mark.parametrize("cause", ["fits only in part", "is incomplete"])
def test_a_lora_that_fits_in_part(command, toy, tmp_path, cause):
    weights = make_lora(load(toy).transformer, 1)
    if cause == "is incomplete":
        del weights["transformer.transformer_blocks.1.attn.to_q.lora_B.weight"]
    else:
        weights = {
            name.replace("single_transformer_blocks.3", "single_transformer_blocks.9"): x for name, x in weights.items()
        }
    save_file(weights, tmp_path / "a.safetensors")
    assert_refused(command(*ASK, "--lora", tmp_path / "a.safetensors"), cause)


@pytest.mark.parametrize(("expert", "second"), [("both", [False, True]), ("high", [False]), ("low", [True])])
def test_a_lora_goes_into_the_experts_that_were_meant(command, folder, tmp_path, expert, second):
    pipe = load(folder("wan"), diffusers.WanPipeline)
    save_file(weights := make_lora(pipe.transformer, 1), tmp_path / "a.safetensors")
    for is_second in second:
        pipe.load_lora_weights(dict(weights), adapter_name="a", load_into_transformer_2=is_second)
    flags = ("--lora", tmp_path / "a.safetensors", *(() if expert == "both" else ("--lora-expert", expert)))
    assert_shows(drawn(command, "--model", folder("wan"), "--frames", 1, *flags), pipe, num_frames=1)


def test_the_second_expert_alone(command, tmp_path):
    pipe = saved_pipelines.wan(transformer_2=models.make_model("wan"), boundary_ratio=1.1)
    pipe.register_modules(transformer=None)
    pipe.save_pretrained(tmp_path / "model")
    save_file(weights := make_lora(pipe.transformer_2, 1), tmp_path / "a.safetensors")
    pipe.transformer_2.load_lora_adapter(weights)
    flags = ("--model", tmp_path / "model", "--frames", 1, "--lora", tmp_path / "a.safetensors")
    assert_shows(drawn(command, *flags), pipe, num_frames=1)


def test_a_mask_picks_the_inpainting_pipeline(command, toy, tmp_path):
    image, mask = Image.new("RGB", (32, 32), "blue"), Image.linear_gradient("L").resize((32, 32))
    image.save(tmp_path / "image.png"), mask.save(tmp_path / "mask.png")
    got = drawn(command, "--image", tmp_path / "image.png", "--mask", tmp_path / "mask.png")
    assert_shows(got, load(toy, diffusers.FluxInpaintPipeline), image=image, mask_image=mask)


def test_a_last_frame_and_a_video(command, folder, photo, tmp_path):
    def video(*flags):
        status, _, err = command(*ASK, *flags, "-o", "out.gif")
        assert status == 0, err
        return Image.open("out.gif").convert("RGB").tobytes()

    start = ("--model", folder("wan image to video"), "--frames", 5, "--image", photo)
    assert video(*start) != video(*start, "--last-image", photo)
    saved_pipelines.wan(diffusers.WanVideoToVideoPipeline).save_pretrained(tmp_path / "model")
    assert "give --input video=FILE" in command(*ASK, "--model", tmp_path / "model")[2]
    results = set()
    for colour in ("red", "blue"):
        (tmp_path / "in.mp4").write_bytes(encode([Image.new("RGB", (32, 32), colour)] * 5, ".mp4", 8))
        results.add(video("--model", tmp_path / "model", "--input", f"video={tmp_path}/in.mp4", "--strength", 0.5))
    assert len(results) == 2


def test_no_value_of_a_repeated_flag_is_dropped_in_silence(command, photo):
    Image.new("RGB", (8, 8)).save(other := photo.with_name("other.png"))
    assert_refused(command(*ASK, "--image", photo, "--image", other), "--image takes one value")
    assert_refused(command(*ASK, "--mask", photo, "--mask", other), "--mask takes one value")
    assert_refused(command(*ASK, "--last-image", photo), "takes no --last-image")
    status, _, err = command(*ASK, "--seed", 1, "--seed", 2)
    assert (status, "given 1 and 2: only 2 was used" in " ".join(err.split())) == (0, True)

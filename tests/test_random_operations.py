"""Applies seeded, random operations to an accelerated pipeline and to a stock copy, and compares them after each."""

import copy
import random
from contextlib import suppress

import pytest
import torch
from torch import nn

import sd_npu
from tests import models
from tests.loras import make_lora
from tests.marks import slow
from tests.models import accelerate, denoise, error, make_model, make_pipeline

pytestmark = pytest.mark.usefixtures("no_inductor")
FAMILIES = ["flux", "wan", "sd3.5", "qwen-image"]
OPERATIONS = 12
ALWAYS_SKIPS = sd_npu.Cache(tolerance=1e6)  # however badly a random model is forecast


def model_of(family, seed=0):
    return models.randomise(make_model(family, **{"num_single_layers": 1} if family == "flux" else {}), seed)


class Pair:
    """Each method whose name starts with `do_` is an operation. Both pipelines see the same random numbers."""

    def __init__(self, family, seed):
        self.family, self.rng, self.options = family, random.Random(seed), {}
        self.compiles = seed % 5 == 0
        self.pipes = [
            accelerate(make_pipeline(family, transformer=model_of(family))),
            make_pipeline(family, transformer=model_of(family)),
        ]
        self.adapters, self.is_offloaded, self.request = [], False, {}

    @property
    def transformers(self):
        return [pipe.transformer for pipe in self.pipes]

    def do_change_options(self):
        options = {
            "quantize": self.rng.choice([None, "int8", "int8-weights"]),
            "cache": self.rng.choice([None, ALWAYS_SKIPS]),
        }
        options["offload_modulation"] = self.family != "wan" and self.rng.random() < 0.5
        accelerate(self.pipes[0], **options, compile=self.compiles, verify=not options["quantize"])
        self.options = options

    def do_restore(self):
        sd_npu.restore(self.pipes[0])
        self.options = {}

    def do_load_a_lora(self):
        name, weights = f"style{self.rng.getrandbits(30)}", make_lora(model_of(self.family), self.rng.getrandbits(30))
        self.adapters.append(name)
        scales = [self.rng.random() for _ in self.adapters]
        for pipe in self.pipes:
            pipe.load_lora_weights(dict(weights), adapter_name=name)
            pipe.set_adapters(self.adapters, scales)

    def do_unload_the_loras(self):
        fuses = self.rng.random() < 0.5
        for pipe in self.pipes if self.adapters else ():
            if fuses:
                pipe.fuse_lora()
            pipe.unload_lora_weights()
        self.adapters = []

    def do_offload(self):
        settings = self.rng.choice([{"offload_type": "leaf_level"}, {"num_blocks_per_group": 1}])
        for model in () if self.is_offloaded else self.transformers:
            model.enable_group_offload(models.DEVICE, **settings)
        self.is_offloaded = True

    def do_copy(self):
        if not self.is_offloaded:  # a copy of diffusers' hooks goes on calling the original
            originals, self.pipes = self.transformers, copy.deepcopy(self.pipes)
            for weight in originals[0].state_dict().values():
                weight.zero_()

    def do_edit_a_weight(self):
        layers = [name for name, x in self.transformers[1].named_modules() if type(x) is nn.Linear and "blocks" in name]
        name, way = self.rng.choice(layers), self.rng.randrange(3)
        for model in self.transformers:
            layer = model.get_submodule(name)
            [layer.weight.data, layer.weight.data[:20], model.state_dict()[f"{name}.weight"]][way].mul_(-2)

    def do_load_other_weights(self):
        seed, assign = self.rng.getrandbits(30), self.rng.random() < 0.5 and not self.is_offloaded
        for model in () if self.adapters else self.transformers:
            model.load_state_dict(model_of(self.family, seed).state_dict(), assign=assign)

    def do_hook_an_edit_of_the_embedding(self):
        def edit(module, args, kwargs):
            (args[2] if self.family == "wan" else kwargs["temb"]).mul_(1.5)

        for model in self.transformers:
            blocks = model.blocks if self.family == "wan" else model.transformer_blocks
            blocks[1].register_forward_pre_hook(edit, with_kwargs=True)

    def do_interrupt_a_request(self):
        calls = iter(range(self.rng.randrange(1, 3), -1, -1))

        def interrupt(*_):
            if not next(calls):
                raise KeyboardInterrupt

        with self.transformers[0].proj_out.register_forward_pre_hook(interrupt), suppress(KeyboardInterrupt):
            denoise(self.pipes[0], num_inference_steps=12)

    def do_change_the_request(self):
        self.request = {"batch": self.rng.choice([1, 2]), "height": self.rng.choice([16, 32, 48])}

    def _generate(self, pipe, is_inference):
        with torch.inference_mode(is_inference):
            return denoise(pipe, num_inference_steps=10 if self.options.get("cache") else 2, **self.request)

    def compare(self):
        """The stock pipeline gets a lossy option for this request alone, so that it holds nothing from before."""
        is_inference = self.rng.random() < 0.5 and not self.is_offloaded
        lossy = {name: x for name in ("quantize", "cache") if (x := self.options.get(name))}
        got = self._generate(self.pipes[0], is_inference)
        if lossy:  # rounding to int8 magnifies a compiler's last bit, so there both are compiled
            compiles = self.compiles and lossy.get("quantize") == "int8"
            accelerate(self.pipes[1], **self.options, compile=compiles, verify=False)
        want = self._generate(self.pipes[1], is_inference)
        sd_npu.restore(self.pipes[1])
        assert "cache" not in lossy or models.summary(self.pipes[0])["cache"]["skipped"]
        return error(got, want) < 1e-4


@pytest.mark.parametrize("seed", [*range(4), *slow(*range(4, 120))])
def test_it_equals_a_stock_copy_after_each(seed):
    pair, done = Pair(FAMILIES[seed % len(FAMILIES)], seed), []
    names = [name for name in dir(Pair) if name.startswith("do_")]
    for name in ["do_change_options", *pair.rng.choices(names, k=OPERATIONS)]:
        done.append(name)
        with torch.no_grad():
            getattr(pair, name)()
        assert pair.compare(), (done, pair.options)

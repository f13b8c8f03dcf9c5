"""The modelled speed-up on 2 to 16 cards of 910B: `python -m benchmarks.cards_model`. Nothing here is measured."""

from sd_npu.features.parallel.cost import Workload, best_layout, step_seconds
from sd_npu.options.parallel import Parallel

FLUX = {"num_attention_heads": 24, "attention_head_dim": 128, "num_layers": 19, "num_single_layers": 38}
WAN = {"num_attention_heads": 40, "attention_head_dim": 128, "num_layers": 40, "ffn_dim": 13824}
WORKLOADS = {
    "FLUX.1-dev, 1024 px": Workload.of(FLUX, 4096 + 512, branches=1),
    "Wan 14B, 832x480, 81 frames": Workload.of(WAN, 21 * 30 * 52, branches=2),
}

if __name__ == "__main__":
    for name, work in WORKLOADS.items():
        print(f"{name}: {(alone := step_seconds(work, Parallel())):.2f} s a step on one card (modelled)")
        for cards in (2, 4, 8, 16):
            layout = best_layout(work, cards)
            print(f"{cards:4} cards: {alone / step_seconds(work, layout):5.2f}x with {layout}")

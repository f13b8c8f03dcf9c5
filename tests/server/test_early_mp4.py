"""Encoding a video while its VAE decodes."""

import pickle
import threading

import pytest

from sd_npu.generation import early_mp4
from sd_npu.generation.media import encode, encode_mp4
from sd_npu.generation.run import generate
from tests import saved_pipelines
from tests.models import accelerate

REQUEST = {"prompt": "a red circle", "height": 32, "width": 64, "num_frames": 9, "num_inference_steps": 1}


@pytest.mark.parametrize("name", ["wan", "wan ti2v"])
def test_frames_are_encoded_before_the_next_are_decoded_and_the_file_is_the_same(name, monkeypatch):
    pipe, started, waited = accelerate(saved_pipelines.PIPELINES[name]()), threading.Event(), []

    def spy(frames, fps):
        return encode_mp4((started.set() or x for x in frames), fps)

    def before_decoding(*_):
        waited.append(started.wait(60) if waited else False)

    monkeypatch.setattr(early_mp4, "encode_mp4", spy)
    pipe.vae.decoder.register_forward_pre_hook(before_decoding)
    result = generate(pipe, REQUEST, 0, "the model", mp4_fps=8)
    assert waited == [False, True, True]
    assert result.mp4() == encode(result.frames(), ".mp4", 8) == pickle.loads(pickle.dumps(result)).encode(".mp4", 8)
    assert not pipe.vae.decoder._forward_hooks


def test_a_pipeline_that_changes_its_frames_afterwards_gets_a_file_of_those():
    pipe = saved_pipelines.PIPELINES["wan"]()
    stock = pipe.video_processor.postprocess_video
    pipe.video_processor.postprocess_video = lambda video, **rest: stock(-video, **rest)
    result = generate(pipe, REQUEST, 0, "the model", mp4_fps=8)
    assert result.mp4 is None
    assert result.encode(".mp4", 8) == encode(result.frames(), ".mp4", 8)


def test_a_decode_that_fails_leaves_no_thread():
    def fail_later(decoder, args, kwargs):
        if not kwargs.get("first_chunk"):
            raise RuntimeError("out of luck")

    pipe = saved_pipelines.PIPELINES["wan"]()
    pipe.vae.decoder.register_forward_pre_hook(fail_later, with_kwargs=True)
    with pytest.raises(RuntimeError, match="out of luck"):
        generate(pipe, REQUEST, 0, "the model", mp4_fps=8)
    for thread in (x for x in threading.enumerate() if x.name.startswith("sd_npu-mp4")):
        thread.join(60)
        assert not thread.is_alive()

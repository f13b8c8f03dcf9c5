"""Collects what has changed a request's result, such as a prompt that was cut short, so that its caller can be told.

diffusers only logs such things, and many of its pipelines cut a prompt without a word. No message quotes a prompt.
"""

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedTokenizerBase

# Of diffusers' warnings, these tell of no change, or are told here without the prompt's text. Any other is passed on.
_NOT_PASSED_ON = re.compile(
    r"part of your input was truncated|is deprecated|format of `mask_image` has recently|`scale_model_input` function"
    r"|Setting `clean_caption` to False|There are modules in|LoRA keys associated|Already found a `peft_config`"
)
_collected: ContextVar[list[str] | None] = ContextVar("sd_npu_warnings", default=None)


def add_warning(message: str) -> None:
    if (collected := _collected.get()) is not None and message not in collected:
        collected.append(message)


@contextmanager
def collecting_warnings() -> Iterator[list[str]]:
    """Yields a list that gains this thread's warnings. An enclosing one gains them too."""
    collected: list[str] = []
    token = _collected.set(collected)
    try:
        yield collected
    finally:
        _collected.reset(token)
        for message in collected:
            add_warning(message)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        message = " ".join(record.getMessage().split())
        if record.levelno == logging.WARNING and not _NOT_PASSED_ON.search(message):
            add_warning(f"diffusers says: {message}")


@contextmanager
def _listening_to_diffusers() -> Iterator[None]:
    """Has diffusers' warnings come here, however quiet it was told to be. It prints no more than before."""
    logger, ours = logging.getLogger("diffusers"), _Handler()
    with ExitStack() as undo:
        level = logger.getEffectiveLevel()
        for handler in logger.handlers:
            undo.callback(handler.setLevel, handler.level)
            handler.setLevel(max(level, handler.level))
        undo.callback(logger.setLevel, logger.level)
        logger.setLevel(min(level, logging.WARNING))
        logger.addHandler(ours)
        undo.callback(logger.removeHandler, ours)
        yield


def _tokens_in(tokenizer: Any, text: str, **settings: Any) -> int:
    return len(PreTrainedTokenizerBase.__call__(tokenizer, text, verbose=False, **settings)["input_ids"])


def _warn_of_cut(request: Mapping[str, Any], text: str, reader: str, kept: int, tokens: int) -> None:
    prompt, negative = ((request.get(name) or "").strip() for name in ("prompt", "negative_prompt"))
    which = "negative prompt" if len(negative) > len(prompt) * (prompt in text) and negative in text else "prompt"
    add_warning(f"the {which} was cut short: the {reader} reads only {kept} of its {tokens} tokens")


@contextmanager
def _watching_tokenizer(tokenizer: Any, reader: str, request: Mapping[str, Any]) -> Iterator[None]:
    cls = type(tokenizer)

    def call(self: Any, text: Any = None, *args: Any, **kwargs: Any) -> Any:
        limit = kwargs.get("max_length") or self.model_max_length
        for each in tree_leaves(text) if kwargs.get("truncation") not in (None, False, "do_not_truncate") else ():
            special = kwargs.get("add_special_tokens", True)
            if isinstance(each, str) and (tokens := _tokens_in(self, each, add_special_tokens=special)) > limit:
                _warn_of_cut(request, each, reader, limit, tokens)
        return cls.__call__(self, text, *args, **kwargs)

    # Python looks `__call__` up on the class alone.
    tokenizer.__class__ = type(cls.__name__, (cls,), {"__call__": call, "__module__": cls.__module__})
    try:
        yield
    finally:
        tokenizer.__class__ = cls


@contextmanager
def _watching_embeddings(pipe: Any, tokenizer: Any, request: Mapping[str, Any]) -> Iterator[None]:
    """Finds a prompt whose embedding is shorter than its tokens. Qwen-Image cuts it after encoding."""
    encode, own = pipe.encode_prompt, vars(pipe).get("encode_prompt")

    def watched(*args: Any, **kwargs: Any) -> Any:
        with collecting_warnings() as told:
            output = encode(*args, **kwargs)
        text, embedding = kwargs.get("prompt", next(iter(args), None)), next(iter(tree_leaves(output)), None)
        if isinstance(text, str) and isinstance(embedding, Tensor) and embedding.ndim == 3:
            kept, tokens = embedding.shape[1], _tokens_in(tokenizer, text, add_special_tokens=False)
            if kept == kwargs.get("max_sequence_length") and tokens > kept and not any(f" {kept} " in x for x in told):
                _warn_of_cut(request, text, "model", kept, tokens)
        return output

    vars(pipe)["encode_prompt"] = watched
    try:
        yield
    finally:
        vars(pipe).pop("encode_prompt") if own is None else vars(pipe).update(encode_prompt=own)


@contextmanager
def watching(pipe: Any, request: Mapping[str, Any]) -> Iterator[list[str]]:
    """Yields a list that gains the warnings of the pipeline's call. The pipeline is left as it was."""
    parts = {name: getattr(part, "tokenizer", part) for name, part in pipe.components.items()}
    tokenizers = {id(x): (name, x) for name, x in parts.items() if isinstance(x, PreTrainedTokenizerBase)}
    with ExitStack() as stack:
        collected = stack.enter_context(collecting_warnings())
        stack.enter_context(_listening_to_diffusers())
        for name, tokenizer in tokenizers.values():
            reader = re.sub("tokenizer|processor", "text_encoder", name)
            stack.enter_context(_watching_tokenizer(tokenizer, reader, request))
        if len(tokenizers) == 1 and hasattr(pipe, "encode_prompt"):
            stack.enter_context(_watching_embeddings(pipe, tokenizer, request))
        yield collected

"""The fields of a request, as OpenAI, vLLM-Omni and SGLang name them, read from JSON or from a form."""

import json
import re
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator
from starlette.datastructures import FormData, UploadFile
from starlette.requests import Request

from ...options.cache import CacheChoice
from ..lora import ExpertChoice
from .errors import ApiError

MAX_PROMPT, MAX_N, MAX_LORAS, MAX_PICTURES, MAX_SEED = 8000, 10, 4, 16, 2**63 - 1
Uploads = dict[str, list[UploadFile]]
Scale = Annotated[float, Field(ge=0, le=30)]
_ALIASES = {"image[]": "image", "input_reference": "image"}
_PICTURES = ("image", "mask", "mask_image", "last_image")
_NOT_READ = re.compile(
    r"(image|images|mask|mask_image|last_image|input_reference|.*_reference|(.*_)?(url|path))(\[.*)?"
)
_LORA_PART = re.compile(r"lora(?:\[\d*\])?\[(\w+)\]")  # how OpenAI's client writes an object into a form


class LoraField(BaseModel):
    """One LoRA of a request. A `path` is never read: the name alone decides."""

    model_config = ConfigDict(allow_inf_nan=False)

    name: str = Field(max_length=255)
    scale: float = Field(1.0, ge=-10, le=10)
    expert: ExpertChoice | None = None


class Fields(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    prompt: str | None = Field(None, max_length=MAX_PROMPT)
    model: str | None = Field(None, max_length=255)
    user: str | None = None
    size: str = Field("auto", max_length=32)
    width: int | None = Field(None, ge=1)
    height: int | None = Field(None, ge=1)
    seed: int | None = Field(None, ge=0, le=MAX_SEED)
    negative_prompt: str | None = Field(None, max_length=MAX_PROMPT)
    num_inference_steps: int | None = Field(None, ge=1)
    guidance_scale: Scale | None = None
    guidance_scale_2: Scale | None = None
    true_cfg_scale: Scale | None = None
    flow_shift: float | None = Field(None, gt=0, le=100)
    strength: float | None = Field(None, gt=0, le=1)
    cache: Literal["off", CacheChoice] | None = None
    lora: list[LoraField] = Field([], max_length=MAX_LORAS)
    n: int = Field(1, ge=1, le=MAX_N)
    stream: Literal[False, "false"] = False

    @field_validator("lora", mode="before")
    @classmethod
    def _as_a_list(cls, given: Any) -> Any:
        given = json.loads(given) if isinstance(given, str) else given
        return given if isinstance(given, list) else [given]

    @property
    def ignored(self) -> list[str]:
        return sorted(self.model_extra or ())


class ImageFields(Fields):
    response_format: Literal["b64_json", "url"] = "b64_json"
    output_format: Literal["png", "jpeg", "jpg", "webp"] = "png"
    output_compression: int = Field(95, ge=0, le=100)


class VideoFields(Fields):
    n: int = Field(1, ge=1, le=1)
    seconds: float | None = Field(None, gt=0, le=3600)
    num_frames: int | None = Field(None, ge=1)
    fps: int | None = Field(None, ge=1, le=120)


Kind = TypeVar("Kind", bound=Fields)


def _from_form(form: FormData) -> tuple[dict[str, Any], Uploads]:
    given: dict[str, Any] = {}
    uploads: Uploads = {}
    columns: dict[str, list[str]] = {}  # of the LoRAs
    for name, value in form.multi_items():
        if isinstance(value, UploadFile):
            if (known := _ALIASES.get(name, name)) not in _PICTURES:
                raise ApiError(f"{name} takes no file", name)
            uploads.setdefault(known, []).append(value)
        elif part := _LORA_PART.fullmatch(name):
            columns.setdefault(part[1], []).append(value)
        elif value or name == "prompt":
            given[name] = value
    if len(set(map(len, columns.values()))) > 1:
        raise ApiError("in a form, give each LoRA the same fields, or give `lora` as a JSON string", "lora")
    loras = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return given | ({"lora": loras} if loras else {}), uploads


async def read_fields(request: Request, kind: type[Kind]) -> tuple[Kind, Uploads]:
    """Reads and validates a request's fields and uploads, from JSON or a form.

    Closing the request frees the uploads.
    """
    if request.headers.get("content-type", "").lower().startswith("multipart/"):
        given, uploads = _from_form(await request.form(max_files=MAX_PICTURES + 2, max_fields=100))
    else:
        try:
            given, uploads = json.loads(await request.body()), {}
        except (ValueError, RecursionError) as error:
            raise ApiError(f"the body is neither JSON nor a multipart form: {error}", code="invalid_json") from None
        if not isinstance(given, dict):
            raise ApiError("the body must be a JSON object", code="invalid_json")
    given = {name: value for name, value in given.items() if value is not None}
    if name := next(filter(_NOT_READ.fullmatch, given), None):
        raise ApiError(f"{name}: a picture must be uploaded as a file. Paths and URLs are not read", name[:64])
    try:
        return kind.model_validate(given), uploads
    except ValidationError as error:
        first = error.errors()[0]
        place = [str(x) for x in first["loc"]] or ["body"]
        raise ApiError(f"{'.'.join(place)}: {first['msg']}", place[0]) from None

"""Exporting a language model as a GGUF file for llama.cpp, with a Modelfile for Ollama beside it."""

import logging
import os
import re
import shlex
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenloom.checkpoint.locate import Located
from tokenloom.checkpoint.model_folder import ModelFolder
from tokenloom.checkpoint.rules import StrPath
from tokenloom.core.errors import InputError, import_extra, require
from tokenloom.core.registry import DEFAULT_TASK
from tokenloom.inference.export.gguf_chat import add_chat_settings
from tokenloom.inference.export.gguf_vocabulary import convert_vocabulary
from tokenloom.inference.export.ollama import make_modelfile
from tokenloom.inference.export.writing import writing
from tokenloom.inference.load import load_network
from tokenloom.models.config import ModelConfig
from tokenloom.models.family import GgufFormat, get_family
from tokenloom.models.network import Network
from tokenloom.text.tokenizer import JsonTokenizer

log = logging.getLogger(__name__)

_FILE_TYPES = {"float32": "ALL_F32", "bfloat16": "MOSTLY_BF16", "float16": "MOSTLY_F16", "q8_0": "MOSTLY_Q8_0"}
_TENSOR_TYPES = {"float32": "F32", "bfloat16": "BF16", "float16": "F16", "q8_0": "Q8_0"}
_Q8_BLOCK = 32  # Q8_0 stores one scale for this many numbers of a row.


@torch.no_grad()
def export_gguf(path: StrPath, found: Located, target: Path, base: str | None, dtype: str) -> None:
    """All that GGUF cannot hold is refused before the weights are loaded."""
    gguf = import_extra("gguf", "gguf", "Exporting to GGUF")
    modelfile = target.with_name(f"{target.name.removesuffix('.gguf')}.Modelfile")
    for file in (target, modelfile):
        require(not os.path.lexists(file), f"{file} exists, and nothing is overwritten. Give the name of a new file.")
    layout, settings, tokenizer = _describe(path, found)
    vocabulary = convert_vocabulary(tokenizer)
    is_base = _is_base_model(found, tokenizer)
    architecture = layout.choose_architecture(settings, vocabulary.pre_tokenizer)

    # Weights that are stored in bfloat16 lose nothing by staying so, in half the memory.
    loaded_dtype = "bfloat16" if dtype != "float32" and found.is_bfloat16 else "float32"
    network = cast(Network, load_network(found, torch.device("cpu"), base=base, dtype=loaded_dtype).model)

    with (
        writing(modelfile) as partial_modelfile,
        writing(target) as partial,
        closing(gguf.GGUFWriter(partial, architecture)) as writer,
    ):
        writer.add_name(target.stem)
        writer.add_file_type(gguf.LlamaFileType[_FILE_TYPES[dtype]])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        # Rows beyond the tokenizer's vocabulary are cut off. We never sample them, and llama.cpp would.
        metadata = layout.write_metadata(settings, architecture) | {"vocab_size": tokenizer.vocab_size}
        for key, value in metadata.items():
            add = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}[type(value)]
            add(f"{architecture}.{key}", value)
        vocabulary.add_to(writer)
        add_chat_settings(writer, tokenizer)
        partial_modelfile.write_text(make_modelfile(target.name, tokenizer, is_base), encoding="utf-8", newline="\n")

        # The header lists every tensor, so they are gone through twice. Only one is ever converted at a time.
        dtypes = _list_tensors(gguf, writer, layout.export_tensors(network, architecture, tokenizer.vocab_size), dtype)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, tensor in layout.export_tensors(network, architecture, tokenizer.vocab_size):
            writer.write_tensor_data(_encode(gguf, name, tensor, dtypes[name]))

    name = re.sub(r"[^a-z0-9]+", "-", target.stem.lower()).strip("-") or "model"
    log.info(f"To continue a text in llama.cpp: llama-completion -no-cnv -m {shlex.quote(str(target))} -p TEXT")
    create = f"ollama create {name} -f {shlex.quote(str(modelfile))}"
    if is_base:
        log.info(f"To continue a text in Ollama: {create} && ollama run {name} TEXT")
    else:
        log.info(f"To chat in llama.cpp: llama-cli -m {shlex.quote(str(target))}")
        log.info(f"To chat in Ollama: {create} && ollama run {name}")


def _is_base_model(found: Located, tokenizer: JsonTokenizer) -> bool:
    """Whether it has no chat template of its own, and was not trained on chats in the default one."""
    return not tokenizer.conventions.template and found.data_kind in (None, DEFAULT_TASK)


def _describe(path: StrPath, found: Located) -> tuple[GgufFormat, ModelConfig, JsonTokenizer]:
    """The conversion, the settings and the tokenizer of a model that GGUF can hold."""
    folder = found.folder
    if folder is None:
        raise InputError(f"{path} holds weights alone, and a GGUF needs their settings and tokenizer. Export the run.")
    settings = folder.settings
    way_on = "Without --format gguf, it is exported as a model/ folder, which `load` opens."
    if isinstance(folder, ModelFolder):
        require("policy" not in folder.assets, f"GGUF cannot hold a robot policy. Export {path} with --format lerobot.")
        require(not folder.assets, f"GGUF cannot hold the {', '.join(folder.assets)} of {path}. {way_on}")
        require(settings.kind and not folder.changed_class, f"GGUF cannot hold a network of your own. {way_on}")
    family = get_family(settings.kind)
    if family.gguf is None and family.hugging_face is None:
        raise InputError(f"llama.cpp has no {settings.kind} architecture, so GGUF cannot hold {path}. {way_on}")
    if family.gguf is None:
        raise InputError(
            f"{path} is of the {settings.kind} family, which tokenloom does not write as GGUF. Export it with "
            "--format hf, and give that folder to llama.cpp's convert_hf_to_gguf.py."
        )
    tokenizer = folder.tokenizer()
    if tokenizer is None:
        raise InputError(f"A GGUF needs a tokenizer, and {path} has none stored. Export it with --format hf.")
    return family.gguf, settings, tokenizer


def _list_tensors(gguf: Any, writer: Any, tensors: Iterable[tuple[str, Tensor]], dtype: str) -> dict[str, str]:
    """Enter each tensor in the header, and return the dtype that it is to be stored in."""
    dtypes, unblocked = {}, []
    for name, tensor in tensors:
        dtypes[name] = dtype if tensor.ndim > 1 else "float32"  # llama.cpp takes norms and biases only in float32.
        if dtypes[name] == "q8_0" and tensor.shape[1] % _Q8_BLOCK:
            dtypes[name] = "float16"
            unblocked.append(name)
        stored = gguf.GGMLQuantizationType[_TENSOR_TYPES[dtypes[name]]]
        byte_shape = gguf.quant_shape_to_byte_shape(tensor.shape, stored)
        writer.add_tensor_info(name, byte_shape, np.dtype(np.uint8), int(np.prod(byte_shape)), stored)
    if unblocked:
        kinds = ", ".join(dict.fromkeys(name.split(".")[-2] for name in unblocked))
        log.warning(
            f"{len(unblocked)} matrices ({kinds}) are written as float16, because Q8_0 needs rows whose length is a "
            f"multiple of {_Q8_BLOCK}."
        )
    return dtypes


def _encode(gguf: Any, name: str, tensor: Tensor, dtype: str) -> NDArray[Any]:
    smallest, largest = tensor.aminmax()
    magnitude = torch.maximum(-smallest, largest).float()
    require(
        magnitude.isfinite(), f"The weights of {name} are not all finite. Export an earlier checkpoint with --rule."
    )
    if dtype in ("float16", "q8_0"):  # The scales of Q8_0 are float16 too.
        fits = (magnitude / 127 if dtype == "q8_0" else magnitude).half().isfinite()
        require(fits, f"The weights of {name} are too large for {dtype}. Export with --dtype bfloat16.")
    return gguf.quantize(tensor.float().numpy(), gguf.GGMLQuantizationType[_TENSOR_TYPES[dtype]])

"""Turns prompts into conditions, as the family's own pipeline does."""

import copy
import inspect
import logging
import threading
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch

from ddpm_prep.errors import InvalidInput
from ddpm_prep_server.models.families.family import Family
from ddpm_prep_server.models.spec import ModelSpec

_OPTIONS = ("max_sequence_length", "clip_skip")  # of both the operator and encode_prompt
_TRIAL_TOKENS = 4


class TextEncoders:
    """A pipeline's own `encode_prompt`, kept from repeating a prompt in a log or an error."""

    def __init__(self, family: Family, parts: Mapping[str, Any], spec: ModelSpec) -> None:
        import diffusers

        pipeline_class = getattr(diffusers, str(family.pipeline))
        absent = dict.fromkeys(("scheduler", *family.optional_parts))
        self.pipeline = pipeline_class(**{**absent, **parts, **family.pipeline_options})
        self._places = family.embeddings
        parameters = inspect.signature(pipeline_class.encode_prompt).parameters
        self._options = {name: parameters[name].default for name in _OPTIONS if name in parameters}
        self._options |= family.prompt_options(parts[family.denoiser_part].config)
        self.changed_options = _changed_options(spec, self._options, family)
        self._options |= self.changed_options
        for name in pipeline_class.__module__, "transformers.tokenization_utils_base":
            logging.getLogger(name).setLevel(logging.ERROR)  # They warn of each cut prompt.

        self._has_t5 = False
        self._limits = []
        for name in (name for name in parts if name.startswith("tokenizer")):
            tokenizer, encoder = parts[name], parts[name.replace("tokenizer", "text_encoder")]
            _check_tokenizer(name, tokenizer, encoder)
            limit = tokenizer.model_max_length
            if type(encoder).__name__ == "T5EncoderModel":
                limit, self._has_t5 = self._options["max_sequence_length"], True
            elif spec.clip_skip and spec.clip_skip >= encoder.config.num_hidden_layers:
                raise InvalidInput(
                    f"clip_skip is {spec.clip_skip} but its text encoder has only "
                    f"{encoder.config.num_hidden_layers} layers"
                )
            # A copy, because a tokenizer keeps the truncation of the call in progress.
            self._limits.append((copy.deepcopy(tokenizer), limit))
        self._counting = threading.Lock()

    @property
    def tokens_left_out_of_trial(self) -> int:
        return max(0, self._options["max_sequence_length"] - _TRIAL_TOKENS) if self._has_t5 else 0

    def embed(
        self, prompts: list[str], device: torch.device, *, is_trial: bool = False
    ) -> dict[str, torch.Tensor]:
        """A trial leaves out most of T5's padding, which takes a CPU minutes to work through."""
        options = dict(self._options)
        if is_trial and self._has_t5:
            options["max_sequence_length"] -= self.tokens_left_out_of_trial
        clip = self.pipeline.text_encoder
        if "clip_skip" in self.changed_options and not hasattr(clip, "text_model"):
            # Stable Diffusion's pipeline looks for this layer where older transformers kept it.
            clip.text_model = SimpleNamespace(final_layer_norm=clip.final_layer_norm)
        try:
            results = self.pipeline.encode_prompt(
                prompt=prompts, device=device, num_images_per_prompt=1, **options
            )
        except (RuntimeError, MemoryError):  # from torch, which sees only numbers
            raise
        except Exception as error:
            raise _unreadable(error) from None
        return {name: results[place] for name, place in self._places.items()}

    def is_cut(self, prompt: str) -> bool:
        try:
            with self._counting:
                cuts = [self._length(prompt, each) > limit for each, limit in self._limits]
        except Exception as error:
            raise _unreadable(error) from None
        # Beside a T5, CLIP is expected to see only the start.
        return all(cuts) if self._has_t5 else any(cuts)

    def _length(self, prompt: str, tokenizer: Any) -> int:
        if hasattr(self.pipeline, "maybe_convert_prompt"):  # A learned word may be many tokens.
            prompt = self.pipeline.maybe_convert_prompt(prompt, tokenizer)
        return len(tokenizer(prompt).input_ids)


def _changed_options(
    spec: ModelSpec, defaults: Mapping[str, Any], family: Family
) -> dict[str, int]:
    given = {name: value for name in _OPTIONS if (value := getattr(spec, name))}
    for name in given.keys() - defaults.keys():
        raise InvalidInput(f"a {family.pipeline} takes no {name}")
    return {name: value for name, value in given.items() if value != defaults[name]}


def _unreadable(error: Exception) -> InvalidInput:
    return InvalidInput(f"the text encoders cannot read a prompt ({type(error).__name__})")


def _check_tokenizer(name: str, tokenizer: Any, encoder: Any) -> None:
    """On CUDA, an id or a position past the encoder's tables would ruin the whole process."""
    ids, rows = max(tokenizer.get_vocab().values()) + 1, encoder.config.vocab_size
    # transformers makes up a tokenizer of a few special tokens when the vocabulary file is absent.
    if not rows // 2 < ids <= rows:
        raise InvalidInput(f"its {name} has {ids} tokens but the text encoder has {rows}")
    positions = getattr(encoder.config, "max_position_embeddings", None)
    if positions and tokenizer.model_max_length > positions:
        raise InvalidInput(
            f"its {name} has model_max_length {tokenizer.model_max_length} but the text encoder "
            f"has {positions} positions"
        )

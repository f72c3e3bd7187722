"""`attach` makes a stock diffusers pipeline accept `horizon=` and the other composition keywords."""

import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial, wraps
from pathlib import Path
from typing import Any
from weakref import WeakSet

from diffusers import DiffusionPipeline

from anchorcomp.compose.best_of import BestOfCall
from anchorcomp.compose.call_request import IMAGE_ARGUMENTS, CallRequest, find_image_size
from anchorcomp.compose.loading import load_adapter
from anchorcomp.compose.parsing import parse_number
from anchorcomp.compose.pipeline_roll import run_with_roll
from anchorcomp.config.variants import SamplerSettings
from anchorcomp.model.families import ModelFamily, find_family
from anchorcomp.model.shared_weights import unwrap_compiled
from anchorcomp.sampling.metadata import check_ranges
from anchorcomp.sampling.pipeline_guidance import BuildCompositions, PipelineGuidance, SteeringOptions
from anchorcomp.steering.injection import inject_adapter, intercept_calls
from anchorcomp.steering.pretrained import PretrainedAdapter
from anchorcomp.utils.errors import UserError, require, suggest_name

_CONTROL_KEYWORDS = ("control_guidance_start", "control_guidance_end")  # a ControlNet pipeline keeps these
_ANCHOR_KEYWORDS = ("anchor_guidance_start", "anchor_guidance_end")
_INTERVAL_KEYWORDS = (*_CONTROL_KEYWORDS, *_ANCHOR_KEYWORDS)
_attached_denoisers: WeakSet[Any] = WeakSet()


@dataclass(frozen=True)
class _Attachment:
    adapter: PretrainedAdapter
    family_class: type[ModelFamily]
    default_arguments: dict[str, Any]
    original_scheduler: Any
    recommended_scheduler: Any


def attach(
    pipe: Any,
    adapter: str | Path | PretrainedAdapter,
    *,
    recommended: bool = False,
    revision: str | None = None,
    subfolder: str | None = None,
) -> Any:
    """Attach `adapter`, a file, a directory or a hub name, to `pipe` in place of any other. Return `pipe`.

    The default image size becomes the adapter's training size. `recommended` also sets the scheduler, steps
    and guidance that the adapter was evaluated with.
    """
    family_class = find_family(type(pipe).__name__, "The pipeline")
    family = family_class(pipe.config, pipe.scheduler.config)
    adapter = (
        adapter
        if isinstance(adapter, PretrainedAdapter)
        else load_adapter(adapter, revision=revision, subfolder=subfolder)
    )
    denoiser = getattr(pipe, family.denoiser_name)
    adapter.check_family(family.name)
    adapter.check_denoiser(family, denoiser)
    family.check_scheduler(pipe.scheduler)
    original_scheduler, config = detach(pipe).scheduler, adapter.config
    defaults: dict[str, Any] = {"width": config.width, "height": config.height}
    if recommended:
        settings = config.variant.sampler
        pipe.scheduler = family.create_scheduler(settings, (1, 1))  # the pipeline sets the timesteps again
        defaults |= {"num_inference_steps": settings.steps}
        defaults |= family.get_guidance_arguments(settings.text_guidance)
    attachment = _Attachment(adapter, family_class, defaults, original_scheduler, pipe.scheduler)
    _add_mixin(pipe, _AttachedPipeline, _attachment=attachment)
    _attached_denoisers.add(unwrap_compiled(denoiser))
    _guard_derived_pipelines()
    return pipe


def detach(pipe: Any) -> Any:
    """Restore `pipe` to what it was before `attach`, and return it. Its models were never changed."""
    if isinstance(pipe, _AttachedPipeline) and pipe.scheduler is pipe._attachment.recommended_scheduler:
        pipe.scheduler = pipe._attachment.original_scheduler
    if isinstance(pipe, _AttachedPipeline | _DerivedPipeline):
        pipe.__class__ = type(pipe).__bases__[1]
    return pipe


class _AttachedPipeline:
    """A mixin that precedes the pipeline's stock class."""

    _attachment: _Attachment
    _guidance: PipelineGuidance | None = None
    config: Any
    scheduler: Any
    vae: Any

    def __call__(
        self,
        *args: Any,
        horizon: Any = None,
        tilt: Any = None,
        skyline: Any = None,
        subject: Any = None,
        layout: Any = None,
        legend: Any = None,
        like: Any = None,
        anchor_strength: float = 1.0,
        lora_strength: float = 1.0,
        anchor_guidance: float | None = None,
        sampling: SamplerSettings | None = None,
        best_of: int | None = None,
        exact: bool = False,
        **kwargs: Any,
    ) -> Any:
        """Call the stock pipeline with a composition. `horizon` to `like` also take a value per image.

        `anchor_guidance` defaults to the adapter's, or follows the text's if the adapter has both equal.
        `sampling` replaces the adapter's settings for guidance and the latent prior.
        """
        adapter, interval = self._attachment.adapter, self._pop_interval(kwargs)
        arguments = self._bind_arguments(args, kwargs)
        check_ranges(
            anchor_strength=anchor_strength, lora_strength=lora_strength, anchor_guidance=anchor_guidance
        )
        settings = sampling or adapter.config.variant.sampler
        options = SteeringOptions(settings, anchor_guidance, anchor_strength, lora_strength, interval)
        keywords = {
            "horizon": horizon, "tilt": tilt, "skyline": skyline, "subject": subject, "layout": layout,
            "legend": legend, "like": like,
        }  # fmt: skip
        request, size = CallRequest.from_keywords(adapter, keywords, arguments), find_image_size(arguments)
        compositions = request.build_compositions(size[0] / size[1] if size else None)
        is_requested = adapter.check_composition(compositions[0])
        require(
            not is_requested or arguments.get("padding_mask_crop") is None,
            "padding_mask_crop= generates only a crop, and a composition covers the whole image. Omit it.",
        )
        if adapter.parts and not is_requested:
            names = " or ".join(f"{part}=" for part in adapter.parts)
            warnings.warn(f"Without {names} the composition is left to the model.", stacklevel=2)
        family = self._attachment.family_class(self.config, self.scheduler.config)
        family.check_scheduler(self.scheduler)
        run_pipeline = partial(self._run_steered, family, options)
        if any(entry.tilt for entry in compositions) and arguments["output_type"] != "latent":
            run_pipeline = partial(run_with_roll, run_pipeline, family.get_downscale(self.vae.config))
        if best_of is None and not exact:
            return run_pipeline(arguments, request.build_compositions if is_requested else None)
        call = BestOfCall(self, family, arguments, request, options, run_pipeline)
        return call.generate_output(1 if best_of is None else best_of, exact=exact)

    def prepare_latents(self, *args: Any, **kwargs: Any) -> Any:
        result = self._get_stock_method("prepare_latents")(*args, **kwargs)
        if self._guidance:
            arguments = self._guidance.arguments
            is_fully_inpainted = "mask_image" in arguments and arguments.get("strength") == 1
            if "strength" not in arguments or is_fully_inpainted:  # other latents already hold a signal
                self._guidance.initial_noise = result[0] if isinstance(result, tuple) else result
        return result

    def _run_steered(
        self,
        family: ModelFamily,
        options: SteeringOptions,
        arguments: Mapping[str, Any],
        build_compositions: BuildCompositions | None,
    ) -> Any:
        denoiser, module = getattr(self, family.denoiser_name), self._attachment.adapter.module
        with ExitStack() as stack:
            state = stack.enter_context(inject_adapter(family, denoiser, module))
            guidance = PipelineGuidance(self, arguments, family, module, state, build_compositions, options)
            stack.enter_context(intercept_calls(denoiser, guidance))
            self._guidance = guidance
            stack.callback(delattr, self, "_guidance")
            return self._get_stock_method("__call__")(**arguments)

    def _pop_interval(self, kwargs: dict[str, Any]) -> tuple[float, float]:
        """Remove and return the adapter's interval. With a ControlNet, only `_ANCHOR_KEYWORDS` set it."""
        has_controlnet = (
            _CONTROL_KEYWORDS[0] in inspect.signature(self._get_stock_method("__call__")).parameters
        )
        uses_anchor_keywords = has_controlnet or bool(kwargs.keys() & _ANCHOR_KEYWORDS)
        names = _ANCHOR_KEYWORDS if uses_anchor_keywords else _CONTROL_KEYWORDS
        start, end = (parse_number(name, kwargs.pop(name, default)) for default, name in enumerate(names))
        require(
            0 <= start < end <= 1, f"{names[0]}={start:g} and {names[1]}={end:g} must increase from 0 to 1."
        )
        require(
            has_controlnet or not kwargs.keys() & _CONTROL_KEYWORDS,
            "Without a ControlNet, give anchor_guidance_start/end or control_guidance_start/end, not both.",
        )
        return start, end

    def _get_stock_method(self, name: str) -> Any:
        return getattr(super(), name)

    def _bind_arguments(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Return all arguments of the stock call by name. Refuse unknown ones, which it may ignore."""
        signature = inspect.signature(self._get_stock_method("__call__"))
        accepted = {*signature.parameters, *_REQUEST_KEYWORDS, *_INTERVAL_KEYWORDS} - {"kwargs"}
        for name in kwargs.keys() - accepted:
            raise UserError(f"The pipeline takes no {name}=. {suggest_name(name, accepted)}")
        bound = signature.bind(*args, **kwargs)
        defaults = self._attachment.default_arguments
        if any(bound.arguments.get(name) is not None for name in IMAGE_ARGUMENTS):  # the pipeline sizes it
            defaults = {name: value for name, value in defaults.items() if name not in ("width", "height")}
        for name, value in defaults.items():
            is_embedded = bound.arguments.get(f"{name}_embeds") is not None
            if name in signature.parameters and bound.arguments.get(name) is None and not is_embedded:
                bound.arguments[name] = value
        bound.apply_defaults()
        return {name: value for name, value in bound.arguments.items() if name != "kwargs"}


_REQUEST_KEYWORDS = frozenset(_AttachedPipeline.__call__.__kwdefaults__ or ())


class _DerivedPipeline:
    """A mixin for a pipeline built from an attached one. Its stock class would ignore `horizon=`."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        stock_call = super().__call__  # type: ignore[misc]
        ignored = {*_REQUEST_KEYWORDS, *_INTERVAL_KEYWORDS} - inspect.signature(stock_call).parameters.keys()
        for name in sorted(kwargs.keys() & ignored):
            raise UserError(
                f"{name}= has no effect on this pipeline, which only shares the model of an attached one. "
                "Call anchorcomp.attach on it too."
            )
        return stock_call(*args, **kwargs)


def _add_mixin(pipe: Any, mixin: type, **attributes: Any) -> None:
    """Python finds `__call__` on the class. With the stock name, the pipeline still saves as a stock one."""
    pipe.__class__ = type(type(pipe).__name__, (mixin, type(pipe)), attributes)


@cache
def _guard_derived_pipelines() -> None:
    """Give `_DerivedPipeline` to each later pipeline that is constructed with an attached denoiser."""
    register_modules: Callable[..., None] = DiffusionPipeline.register_modules

    @wraps(register_modules)
    def register_and_guard(pipe: Any, **modules: Any) -> None:
        register_modules(pipe, **modules)
        is_derived = any(unwrap_compiled(module) in _attached_denoisers for module in modules.values())
        if is_derived and not isinstance(pipe, _AttachedPipeline | _DerivedPipeline):
            _add_mixin(pipe, _DerivedPipeline)

    DiffusionPipeline.register_modules = register_and_guard
